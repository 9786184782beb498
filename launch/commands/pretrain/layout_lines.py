"""What a run says of its layout: what is in use, what has failed, and what would be faster."""

import json
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console

from untaught.core.assembly.config import RunConfig
from untaught.core.formats.run_folder import RunFolder
from untaught.core.planning.auto_layout import FEWEST_NORM_BATCH, usual_norm_batch
from untaught.core.records.layout_in_use import InUse
from untaught.data_pipeline.base.accelerated import COMPILING, DECODING
from untaught.launch.base.display import new_console

# Every other accelerated path is a fused kernel.
_PATH_NAMES = {COMPILING: "Compiling", DECODING: "Decoding on the GPU"}


class LayoutLines:
    """Follows the layout that the workers record during one start, and prints each line about it once.

    The workers may depart from the plan, for instance when a kernel fails its check or a micro-batch does not fit.
    """

    def __init__(self, console: Console, folder: RunFolder, asked: RunConfig, planned: RunConfig) -> None:
        self._console = console
        self._folder = folder
        self._asked = asked
        self._planned = planned
        self._printed: set[str] = set()

    def announce(self) -> None:
        """Prints what is known before the workers start. Only a CPU that compiles nothing is sure to run as planned."""
        planned = self._planned
        if planned.compile:
            self._console.print("Compiling the backbone, which takes a minute or two.")
        elif planned.device == "cpu":
            layout = planned.layout().but(kernels=[], gpu_decoding=False)
            self._describe(InUse(layout=layout, norm_batch=planned.norm_batch, card=None, faults={}))

    def poll(self) -> None:
        """Prints whatever is new in the workers' record."""
        in_use = InUse.read(self._folder)
        if in_use:
            self._describe(in_use)
        self._describe_frozen_cache()

    def _describe_frozen_cache(self) -> None:
        file = self._folder.frozen_summary
        with suppress(FileNotFoundError):  # Few methods have one, and a finished run removes it.
            cache = json.loads(file.read_bytes())
            self._print_once(
                f"frozen    {cache['draws']} fixed views of {cache['images']:,} images, whose outputs are computed "
                f"before the first step and cached in {cache['bytes'] / 1e9:.2f} GB",
                self._console,
            )

    def _describe(self, in_use: InUse) -> None:
        for warning in _warnings(in_use, self._asked):
            self._print_once(warning, new_console())  # even in a quiet run
        self._print_once(describe_layout(in_use, self._planned), self._console)
        for advice in _advice(in_use):
            self._print_once(advice, self._console)

    def _print_once(self, line: str, console: Console) -> None:
        if line not in self._printed:
            self._printed.add(line)
            console.print(line)


def describe_layout(in_use: InUse, config: RunConfig) -> str:
    """One line, such as `layout    2 × cpu, ZeRO-0, micro-batch 8, fp32, torch loader`."""
    layout = in_use.layout
    through_ray = f" through Ray at {layout.address}" if layout.address else ""
    parts = [f"{layout.workers} × {in_use.card or layout.device}{through_ray}"]
    if layout.zero:
        parts.append(f"DeepSpeed ZeRO-{layout.zero}")
    elif layout.distributed:
        parts.append("ZeRO-0")
    parts.append(f"micro-batch {layout.micro_batch}")
    if layout.activation_checkpointing:
        parts.append("checkpointed activations")
    if in_use.norm_batch:
        parts.append(f"BatchNorm over {in_use.norm_batch}")
    parts.append(config.precision)
    if layout.compile:
        parts.append("compiled")
    parts.append(f"{config.loader} loader")
    if layout.device == "cuda":
        parts.append(f"decoding on the {'GPU' if layout.gpu_decoding else 'CPU'}")
        parts.append(f"fused kernels: {', '.join(layout.kernels) or 'none'}")
    return "layout    " + ", ".join(parts)


def describe_idle_gpus(idle: int, config: RunConfig) -> str:
    """Advises using them too, with the same number of images for each worker."""
    all_gpus = config.workers + idle
    batch_size = config.batch_size // config.workers * all_gpus
    stand = "stands" if idle == 1 else "stand"
    return (
        f"advice    {idle} of {all_gpus} GPUs {stand} idle. Use --workers {all_gpus}, "
        f"and for a new run --batch-size {batch_size} with it."
    )


def _warnings(in_use: InUse, asked: RunConfig) -> Iterator[str]:
    for name, cause in in_use.faults.items():
        path = _PATH_NAMES.get(name, f"The fused kernel `{name}`")
        yield f"warning: {path} failed, so the plain form runs: {cause}."
    if asked.micro_batch and asked.micro_batch != in_use.layout.micro_batch:
        yield f"warning: --micro-batch {asked.micro_batch} does not fit. A smaller one gives the same result."
    if in_use.norm_batch and not asked.norm_batch:
        yield from _narrow_batch_norm(in_use.norm_batch, asked)


def _narrow_batch_norm(span: int, asked: RunConfig) -> Iterator[str]:
    """Warns if BatchNorm's statistics span fewer images than the user would expect."""
    usual = usual_norm_batch(asked.batch_size)
    if asked.micro_batch:  # a user who chose it expects a narrower span, within reason
        expected = min(usual, FEWEST_NORM_BATCH)
        cause = "--micro-batch allows no more"
    else:
        expected = usual
        cause = "memory holds no more"
    if span < expected:
        yield f"warning: BatchNorm spans {span} images, and not {usual}, because {cause}. That changes the result."


def _advice(in_use: InUse) -> Iterator[str]:
    layout = in_use.layout
    span = in_use.norm_batch
    if layout.device != "cuda" or not span or not layout.micro_batch:
        return
    groups_cross_workers = layout.micro_batch % span != 0
    if groups_cross_workers:
        yield (
            "advice    BatchNorm spans several GPUs, which then wait for each other in every layer. A new run with "
            f"--batch-size {span * layout.workers} or --set norm_batch={layout.micro_batch} needs no such exchange."
        )
