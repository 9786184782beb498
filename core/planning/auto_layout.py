"""Fits a run to its hardware: device, precision, ZeRO stage, micro-batch and BatchNorm's span.

It lists every layout that the user's settings allow, ranks them, and takes the best that is estimated to fit.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from untaught.core.assembly.config import RunConfig, seconds
from untaught.core.hardware.machine import Hardware
from untaught.core.planning.dry_run import DryRunResult
from untaught.core.planning.memory_estimate import available_memory, needed_memory, pixel_memory, usable_memory
from untaught.core.planning.sharding_costs import state_memory
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.settings import Settings

USUAL_NORM_BATCH = 256
FEWEST_NORM_BATCH = 32  # unless the batch is smaller, or the user asks for less
_AMPLE_NORM_BATCH = 64  # Activations are checkpointed to reach this span or the usual one, but none between them.
_EFFICIENT_MICRO_BATCH = 32  # Below this, a higher ZeRO stage is worth its traffic.
_TINY_MICRO_BATCH = 8  # Below this, activation checkpointing is worth its second forward pass.
_LONG_RUN = 1000  # steps, which repay a minute or two of compiling
_LONG_TIME = 1200  # seconds, which do so too
_WORTH_A_TRIAL = 1.25  # times a GPU's usable memory, since the estimate may be too high by that much
_MOST_LOADER_THREADS = 16  # unless the user asks for more
_GIB = 2**30


class Fit(Settings):
    """One way to fit a step into a GPU, for a worker to try."""

    micro_batch: int
    activation_checkpointing: bool
    norm_batch: int | None
    needed: int  # bytes, estimated
    held: int  # of those bytes, the ones that a trial step does not allocate itself: state and waiting pixels

    def applied_to(self, config: RunConfig) -> RunConfig:
        """The config with this micro-batch, span of BatchNorm and choice of checkpointing."""
        return config.but(**self.model_dump(exclude={"needed", "held"}))


class Fitted(NamedTuple):
    """The result of `fit_to_hardware`."""

    config: RunConfig  # the best layout that is estimated to fit, or else the leanest
    fits: bool
    to_try: list[Fit]  # at that ZeRO stage, the best first and each leaner than the last; empty if none has a chance


class _Candidate(NamedTuple):
    config: RunConfig
    needed: int  # bytes, estimated


def worker_counts(config: RunConfig) -> list[int]:
    """The counts from `workers` to `most_workers` that keep the global batch and `norm_batch`. Raises if none does."""
    fewest = config.workers
    most = config.most_workers or fewest
    if most < fewest:
        raise UserError(f"--workers {fewest}:{most}: give the fewest first.")
    counts = []
    for workers in range(fewest, min(most, config.batch_size) + 1):
        with suppress(UserError):
            _check_division(config.but(workers=workers))
            counts.append(workers)
    if not counts:
        _check_division(config)  # This raises, with the reason for the fewest workers.
    return counts


def _check_division(config: RunConfig) -> None:
    """Raises unless the batch divides into workers, micro-batches and BatchNorm's groups. No hardware matters here."""
    batch_size = config.batch_size
    workers = config.workers
    micro_batch = config.micro_batch
    if batch_size % workers:
        below = batch_size - batch_size % workers
        above = below + workers
        nearby = f"{below} or {above}" if below else str(above)
        raise UserError(f"--batch-size {batch_size} does not divide among {workers} workers; use {nearby}.")
    per_worker = batch_size // workers
    if micro_batch and per_worker % micro_batch:
        raise UserError(
            f"--micro-batch {micro_batch} does not divide each worker's {per_worker} images; "
            f"use one of {_listed(_divisors(per_worker))}."
        )
    if config.norm_batch and batch_size % config.norm_batch:
        raise UserError(f"norm_batch={config.norm_batch} must divide the batch of {batch_size}.")
    if config.norm_batch and micro_batch and (workers * micro_batch) % config.norm_batch:
        raise UserError(
            f"This run's BatchNorm spans norm_batch={config.norm_batch} images, so workers × micro-batch must be "
            f"a multiple of that; use --micro-batch {_listed(_micro_batches(config))}."
        )


