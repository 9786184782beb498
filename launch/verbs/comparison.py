"""The verb that compares methods, settings and encoders."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, cast

from untaught.launch.verbs import options
from untaught.launch.verbs.declaration import Asked, Option, verb, with_settings
from untaught.launch.verbs.options import (
    ALSO_A_DATASET,
    ALSO_AN_ENCODER,
    LABELS,
    MACHINES,
    MODEL,
    TRAINING,
    DataSource,
    EncoderSource,
    ModuleSource,
)

if TYPE_CHECKING:
    from untaught.launch.launchers.interface import Launcher

_COMPARED = "What to compare"
_OF_THE_LABELLED_SET = ("label", "group", "task", "shots", "draws", "folds")


class ComparedTrial(TypedDict):
    """One method, setting or encoder. Figures are means over the seeds, `_std` their deviations, and intervals 95%."""

    name: str
    runs: list[str]
    errors: list[str]
    not_trained: list[str]  # for each seed whose method found nothing to learn, the reason
    image_size: int | None
    score: str  # what `knn` and `linear` are: top1, or mae for regression
    against: str | None  # the name of the baseline, which the differences are from
    knn: float | None
    knn_std: float | None
    knn_interval: list[float] | None
    knn_difference: float | None
    knn_difference_interval: list[float] | None
    knn_verdict: str | None  # better, worse or can't tell
    linear: float | None
    linear_std: float | None
    linear_interval: list[float] | None
    linear_difference: float | None
    linear_difference_interval: list[float] | None
    linear_verdict: str | None
    images_per_s: float | None
    images_per_s_std: float | None
    memory_gb: float | None
    memory_gb_std: float | None
    scores: dict[str, dict[str, Any]]  # under `knn` and `linear`, every score with its interval


class CompareResult(TypedDict):
    """A comparison's folder and its table."""

    out: str
    rows: list[ComparedTrial]


