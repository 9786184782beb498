"""The parameters that several verbs share, each with its type and its help."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeAlias

from untaught.launch.verbs.declaration import Option

if TYPE_CHECKING:
    from torch import nn

# The headings in --help.
MODEL = "Model"
TRAINING = "Training"
DATA = "Data"
MACHINES = "Machines"
RECORDS = "Records"
OTHER_SETTINGS = "Other settings"
OWN_CODE = "For an encoder that your own code builds"


class Dataset(Protocol):
    """A map-style data set, such as one of torchvision's. It also needs a length."""

    def __getitem__(self, index: int, /) -> Any: ...


# What Python takes where the command line takes a name or a path. They are quoted so that they need no PyTorch.
# A mapping is another verb's result.
OneDataSource: TypeAlias = "str | PathLike[str] | Dataset | Mapping[str, object]"
DataSource: TypeAlias = "OneDataSource | Sequence[OneDataSource]"
RunSource: TypeAlias = "str | PathLike[str] | Mapping[str, object]"
EncoderSource: TypeAlias = "RunSource | nn.Module"
ModuleSource: TypeAlias = "str | nn.Module | Callable[..., nn.Module]"  # a name, an instance, a class or a factory

ALSO_A_DATASET = "It may also be a map-style data set, the result of `pack` or `embed`, or a list of sources."
ALSO_A_RUN = "It may also be the result of `pretrain`."
ALSO_AN_ENCODER = "It may also be the result of `pretrain`, or a loaded encoder."
ALSO_A_MODULE = "It may also be a class, a factory or an instance."

Data = Annotated[
    "DataSource",
    Option(
        "The images: folders, manifests or shards, on a disk or at a URL such as s3://bucket/images.",
        "DATA",
        in_python=ALSO_A_DATASET,
        repeatable=True,
    ),
]
Limit = Annotated[int | None, Option("Use a seeded subset of this many images.", "N", DATA)]
Tile = Annotated[
    int | None, Option("Cut large images into tiles of this side, and leave out the blank ones.", "PIXELS", DATA)
]
TileScale = Annotated[
    float | None, Option("Cut the tiles at this share of the images' resolution, such as 0.25.", "SHARE", DATA)
]
FrameInterval = Annotated[
    float | None, Option("The time between a video's frames. The default is 1, and 0 takes all.", "SECONDS", DATA)
]
Domain = Annotated[
    str | None,
    Option(
        "The kind of images, which the augmentations are suited to: photo (the default), overhead, microscope, "
        "histology or xray.",
        "NAME",
        DATA,
    ),
]
Pairs = Annotated[str | Path | None, Option("A table of similar and dissimilar pairs of images.", "FILE", DATA)]
Rankings = Annotated[str | Path | None, Option("A table of queries, items and their relevance.", "FILE", DATA)]

Encoder = Annotated[
    "EncoderSource",
    Option(
        "A run's folder, a file of weights, or a pretrained model of timm or the Hugging Face Hub.",
        "ENCODER",
        in_python=ALSO_AN_ENCODER,
    ),
]
EncoderMethod = Annotated[
    "ModuleSource | None",
    Option("The method that the encoder was trained with.", "FILE.py:CLASS", OWN_CODE, in_python=ALSO_A_MODULE),
]
EncoderBackbone = Annotated[
    "ModuleSource | None",
    Option("The backbone that the encoder was trained with.", "FILE.py:CLASS", OWN_CODE, in_python=ALSO_A_MODULE),
]
EncoderImageSize = Annotated[
    int | None, Option("The side that images are resized to. By default it is the encoder's own.", "PIXELS", DATA)
]

Method = Annotated[
    "ModuleSource | None",
    Option(
        "One that `untaught methods` lists, or your own as file.py:Class. The default is simclr, or adapt with --init.",
        "NAME",
        MODEL,
        in_python=ALSO_A_MODULE,
    ),
]
Backbone = Annotated[
    "ModuleSource | None",
    Option(
        "Any timm model, convnet_tiny for a trial on a CPU, a plugin, or your own as file.py:Class.",
        "NAME",
        MODEL,
        in_python=ALSO_A_MODULE,
    ),
]
Teacher = Annotated[
    "EncoderSource | None",
    Option(
        "The pretrained model, the file or the run that the method distill learns from.",
        "ENCODER",
        MODEL,
        in_python=ALSO_AN_ENCODER,
        setting="method.teacher",
    ),
]

Epochs = Annotated[float | None, Option("The length of training, in passes over the data.", "N", TRAINING)]
MaxSteps = Annotated[int | None, Option("The length of training, in optimizer steps instead.", "N", TRAINING)]
Time = Annotated[
    str | None,
    Option("The length of training, as the time that the whole command may take, such as 10m.", "TIME", TRAINING),
]
BatchSize = Annotated[int | None, Option("The images in one step, over all workers.", "N", TRAINING)]
ImageSize = Annotated[int | None, Option("The side of the crops that the model sees.", "PIXELS", TRAINING)]
# A recipe states its rate for a batch of 256 and scales it. A user who names a rate means that very rate.
UNSCALED_RATE = {"optimizer.lr_scaling": "none"}
LearningRate = Annotated[
    float | None,
    Option(
        "The peak learning rate, reached after the warm-up. It is not scaled with the batch size.",
        "RATE",
        TRAINING,
        setting="optimizer.lr",
        implies=UNSCALED_RATE,
    ),
]
PRECISIONS = "auto|bf16|fp16|fp32"

Workers = Annotated[
    int | str | None,
    Option("The number of processes, each with one GPU if there are any. On Ray it may be MIN:MAX.", "N", MACHINES),
]
Address = Annotated[
    str | None, Option("A Ray cluster: HOST:PORT, auto, or local for a private one.", "ADDRESS", MACHINES)
]

Experiment = Annotated[str | None, Option("The MLflow experiment to log to.", "NAME", RECORDS)]

Config = Annotated[str | Path | None, Option("A YAML file of settings, or a recipe's name.", "FILE", OTHER_SETTINGS)]
Set = Annotated[
    Mapping[str, Any] | Sequence[str] | None,
    Option(
        "Any other setting, by its key in config.yaml, as in method.temperature=0.2. It wins over the other options.",
        "KEY=VALUE",
        OTHER_SETTINGS,
        in_python='Give a list of those, or a mapping such as {"method.temperature": 0.2}.',
        repeatable=True,
    ),
]
Quiet = Annotated[bool, Option("Show no settings or progress. Warnings still appear.", is_setting=False)]

# One labelled set, and how it is split.
LABELS = "Labels and splits"
Label = Annotated[
    str | None, Option("The column to predict. By default it is `label`, or the class folders.", "COLUMN", LABELS)
]
Group = Annotated[
    str | None,
    Option(
        "Keep each patient, slide or scene on one side of a split. Give a column, or a regular expression that finds "
        "it in the file name.",
        "COLUMN|PATTERN",
        LABELS,
    ),
]
Task = Annotated[
    str | None, Option("Whether numbers are classes or values to regress.", "classification|regression", LABELS)
]
Shots = Annotated[int | None, Option("Learn from only this many labels of each class, drawn many times.", "N", LABELS)]
Draws = Annotated[int | None, Option("How often the shots are drawn. The default is 20.", "N", LABELS)]
Folds = Annotated[int | None, Option("The number of folds in cross-validation. The default is 5.", "N", LABELS)]
