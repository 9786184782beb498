"""The outputs of a method's frozen networks for a fixed set of views: computed once, and kept in the run's folder.

The views are numbered by draw and then by image, and a row of the cache holds the outputs for one of them. A chunk is
a file of consecutive rows. One worker computes it, and all workers map it into memory.
"""

import json
import math
import statistics
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from untaught.core.contract.fixed_views import FixedViews
from untaught.core.engine.engine import Engine
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.loading.job import Request
from untaught.data_pipeline.loading.loader import Loader
from untaught.data_pipeline.storage.files import atomically, local_copy, write_text

Outputs = dict[str, Tensor]

CHUNK_ROWS = 512
_INTACT = "_intact"  # `Batch.intact`, which is stored beside the outputs


class Stopped(Exception):
    """A worker was asked to stop while the cache was being filled. All workers raise it together."""


class FrozenCache:
    """Computes chunks when they are first needed, unless an earlier start of the run has left them.

    Attributes:
        items: [images] the index positions of the fixed images.
        stop_requested: Asked after each chunk that is written. If it says so, `fill` raises `Stopped`.
    """

    def __init__(self, engine: Engine, plan: FixedViews, items: Tensor, folder: RunFolder | None) -> None:
        """Without a `folder`, each worker computes every chunk for itself and holds it in memory."""
        self.plan = plan
        self.items = items
        self.stop_requested: Callable[[], bool] = lambda: False
        self._engine = engine
        self._folder = folder
        self._rows = plan.views
        self._chunks: list[Outputs] = []
        self._speeds: list[float] = []  # of each micro-batch so far, in views a second
        self._sorted_items, self._places = items.sort()

    def rows_of(self, items: Tensor, draws: Tensor) -> Tensor:
        """The row of each of these index positions' draws."""
        return draws * self.plan.images + self._places[torch.searchsorted(self._sorted_items, items)]

    def request(self, rows: Tensor) -> Request:
        """What the loader needs to make the views of these rows, which are the same at every call."""
        items = self.items[rows % self.plan.images]
        return Request(items, derive(self._engine.config.seed, "fixed", items, rows // self.plan.images))

    def announce(self, row_bytes: int) -> None:
        """Writes down how large the cache will be."""
        if self._folder and self._engine.world.rank == 0:
            summary = {"images": self.plan.images, "draws": self.plan.draws, "bytes": self._rows * row_bytes}
            write_text(self._folder.frozen_summary, json.dumps(summary))

    def fill(self, loader: Loader, rows: int | None = None) -> None:
        """Makes sure of the first `rows`, or of all. It is a collective."""
        wanted = range(len(self._chunks), math.ceil((rows or self._rows) / CHUNK_ROWS))
        if not wanted:
            return
        if self._folder is None:
            self._chunks += self._compute(loader, [self._rows_in(chunk) for chunk in wanted])
            return

        world = self._engine.world
        missing = world.collect([chunk for chunk in wanted if not self._file(chunk).exists()])[0]
        rounds = [missing[start : start + world.size] for start in range(0, len(missing), world.size)]
        # The network may hold collectives, so in each round all workers compute as many rows. Some repeat others'.
        own_chunks = [chunks[world.rank % len(chunks)] for chunks in rounds]
        lengths = [len(self._rows_in(chunks[0])) for chunks in rounds]
        padded = [self._rows_in(chunk, length) for chunk, length in zip(own_chunks, lengths, strict=True)]
        with closing(self._compute(loader, padded)) as computed:
            for outputs, chunk, chunks in zip(computed, own_chunks, rounds, strict=True):
                if world.rank < len(chunks):
                    self._write(chunk, outputs)
                if any(world.any(self.stop_requested())):  # This also waits until all have written.
                    raise Stopped
        if self._speeds and world.rank == 0:  # The median leaves out the loader's start. `plan` reads it.
            write_text(self._folder.frozen_speed, json.dumps({"views_per_s": statistics.median(self._speeds)}))
        for chunk in wanted:
            with local_copy(self._file(chunk, is_whole=self._file(chunk).exists())) as local:
                self._chunks.append(load_file(local))  # It maps the file, and reads a page when that is used.

    def read(self, rows: Tensor, names: Iterable[str] | None = None) -> Outputs:
        """These rows' outputs, on the host and in their stored number format."""
        places = [divmod(row, CHUNK_ROWS) for row in rows.tolist()]
        return {
            name: torch.stack([self._chunks[chunk][name][offset] for chunk, offset in places])
            for name in names or self._chunks[0]
            if name != _INTACT
        }

    def _write(self, chunk: int, outputs: Outputs) -> None:
        with atomically(self._file(chunk, is_whole=bool(outputs[_INTACT].all()))) as partial:
            save_file({name: x[: len(self._rows_in(chunk))] for name, x in outputs.items()}, partial)

    def _file(self, chunk: int, is_whole: bool = True) -> Path:
        """A chunk with substitutes for unreadable images has another name, so that the next start reads them again."""
        assert self._folder is not None
        return self._folder.frozen / f"{'chunk' if is_whole else 'substituted'}-{chunk:06d}.safetensors"

    def _rows_in(self, chunk: int, length: int | None = None) -> Tensor:
        """With a `length`, they repeat until there are so many."""
        rows = torch.arange(chunk * CHUNK_ROWS, min((chunk + 1) * CHUNK_ROWS, self._rows))
        return rows[torch.arange(length or len(rows)) % len(rows)]

    def _compute(self, loader: Loader, chunks: list[Tensor]) -> Generator[Outputs, None, None]:
        """The outputs for each tensor of rows."""
        micro_batches = [rows.split(self._engine.config.examples_per_worker) for rows in chunks]
        requests = (self.request(rows) for of_chunk in micro_batches for rows in of_chunk)
        with closing(frozen_outputs(self._engine, loader, requests)) as computed:
            for of_chunk in micro_batches:
                parts = []
                for rows in of_chunk:
                    began_at = time.perf_counter()
                    parts.append(next(computed))
                    self._speeds.append(len(rows) / (time.perf_counter() - began_at))
                yield {name: torch.cat([part[name] for part in parts]).contiguous() for name in parts[0]}


def stored_dtype(precision: str) -> torch.dtype:
    """The number format of the cache's floats in a run of this precision."""
    return torch.float32 if precision == "fp32" else torch.bfloat16


def frozen_outputs(engine: Engine, loader: Loader, requests: Iterable[Request]) -> Generator[Outputs, None, None]:
    """`Method.frozen` for each request, as the cache stores it."""
    dtype = stored_dtype(engine.config.precision)
    with closing(loader.load(requests)) as batches:
        for batch in batches:
            outputs = engine.frozen(batch) | {_INTACT: batch.intact}
            yield {name: (x.to(dtype) if x.is_floating_point() else x).cpu() for name, x in outputs.items()}
