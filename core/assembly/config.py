"""Every setting of a run, as `config.yaml` holds it.

A setting is of one of three kinds, which say what happens when a run resumes:

- The settings of `Layout` are chosen again.
- Those in `OPERATIONAL` keep their saved value unless the user gives another.
- All others decide the result, so they may not change.
"""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from untaught.core.assembly.fast_schedule import Fast
from untaught.core.assembly.unfreezing import Unfreeze
from untaught.core.backbones.backbone import BackboneSettings
from untaught.core.base.clock import Clock
from untaught.core.optim.settings import Optimizer
from untaught.data_pipeline.base.accelerated import KERNELS, Kernel
from untaught.data_pipeline.base.settings import Settings
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.executors.interface import ExecutorName
from untaught.data_pipeline.storage.cache import DEFAULT_SIZE, size_in_bytes
from untaught.data_pipeline.views.domains import DomainName

OPERATIONAL = (
    "loader",
    "tracking",
    "experiment",
    "log_every",
    "checkpoint_every",
    "keep_checkpoints",
    "keep_encoders",
    "cache_size",
    "max_bad_share",
    "val_every",
    "val_label",
    "val_group",
    "val_task",
    "monitors",
    "collapse_patience",
)
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(duration: str) -> float:
    """The length of a duration such as `90s`, `15m`, `2h` or `1.5d`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd])", duration.strip().lower())
    if not match:
        raise ValueError("write a duration such as 90s, 15m or 2h")
    number, unit = match.groups()
    return float(number) * _SECONDS_IN[unit]


def _checked_duration(value: Any) -> str:
    """Durations and sizes are only checked, so that `config.yaml` shows them as the user wrote them."""
    seconds(str(value))
    return str(value)


def _checked_size(value: Any) -> Any:
    size_in_bytes(value)
    return value


def _steps_or_duration(value: Any) -> int | str:
    if str(value).isdecimal() and int(value) > 0:
        return int(value)
    return _checked_duration(value)


def _switch_or_group(value: Any) -> Any:
    """True is a group of settings with its defaults, and false is no group."""
    if value is True:
        return {}
    if value is False:
        return None
    return value


def _kernel_names(value: Any) -> Any:
    """True is every kernel, false is none, and text is names with commas between them."""
    if value is True:
        return list(KERNELS)
    if value is False:
        return []
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    return value


Precision = Literal["auto", "bf16", "fp16", "fp32"]
Duration = Annotated[str, BeforeValidator(_checked_duration)]
Size = Annotated[str, BeforeValidator(_checked_size)]
Interval = Annotated[int | str, BeforeValidator(_steps_or_duration)]


class Layout(Settings):
    """Where and how a run executes. It is chosen afresh at every start, and has no effect on the result."""

    workers: PositiveInt = 1
    """The number of training processes, each with its own GPU if there are GPUs."""

    most_workers: PositiveInt | None = None
    """On Ray, the most workers to use when there is room. `workers` is then the fewest."""

    zero: Literal[0, 1, 2, 3] | None = None
    """The ZeRO stage: 1 shards the optimizer's state, 2 also gradients, 3 also weights. With None it is planned."""

    micro_batch: PositiveInt | None = None
    """The examples that one worker passes through the network at once. With None it is planned."""

    activation_checkpointing: bool | None = None
    """Whether the backward pass recomputes the activations of repeated blocks. None does so if memory demands it."""

    offload_optimizer: bool = False
    """Whether the optimizer's state and its step are on the host. It needs ZeRO stage 1 or higher."""

    compile: bool | None = None
    """Whether repeated blocks go through `torch.compile`. None does so for a long run on a GPU."""

    kernels: Annotated[list[Kernel], BeforeValidator(_kernel_names)] = list(KERNELS)
    """The Triton kernels that a GPU may use."""

    gpu_decoding: bool = True
    """Whether a GPU may decode the JPEGs."""

    profile: bool = False
    """Whether to time the parts of a few steps, and write a trace of them."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """What the workers compute on. `auto` takes GPUs where there are any."""

    loader_threads: PositiveInt | None = None
    """The threads with which each worker loads images. None is the worker's share of the cores, up to 16."""

    address: str | None = None
    """The Ray cluster to run on. None is this machine, or the job that torchrun or Slurm has started."""

    gpu_type: str | None = None
    """On Ray, the accelerator type that the workers must have."""

    cpus_per_worker: PositiveInt | None = None
    """The cores that each worker keeps within. None is its share of the node's."""

    time_limit: Duration | None = None
    """The time after which the command saves and stops."""

    timeout: Duration = "10m"
    """How long to wait for the cluster's resources, and for another worker's answer."""

    restarts: NonNegativeInt = 3
    """How many times in a row lost workers are started again without a new checkpoint in between."""

    def but(self, **changes: Any) -> Self:
        """A validated copy with these settings replaced. A group is replaced whole, and not merged."""
        return self.parse({**self.model_dump(), **changes})

    def layout(self) -> "Layout":
        """The layout alone, without the settings that a subclass adds."""
        return Layout.parse(self.model_dump(include=set(Layout.model_fields)))

    @property
    def distributed(self) -> bool:
        """Whether the workers are processes of their own, in a process group."""
        return self.workers > 1 or bool(self.zero)


