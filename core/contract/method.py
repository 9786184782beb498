"""The contract between a method and the engine.

An item is one image or vector of the data set, known by its position in the index. An example is one entry of a batch:
usually one item, but a pair or a list for some methods. b is the number of examples in a micro-batch.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from untaught.core.backbones.backbone import Backbone, Backbones
from untaught.core.backbones.pretrained import Pretrained
from untaught.core.base.clock import Clock
from untaught.core.contract.fixed_views import FixedViews, FrozenOutputs
from untaught.core.contract.scan import Scan
from untaught.core.contract.step import Step
from untaught.core.optim.segments import Rule
from untaught.core.optim.settings import Optimizer
from untaught.data_pipeline.base.devices import to_device
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.randomness import Key, generator, permutation
from untaught.data_pipeline.base.settings import Settings, deep_merge
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.index.block_shuffle import Blocks
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.sources.relations import Relations
from untaught.data_pipeline.views.view import SMALL_IMAGE_SIZE, View

Result = TypeVar("Result")

_VIT_LARGE_WIDTH = 1024


@dataclass(frozen=True)
class Data:
    """What a method may know about the data set.

    Attributes:
        size: The number of items.
        image_size: The side of a view that does not state its own.
        seed: The run's seed.
        channels: The channels of an image.
        classes: The names of the classes, in the order of their numbers.
        labels: [size] on the CPU. Each item's class number, or -1.
        batch_size: The examples in the global batch.
        normalisation: The mean and standard deviation that views are normalised with.
        blocks: How the items lie in storage, if they are shuffled in blocks.
        locations: A function from index positions to the items' files.
        relations: What `--pairs` or `--rankings` gave.
    """

    size: int
    image_size: int
    seed: int = 0
    channels: int = 3
    classes: tuple[str, ...] = ()
    labels: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long), repr=False)
    batch_size: int = 256
    normalisation: Normalisation = field(default_factory=Normalisation)
    blocks: Blocks | None = field(default=None, repr=False)
    locations: Callable[[Tensor], list[str]] | None = field(default=None, repr=False)
    relations: Relations | None = field(default=None, repr=False)

    def shuffled(self, epoch: int) -> Tensor:
        """Every index position once, in a random order that the data's storage serves well."""
        if self.blocks:
            return self.blocks.shuffled(self.seed, epoch)
        return permutation(self.size, self.seed, "order", epoch)

    def pixels(self, images: Tensor) -> Tensor:
        """Undoes the normalisation of images [b, channels, height, width], so that they lie in [0, 1]."""
        mean = to_device(torch.tensor(self.normalisation.mean), images.device)
        std = to_device(torch.tensor(self.normalisation.std), images.device)
        return images * std[:, None, None] + mean[:, None, None]

    def rng(self, *keys: Key) -> torch.Generator:
        """A CPU generator that depends on the run's seed and these keys alone."""
        return generator(self.seed, "data", *keys)


@dataclass(frozen=True)
class Loss:
    """What `Method.loss` returns when it has more to report than the value.

    Attributes:
        value: The scalar to minimise: a mean over this worker's examples, or a figure of the whole global batch.
        metrics: Scalars to log.
        means: Means over the examples that the loss saw. `Method.update` gets their means over the global batch.
        rows: Tensors with one entry per example. `Method.update` gets those of the global batch, in order.
    """

    value: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    means: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Setup:
    """What a paper's settings may depend on. `Recipe.large` is given one.

    Attributes:
        batch_size: The examples in the global batch.
        vit_width: The width of a plain ViT, and 0 for any other backbone.
        resnet: Whether the backbone is a ResNet.
    """

    batch_size: int
    vit_width: int = 0
    resnet: bool = False

    @property
    def large_vit(self) -> bool:
        """Whether the backbone is ViT-L or wider."""
        return self.vit_width >= _VIT_LARGE_WIDTH


