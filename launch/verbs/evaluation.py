"""The verb that measures encoders."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict, TypeVar, cast

from untaught.launch.verbs import options
from untaught.launch.verbs.declaration import Asked, Option, verb, with_settings
from untaught.launch.verbs.options import (
    ALSO_A_DATASET,
    ALSO_AN_ENCODER,
    DATA,
    MACHINES,
    PRECISIONS,
    TRAINING,
    DataSource,
    EncoderSource,
)

_NEIGHBOURS = "Nearest neighbours"
_Verb = TypeVar("_Verb", bound=Callable[..., Any])

Interval = list[float] | None  # The ends of a 95% interval. A score that rests on a single group has none.


class EncoderScores(TypedDict, total=False):
    """One encoder's scores. Each `NAME` has a `NAME_interval`. All are percentages, except those of regression."""

    encoder: str  # where there are several
    image_size: int | None  # None for feature vectors
    top1: float  # knn, linear and finetune
    top1_interval: Interval
    top5: float
    top5_interval: Interval
    balanced_accuracy: float
    balanced_accuracy_interval: Interval
    per_class: list[dict[str, Any]]  # class, images, recall, recall_interval and precision
    confusion: dict[str, Any]  # classes, and counts [true class][predicted class]
    mae: float  # regression by knn and linear
    mae_interval: Interval
    r2: float | None
    r2_interval: Interval
    spearman: float | None
    spearman_interval: Interval
    map: float  # multilabel
    map_interval: Interval
    ap: float  # detect
    ap_interval: Interval
    ap50: float
    ap50_interval: Interval
    miou: float  # segment
    miou_interval: Interval
    pixel_accuracy: float
    pixel_accuracy_interval: Interval
    recall_at_1: float  # retrieval
    recall_at_1_interval: Interval
    recall_at_5: float
    recall_at_5_interval: Interval
    recall_at_10: float
    recall_at_10_interval: Interval
    map_at_r: float
    map_at_r_interval: Interval


class Difference(TypedDict):
    """The first encoder's main score less another's, on the same images and splits."""

    encoder: str
    against: str
    score: str
    difference: float
    interval: Interval
    verdict: Literal["better", "worse", "can't tell"]


class EvaluateResult(EncoderScores):
    """One encoder's scores, or for several `encoders` and `differences`, and the numbers of images behind them."""

    protocol: str
    shared_images: int  # test images that were left out because they are not held out
    encoders: NotRequired[list[EncoderScores]]
    differences: NotRequired[list[Difference]]
    train_images: NotRequired[int]  # of one split
    test_images: NotRequired[int]
    classes: NotRequired[int]
    label: NotRequired[str]
    groups: NotRequired[int]
    shots: NotRequired[int]
    draws: NotRequired[int]
    folds: NotRequired[int]
    k: NotRequired[int]
    bad_files: NotRequired[int]


def _with_several_encoders(public: _Verb) -> _Verb:
    """Lets `evaluate("knn", a, b)` stand for `evaluate("knn", [a, b])`, while `encoder=` stays a keyword."""

    @wraps(public)
    def gathering(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 2:
            args = (args[0], list(args[1:]))
        return public(*args, **kwargs)

    gathering.__wrapped__ = public.__wrapped__  # type: ignore[attr-defined]  # `parameters_of` reads the options there.
    return cast(_Verb, gathering)


@_with_several_encoders
@verb
@with_settings
def evaluate(
    asked: Asked,
    /,
    protocol: Annotated[
        str, Option("One of knn, linear, multilabel, retrieval, finetune, detect and segment.", "PROTOCOL")
    ],
    encoder: Annotated[
        "EncoderSource | Sequence[EncoderSource]",
        Option(
            "A run's folder, an encoder's file, or the name of a pretrained timm model. "
            "Of several, the first is compared with each other one.",
            "ENCODER...",
            in_python=f"{ALSO_AN_ENCODER} Give several as a list, or one after another.",
            repeatable=True,
        ),
    ],
    *,
    data: Annotated[
        "DataSource | None",
        Option(
            "One labelled set, which knn and linear split themselves, in the place of --train and --test.",
            "DATA",
            in_python=ALSO_A_DATASET,
            repeatable=True,
            is_setting=False,  # So that a protocol which cannot split it says what to give instead.
        ),
    ] = None,
    train: Annotated[
        "DataSource | None",
        Option(
            "Labelled images to learn from. For retrieval, they are an optional gallery.",
            "DATA",
            in_python=ALSO_A_DATASET,
            repeatable=True,
        ),
    ] = None,
    test: Annotated[
        "DataSource | None", Option("Labelled images to score on.", "DATA", in_python=ALSO_A_DATASET, repeatable=True)
    ] = None,
    label: options.Label = None,
    group: options.Group = None,
    task: options.Task = None,
    shots: options.Shots = None,
    draws: options.Draws = None,
    folds: options.Folds = None,
    seed: Annotated[int | None, Option("Decides the splits, the subsets and the training.", "N")] = None,
    label_fraction: Annotated[
        float | None, Option("Learn from this share of each class, such as 0.1.", "SHARE", DATA)
    ] = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    image_size: options.EncoderImageSize = None,
    pairs: options.Pairs = None,
    rankings: options.Rankings = None,
    k: Annotated[
        int | None,
        Option("The neighbours that vote in knn, 20 by default. For retrieval, one more cut-off.", "N", _NEIGHBOURS),
    ] = None,
    temperature: Annotated[
        float | None, Option("A vote weighs exp(cosine / temperature). The default is 0.07.", "T", _NEIGHBOURS)
    ] = None,
    epochs: options.Epochs = None,
    max_steps: options.MaxSteps = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    domain: options.Domain = None,
    out: Annotated[
        str | Path | None, Option("Keep the trained network as a run in this folder.", "RUN", TRAINING)
    ] = None,
    workers: options.Workers = None,
    address: options.Address = None,
    precision: Annotated[
        str | None, Option("The default, auto, is bf16 where the hardware has it.", PRECISIONS, MACHINES)
    ] = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> EvaluateResult:
    """Measure an encoder on labelled images, or compare several.

    Every score has a 95% interval. Several encoders are scored on the same images and splits, and a verdict says
    whether the first is better or worse than each other one.

    The protocols knn, linear, multilabel and retrieval leave the encoder frozen. Of the options for training, linear
    and multilabel take only the epochs, since they choose their own learning rate. The protocols finetune, detect and
    segment train the whole network, and take them all.

    Returns:
        A dict of scores, such as `top1` and `top1_interval`, with the numbers of images behind them. For several
        encoders, the scores are in a list under `encoders`, and the verdicts under `differences`.
    """
    from untaught.launch.commands.evaluate.command import run_evaluation
    from untaught.launch.commands.evaluate.registry import refuse_data
    from untaught.launch.launchers.dispatch import with_launcher

    if data is not None:
        refuse_data(protocol)
        asked = {"data": data, **asked}
    return cast(EvaluateResult, with_launcher(asked, partial(run_evaluation, quiet=quiet)))