LAYOUT = tuple(Layout.model_fields)


class MethodSettings(Settings):
    """The method's name. Any other key belongs to the method's own `Config`."""

    model_config = ConfigDict(extra="allow")

    name: str


class RunConfig(Layout):
    """A run's whole configuration. `config.yaml` lists the settings in this order, and then the layout."""

    format_version: Literal[1] = 1
    """The version of the run folder's format."""

    data: str | list[str]
    """The sources of the training data: folders, manifests, shards, patterns or URLs."""

    shuffle: Literal["full", "blocks", "shares"] = "full"
    """Whether an epoch is any permutation, or keeps blocks together, or also gives each machine its own blocks."""

    channels: PositiveInt = 3
    """The channels of an image as the network sees it, or the length of a feature vector."""

    origin: str | None = None
    """For a run that `--from` started, the checkpoint that it started from, as `RUN@STEP`."""

    init: str | None = None
    """Pretrained weights to start from: a model's name in timm or on the Hugging Face Hub, a folder or a file."""

    pairs: str | None = None
    """A table of similar and dissimilar pairs of items, for metric learning."""

    rankings: str | None = None
    """A table of queries and items with graded relevance, for metric learning."""

    label_fraction: float = Field(1.0, gt=0, le=1)
    """The seeded share of each class that is used."""

    limit: PositiveInt | None = None
    """The size of a seeded subset of the data. None uses all of it."""

    seed: int = Field(0, ge=0, lt=2**63)
    """The seed from which the weights, the order of the data and every augmentation are drawn."""

    epochs: PositiveFloat | None = None
    """The run's length in passes over the data. Either this or `max_steps` is set, unless `time` is."""

    max_steps: NonNegativeInt | None = None
    """The run's length in optimizer steps. 0 saves the untrained encoder."""

    time: Duration | None = None
    """The wall time that the run is fitted to. Its first start chooses `max_steps` from this, and saves it."""

    recipe_epochs: PositiveFloat
    """The length of run that warm-ups are stated for. In a shorter run they shrink in proportion."""

    batch_size: PositiveInt
    """The examples of one optimizer step, over all workers."""

    norm_batch: PositiveInt | None = None
    """The examples that BatchNorm's statistics span. If it is None, the first start chooses it and saves it."""

    image_size: int = Field(ge=8, le=8192)
    """The side of a full-size view, in pixels."""

    centre: float | None = Field(None, gt=0, le=1)
    """The share of an image's shorter side that the saved encoder crops. None is 87.5%, or all of a small image."""

    squash: bool = False
    """Whether the saved encoder resizes the whole image to a square, in the place of that crop."""

    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    """How the saved encoder resizes an image. The views of training have their own setting."""

    precision: Precision = "auto"
    """The precision of the forward pass. Weights and losses are always fp32."""

    fast: Annotated[Fast | None, BeforeValidator(_switch_or_group)] = None
    """The schedule of smaller views and fewer patches that `--fast` switches on."""

    method: MethodSettings
    """The method and its own settings."""

    method_source: str | None = None
    """A digest of the code of a user's own method, so that the run never resumes under other code."""

    backbone: BackboneSettings
    """The network and its arguments."""

    backbone_source: str | None = None
    """A digest of the code of a user's own backbone."""

    optimizer: Optimizer
    """The optimizer, and the schedules of its learning rate and weight decay."""

    unfreeze: Unfreeze = Unfreeze()
    """Which part of the backbone trains, and from when."""

    normalisation: Normalisation = Normalisation()
    """How stored pixel values become the network's input."""

    domain: DomainName = "photo"
    """The kind of images, which decides what the views may change. `views` holds the result."""

    views: dict[str, Any] = {}
    """The size and augmentations of each of the method's views, by the view's name."""

    loader: ExecutorName
    """The library that decodes and augments the images."""

    cache_size: Size = DEFAULT_SIZE
    """The disk space on each machine for copies of remote data."""

    frozen_cache: Size = "8GB"
    """The most space in the run folder for frozen networks' outputs, which limits the number of fixed views."""

    max_bad_share: float = Field(0.1, ge=0, le=1)
    """The share of unreadable images above which the run stops."""

    tracking: Literal["mlflow", "none"] = "mlflow"
    """Whether the run is also recorded in MLflow."""

    experiment: str = Field("untaught", min_length=1)
    """The MLflow experiment that the run belongs to."""

    val: str | list[str] | None = None
    """Labelled images on which the encoder's kNN score is measured before, during and after the run."""

    val_every: PositiveInt | None = None
    """The steps between two such measurements. With None it follows from the size of `val`."""

    val_label: str | None = None
    """The column of `val` to predict. None takes its usual labels."""

    val_group: str | None = None
    """A column of `val`, or a regular expression for its file names. No image gets votes from its own group."""

    val_task: Literal["classification", "regression"] | None = None
    """Whether the numbers in that column are classes or values. None chooses, and says so."""

    monitors: list[str] | None = None
    """The monitors that watch the run. None is all that are installed."""

    collapse_patience: NonNegativeInt = 500
    """The steps that a collapse may last before the run stops. With 0 it never stops."""

    log_every: PositiveInt = 10
    """The steps between two records of `metrics.jsonl`."""

    checkpoint_every: Interval = "15m"
    """The steps, or the time, between two checkpoints."""

    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints are kept."""

    keep_encoders: NonNegativeInt = 10
    """How many earlier encoders are kept for good, spread evenly over the run."""

    def as_saved(self) -> dict[str, Any]:
        """The contents of `config.yaml`. The layout comes last, where it is easy to delete from a copy."""
        layout = set(LAYOUT)
        return self.model_dump(mode="json", exclude=layout) | self.model_dump(mode="json", include=layout)

    def clock(self, epoch_size: int, index: int = 0) -> Clock:
        """The run's clock at step `index`, where an epoch has `epoch_size` examples.

        While the length is open, the recipe's stands in for it, so that the model can be tried.
        """
        epochs = self.recipe_epochs if self.length_is_open else self.epochs
        total = math.ceil(epochs * epoch_size / self.batch_size) if epochs else self.max_steps
        assert total is not None
        return Clock(index, total, self.batch_size, epoch_size, self.recipe_epochs)

    @property
    def length_is_open(self) -> bool:
        """Whether the workers are yet to choose `max_steps` from `time`."""
        return self.time is not None and self.epochs is None and self.max_steps is None

    @property
    def examples_per_worker(self) -> int:
        """The examples that one worker takes in one micro-step."""
        return self.micro_batch or self.batch_size // self.workers
