"""What the verbs return. Apart from `Embeddings`, each is a plain dict, which `--json` prints as it is.

The results of `pretrain` and `evaluate` have more keys than are listed, which depend on the method and the protocol.
A type checker accepts those through `result.get(key)`.
"""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NotRequired, TypedDict

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    from numpy.typing import NDArray


class ValCandidate(TypedDict):
    """An encoder that a run with `val` could keep. It lies `share` of the way from the start to `step`."""

    kind: Literal["start", "checkpoint", "last", "blend"]
    description: str  # the same in words
    step: int
    share: float
    score: float
    vote_share: NotRequired[float | None]  # which decides between equal accuracies


class KeptEncoder(ValCandidate):
    """The one that the run folder stands for. Its score is optimistic, and its intervals are wider for that."""

    best_of: int  # 1 if the labels had no say
    score_interval: list[float] | None
    difference: float  # its score less the start's
    interval: list[float] | None
    verdict: Literal["better", "worse", "can't tell"]


class ValResult(TypedDict):
    """How the end of a run compares with its start on `val`. Each interval is a 95% one, as its low and high ends."""

    score: Literal["top1", "mae"]
    start: float
    start_interval: list[float] | None
    end: float
    end_interval: list[float] | None
    difference: float  # the end's score less the start's, paired image by image
    interval: list[float] | None
    verdict: Literal["better", "worse", "can't tell"]
    # A run of an earlier release lacks these, and one of no steps the last two.
    images: NotRequired[int]
    groups: NotRequired[int]
    kept: NotRequired[KeptEncoder]
    candidates: NotRequired[list[ValCandidate]]


class PretrainResult(TypedDict):
    """A run and its last metrics, among them the method's own. With `detach` it has only `run` and `job`."""

    run: str  # the folder
    encoder: str  # the file
    step: int
    bad_files: int
    max_steps: NotRequired[int]  # the length that was chosen for `time`
    # A run of no steps has no metrics.
    epoch: NotRequired[float]
    loss: NotRequired[float | None]  # None if it was not finite
    lr: NotRequired[float]
    images_per_s: NotRequired[float]
    val_top1: NotRequired[float]
    val_top1_low: NotRequired[float | None]
    val_top1_high: NotRequired[float | None]
    val: NotRequired[ValResult | None]  # None where the start has no score
    profile: NotRequired[dict[str, Any] | None]
    job: NotRequired[str]  # Ray's name for it


class Embeddings(NamedTuple):
    """Features in memory. Row i of `table` describes the image of `features[i]`."""

    features: "NDArray[np.float32]"  # [images, width]
    table: "pd.DataFrame"  # has `path`, and `label` if the data has labels


class EmbedResult(TypedDict):
    """A file of features."""

    out: str
    images: int
    width: int  # the numbers for each image
    bad_files: int  # unreadable images, which were left out
    other_files: int  # files that are not images


class ReportResult(TypedDict):
    """Where the page is."""

    out: str


class PlanResult(TypedDict):
    """The layout that a run would get, and what it would need. Memory and traffic are those of one worker."""

    parameters: int
    steps: int
    fits: bool
    workers: int
    zero: int
    batch_size: int
    micro_batch: int
    norm_batch: int | None
    activation_checkpointing: bool
    memory_gib: float  # the sum of the next four
    state_gib: float
    activations_gib: float
    pixels_gib: float
    libraries_gib: float
    traffic_gib: float  # in one step
    disk_gib: float
    images_per_s: NotRequired[float]  # with `measure`
    hours: NotRequired[float]


class DoctorResult(TypedDict):
    """What the checks found on every node."""

    ok: bool
    problems: list[str]
    workers: int
    all_reduce_gb_per_s: float | None
    nodes: list[dict[str, Any]]


class UnreadableFile(TypedDict):
    """An image that cannot be used, and why."""

    path: str
    reason: str


class CurateResult(TypedDict):
    """The files that `curate` wrote, and what became of the images."""

    out: str
    left_out: str
    page: str
    images: int  # that are kept
    reasons: dict[str, int]  # how many are left out for each
    outliers: int  # among the kept ones


class PackResult(TypedDict):
    """A folder of shards."""

    out: str
    images: int
    shards: int
    bad_files: list[UnreadableFile]


class InspectResult(TypedDict):
    """What a data set holds. `formats`, `channels`, `types` and `classes` count the images of each kind."""

    images: int
    readable: int
    other_files: int
    formats: dict[str, int]
    channels: dict[str, int]
    types: dict[str, int]
    sizes: dict[str, dict[str, int]]  # the min, median and max of the height and the width
    classes: dict[str, int]
    unlabelled: int
    duplicates: list[list[str]]  # groups of paths
    bad_files: list[UnreadableFile]


class PreviewResult(TypedDict):
    """Where the picture is, and the settings of each view in it."""

    out: str
    views: dict[str, dict[str, Any]]


class InstalledMethod(TypedDict):
    """A method has a `summary`, or an `error` and no family if it fails to load."""

    name: str
    family: str | None
    package: str
    summary: NotRequired[str]
    error: NotRequired[str]


class NewMethodResult(TypedDict):
    """A new package."""

    name: str
    folder: str
    source: str  # the file to edit


class MethodReport(TypedDict):
    """How one method did in `check_method`."""

    method: str
    ok: bool
    checks: dict[str, str]  # by each check's title: "ok", or what to change
