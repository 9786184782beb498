"""Results are kept in the encoder's run: as records of `evaluations.jsonl`, and in MLflow.

Each record has a name, so that the report and MLflow never mix the scores of two different setups.
"""

import re
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any

from untaught.core.formats.encoder_file import find_encoder, run_of
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.sources.discovery import canonical_sources, listed
from untaught.data_pipeline.storage.json_lines import Record, read_json_lines, write_json_lines
from untaught.launch.base.display import new_console
from untaught.launch.commands.evaluate.settings import Evaluation, Result
from untaught.launch.inference.runner import Runner
from untaught.launch.tracking.client import ask_store

# A score depends on these too. They are part of its setup where they differ from their defaults.
_SETUP_SETTINGS = {"temperature", "epochs", "max_steps", "batch_size", "optimizer", "views", "limit", "seed"}
_SETUP_SETTINGS |= {"label", "group", "task", "shots", "draws", "folds", "domain"}
_MOST_DIFFERENCES_IN_A_NAME = 3
_LONGEST_VALUE_IN_A_NAME = 40


def record(settings: Evaluation, runner: Runner, results: Sequence[Result]) -> None:
    """Adds the results to the encoder's run. If that fails it only says so, since the caller still has the results."""
    folder = run_of(settings.encoder)
    try:
        earlier = read_json_lines(folder.evaluations) if folder else []
        records = [_as_record(settings, runner, result) for result in results]
        for new in records:
            new["name"] = name_evaluation(new, folder.encoder.name if folder else None, earlier)
        if folder:
            write_json_lines(folder.evaluations, earlier + records)
        _send_to_mlflow(settings, folder, records)
    except UserError as error:
        new_console().print(f"The result was not recorded. {error}")


def _as_record(settings: Evaluation, runner: Runner, result: Result) -> dict[str, Any]:
    file = find_encoder(settings.encoder)
    return {
        **result,
        "encoder": file.name if file else settings.encoder,
        "data": settings.data,
        "train": settings.train,
        "test": settings.test,
        "label_fraction": settings.label_fraction,
        "step": runner.encoder.about.get("step", 0),
        "setup": _setup(settings, runner, result),
        "time": time.time(),
    }


def _setup(settings: Evaluation, runner: Runner, result: Result) -> dict[str, Any]:
    """What a score depends on, besides the encoder and the share of the labels."""
    setup: dict[str, Any] = {}
    for key in ("data", "test", "train", "pairs", "rankings"):
        sources = getattr(settings, key)
        if sources:
            setup[key] = " ".join(listed(canonical_sources(sources)))
    setup["image_size"] = settings.image_size or runner.encoder.image_size
    setup |= settings.model_dump(mode="json", include=_SETUP_SETTINGS, exclude_defaults=True)
    setup |= {f"method.{key}": value for key, value in settings.method_settings.items()}
    setup |= {key: result[key] for key in ("k", "train_images", "test_images") if key in result}
    return setup


def _send_to_mlflow(settings: Evaluation, folder: RunFolder | None, records: Sequence[Record]) -> None:
    run_config = folder.read_config() if folder else None
    run_config = run_config or {}
    tracking = settings.tracking or run_config.get("tracking", "mlflow")
    if tracking == "mlflow" and find_spec("mlflow"):
        experiment = run_config.get("experiment", settings.experiment)
        rows = list(map(_with_numbers_only, records))
        ask_store("log_evaluations", run=str(folder.path) if folder else None, experiment=experiment, rows=rows)


def _with_numbers_only(record: Record) -> Record:
    """MLflow's metrics are single numbers. So an interval becomes `NAME_low` and `NAME_high`, and tables stay out."""
    flat = {key: value for key, value in record.items() if key == "setup" or not isinstance(value, list | dict)}
    for key, interval in record.items():
        if key.endswith("_interval") and interval:
            name = key.removesuffix("_interval")
            flat[f"{name}_low"], flat[f"{name}_high"] = interval
    return flat


def name_evaluation(new: Record, main_encoder: str | None, earlier: Sequence[Record]) -> str:
    """The first of a protocol is plain `knn`. A later one with another setup adds what differs, as in `knn_k-5`.

    `main_encoder` is the file name of the run's newest encoder, if the record is about a run.
    """
    name = new["protocol"]
    if new["label_fraction"] < 1:
        name += f"_{100 * new['label_fraction']:g}pct"
    if main_encoder and new["encoder"] != main_encoder:
        name += f"_{PurePath(new['encoder']).stem}"

    setup = new["setup"]
    setups_by_name = {old["name"]: old["setup"] for old in earlier if "name" in old}  # Old releases gave no names.
    if setups_by_name.get(name):
        name = "_".join([name, *_describe_differences(setups_by_name[name], setup)])

    # A name shows only some of the differences, so another setup may have it already.
    unique_name = name
    number = 1
    while setups_by_name.get(unique_name, setup) != setup:
        number += 1
        unique_name = f"{name}_{number}"
    return unique_name


def _describe_differences(first: Mapping[str, Any], setup: Mapping[str, Any]) -> list[str]:
    keys = [key for key in {**first, **setup} if first.get(key) != setup.get(key)]
    # The counts of images mostly follow from the other differences, so they are named only if there is no other.
    keys = [key for key in keys if not key.endswith("_images")] or keys
    return [f"{key}-{_abbreviate(setup.get(key, 'default'))}" for key in keys[:_MOST_DIFFERENCES_IN_A_NAME]]


def _abbreviate(value: Any) -> str:
    """In characters that an MLflow metric's name may have. Of a path, only the last two parts are kept."""
    tail = "/".join(str(value).split("/")[-2:])
    return re.sub(r"[^\w.]+", "-", tail).strip("-")[-_LONGEST_VALUE_IN_A_NAME:]
