"""What a person sees while a verb works."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console

from untaught.core.assembly.config import RunConfig
from untaught.core.backbones.architectures import passed_instance
from untaught.core.contract.registry import load_method
from untaught.core.formats.run_folder import MetricsTail, RunFolder
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.discovery import Sources, listed, open_index
from untaught.data_pipeline.sources.listing import Advance
from untaught.data_pipeline.sources.splits import Split
from untaught.data_pipeline.storage.files import repeating
from untaught.data_pipeline.storage.remote import is_remote
from untaught.launch.base.progress_bars import in_notebook, new_bar

_REDRAW_SECONDS = 0.25
_SLOW_SECONDS = 2  # between lines in a log, and between reads from a remote store


def new_console(quiet: bool = False) -> Console:
    """A console that prints paths and names as plain text.

    It writes to standard error, so that standard output holds results alone. A notebook would paint that red, and
    has its results as values, so there it writes to standard output.
    """
    notebook = in_notebook()
    return Console(
        stderr=not notebook,
        # In a notebook, Rich would otherwise make a separate output of every line.
        force_jupyter=False,
        force_terminal=False if notebook else None,
        quiet=quiet,
        markup=False,
        highlight=False,
        emoji=False,
        soft_wrap=True,
    )


@contextmanager
def counting(console: Console, title: str, total: int | None = None) -> Iterator[Advance]:
    """Shows a count as a bar, or in a log as a line every few seconds. Work that is quick shows nothing."""
    bar = new_bar(console, title, total, transient=True)
    done = 0
    shown: int | None = None

    def advance(count: int) -> None:
        nonlocal done
        done += count

    def show() -> None:
        nonlocal shown
        count = done
        if bar:
            bar.update(count)
        elif count > (shown or 0):
            of_total = f"/{total:,}" if total else ""
            console.print(f"{title} {count:,}{of_total}")
        shown = count

    try:
        with repeating(show, _REDRAW_SECONDS if bar else _SLOW_SECONDS):
            yield advance
    finally:
        if bar and shown is not None:
            bar.update(done)
            bar.close()


def find_images(
    data: Sources, console: Console, with_labels: bool = True, split: Split = "all", cut: bool = True
) -> Index:
    """Indexes `data` with a visible count, and prints what was chosen or left out on the way."""
    with counting(console, "Indexing") as advance:
        index = open_index(data, advance, with_labels, split, cut)
    for note in index.notes:
        console.print(note)
    return index


def describe_run(config: RunConfig, index: Index, epoch_size: int, items: int) -> str:
    """The lines that open a run. An epoch has `epoch_size` examples, each of `items` items of the data set."""
    lines = [
        f"data      {_describe_data(config, index)}",
        f"model     {_describe_model(config)}",
        f"training  {_describe_training(config, index, epoch_size, items)}",
    ]
    if config.time and not config.length_is_open:
        lines.append(f"time      that length was chosen earlier, for {config.time}")
    if config.domain != "photo":
        lines.append(f"views     {_describe_domain(config)}")
    return "\n".join(lines)


def describe_chosen_length(config: RunConfig, epoch_size: int) -> str:
    """The line that follows the opening ones, once the workers have fitted the run to its time."""
    return f"time      {_describe_length(config, epoch_size)} fit into {config.time}"


def _describe_length(config: RunConfig, epoch_size: int) -> str:
    if config.length_is_open:
        return f"{config.time} in steps"
    steps = config.clock(epoch_size).total
    return f"{steps:,} steps ({steps * config.batch_size / epoch_size:.4g} epochs)"


def _describe_data(config: RunConfig, index: Index) -> str:
    sources = ", ".join(listed(config.data))
    if index.holds_vectors:
        text = f"{len(index):,} vectors of {config.channels} from {sources}"
    else:
        text = f"{len(index):,} images from {sources}, at {config.image_size} px"
        if config.channels != 3:
            text += f", {config.channels}-channel"
        levels = config.normalisation
        if levels.black and levels.white:
            text += f", with levels from {min(levels.black):g} to {max(levels.white):g}"
    if index.other_files:
        text += f"; {index.other_files:,} other files passed over"
    return text


def _describe_domain(config: RunConfig) -> str:
    """Says what the views really do, since the method and the user's own settings may have overruled the domain."""

    def any_view(*keys: str) -> bool:
        return any(view["count"] and view[key] for view in config.views.values() for key in keys)

    operations = {
        "quarter turns": any_view("quarter_turns"),
        "flips": any_view("flip", "vertical_flip"),
        "stain jitter": any_view("stain"),
        "gamma": any_view("gamma"),
        "jitter": any_view("jitter"),
        "greyscale": any_view("greyscale", "one_channel"),
    }
    used = [name for name, is_used in operations.items() if is_used]
    return f"for {config.domain} images, with {', '.join(used) or 'no turns, flips or changes of colour'}"


