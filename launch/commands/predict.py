"""One `predict` command: a fitted model's answer for each image, in memory or in a file."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core.assembly.config import Precision
from untaught.core.assembly.fitted_model import FittedModel, load_model
from untaught.core.formats.output_files import claim_file, writing_result
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.index import valid_text
from untaught.data_pipeline.labels.piece_columns import PieceColumns
from untaught.data_pipeline.sources.tables.spreadsheets import write_csv
from untaught.data_pipeline.storage.files import as_path
from untaught.launch.base.display import find_images, new_console
from untaught.launch.guards.large_images import mention_large_images
from untaught.launch.guards.output_location import keep_out_of_data
from untaught.launch.inference.runner import Inference, Runner
from untaught.launch.launchers.interface import Launcher

if TYPE_CHECKING:
    import pandas as pd

_RECORDS_AT_ONCE = 2**15  # They are written together, and in Parquet make a row group.
_BAD_FILES_NAMED = 20


class Prediction(Inference):
    """The settings of `predict`. Its `encoder` is the model, or the encoder of a model that is in memory."""

    data: str | list[str]
    map: str | None = None
    precision: Precision = "fp32"  # The answers should not depend on the machine.


def predict_in_memory(
    launcher: Launcher, asked: dict[str, Any], loaded: FittedModel | None, quiet: bool
) -> "pd.DataFrame":
    """A record for each readable image. `loaded` is the model, if the user gave it as an object."""
    if not launcher.restarts:
        raise UserError("Under torchrun or srun, predict cannot return a table to every worker. Give it `out`.")
    predicting = _Predicting(Prediction.parse(asked), launcher, loaded, quiet)
    table = pa.concat_tables(predicting.tables()).to_pandas()
    table.attrs["unreadable"] = predicting.runner.unreadable
    return table


def predict_to_file(
    launcher: Launcher, asked: dict[str, Any], loaded: FittedModel | None, quiet: bool
) -> dict[str, Any]:
    """Writes the answers as they come, so that memory does not grow with them."""
    settings = Prediction.parse(asked)
    file = as_path(str(settings.out))
    write = _WRITERS.get(file.suffix.lower())
    if write is None:
        raise UserError(f"--out {settings.out} must end in .csv or .parquet.")
    predicting = _Predicting(settings, launcher, loaded, quiet)
    index = predicting.index
    keep_out_of_data(file, settings.data, index)
    claim_file(file)
    with writing_result(file) as partial:
        write(partial, predicting)
    runner = predicting.runner
    return {
        "out": str(file),
        "images": len(index) - runner.bad_files,
        "bad_files": runner.bad_files,
        "unreadable": runner.unreadable,
        "other_files": index.other_files,
        **({"maps": [str(file) for file in predicting.maps.files.values()]} if predicting.maps else {}),
    }


class _Predicting:
    """A model and its data. The workers compute the features, and this process applies the head."""

    def __init__(self, settings: Prediction, launcher: Launcher, loaded: FittedModel | None, quiet: bool) -> None:
        self.runner = Runner(settings, launcher, new_console(quiet))
        model = loaded
        if model is None:
            model = load_model(settings.encoder, **settings.code)
            self.runner.encoder = model.encoder  # It need not be loaded twice.
        self.classes = [valid_text(name) for name in model.classes]
        self._weight = model.head.weight.detach().to("cpu", torch.float32)
        self._bias = model.head.bias.detach().to("cpu", torch.float32)
        index = find_images(settings.data, self.runner.console, with_labels=False)
        self.index = index.sample(settings.limit, settings.seed)
        mention_large_images(self.index, self.runner.encoder.image_size)
        self._pieces = PieceColumns(self.index)
        self.maps = None
        if settings.map:
            from untaught.launch.commands.tile_maps import TileMaps  # It imports matplotlib.

            self.maps = TileMaps(as_path(settings.map), settings.data, self.index, self.classes)

    def tables(self) -> Iterator[pa.Table]:
        """The records of the readable images, in the data's order and a few thousand at a time."""
        waiting: list[pa.Table] = []
        count = 0
        for positions, features in self.runner.stream(self.index):
            waiting.append(self._records(positions, features))
            count += len(positions)
            if count >= _RECORDS_AT_ONCE:
                yield pa.concat_tables(waiting)
                waiting = []
                count = 0
        if waiting:
            yield pa.concat_tables(waiting)
        self._say_what_was_left_out()
        if self.maps:
            self.maps.draw()

    def _records(self, positions: Tensor, features: Tensor) -> pa.Table:
        paths = [valid_text(path) for path in self.index.locations(positions)]
        outputs = F.linear(features, self._weight, self._bias)  # [images, classes] or [images, 1]
        if self.classes:
            confidences, answers = outputs.softmax(1).max(1)
            columns = {
                "label": [self.classes[number] for number in answers.tolist()],
                "confidence": confidences.numpy(),
            }
        else:
            answers = outputs[:, 0]
            columns = {"value": answers.numpy()}
        if self.maps:
            self.maps.add(positions, answers)
        return pa.table({"path": paths, **columns, **self._pieces.take(positions)})

    def _say_what_was_left_out(self) -> None:
        unreadable = list(self.runner.unreadable.items())
        if len(unreadable) > 1:  # The runner has named the first.
            for location, reason in unreadable[:_BAD_FILES_NAMED]:
                new_console().print(f"  {valid_text(location)}: {reason}")
        if len(unreadable) > _BAD_FILES_NAMED:
            new_console().print(f"  and {len(unreadable) - _BAD_FILES_NAMED:,} more")
        if self.index.other_files:
            self.runner.console.print(
                f"{self.index.other_files:,} other files are in no format that untaught reads, and were passed over."
            )


def _write_parquet(file: Path, predicting: _Predicting) -> None:
    tables = predicting.tables()
    first = next(tables)  # The runner refuses data without a readable image.
    with pq.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _write_csv(file: Path, predicting: _Predicting) -> None:
    write_csv(
        file, predicting.tables(), is_ascii=predicting.index.has_ascii_names and "".join(predicting.classes).isascii()
    )


_WRITERS: dict[str, Callable[[Path, _Predicting], None]] = {".csv": _write_csv, ".parquet": _write_parquet}
