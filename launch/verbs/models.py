"""The verbs that make a classifier or a regressor, and put it to use."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, TypeAlias, TypedDict, cast, overload

from untaught.data_pipeline.base.errors import UserError
from untaught.launch.verbs import options
from untaught.launch.verbs.declaration import Asked, Option, verb, with_settings
from untaught.launch.verbs.options import ALSO_A_DATASET, MACHINES, PRECISIONS, TRAINING, DataSource

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from untaught.core.assembly.fitted_model import FittedModel

ModelSource: TypeAlias = "str | PathLike[str] | Mapping[str, object] | nn.Module"

_Model = Annotated[
    "ModelSource",
    Option(
        "The folder that `fit` wrote.",
        "MODEL",
        in_python="It may also be the result of `fit`, or a loaded model.",
        is_setting=False,
    ),
]


class FitResult(TypedDict):
    """A fitted model, and its cross-validated scores. Each score NAME comes with a 95% `NAME_interval`."""

    model: str  # its folder
    task: str  # classification or regression
    target: str  # the column that it predicts
    classes: list[str]  # empty for regression
    finetuned: bool
    images: int  # that it has learnt from
    image_size: int
    folds: int
    groups: NotRequired[int]
    bad_files: int
    top1: NotRequired[float]  # for classes, in per cent
    top1_interval: NotRequired[list[float] | None]
    balanced_accuracy: NotRequired[float]
    balanced_accuracy_interval: NotRequired[list[float] | None]
    per_class: NotRequired[list[dict[str, Any]]]
    confusion: NotRequired[dict[str, Any]]
    temperature: NotRequired[float]  # that the logits were divided by
    mae: NotRequired[float]  # for values, in their own unit
    mae_interval: NotRequired[list[float] | None]
    r2: NotRequired[float | None]
    r2_interval: NotRequired[list[float] | None]
    spearman: NotRequired[float | None]
    spearman_interval: NotRequired[list[float] | None]
    against_linear: NotRequired[dict[str, Any]]  # with `finetune`: how it compares with a head on the frozen encoder


class PredictResult(TypedDict):
    """A file of predictions."""

    out: str
    images: int
    bad_files: int
    unreadable: dict[str, str]  # why each bad file is so, by its path
    other_files: int
    maps: NotRequired[list[str]]  # the pictures that `map` asked for


@verb
@with_settings
def fit(
    asked: Asked,
    /,
    encoder: options.Encoder,
    data: Annotated[
        "DataSource",
        Option(
            "Labelled images: a folder for each class, or a table. Images without a label are left out.",
            "DATA",
            in_python=ALSO_A_DATASET,
            repeatable=True,
        ),
    ],
    *,
    out: Annotated[str | Path, Option("The folder for the model. An earlier model there is replaced.", "MODEL")],
    seed: Annotated[int | None, Option("Decides the folds, the subset and the training.", "N")] = None,
    label: options.Label = None,
    group: options.Group = None,
    task: options.Task = None,
    folds: options.Folds = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    image_size: options.EncoderImageSize = None,
    finetune: Annotated[
        bool, Option("Train the whole network, once for each fold and once on all the labels.", panel=TRAINING)
    ] = False,
    epochs: options.Epochs = None,
    max_steps: options.MaxSteps = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    domain: options.Domain = None,
    workers: options.Workers = None,
    address: options.Address = None,
    precision: Annotated[
        str | None,
        Option("The default is fp32, and for fine-tuning bf16 where the hardware has it.", PRECISIONS, MACHINES),
    ] = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> FitResult:
    """Train a classifier or a regressor on labelled images.

    The model is a linear head on the frozen encoder, unless you fine-tune. It learns from all the labels, and needs no
    test set: cross-validation gives its score, and calibrates its confidence.

    Returns:
        A dict with the folder as `model`, and scores such as `top1` with `top1_interval`, or `mae` for regression.
    """
    from untaught.launch.commands.fit.command import run_fit
    from untaught.launch.launchers.dispatch import with_launcher

    return cast(FitResult, with_launcher(asked, partial(run_fit, quiet=quiet)))


# The two overloads tell type checkers that the kind of result depends on `out`.
@overload
def predict(
    model: _Model,
    data: options.Data,
    *,
    out: None = None,
    map: str | Path | None = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    workers: options.Workers = None,
    address: options.Address = None,
    precision: str | None = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> "pd.DataFrame": ...


@overload
def predict(
    model: _Model,
    data: options.Data,
    *,
    out: str | Path,
    map: str | Path | None = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    workers: options.Workers = None,
    address: options.Address = None,
    precision: str | None = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> PredictResult: ...


@verb
@with_settings
def predict(
    asked: Asked,
    /,
    model: _Model,
    data: options.Data,
    *,
    out: Annotated[
        str | Path | None,
        Option(
            "A .csv or .parquet file with the columns path, label and confidence, or for regression path and value.",
            "FILE",
            in_python="Without it, the table is returned.",
            required_in_shell=True,
        ),
    ] = None,
    map: Annotated[
        str | Path | None,
        Option("Also draw the answers over each tiled image: in a .png file for one image, or in a folder.", "PATH"),
    ] = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    workers: options.Workers = None,
    address: options.Address = None,
    precision: Annotated[
        str | None, Option("The default is fp32, so that answers do not depend on the machine.", PRECISIONS, MACHINES)
    ] = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> "pd.DataFrame | PredictResult":
    """Label images with a fitted model.

    Images that cannot be read are left out, with a warning.

    Returns:
        Without `out`, a DataFrame with the columns `path`, `label` and `confidence`, or for regression `path` and
        `value`. With `out`, a dict with the file as `out`, the number of `images`, and the `unreadable` ones.
    """
    from untaught.launch.commands.predict import predict_in_memory, predict_to_file
    from untaught.launch.launchers.dispatch import with_launcher

    work = predict_to_file if "out" in asked else predict_in_memory
    with _with_model(asked, model) as (settings, loaded):
        return with_launcher(settings, partial(work, loaded=loaded, quiet=quiet))


@contextmanager
def _with_model(asked: Asked, model: ModelSource) -> Iterator[tuple[Asked, "FittedModel | None"]]:
    """The settings with a place for workers to load the model's encoder from, and the model if it is an object."""
    from untaught.core.assembly.encoder import run_in_result
    from untaught.core.assembly.fitted_model import FittedModel
    from untaught.launch.base.argument_names import ArgumentNamer
    from untaught.launch.settings.overrides import merge

    if isinstance(model, Mapping):
        model = run_in_result(model)
    if isinstance(model, str | PathLike):
        yield asked | {"encoder": fspath(model)}, None
        return
    if not isinstance(model, FittedModel):
        raise UserError(
            f"predict takes a model's folder, or what `fit` or `load_model` returned, and not a {type(model).__name__}."
        )
    with ExitStack() as lifetime:
        arguments = {"encoder": model.encoder, "method": None, "backbone": None, "address": asked.get("address")}
        named = ArgumentNamer("predict", arguments, lifetime).named_arguments()
        yield merge({key: value for key, value in named.items() if value}, asked), model