def _describe_model(config: RunConfig) -> str:
    stem = " with a small-image stem" if config.backbone.small_stem else ""
    own_weights = "random weights" if passed_instance(config.backbone.name) is None else "its own weights"
    start = config.origin or config.init or own_weights
    return f"{config.method.name} on {config.backbone.name}{stem}, from {start}"


def _describe_training(config: RunConfig, index: Index, epoch_size: int, items: int) -> str:
    if items > 1:
        unit = f"examples of {items} items"
    elif index.holds_vectors:
        unit = "items"
    else:
        unit = "images"
    peak_rate = config.optimizer.peak_lr(config.batch_size)
    return (
        f"{_describe_length(config, epoch_size)} of {config.batch_size} {unit}; "
        f"{config.optimizer.name}, peak rate {peak_rate:.3g}"
    )


def describe_fast(config: RunConfig, shortcuts: list[str]) -> str:
    """The line on `--fast`. `shortcuts` names those of its schedules that apply to the method."""
    fast = config.fast
    assert fast is not None
    parts = []
    for name in shortcuts:
        shares = ", ".join(f"{share:.0%}" for share in getattr(fast, name))
        parts.append(f"{name} {shares}")
        if name == "sizes" and fast.draws > 1:
            parts[-1] += f", with up to {fast.draws} times as many small views"
    if not shortcuts:
        parts.append("no views to shrink or tokens to drop")
    recipe = load_method(config.method.name).recipe.fast
    optimizer = recipe.get("optimizer", {}).get("name", config.optimizer.name)
    if config.init:
        parts.append("pretrained weights keep their own recipe")
    elif not recipe:
        parts.append(f"{config.method.name} keeps its own recipe, since no faster one is known")
    elif optimizer != config.optimizer.name:
        parts.append(f"the optimizer stays {config.optimizer.name}, where a new run left to itself takes {optimizer}")
    return f"fast      {'; '.join(parts)}"


@contextmanager
def showing_progress(
    console: Console,
    folder: RunFolder,
    first: int,
    total: int | None,
    learn_total: Callable[[], int],
    batch_size: int,
    before: Callable[[], None],
    after: Callable[[], None],
) -> Iterator[None]:
    """Follows `metrics.jsonl` from step `first` to `total`: as a bar, or in a log as a line for each record.

    It calls `before` and `after` around each batch of new records, so that their own lines come in the right order.
    Without a `total`, it calls `learn_total` at the first record, and only then shows the bar.
    """
    bar = None if total is None else new_bar(console, "", total, transient=False)
    tail = MetricsTail(folder, after_step=first)

    def show() -> None:
        nonlocal bar, total
        records = tail.read()
        before()
        for record in records:
            if total is None:
                total = learn_total()
                bar = new_bar(console, "", total, transient=False)
            if record.get("warning"):
                _warn(console, record["warning"])
            step = record["step"]
            status = _status(record, images_left=(total - step) * batch_size)
            if not bar:
                console.print(f"step {step}/{total}  {status}")
            elif record is records[-1]:
                bar.update(step, status)
        after()

    if bar:
        bar.update(first, "starting")
    try:
        with repeating(show, _SLOW_SECONDS if is_remote(folder.path) else _REDRAW_SECONDS):
            yield
    finally:
        try:
            show()
        finally:
            if bar:
                bar.close()


def _warn(console: Console, warning: str) -> None:
    """A warning shows even in a quiet run. Otherwise it goes through the console that draws the bar, above it."""
    audible = new_console() if console.quiet else console
    audible.print(f"warning: {warning}")


def _describe_score(record: dict[str, Any], key: str, template: str) -> str:
    text = template.format(record[key])
    start = record.get(f"{key}_start")
    return text if start is None else f"{text} (start {template.format(start)})"


def _status(record: dict[str, Any], images_left: int) -> str:
    loss = "not finite" if record["loss"] is None else f"{record['loss']:.4f}"
    speed = record["images_per_s"]
    decimals = 0 if speed >= 10 else 1
    time_left = timedelta(seconds=round(images_left / speed))

    parts = [f"loss {loss}"]
    if "val_top1" in record:
        parts.append(f"val kNN {_describe_score(record, 'val_top1', '{:.1f}%')}")
    if "val_mae" in record:
        parts.append(f"val kNN MAE {_describe_score(record, 'val_mae', '{:.3g}')}")
    parts.append(f"{speed:,.{decimals}f} images/s")
    if "share_of_peak" in record:
        parts.append(f"{record['share_of_peak']:.0%} of peak FLOP/s")
    parts.append(f"{time_left} left")
    if record.get("skipped"):
        parts.append(f"{record['skipped']:.0f} steps skipped for non-finite gradients")
    if record.get("bad_files"):
        parts.append(f"{record['bad_files']:.0f} bad files")
    return "  ".join(parts)