class Recipe(Settings):
    """A method's defaults for the run. Whatever the user sets takes precedence.

    Attributes:
        epochs: The length of the run. Warm-ups and other durations are stated for a run of this length.
        optimizer: The optimizer and its schedules.
        backbone: The name of the backbone.
        init: The pretrained weights to start from, as `--init` names them. The recipe is then for such weights.
        batch_size: In items. Where an example has several, the batch has as many examples as hold about this many.
        image_size: The side of the views.
        momentum_batch: The batch size that `method.momentum` is stated for, above 64 px.
        large: A function to the settings that differ above 64 px, for a given batch size and backbone.
        small: The settings that differ for images of 64 px or less, laid out like a config file.
        small_stem_up_to: The largest of those sizes at which a ResNet gets the small-image stem.
        vit: The settings that differ, after those, where the backbone is a plain ViT.
        vectors: The settings that differ where the items are feature vectors.
        fast: The settings that differ, after all those for images, under `--fast`. They are for random weights.
    """

    epochs: float
    optimizer: Optimizer
    backbone: str = "resnet50"
    init: str | None = None
    batch_size: int = 256
    image_size: int = 224
    momentum_batch: int | None = None
    large: Callable[[Setup], dict[str, Any]] | None = None
    small: dict[str, Any] = {}
    small_stem_up_to: int = SMALL_IMAGE_SIZE
    vit: dict[str, Any] = {}
    vectors: dict[str, Any] = {}
    fast: dict[str, Any] = {}

    def but(self, changes: Mapping[str, Any]) -> "Recipe":
        """A copy with these changes, for a variant of a method. Nested mappings are merged, not replaced.

        The copy has no `fast` but that of `changes`, since what pays for one method may not for its variant.
        """
        return Recipe.parse(deep_merge(self.model_dump(exclude={"fast"}), changes), prefix="recipe.")


