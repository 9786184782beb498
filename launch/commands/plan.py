"""The `plan` command: what a run would need on some GPUs, without allocating its model."""

import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt

from untaught.core.assembly.config import RunConfig, seconds
from untaught.core.base.clock import Clock
from untaught.core.contract.fixed_views import FixedViews
from untaught.core.engine.frozen_cache import stored_dtype
from untaught.core.formats.run_folder import MetricsTail, RunFolder
from untaught.core.hardware.machine import Hardware
from untaught.core.planning.auto_layout import fit_to_hardware
from untaught.core.planning.dry_run import DryRunResult
from untaught.core.planning.memory_estimate import activation_memory, disk_space, library_memory, pixel_memory
from untaught.core.planning.sharding_costs import state_memory, traffic
from untaught.core.training.time_estimate import PREPARING_SECONDS, Costs, Pass
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.settings import Settings
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.sources.synthetic import generate_images
from untaught.data_pipeline.storage.cache import size_in_bytes
from untaught.launch.commands.pretrain.supervisor import Pretraining
from untaught.launch.launchers.dispatch import with_launcher
from untaught.launch.settings.overrides import merge
from untaught.launch.settings.resolve import resolve

_GIB = 2**30
_LAYOUT_SHOWN = {"workers", "zero", "batch_size", "micro_batch", "norm_batch", "activation_checkpointing"}

# Without data, the plan is for ImageNet: a few generated images of its usual size, repeated.
_IMAGENET_IMAGES = 1_281_167
_IMAGENET_SIZE = (375, 500)
_IMAGES_TO_PLAN = 16
_IMAGES_TO_MEASURE = 512

_WARMUP_STEPS = 2
_TIMED_STEPS = 4
_BATCHES_OF_DATA = 8  # that the measuring run takes of the data set
# A step after the fixed views is not measured. It is taken to run the frozen network, and to train one as large.
_FROZEN_PASSES_OF_A_FRESH_STEP = 4
_MODEL_SETTINGS = {"method", "backbone", "views", "image_size", "loader", "activation_checkpointing", "init"}
_DEVICE_SETTINGS = {"precision", "device", "kernels", "gpu_decoding"}


class Machines(Settings):
    """The hardware to plan for, which need not be this machine's."""

    gpus: PositiveInt
    gpu_memory: PositiveFloat  # GiB
    images: PositiveInt | None  # the size of the data set, where there is no data to count


def run_planning(asked: dict[str, Any], machines: Machines, measure: bool) -> dict[str, Any]:
    """The layout that a run would get, with its memory, traffic and disk space.

    `measure` adds its time. A run with a `time` is always measured, since its steps follow from the speed.
    """
    measure = measure or bool(asked.get("time") and asked.get("max_steps") is None)
    if machines.images and "data" in asked:
        raise UserError("plan counts the images of DATA. Give DATA or --images, not both.")
    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        index = None
        if "data" not in asked:
            count = _IMAGES_TO_MEASURE if measure else _IMAGES_TO_PLAN
            data = str(generate_images(scratch / "images", count, _IMAGENET_SIZE))
            asked = {**asked, "data": data}
            repeated = torch.arange(machines.images or _IMAGENET_IMAGES) % _IMAGES_TO_PLAN
            index = open_index(data).select(repeated)
        on_gpus = {"workers": machines.gpus, **asked, "device": "cuda"}
        config, index, dry_run = resolve(RunFolder(scratch / "run"), on_gpus, index)
        fitted = fit_to_hardware(config, dry_run, _as_hardware(machines))
        config = fitted.config
        clock = config.clock(dry_run.epoch_size)
        timing = {}
        if measure:
            rate, frozen_rate = _speeds_of_one_worker(config, index, asked, RunFolder(scratch / "trial"))
            costs = _costs(config, dry_run, rate, frozen_rate)
            if config.time and config.length_is_open:
                clock = replace(clock, total=costs.steps_within(seconds(config.time), clock))
                if not clock.total:
                    raise UserError(f"--time {config.time} is too short for one step at this machine's speed.")
            timing = {"images_per_s": rate, "hours": costs.seconds(clock) / 3600 if clock.total else 0}
        return {
            "parameters": dry_run.trainable + dry_run.frozen,
            **config.model_dump(include=_LAYOUT_SHOWN),
            "steps": clock.total,
            "fits": fitted.fits,
            **_sizes_in_gib(config, dry_run, clock),
            **timing,
        }


def _bytes_of_a_fixed_view(config: RunConfig, dry_run: DryRunResult) -> int:
    work = dry_run.frozen_work
    return work.floats * stored_dtype(config.precision).itemsize + work.other_bytes if work else 0


def _fixed_views(config: RunConfig, dry_run: DryRunResult, clock: Clock) -> FixedViews:
    """Those of a run that is as long as this clock's. Without any, all their numbers are 0."""
    plan = None
    if dry_run.frozen_work and clock.total:
        room = size_in_bytes(config.frozen_cache) // _bytes_of_a_fixed_view(config, dry_run)
        plan = dry_run.frozen_work.fixed_views(clock, room)
    return plan or FixedViews(images=0, draws=0, steps=0)


