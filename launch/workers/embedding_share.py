"""One worker's share of `embed` and `evaluate`: the files that it writes, and how the launcher reads them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor

from untaught.core.assembly.config import Layout
from untaught.core.assembly.encoder import load_encoder
from untaught.core.base.world import World
from untaught.core.evaluation.features import stream_outputs
from untaught.core.formats.run_folder import RunFolder
from untaught.core.hardware.machine import tuned_process
from untaught.core.self_checks.accelerated_paths import FOR_INFERENCE, check_accelerated_paths
from untaught.data_pipeline.base.accelerated import accelerated
from untaught.data_pipeline.index.files import load_index
from untaught.data_pipeline.storage.files import atomically, write_text
from untaught.launch.workers.assignment import EmbeddingJob

_FEATURES_TYPE = pa.list_(pa.float32())
_SCHEMA = pa.schema({"position": pa.int64(), "features": _FEATURES_TYPE})


@dataclass(frozen=True)
class ShareProblems:
    """What went wrong in a share without stopping it."""

    bad_files: dict[int, str]  # Why each unreadable image is so, by its position in the index.
    faults: dict[str, str]  # Why each accelerated path that was switched off is so, by its name.


def embed_share(job: EmbeddingJob, layout: Layout, folder: RunFolder, world: World) -> None:
    """Embeds this worker's consecutive range of the folder's index."""
    with folder.index.open("rb") as file:
        index = load_index(file)
    positions = torch.arange(len(index)).tensor_split(world.size)[world.rank]

    encoder = load_encoder(job.encoder, method=job.method, backbone=job.backbone)
    encoder.view = encoder.view.but(size=job.image_size)
    encoder.normalisation = job.normalisation

    paths = () if index.holds_vectors else FOR_INFERENCE
    check_accelerated_paths(world.device, Layout(gpu_decoding=layout.gpu_decoding), job.loader, paths)

    bad_files: dict[int, str] = {}
    with (
        atomically(_features_file(folder, world.rank)) as partial,
        pa.ipc.new_stream(str(partial), _SCHEMA) as writer,
        tuned_process(world.device, job.precision),
    ):
        batches = stream_outputs(
            encoder, index, positions, job.loader, world.device, job.precision, bad_files.__setitem__, job.sketches
        )
        for batch_positions, features in batches:
            columns = [batch_positions.numpy(), as_lists(features).cast(_FEATURES_TYPE)]
            writer.write_batch(pa.record_batch(columns, _SCHEMA))
    problems = {"bad_files": bad_files, "faults": accelerated.faults}
    write_text(_problems_file(folder, world.rank), json.dumps(problems))


def read_share(folder: RunFolder, rank: int) -> Iterator[tuple[Tensor, Tensor]]:
    """That worker's batches: their positions in the index [B], and their features [B, D]."""
    with _features_file(folder, rank).open("rb") as file:
        for batch in pa.ipc.open_stream(file):
            positions = torch.tensor(batch["position"].to_numpy())
            values = torch.tensor(batch["features"].flatten().to_numpy())
            yield positions, values.view(len(positions), -1)


def read_share_problems(folder: RunFolder, rank: int) -> ShareProblems:
    """What that worker left out or worked around."""
    problems = json.loads(_problems_file(folder, rank).read_bytes())
    bad_files = {int(position): reason for position, reason in problems["bad_files"].items()}
    return ShareProblems(bad_files, problems["faults"])


def as_lists(features: Tensor) -> pa.Array:
    """Features [B, D] as an Arrow column of B lists."""
    return pa.FixedSizeListArray.from_arrays(features.flatten().numpy(), features.shape[1])


def _features_file(folder: RunFolder, rank: int) -> Path:
    return folder.path / f"{rank}.arrow"


def _problems_file(folder: RunFolder, rank: int) -> Path:
    return folder.path / f"{rank}.json"
