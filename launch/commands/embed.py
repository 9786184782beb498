"""One `embed` command: the features of a data set, in memory or in a file."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from untaught.core.assembly.config import Precision
from untaught.core.formats.output_files import claim_file, writing_result
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.labels.item_table import ItemTable
from untaught.data_pipeline.sources.vectors import names_beside
from untaught.data_pipeline.storage.files import as_path
from untaught.data_pipeline.storage.json_lines import format_json_lines
from untaught.launch.base.display import find_images, new_console
from untaught.launch.guards.large_images import mention_large_images
from untaught.launch.guards.output_location import keep_out_of_data
from untaught.launch.inference.runner import Inference, Runner
from untaught.launch.launchers.interface import Launcher
from untaught.launch.workers.embedding_share import as_lists

if TYPE_CHECKING:
    import pandas as pd

_GROUP_BYTES = 2**25  # of features that are written at once, which in Parquet make a row group


class Embedding(Inference):
    """The settings of `embed`."""

    data: str | list[str]
    precision: Precision = "fp32"  # stored features should not depend on the machine


class _Group(NamedTuple):
    items: pa.Table  # what `ItemTable` says of each image
    features: Tensor  # [images, width]


def embed_in_memory(launcher: Launcher, asked: dict[str, Any], quiet: bool) -> tuple[np.ndarray, "pd.DataFrame"]:
    """The features [images, width] of the readable images, and a table with a row for each."""
    if not launcher.restarts:
        raise UserError("Under torchrun or srun, embed cannot return the features to every worker. Give it `out`.")
    settings = Embedding.parse(asked)
    runner = Runner(settings, launcher, new_console(quiet))
    index = _find(settings, runner)
    positions, features = runner.features(index)
    _mention_other_files(index, runner)
    return features.numpy(), ItemTable(settings.data, index).take(positions).to_pandas()


def embed_to_file(launcher: Launcher, asked: dict[str, Any], quiet: bool) -> dict[str, Any]:
    """Writes the features as they come, so that memory does not grow with the data."""
    settings = Embedding.parse(asked)
    runner = Runner(settings, launcher, new_console(quiet))
    file = as_path(str(settings.out))
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        write = _write_parquet
        outputs = [file]
    elif suffix == ".npy":
        write = _write_npy
        outputs = [file, _paths_file(file)]
    else:
        raise UserError(f"--out {settings.out} must end in .parquet or .npy.")

    index = _find(settings, runner)
    for output in outputs:
        keep_out_of_data(output, settings.data, index)
        claim_file(output)
    images, width = write(file, _in_groups(index, ItemTable(settings.data, index), runner))
    _mention_other_files(index, runner)
    return {
        "out": str(file),
        "images": images,
        "width": width,
        "bad_files": runner.bad_files,
        "other_files": index.other_files,
    }


def _find(settings: Embedding, runner: Runner) -> Index:
    index = find_images(settings.data, runner.console).sample(settings.limit, settings.seed)
    mention_large_images(index, runner.encoder.image_size)
    return index


def _mention_other_files(index: Index, runner: Runner) -> None:
    if index.other_files:
        runner.console.print(
            f"{index.other_files:,} other files are in no format that untaught reads, and were passed over."
        )


def _in_groups(index: Index, items: ItemTable, runner: Runner) -> Iterator[_Group]:
    """Joins the encoder's batches until they are worth a write."""
    positions: list[Tensor] = []
    features: list[Tensor] = []
    size = 0
    for batch_positions, batch_features in runner.stream(index):
        positions.append(batch_positions)
        features.append(batch_features)
        size += batch_features.nbytes
        if size >= _GROUP_BYTES:
            yield _Group(items.take(torch.cat(positions)), torch.cat(features))
            positions = []
            features = []
            size = 0
    if features:
        yield _Group(items.take(torch.cat(positions)), torch.cat(features))


def _write_parquet(file: Path, groups: Iterator[_Group]) -> tuple[int, int]:
    """Returns the number of images and the width of their features."""
    images = 0
    writer = None
    with writing_result(file) as partial:
        for items, features in groups:
            table = items.add_column(1, "embedding", as_lists(features))
            if writer is None:  # the schema needs the width
                writer = pq.ParquetWriter(partial, table.schema, use_dictionary=False)
            writer.write_table(table)
            images += len(items)
        assert writer is not None, "the runner refuses data without a readable image"
        writer.close()
    return images, features.shape[1]


def _write_npy(file: Path, groups: Iterator[_Group]) -> tuple[int, int]:
    """Also writes the other columns beside it. Returns the number of images and the width of their features."""
    images = 0
    with (
        writing_result(file) as partial_array,
        writing_result(_paths_file(file)) as partial_paths,
        partial_array.open("wb") as array_stream,
        partial_paths.open("w") as paths_stream,
    ):
        for items, features in groups:
            width = features.shape[1]
            if images == 0:
                _write_npy_header(array_stream, 0, width)
            array_stream.write(features.numpy().data)
            paths_stream.write(format_json_lines(items.to_pylist()))
            images += len(items)
        # Only now is the number of readable images known. NumPy pads a header so that it can grow in place.
        _write_npy_header(array_stream, images, width)
    return images, width


def _write_npy_header(stream: IO[bytes], images: int, width: int) -> None:
    stream.seek(0)
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (images, width)})


def _paths_file(array_file: Path) -> Path:
    return as_path(names_beside(str(array_file)))
