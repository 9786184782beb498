"""The encoders that a run with `--val` chooses among: its start, its best step, its last step, and blends.

The workers only embed `--val` with each of them. The command makes the choice from the saved features, so it can
choose again by other labels without any training.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from untaught.core.engine.checkpoint_state import checkpoint_names
from untaught.core.engine.engine import Engine
from untaught.core.formats.run_folder import RunFolder
from untaught.core.training.validation import ValFeatures
from untaught.data_pipeline.storage.files import atomically, local_copy

Weights = Mapping[str, Tensor]

BLEND_SHARES = (0.25, 0.5, 0.75)


class Candidate(NamedTuple):
    """The encoder that lies `share` of the way from the run's start to its encoder at `step`."""

    step: int
    share: float = 1.0  # 0 is the start itself.


def blend(start: Tensor, trained: Tensor, share: float) -> Tensor:
    """One tensor of a blend, as in WiSE-FT (Wortsman et al., 2022). A tensor that training left alone stays exact.

    BatchNorm's running means and variances are blended like the weights, which keeps the variances positive. Counters
    and indices have no values in between, and are the trained ones.
    """
    if share == 1 or not trained.is_floating_point():
        return trained
    return start.lerp(trained, share)


def save_candidates(folder: RunFolder, measured: Mapping[Candidate, ValFeatures]) -> None:
    """Writes the features of --val under each candidate, whole or not at all."""
    tensors: dict[str, Tensor] = {}
    for (step, share), (_, features, positions) in measured.items():
        tensors |= {f"{step}/{share}/features": features, f"{step}/{share}/positions": positions}
    with atomically(folder.val_candidates) as partial:
        save_file(tensors, partial)


def load_candidates(file: Path) -> dict[Candidate, ValFeatures]:
    """Reads what `save_candidates` wrote."""
    with local_copy(file) as local:
        tensors = load_file(local)
    measured = {}
    for prefix in sorted({name.rpartition("/")[0] for name in tensors}):
        step, share = prefix.split("/")
        features = ValFeatures(int(step), tensors[f"{prefix}/features"], tensors[f"{prefix}/positions"])
        measured[Candidate(int(step), float(share))] = features
    return measured


@contextmanager
def wearing_blend(engine: Engine, start: Weights, trained: Weights | None, share: float) -> Iterator[None]:
    """Within it, the model's encoder has the weights of a blend. None for `trained` is its present weights.

    Each worker overwrites the part that it holds and puts it back afterwards, so nothing is gathered and no bit of
    the run's state changes. It is a collective.
    """
    in_method = checkpoint_names(engine.method)
    tensors = engine.method.encoder().state_dict(keep_vars=True)
    keys = {tensor: key for key, tensor in tensors.items() if tensor in in_method}  # A tied weight comes once.
    originals = []
    with engine.sharding.editing([]):  # This drops the copies that ZeRO-3 has fetched ahead.
        for tensor, key in keys.items():
            held, from_start = _held_part(engine, tensor, start[key])
            present = held.to("cpu", copy=True)
            originals.append((held, present))
            from_trained = present if trained is None else _held_part(engine, tensor, trained[key])[1]
            held.copy_(blend(from_start, from_trained, share))
    yield
    with engine.sharding.editing([]):
        for held, present in originals:
            held.copy_(present)


def _held_part(engine: Engine, tensor: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
    """The memory in which this worker holds its part of a model's `tensor`, and the same part of `whole`."""
    if not isinstance(tensor, nn.Parameter) or engine.sharding.local(tensor) is tensor:
        return tensor.data, whole
    offset, held = engine.sharding.own_share(tensor) or (0, torch.empty(0))
    return held.data, whole.flatten()[offset : offset + len(held)]