def fit_to_hardware(config: RunConfig, dry_run: DryRunResult, hardware: Hardware, failed: float = math.inf) -> Fitted:
    """Settles every setting of the layout that the user has left open.

    `failed` is the estimated need of a layout that has run out of memory. Only leaner ones are then considered.
    """
    asked = _choose_processors(config, hardware)
    if asked.offload_optimizer and asked.zero == 0:
        raise UserError("offload_optimizer needs --zero 1 or higher.")
    layouts = sorted(_layouts(asked, dry_run), key=lambda layout: _merit(layout, asked), reverse=True)
    candidates = [_Candidate(layout, needed_memory(layout, dry_run)) for layout in layouts]
    not_failed = [candidate for candidate in candidates if candidate.needed < failed]

    usable = usable_memory(asked, hardware)
    best = _best_that_fits(not_failed, asked.micro_batch, usable) if not_failed else _leanest(candidates)
    worth_trying = _WORTH_A_TRIAL * usable if asked.device == "cuda" else available_memory(asked, hardware)
    same_stage = [candidate for candidate in not_failed if candidate.config.zero == best.config.zero]
    return Fitted(
        config=best.config.but(compile=_compiles(best.config, dry_run)),
        fits=best.needed <= usable,
        to_try=_ever_leaner_fits(same_stage, worth_trying, dry_run),
    )


