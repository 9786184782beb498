"""One `evaluate` command."""

from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from untaught.core.encoder import load_encoder
from untaught.core.evaluation.features import extract_features, labels_by_name
from untaught.core.evaluation.knn import knn_accuracy
from untaught.core.evaluation.linear import linear_probe, top_k
from untaught.core.hardware import Hardware, tuned_process
from untaught.data_pipeline.errors import UserError
from untaught.data_pipeline.executors import ExecutorName, default_executor
from untaught.data_pipeline.settings import Settings
from untaught.data_pipeline.sources import open_index
from untaught.launch.display import new_console


class Evaluation(Settings):
    protocol: Literal["knn", "linear"]
    encoder: str
    train: str | list[str]
    test: str | list[str]
    k: PositiveInt
    temperature: PositiveFloat
    seed: NonNegativeInt
    precision: Literal["auto", "bf16", "fp32"]
    epochs: PositiveFloat = 30
    limit: PositiveInt | None = None
    method: dict[str, str] = {}
    backbone: dict[str, str] = {}
    loader: ExecutorName = Field(default_factory=default_executor)
    device: Literal["auto", "cpu", "cuda"] = "auto"


def run_evaluation(asked: dict[str, Any], quiet: bool) -> dict[str, Any]:
    settings, console = Evaluation.parse(asked), new_console(quiet)
    train, test = (open_index(data).sample(settings.limit, settings.seed) for data in (settings.train, settings.test))
    train_labels, test_labels = (labels_by_name(index, train.classes) for index in (train, test))
    encoder = load_encoder(settings.encoder, settings.method.get("name"), settings.backbone.get("name"))
    kind, precision = Hardware.detect().choose(settings.device, settings.precision)
    device = torch.device(kind, 0) if kind == "cuda" else torch.device(kind)
    with console.status(f"Embedding {len(train) + len(test):,} images"), tuned_process(device, precision):
        bank, queries = (
            extract_features(encoder, index, settings.loader, device, precision == "bf16") for index in (train, test)
        )
    if not (bank.isfinite().all() and queries.isfinite().all()):
        raise UserError(f"{settings.encoder} gives features that are not finite, so it has no accuracy.")
    if settings.protocol == "knn":
        accuracy = knn_accuracy(bank, train_labels, queries, test_labels, settings.k, settings.temperature)
        accuracy["k"] = min(settings.k, len(train))
    else:
        logits, choice = linear_probe(
            bank, train_labels, len(train.classes), queries, top_k, settings.epochs, settings.seed
        )
        accuracy = {f"top{k}": top_k(logits.cpu(), test_labels, k) for k in (1, 5)} | choice
    counts = {"train_images": len(train), "test_images": len(test), "classes": len(train.classes)}
    return {"protocol": settings.protocol, **accuracy, **counts}