@verb
@with_settings
def compare(
    asked: Asked,
    /,
    data: Annotated[
        "DataSource | None",
        Option(
            "The images to train on. Leave them out to compare only existing encoders.",
            "[DATA]",
            in_python=ALSO_A_DATASET,
            repeatable=True,
        ),
    ] = None,
    *,
    labelled: Annotated[
        "DataSource | None",
        Option(
            "One labelled set to score on, which is split many times. It takes the place of a train and a test set.",
            "DATA",
            LABELS,
            in_python=f"On the command line it is --data. {ALSO_A_DATASET}",
            repeatable=True,
            is_setting=False,
            spelling="data",
        ),
    ] = None,
    label: options.Label = None,
    group: options.Group = None,
    task: options.Task = None,
    shots: options.Shots = None,
    draws: options.Draws = None,
    folds: options.Folds = None,
    train: Annotated[
        "DataSource | None",
        Option(
            "Labelled images to fit the kNN and linear probes to.",
            "DATA",
            LABELS,
            in_python=ALSO_A_DATASET,
            repeatable=True,
            is_setting=False,
        ),
    ] = None,
    test: Annotated[
        "DataSource | None",
        Option(
            "Labelled images to score on.", "DATA", LABELS, in_python=ALSO_A_DATASET, repeatable=True, is_setting=False
        ),
    ] = None,
    out: Annotated[
        str | Path, Option("The folder for the trials and their table.", "FOLDER", is_setting=False)
    ] = "runs/compare",
    methods: Annotated[
        "str | Sequence[ModuleSource] | None",
        Option(
            "The methods, by name or as file.py:Class. The default is simclr, or adapt with --init.",
            "A,B,C",
            _COMPARED,
            in_python="It may also be a list of names and classes.",
            is_setting=False,
        ),
    ] = None,
    encoders: Annotated[
        "EncoderSource | Sequence[EncoderSource] | None",
        Option(
            "Runs, encoders' files or pretrained timm models, which are scored as they are.",
            "A,B,C",
            _COMPARED,
            in_python="It may also be a list of those, of results of `pretrain` and of loaded encoders.",
            is_setting=False,
        ),
    ] = None,
    sweep: Annotated[
        Mapping[str, Sequence[Any]] | Sequence[str] | None,
        Option(
            "A setting and the values to try, as in lr=0.1,0.3,1 or method.temperature=0.1,0.5.",
            "KEY=A,B,C",
            _COMPARED,
            in_python='Give a list of those, or a mapping such as {"lr": [0.1, 0.3, 1]}.',
            repeatable=True,
            is_setting=False,
        ),
    ] = None,
    seeds: Annotated[int, Option("Run each trial with this many seeds.", "N", _COMPARED, is_setting=False)] = 1,
    baselines: Annotated[
        bool,
        Option(
            "Add the network before training, and a supervised one, as by default.", panel=_COMPARED, is_setting=False
        ),
    ] = True,
    backbone: options.Backbone = None,
    init: Annotated[
        "EncoderSource | None",
        Option(
            "Start every trial from the weights of a timm model, a file or a run. They are then the baseline.",
            "WEIGHTS",
            MODEL,
            in_python=ALSO_AN_ENCODER,
        ),
    ] = None,
    teacher: options.Teacher = None,
    epochs: options.Epochs = None,
    max_steps: options.MaxSteps = None,
    time: Annotated[
        str | None, Option("The length of training, as a time such as 10m instead.", "TIME", TRAINING, is_setting=False)
    ] = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    image_size: options.ImageSize = None,
    domain: options.Domain = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    workers: Annotated[int | None, Option("The number of processes for each trial.", "N", MACHINES)] = None,
    address: options.Address = None,
    experiment: options.Experiment = None,
    config: options.Config = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> CompareResult:
    """Train several methods or settings alike, and table their scores beside those of existing encoders.

    Every trial gets the same data, backbone and length of training, which you must give. Each score has a 95% interval
    and a verdict against the first row. To resume a comparison, or to add to it, repeat the command.

    Returns:
        A dict with the folder as `out`, and as `rows` the scores, speed and memory of each method, setting and encoder.
    """
    from untaught.launch.commands.compare.command import Comparison, run_comparison
    from untaught.launch.launchers.dispatch import with_launcher
    from untaught.launch.settings.overrides import merge

    swept = _swept_values(sweep)
    if "lr" in swept:  # it means what the option does
        swept["optimizer.lr"] = swept.pop("lr")
        asked = merge(asked, options.UNSCALED_RATE)
    given = {
        "methods": None if methods is None else _names(methods),
        "encoders": None if encoders is None else _names(encoders),
        "sweep": swept,
        "seeds": seeds,
        "baselines": baselines,
        "time": time,
        "train": train,
        "test": test,
        "labelled": labelled,
        **{key: asked.pop(key, None) for key in _OF_THE_LABELLED_SET},
    }
    comparison = Comparison.parse({key: value for key, value in given.items() if value is not None})

    def run_trials(launcher: "Launcher", shared: Asked) -> dict[str, Any]:
        return run_comparison(launcher, comparison, shared, out, quiet)

    return cast(CompareResult, with_launcher(asked, run_trials))


def _names(given: object) -> list[str]:
    """From a list, one path, or a text with commas. `verb` has turned any objects into names by now."""
    if isinstance(given, str):
        given = given.split(",")
    listed = given if isinstance(given, Sequence) else [given]
    names = [str(name).strip() for name in listed]
    return [name for name in names if name]


def _swept_values(sweep: Mapping[str, Sequence[Any]] | Sequence[str] | None) -> dict[str, Any]:
    from untaught.launch.commands.compare.command import parse_sweep

    if isinstance(sweep, Mapping):
        return dict(sweep)
    if isinstance(sweep, str):
        return parse_sweep([sweep])
    return parse_sweep(list(sweep or ()))
