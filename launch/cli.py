"""The command line. It parses and prints; `verbs.py` does the work."""

import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Annotated, Any

import typer
from typer import Argument, Option

from untaught.launch import verbs
from untaught.launch.errors import EXIT_STATUS, CheckFailed, RunStopped

app = typer.Typer(
    help="Train a vision encoder on unlabelled images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _option(help: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return Option(help=help, rich_help_panel=panel, metavar=metavar, show_default=False)


Data = Annotated[list[str], Argument(help="Folders, manifests or shards, on a disk or at a URL such as s3://.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON value.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no settings or progress.")]
Set = Annotated[list[str] | None, _option("Any setting, as in method.temperature=0.2. Repeatable.", None, "KEY=VALUE")]
Method = Annotated[str | None, _option("See `untaught methods`; simclr by default.", "Training")]
Backbone = Annotated[str | None, _option("Any timm model, convnet_tiny, a plugin or file.py:Class.", "Training")]
Teacher = Annotated[str | None, _option("What `distill` learns from: a timm model or a run.", "Training", "ENCODER")]
Epochs = Annotated[float | None, _option("The run's length in passes over the data.", "Training")]
BatchSize = Annotated[int | None, _option("Images in a step, over all workers.", "Training")]
ImageSize = Annotated[int | None, _option("The side of a view in pixels.", "Training")]
Workers = Annotated[str | None, _option("Processes, each with one GPU if there are any.", "Layout", "N|MIN:MAX")]
Address = Annotated[str | None, _option("A Ray cluster, or `local` for a private one.", "Layout")]
Config = Annotated[str | None, _option("A YAML file of settings, or a recipe's name.", metavar="FILE")]
Limit = Annotated[int | None, _option("Use a seeded subset of this many images.")]


@app.command()
def pretrain(
    data: Data,
    out: Annotated[str, _option("The run's folder.", metavar="RUN")],
    method: Method = None,
    backbone: Backbone = None,
    epochs: Epochs = None,
    max_steps: Annotated[int | None, _option("The run's length in optimizer steps.", "Training")] = None,
    batch_size: BatchSize = None,
    image_size: ImageSize = None,
    precision: Annotated[str | None, _option("bf16 where it is faster.", "Training", "auto|bf16|fp32")] = None,
    seed: Annotated[int | None, _option("Decides weights, order and views.", "Training")] = None,
    init: Annotated[str | None, _option("Start from a timm model, a file or a run.", "Training", "WEIGHTS")] = None,
    teacher: Teacher = None,
    workers: Workers = None,
    zero: Annotated[int | None, _option("DeepSpeed's ZeRO stage, 0 to 3.", "Layout")] = None,
    micro_batch: Annotated[int | None, _option("Images that a worker takes at a time.", "Layout")] = None,
    address: Address = None,
    time_limit: Annotated[str | None, _option("Save and stop after this long, such as 4h.", "Layout")] = None,
    detach: Annotated[bool, Option("--detach", help="Submit it as a Ray job.", rich_help_panel="Layout")] = False,
    from_: Annotated[str | None, Option("--from", help="Start from another run.", metavar="RUN[@STEP]")] = None,
    log_every: Annotated[int | None, _option("Steps between rows of metrics.", "Records")] = None,
    checkpoint_every: Annotated[str | None, _option("Steps, or a time such as 15m.", "Records")] = None,
    experiment: Annotated[str | None, _option("The MLflow experiment.", "Records")] = None,
    limit: Limit = None,
    config: Config = None,
    set: Set = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Train an encoder. Repeat the command to resume.

    Settings left out are chosen from the method, the data and the hardware, and saved in RUN/config.yaml.
    """
    result = verbs.pretrain(**_without_json(locals()))
    if as_json and os.environ.get("RANK", "0") == "0":  # under torchrun or srun, every worker has the result
        print(json.dumps(result))


@app.command()
def evaluate(
    protocol: Annotated[str, Argument(help="knn or linear.")],
    encoder: Annotated[str, Argument(help="A run folder, or the name of a pretrained timm model.")],
    train: Annotated[list[str], _option("Labelled images. Repeatable.", metavar="DATA")],
    test: Annotated[list[str], _option("Labelled images to score on. Repeatable.", metavar="DATA")],
    epochs: Annotated[float | None, _option("Of a probe's training.")] = None,
    k: Annotated[int, Option(help="Neighbours that vote.")] = 20,
    temperature: Annotated[float, Option(help="A vote weighs exp(cosine / temperature).")] = 0.07,
    limit: Limit = None,
    seed: Annotated[int, Option(help="Decides the subset.")] = 0,
    precision: Annotated[str, Option(metavar="auto|bf16|fp32", help="bf16 where it is faster.")] = "auto",
    method: Annotated[str | None, _option("The file.py:Class that builds a custom encoder.")] = None,
    backbone: Annotated[str | None, _option("The file.py:Class that builds a custom backbone.")] = None,
    set: Annotated[list[str] | None, _option("loader=torch or device=cpu.", metavar="KEY=VALUE")] = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Measure an encoder on labelled images."""
    result = verbs.evaluate(**_without_json(locals()))
    line = "{protocol} top-1 {top1:.2f}%, top-5 {top5:.2f}% ({train_images:,} training and {test_images:,} test images)"
    print(json.dumps(result) if as_json else line.format(**result))


@app.command()
def plan(
    data: Annotated[list[str] | None, Argument(help="The images; without them, --images photographs.")] = None,
    gpus: Annotated[int, Option(help="One for each worker.")] = 1,
    gpu_memory: Annotated[float, Option(help="GiB on each.")] = 80,
    images: Annotated[int, Option(help="The size of the data set, without DATA.")] = 1_281_167,
    method: Method = None,
    backbone: Backbone = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    image_size: ImageSize = None,
    config: Config = None,
    set: Set = None,
    measure: Annotated[bool, Option("--measure", help="Time a few steps on this machine, for the hours.")] = False,
    as_json: Json = False,
) -> None:
    """Calculate a run's layout, memory, traffic and disk."""
    result = verbs.plan(**_without_json(locals()))
    from untaught.launch.planning import format_plan

    print(json.dumps(result) if as_json else format_plan(result))


@app.command()
def doctor(
    data: Annotated[list[str] | None, Argument(help="Images that every node should read.")] = None,
    out: Annotated[str | None, _option("A folder that every node should write to.", metavar="RUN")] = None,
    method: Method = None,
    workers: Workers = None,
    address: Address = None,
    set: Set = None,
    as_json: Json = False,
) -> None:
    """Check every node before a long run. Exits with 1 if there is a problem."""
    result = verbs.doctor(**_without_json(locals()))
    from untaught.launch.doctoring import format_diagnosis

    print(json.dumps(result) if as_json else format_diagnosis(result))
    raise typer.Exit(not result["ok"])


@app.command()
def pack(
    data: Data,
    out: Annotated[str, _option("The shards' folder.", metavar="FOLDER")],
    image_size: Annotated[int | None, _option("Shrink images to this shorter side.")] = None,
    quality: Annotated[int | None, _option("Of the JPEGs that shrink; 92 by default.")] = None,
    shard_size: Annotated[int | None, _option("Images in a shard; 2,000 by default.")] = None,
    workers: Annotated[int | None, _option("Shards at a time; one for each core by default.")] = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Write WebDataset shards. Repeat the command to resume."""
    result = verbs.pack(**_without_json(locals()))
    bad = f"; {len(result['bad_files']):,} bad files left out, see bad-files.jsonl" if result["bad_files"] else ""
    print(json.dumps(result) if as_json else "{images:,} images in {shards:,} shards in {out}".format(**result) + bad)


@app.command()
def inspect(data: Data, limit: Limit = None, quiet: Quiet = False, as_json: Json = False) -> None:
    """Read every image, and report formats, sizes, classes, duplicates and bad files."""
    result = verbs.inspect(**_without_json(locals()))
    from untaught.launch.inspecting import format_inspection

    print(json.dumps(result) if as_json else format_inspection(result))


@app.command()
def preview(
    data: Data,
    out: Annotated[str, Option(help="The picture.", metavar="FILE.png")] = "preview.png",
    count: Annotated[int, Option(help="Images, one in each row.")] = 8,
    method: Method = None,
    backbone: Backbone = None,
    teacher: Teacher = None,
    image_size: ImageSize = None,
    seed: Annotated[int | None, _option("Decides the images and their views.")] = None,
    config: Config = None,
    set: Set = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Draw what the model will see."""
    result = verbs.preview(**_without_json(locals()))
    print(json.dumps(result) if as_json else result["out"])


@app.command()
def methods(as_json: Json = False) -> None:
    """List the installed methods."""
    found = verbs.methods()
    if as_json:
        print(json.dumps(found))
        return
    width = max(len(method["name"]) for method in found)
    for family, members in groupby(sorted(found, key=lambda m: m["family"] or "~"), lambda m: m["family"]):
        print(family or "broken")
        for method in members:
            package = "" if method["package"] == "untaught" else f"[{method['package']}] "
            print(f"  {method['name']:{width}}  {package}{method.get('error') or method['summary']}")


@app.command()
def new_method(
    name: Annotated[str, Argument(help="What --method will call it.")],
    out: Annotated[str | None, _option("The package's folder; NAME by default.", metavar="FOLDER")] = None,
    as_json: Json = False,
) -> None:
    """Write an installable package with a working method and its test."""
    result = verbs.new_method(name, out=out)
    folder = shlex.quote(result["folder"])
    steps = f"Edit {result['source']}, then:\n  pip install -e {folder}\n  untaught check-method {result['name']}"
    print(json.dumps(result) if as_json else steps)


@app.command()
def check_method(
    names: Annotated[list[str], Argument(help="Installed methods, or file.py:Class.", metavar="NAME...")],
    backbone: Annotated[str | None, _option("A tiny one by default.")] = None,
    teacher: Teacher = None,
    set: Set = None,
    as_json: Json = False,
) -> None:
    """Check a method for the usual mistakes. Exits with 1 if it has one."""
    from untaught.launch.checking import format_checks

    try:
        reports = verbs.check_method(*names, backbone=backbone, teacher=teacher, set=set)
    except CheckFailed as failure:
        reports = failure.reports
    print(json.dumps(reports) if as_json else format_checks(reports))
    raise typer.Exit(not all(report["ok"] for report in reports))


def _without_json(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "as_json"}


@contextmanager
def exiting_on_known_errors() -> Iterator[None]:
    try:
        yield
    except tuple(EXIT_STATUS) as error:
        print(error if isinstance(error, RunStopped) else f"error: {error}", file=sys.stderr)
        sys.exit(next(status for kind in type(error).__mro__ if (status := EXIT_STATUS.get(kind))))


def main() -> None:
    with exiting_on_known_errors():
        app()