def _choose_processors(config: RunConfig, hardware: Hardware) -> RunConfig:
    device, precision = hardware.choose(config.device, config.precision, config.workers)
    cores = config.cpus_per_worker or max(hardware.cores // config.workers, 1)
    threads = min(config.loader_threads or _MOST_LOADER_THREADS, cores)
    return config.but(device=device, precision=precision, cpus_per_worker=cores, loader_threads=threads)


def _best_that_fits(ranked: Sequence[_Candidate], asked_micro_batch: int | None, usable: float) -> _Candidate:
    """The first that fits, or else the leanest."""
    # An estimate never overrules the user's micro-batch. Only running out of memory does.
    as_asked = [candidate for candidate in ranked if candidate.config.micro_batch == asked_micro_batch]
    eligible = as_asked or ranked
    for candidate in eligible:
        if candidate.needed <= usable:
            return candidate
    return _leanest(eligible)


def _leanest(candidates: Sequence[_Candidate]) -> _Candidate:
    return min(candidates, key=lambda candidate: candidate.needed)


def _ever_leaner_fits(ranked: Sequence[_Candidate], limit: float, dry_run: DryRunResult) -> list[Fit]:
    """After a trial has failed, only a layout that needs less is worth the next one."""
    fits = []
    for layout, needed in ranked:
        if needed < limit:
            held = state_memory(layout, dry_run) + pixel_memory(layout, dry_run)
            fits.append(Fit(**layout.model_dump(include=set(Fit.model_fields)), needed=needed, held=held))
            limit = needed
    return fits


def _layouts(asked: RunConfig, dry_run: DryRunResult) -> Iterator[RunConfig]:
    """All layouts that keep what the user has fixed, except that a micro-batch may be smaller than theirs."""
    choices = product(_sizes(asked, dry_run), _zero_stages(asked), _checkpointing_choices(asked, dry_run))
    for (micro_batch, norm_batch), zero, checkpointing in choices:
        changes = {
            "micro_batch": micro_batch,
            "norm_batch": norm_batch,
            "zero": zero,
            "activation_checkpointing": checkpointing,
        }
        yield asked.model_copy(update=changes)  # Unlike `but`, this does not validate each of hundreds of copies.


def _zero_stages(asked: RunConfig) -> Sequence[int]:
    if asked.zero is not None:
        return [asked.zero]
    lowest = 1 if asked.offload_optimizer else 0
    if asked.workers == 1:
        return [lowest]  # One worker has no one to share with.
    highest = 2 if asked.compile else 3
    return range(lowest, highest + 1)


def _checkpointing_choices(asked: RunConfig, dry_run: DryRunResult) -> list[bool]:
    if asked.activation_checkpointing is not None:
        return [asked.activation_checkpointing]
    if dry_run.has_blocks and not dry_run.double_backward:
        return [False, True]
    return [False]


def _sizes(asked: RunConfig, dry_run: DryRunResult) -> list[tuple[int, int | None]]:
    """Each possible micro-batch, with the span that BatchNorm would have."""
    if dry_run.has_batch_norm:
        if asked.micro_batch and not asked.norm_batch:
            asked = asked.but(norm_batch=usual_norm_batch(asked.workers * asked.micro_batch))
        if (asked.norm_batch or asked.batch_size) < 2:
            raise UserError("BatchNorm needs at least 2 images at a time. Raise --micro-batch or --batch-size.")
    micro_batches = _micro_batches(asked)
    if asked.micro_batch:
        micro_batches = [size for size in micro_batches if size <= asked.micro_batch]
    if asked.norm_batch or not dry_run.has_batch_norm:
        return [(micro_batch, asked.norm_batch) for micro_batch in micro_batches]

    # The span that the batch alone would give is the same on every layout, so it stands wherever it can.
    usual = usual_norm_batch(asked.batch_size)
    sizes: list[tuple[int, int | None]] = []
    for micro_batch in micro_batches:
        at_once = asked.workers * micro_batch
        if at_once % usual == 0:
            sizes.append((micro_batch, usual))
        elif at_once >= min(FEWEST_NORM_BATCH, usual):
            sizes.append((micro_batch, usual_norm_batch(at_once)))
    return sizes


def _merit(layout: RunConfig, asked: RunConfig) -> tuple[Any, ...]:
    """A key that is larger for a better layout. BatchNorm's span changes the result, so it leads; the rest is speed."""
    micro_batch = layout.examples_per_worker
    norm_batch = layout.norm_batch or 0
    zero = layout.zero or 0
    return (
        norm_batch == usual_norm_batch(layout.batch_size),
        min(norm_batch, _AMPLE_NORM_BATCH),
        micro_batch == asked.micro_batch,
        min(micro_batch, _TINY_MICRO_BATCH),
        not layout.activation_checkpointing,
        min(micro_batch, _EFFICIENT_MICRO_BATCH),
        -zero,
        micro_batch,
    )


def _compiles(config: RunConfig, dry_run: DryRunResult) -> bool:
    """What the user has asked for. By default, a long run on a GPU is compiled if it can be."""
    obstacle = None
    if dry_run.double_backward:
        obstacle = "a method with double_backward"
    elif config.zero == 3:
        obstacle = "ZeRO-3, which swaps weights in and out"
    if config.compile and obstacle:
        raise UserError(f"compile=true does not work with {obstacle}.")
    if config.compile is not None:
        return config.compile
    if obstacle or config.device != "cuda":
        return False
    if config.time:  # Its steps are timed on the layout that is chosen here, and must resume on the same.
        return seconds(config.time) >= _LONG_TIME
    return config.clock(dry_run.epoch_size).total >= _LONG_RUN


def why_nothing_fits(leanest: RunConfig, dry_run: DryRunResult, hardware: Hardware, started: bool) -> str:
    """The message for a run that fits no layout, with its ways on.

    `started` says that the run has a checkpoint, and so keeps its settings.
    """
    available = available_memory(leanest, hardware)
    needed = needed_memory(leanest, dry_run)
    # A layout may have failed in practice although its estimate fits.
    need = f"about {needed / _GIB:.1f}" if needed > available else f"more than {available / _GIB:.1f}"
    tried = f"micro-batch {leanest.micro_batch}"
    if leanest.activation_checkpointing:
        tried += " and checkpointed activations"

    if leanest.device == "cuda":
        layouts = ["more GPUs with --workers", "a GPU that nothing else uses"]
        if not leanest.offload_optimizer and state_memory(leanest, dry_run) > available / 4:
            layouts.append("--set offload_optimizer=true")
    else:
        layouts = ["a machine with more memory"]
    settings = ["a smaller --image-size, backbone or --batch-size"]
    if leanest.norm_batch:
        settings.append(f"--set norm_batch below {leanest.norm_batch}, at some cost in accuracy")
    new_run = "a new run with --from and" if started else "a new run with"
    return (
        f"This run does not fit in the {available / _GIB:.1f} GiB that a worker has free. "
        f"Even with {tried}, it needs {need} GiB.\n"
        f"For the same result, use {', or '.join(layouts)}.\n"
        f"Otherwise start {new_run} {', or '.join(settings)}."
    )


def usual_norm_batch(at_once: int) -> int:
    """The span of BatchNorm where the workers together hold `at_once` images. It divides that number.

    It is the largest divisor from `FEWEST_NORM_BATCH` to `USUAL_NORM_BATCH`, or failing that the next above.
    """
    large_enough = [size for size in _divisors(at_once) if size >= min(FEWEST_NORM_BATCH, at_once)]
    return max((size for size in large_enough if size <= USUAL_NORM_BATCH), default=large_enough[0])


def _micro_batches(config: RunConfig) -> list[int]:
    """The sizes that divide a worker's examples, and with which the workers together fill BatchNorm's groups."""
    norm_batch = config.norm_batch or 1
    sizes = _divisors(config.batch_size // config.workers)
    return [size for size in sizes if (config.workers * size) % norm_batch == 0]


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
