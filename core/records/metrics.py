"""Writes `metrics.jsonl` without making the host wait for the step that it has just queued."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from untaught.core.base.clock import Clock
from untaught.core.base.world import World
from untaught.core.hardware.machine import peak_memory
from untaught.core.hardware.peak_flops import peak_flops
from untaught.data_pipeline.storage.files import naming_write_errors
from untaught.data_pipeline.storage.json_lines import format_json_lines

# The names that the engine and its monitors write into a record, and `pretrain` into its result.
_RESERVED = {
    "step", "epoch", "time", "lr", "loss", "loss_scale", "grad_norm", "images_per_s", "data_wait", "memory_gb",
    "tflops", "share_of_peak", "skipped", "skipped_streak", "bad_files", "run", "encoder", "profile",
    "warning", "collapsed", "spread", "rankme", "embedding_spread", "embedding_rankme", "assignment_entropy",
    "batch_entropy", "val", "val_vote_share",
}  # fmt: skip
_RESERVED |= {
    f"val_{score}{suffix}" for score in ("top1", "mae", "r2", "spearman") for suffix in ("", "_low", "_high", "_start")
}


def prefix_reserved_names(metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A method's metrics, with `method_` before any name that would replace one of the run's own."""
    return {f"method_{name}" if name in _RESERVED else name: value for name, value in metrics.items()}


class _Progress(NamedTuple):
    """Where the run stood at a record. Rates are taken between two of these."""

    step: int
    seconds: float
    seconds_waited: float  # for data


class _PendingRecord(NamedTuple):
    """A record whose metrics may still be on their way from the GPU."""

    known: dict[str, Any]  # the fields that the host had at once
    names: list[str]
    values: Tensor  # [len(names)] on the host, and valid once `copied` has happened
    copied: torch.cuda.Event | None


class MetricsLog:
    """Averages each logged step's metrics over the workers, and appends them to the file as one record."""

    def __init__(
        self,
        file: Path | None,
        world: World,
        first_step: int,
        items_per_example: int,
        observe: Callable[[dict[str, Any]], None],
        precision: str,
    ) -> None:
        """`file` is None on all workers but one. There, `observe` may add to each record before it is written."""
        self._file = file
        self._world = world
        self._items_per_example = items_per_example
        self._observe = observe
        self._peak_flops = None
        if world.device.type == "cuda":
            self._peak_flops = peak_flops(torch.cuda.get_device_name(world.device), precision)
        self._progress = _Progress(first_step, time.perf_counter(), seconds_waited=0.0)
        self._pending: _PendingRecord | None = None
        self.last: dict[str, Any] = {}  # the newest finished record

    def record(
        self, clock: Clock, lr: float, seconds_waited: float, metrics: dict[str, Tensor], step_flops: float | None
    ) -> None:
        """Logs the step that `clock` has just passed. It is a collective.

        On a GPU the record is finished only by the next `record` or `flush`.
        """
        self.flush()
        before = self._progress
        self._progress = _Progress(clock.index, time.perf_counter(), seconds_waited)
        steps = clock.index - before.step
        seconds = self._progress.seconds - before.seconds
        known = {
            "step": clock.index,
            "epoch": clock.epoch,
            "lr": lr,
            "images_per_s": steps * clock.batch_size * self._items_per_example / seconds,
            "data_wait": (seconds_waited - before.seconds_waited) / seconds,
            "memory_gb": peak_memory(self._world.device) / 1e9,
            "time": time.time(),
        }
        if step_flops:
            flops_per_second = step_flops * steps / seconds
            known["tflops"] = flops_per_second / 1e12
            if self._peak_flops:
                known["share_of_peak"] = flops_per_second / self._peak_flops

        values = self._world.mean(torch.stack([value.float() for value in metrics.values()]))
        on_host = values.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if values.is_cuda else None
        self._pending = _PendingRecord(known, list(metrics), on_host, copied)
        if copied is None:
            self.flush()

    def flush(self) -> None:
        """Finishes and writes the pending record, if there is one. It waits for the GPU to reach that step."""
        pending = self._pending
        if pending is None:
            return
        self._pending = None
        if pending.copied is not None:
            pending.copied.synchronize()
        record = dict(pending.known)
        for name, value in zip(pending.names, pending.values.tolist(), strict=True):
            record[name] = value if math.isfinite(value) else None  # JSON has no NaN.
        self.last = record
        if self._file:
            self._observe(record)
            with naming_write_errors(self._file), self._file.open("a") as stream:
                stream.write(format_json_lines([record]))