class Method(nn.Module):
    """A way to train an encoder. Subclass this and give `Config`, `__init__`, `embed`, `loss`, `views` and `recipe`.

    In each step the engine calls `embed` on every micro-batch, calls `loss` on the results, takes an optimizer step,
    moves every `Teacher`, and calls `update`. Devices, precision, workers and checkpoints are the engine's business.

    Attributes:
        Config: The method's typed settings, which users reach as `method.NAME`.
        recipe: The defaults for the run.
        views: The augmented views that the loader makes of each image.
        backbone: The network that `encoder` returns, unless that is overridden.
        contract: The version of this contract that the method is written for.
        family: The heading under which `untaught methods` lists it.
        separable: Whether the loss is a mean over examples that are each scored without the others. If so, `loss` runs
            on each micro-batch. If not, it sees the whole batch, and `embed` may run twice.
        needs_labels: Whether it reads labels. Only then is a Python data set searched for them.
        learns_from_relations: Whether it takes `--pairs` and `--rankings`, and feature vectors as items.
        double_backward: Whether `embed` calls `torch.autograd.grad` with `create_graph`.
        any_size: Whether `embed` takes the smaller views and fewer tokens of `--fast`.
        any_count: Whether `embed` and `loss` take more draws of the views, as `fast.draws` gives them. A subclass that
            overrides either must say so again.
        relative_cost: Below 1 where a step costs far less than training the encoder on one full-size view of each
            image. Monitors then look less often.
        embedding: The output of `embed` that monitors watch for a collapse, if there is one of that name.
        collapse_advice: What to tell a user whose run collapses.
        uniform_advice: What to tell a user when the `assignments` are uniform.
        one_prototype_advice: What to tell a user when the `assignments` put all images on one prototype.
    """

    Config: ClassVar[type[Settings]] = Settings
    recipe: ClassVar[Recipe]
    views: Sequence[View]
    backbone: Backbone

    contract: ClassVar[int] = 1
    family: ClassVar[str] = "other"
    separable: bool = False
    needs_labels: ClassVar[bool] = False
    learns_from_relations: ClassVar[bool] = False
    double_backward: ClassVar[bool] = False
    any_size: ClassVar[bool] = True
    any_count: ClassVar[bool] = False
    relative_cost: ClassVar[float] = 1.0

    embedding: ClassVar[str] = "z"
    collapse_advice: ClassVar[str] = "Try a lower --lr or a longer warm-up, and look at the views with `preview`."
    uniform_advice: str = ""
    one_prototype_advice: str = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.forward is not Method.forward:
            raise UserError(
                f"{cls.__name__} defines `forward`, which is reserved for the engine. Give yours another name, and "
                "call it from `embed`."
            )
        if {"embed", "loss"} & vars(cls).keys() and "any_count" not in vars(cls):
            cls.any_count = False

    def __init__(self, config: Any, backbone: Backbones, data: Data) -> None:
        """Keeps `config` and `data`. A subclass then builds its networks, and calls `backbone()` for each backbone."""
        super().__init__()
        self.config = config
        self.data = data

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Runs the networks on one micro-batch, under autocast, and returns named tensors [b, ...].

        The outputs of all micro-batches are concatenated, so only their first dimension may depend on the batch. Pad
        a ragged output to a fixed length, and return its mask as another output. This must change no state, because
        the engine may call it twice for one micro-batch.
        """
        raise NotImplementedError

    def loss(self, out: dict[str, Tensor], step: Step) -> Tensor | Loss:
        """Scores the outputs of `embed`, in fp32, and changes no state.

        `out` holds all of this worker's examples, or one micro-batch of them if the method is `separable`.
        """
        raise NotImplementedError

    def update(self, stats: dict[str, Tensor], step: Step) -> None:
        """Moves buffers, such as a queue or a centre, after each optimizer step.

        `stats` holds the `means` and `rows` of the `Loss` for the global batch, and is the same on every worker.
        """

    def assignments(self, embeddings: Tensor, step: Step) -> Tensor:
        """The loss's target probabilities [n, prototypes] for embeddings [n, d], whose entropies monitors watch.

        Only a method with prototypes defines this. It must change no state.
        """
        raise NotImplementedError

    def refresh_due(self, clock: Clock) -> bool:
        """Whether `refresh` runs before this step. It must depend on the clock alone, so that all workers agree."""
        return False

    def refresh(self, step: Step, scan: Scan) -> None:
        """Rebuilds buffers, such as cluster labels, from a pass over the whole data set."""

    def step_kind(self, clock: Clock) -> Hashable:
        """Names the step's phase, in a method whose phases differ in cost. `--time` times a few steps of each.

        It must depend on the clock alone, and a phase must begin the run or last a fixed share of it.
        """
        return None

    def frozen(self, batch: Batch) -> dict[str, Tensor]:
        """The work on one micro-batch that training never changes, such as a frozen teacher's: named tensors [b, ...].

        Define it together with `fixed_views`. The engine then runs it once for each fixed view, in evaluation mode,
        and hands the result to `embed` as `batch.frozen`. Where that is empty, `embed` must do the work itself.
        """
        raise NotImplementedError

    def fixed_views(self, clock: Clock, room: int) -> FixedViews | None:
        """Which views to fix in a run of this length, if any. The cache has `room` for so many images × draws."""
        return None

    def prepare(self, step: Step, outputs: FrozenOutputs) -> str | None:
        """Derives what it needs from the fixed views' outputs. It runs at every start, so that needs no checkpoint.

        If there is nothing to learn, it returns why. The run then skips to its last step, and shows the reason.
        """
        return None

    def order(self, epoch: int) -> Tensor:
        """The epoch's examples as index positions: [examples], or [examples, items]. Every epoch has as many."""
        return self.data.shuffled(epoch)

    def rules(self) -> Sequence[Rule]:
        """The parameters that the optimizer treats differently, for example with another learning rate."""
        return ()

    def encoder(self) -> nn.Module:
        """The network, from normalised images to features, that the run saves."""
        return self.backbone

    def initialise(self, source: str) -> None:
        """Loads the weights of `--init`, after `__init__`. By default they go into every backbone."""
        Pretrained(source).load_into(self)

    def forward(self, work: Callable[..., Result], *inputs: Tensor) -> Result:
        """For the engine only. It calls `embed` and `loss` through this, as ZeRO gathers weights only in `forward`."""
        return work(*inputs)