def _costs(config: RunConfig, dry_run: DryRunResult, rate: float, frozen_rate: float | None) -> Costs:
    """From one worker's speeds. Without a `frozen_rate`, the measured steps did any frozen work themselves."""
    step_seconds = config.batch_size / (config.workers * rate)
    if frozen_rate is None:
        return Costs(lambda clock: "any", {"any": step_seconds}, {})
    fixed_views = partial(_fixed_views, config, dry_run)
    view_seconds = 1 / (config.workers * frozen_rate)
    fresh_seconds = step_seconds + _FROZEN_PASSES_OF_A_FRESH_STEP * config.batch_size * view_seconds
    return Costs(
        kind_of_step=lambda clock: "fixed" if clock.index < fixed_views(clock).steps else "fresh",
        step_seconds={"fixed": step_seconds, "fresh": fresh_seconds},
        passes={
            "a fixed view": Pass(view_seconds, lambda start: fixed_views(start).views),
            "preparing an image": Pass(PREPARING_SECONDS, lambda start: fixed_views(start).images),
        },
    )


def _as_hardware(machines: Machines) -> Hardware:
    return Hardware(
        gpus=machines.gpus,
        gpu_memory=round(machines.gpu_memory * _GIB),
        gpu_bf16=True,
        cores=machines.gpus,
        host_memory=0,
        cpu_bf16=False,
    )


def _sizes_in_gib(config: RunConfig, dry_run: DryRunResult, clock: Clock) -> dict[str, float]:
    sizes = {
        "state": state_memory(config, dry_run),
        "activations": activation_memory(config, dry_run),
        "pixels": pixel_memory(config, dry_run),
        "libraries": library_memory(config),
    }
    sizes["memory"] = sum(sizes.values())
    sizes["traffic"] = traffic(config, dry_run)
    cache = _fixed_views(config, dry_run, clock).views * _bytes_of_a_fixed_view(config, dry_run)
    sizes["disk"] = disk_space(config, dry_run) + cache
    return {f"{part}_gib": size / _GIB for part, size in sizes.items()}


def _speeds_of_one_worker(
    config: RunConfig, index: Index, asked: dict[str, Any], folder: RunFolder
) -> tuple[float, float | None]:
    """Really trains on this machine, with up to two of the plan's micro-batches a step.

    Returns the examples a second, and the fixed views a second if that run has cached any.
    """
    items_before_limit = index.whole[0] if index.whole else len(index)
    batch_size = min(config.batch_size // config.workers, 2 * config.examples_per_worker, items_before_limit)
    settings = _measuring_settings(config, asked, batch_size)
    with_launcher(settings, lambda launcher, settings: Pretraining(folder, settings, launcher, True).run())
    records = MetricsTail(folder).read()
    if len(records) < _WARMUP_STEPS + _TIMED_STEPS:  # The method has found nothing to learn.
        raise UserError(f"There are no steps to measure. {records[-1]['warning']}")
    elapsed = records[-1]["time"] - records[_WARMUP_STEPS - 1]["time"]
    frozen_rate = json.loads(folder.frozen_speed.read_bytes())["views_per_s"] if folder.frozen_speed.exists() else None
    return _TIMED_STEPS * batch_size / elapsed, frozen_rate


def _measuring_settings(config: RunConfig, asked: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """A run of a few steps with the plan's model. This machine chooses what the user has left open about devices."""
    model = config.model_dump(include=_MODEL_SETTINGS)
    devices = {key: value for key, value in asked.items() if key in _DEVICE_SETTINGS}
    short_run = {
        "data": config.data,
        "limit": _BATCHES_OF_DATA * batch_size,
        "batch_size": batch_size,
        "max_steps": _WARMUP_STEPS + _TIMED_STEPS,
        "optimizer": config.optimizer.name,
        "compile": config.compile and _runs_on_gpu(asked),
        "tracking": "none",
        "log_every": 1,
    }
    return merge(short_run, model, devices)


def _runs_on_gpu(asked: dict[str, Any]) -> bool:
    device, _ = Hardware.detect().choose(asked.get("device", "auto"), "fp32")
    return device == "cuda"


def format_plan(plan: dict[str, Any]) -> str:
    """What `run_planning` returned, as lines for a terminal."""
    layout = "layout   --workers {workers} --zero {zero} --micro-batch {micro_batch}"
    if plan["activation_checkpointing"]:
        layout += " --set activation_checkpointing=true"
    if plan["norm_batch"]:
        layout += "; BatchNorm over {norm_batch}"
    templates = [
        "model    {parameters:,} parameters; {steps:,} steps of {batch_size:,} images",
        layout,
        "memory   {memory_gib:.1f} GiB a worker: {state_gib:.1f} for the model and optimizer, "
        "{activations_gib:.1f} for activations, {pixels_gib:.1f} for pixels, {libraries_gib:.1f} for CUDA's libraries",
        "traffic  {traffic_gib:.2f} GiB sent by each worker in a step",
        "disk     {disk_gib:.1f} GiB",
    ]
    if "hours" in plan:
        templates.append(
            "time     {hours:,.1f} hours, if every worker keeps up this machine's {images_per_s:,.1f} images/s"
        )
    if not plan["fits"]:
        templates.append("This does not fit. Add GPUs, --set offload_optimizer=true, or use a smaller model or batch.")
    return "\n".join(templates).format(**plan)
