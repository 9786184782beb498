"""Adapting a pretrained model to unlabelled images.

b is the number of examples, n that of the images that the run learns from, and d the width of the features.
"""

import copy
import math
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from untaught.core import (
    Backbones,
    Batch,
    Clock,
    Data,
    FixedViews,
    FrozenOutputs,
    Loss,
    Method,
    Optimizer,
    Recipe,
    Rule,
    Settings,
    Split,
    Step,
    Teacher,
    UserError,
    View,
    align,
    diffusion_map,
    explained_share,
    stable_directions,
)

_SMALLEST_VIEW = 112  # What is learnt at half the size holds at the full size, for a quarter of the work.
_FEWEST_DRAWS = 3  # They show how the views of one image differ.
_MOST_DRAWS = 8
_USES_OF_A_VIEW = 3  # With these, the frozen work takes about half of a short run.

_JUDGED_IMAGES = 256  # Novelty grows with their number, so the two bounds below hold for this one.
_FAMILIAR = 0.17  # The novelty up to which the model is left alone,
_NOVEL = 0.45  # and that from which it is adapted in full.
_FULL_STRENGTH = 0.9

_GRAPH_WIDTH = 64  # The stable directions in which neighbours are found,
_DETAIL_WIDTH = 256  # and those that the targets keep.
_MAP_WIDTH = 128
_MOST_DESCRIBED_VIEWS = 150_000  # Every worker holds their descriptions.

_ANCHORS = 8  # The patches of a view whose stock features are kept. They add an eighth to a ViT's cache.

_TRUNK_LR_SCALE = 0.1


class Adapt(Method):
    """Adapt: a pretrained model learns to set apart the clusters that its own layers find in the images.

    The stock model describes each image by its features and its middle layers. Whitened against the differences
    between views, these give a graph of neighbours. An image's target t joins its diffusion map on that graph with
    the whitened description. With the unit vectors s of the student and s₀ of the stock model for one view, and their
    features p and p₀ of a few of its patches:

        loss = 1 - cos(s, strength · t + (1 - strength) · s₀) + patch_weight · mean (1 - cos(p, p₀))

    The strength follows from the images' novelty: the share of the stock features that the middle layers predict.
    Where the last layers recognise things, they add much that is new, and the model is changed little or not at all.
    """

    class Config(Settings):
        """How far the model moves, which part of it, and what its targets are made of."""

        strength: float | None = Field(None, gt=0, le=1)  # by default it follows from the novelty
        images: PositiveInt = 50_000  # the most that it learns from
        blocks: PositiveInt | None = None  # that train at first; by default the last third
        trunk_after: PositiveInt = 500_000  # the examples after which the other blocks are ramped in
        trunk_images: PositiveInt = 5000  # with fewer images than this, those blocks stay frozen
        cache_trunk: bool = True  # false for a network with a path around its blocks, such as a DenseNet
        patches: float = Field(0.375, gt=0, le=1)  # the share that a ViT's last blocks see of a cached view
        neighbours: PositiveInt | None = None  # by default 0.4 √n
        walk: PositiveInt = 24  # the steps of diffusion
        detail: NonNegativeFloat = 0.7  # the length of the whitened description, beside a diffusion map of length 1
        texture: NonNegativeFloat = 1.0  # the weight of the middle layers' spread in the description, beside their mean
        described_draws: int = Field(_MOST_DRAWS, ge=_FEWEST_DRAWS)  # the most views that describe an image
        patch_weight: NonNegativeFloat = 4.0  # of the term that holds the patches' features near the stock ones

    targets: Tensor  # [n, d]
    row_of_item: Tensor  # [size of the data set] each item's row in `targets`

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone()
        self.is_pretrained = backbone.pretrained
        self.stock = Teacher(copy.deepcopy(self.backbone), momentum=None)
        self.split = Split(self.backbone, config.blocks)
        self.stock_split = Split(self.stock.network, config.blocks)  # type: ignore[arg-type]
        self.most_images = min(data.size, config.images)
        if self.most_images < config.trunk_images:
            self.split.freeze_trunk()

        size = data.image_size
        if self.backbone.takes_any_size and size > _SMALLEST_VIEW:
            size = self.backbone.fit(max(size / 2, _SMALLEST_VIEW))
        colours = {"jitter": 0.8, "brightness": 0.15, "contrast": 0.15, "saturation": 0.15, "hue": 0.04}
        self.views = (View(size=size, crop=(0.35, 1)).but(**colours),)

        # `prepare` replaces these.
        self.novelty = 0.0
        self.strength = _FULL_STRENGTH
        self.register_buffer("targets", F.normalize(torch.ones(1, self.backbone.width)), persistent=False)
        self.register_buffer("row_of_item", torch.zeros(data.size, dtype=torch.int32), persistent=False)

    def train(self, mode: bool = True) -> Self:
        """The backbone stays in evaluation mode, or its BatchNorm would take on the statistics of the small views."""
        super().train(mode)
        self.backbone.eval()
        return self

    def order(self, epoch: int) -> Tensor:
        """An epoch is one pass over the images that the run may learn from."""
        sample = self.data.shuffled(0)[: self.most_images]
        return sample[torch.randperm(len(sample), generator=self.data.rng("order", epoch))] if epoch else sample

    def fixed_views(self, clock: Clock, room: int) -> FixedViews:
        """A longer run takes more images, and then more views of each."""
        fewest_images = min(self.most_images, max(_JUDGED_IMAGES, clock.batch_size))
        if room < fewest_images * _FEWEST_DRAWS:
            raise UserError(f"frozen_cache holds {room:,} views, and adapt needs {fewest_images * _FEWEST_DRAWS:,}.")
        views = min(clock.total * clock.batch_size // _USES_OF_A_VIEW, room)
        images = min(max(views // _FEWEST_DRAWS, fewest_images), self.most_images)
        draws = min(max(views // images, _FEWEST_DRAWS), _MOST_DRAWS)
        steps = self._trunk_starts_at(clock) if self.config.cache_trunk else 0
        return FixedViews(images, draws, steps, pixels=False)

    def frozen(self, batch: Batch) -> dict[str, Tensor]:
        """The stock model's features, the moments of its middle layers, a few patches, and the output of its trunk."""
        inside = self.stock_split.look_inside(self._view(batch))
        outputs = {"features": inside.features, "middle": inside.middle}
        if self.config.texture:
            outputs["spread"] = inside.spread
        if not self.config.cache_trunk:
            return outputs
        outputs |= self._anchors(batch, inside.patches)
        if not isinstance(inside.trunk, Tensor):
            raise UserError("This backbone has paths around its blocks. Add --set method.cache_trunk=false.")
        return outputs | {"trunk": inside.trunk}

    def prepare(self, step: Step, outputs: FrozenOutputs) -> str | None:
        """Chooses the strength, and makes the targets."""
        images = len(outputs.items)
        judged = min(images, _JUDGED_IMAGES)
        middle, features = (outputs.read(name, judged, 1) for name in ("middle", "features"))
        novelty = explained_share(_standardised(middle)[0], features[0])
        # Machines may round differently, and all workers must hold the same values.
        self.novelty = float(step.max(self.targets.new_tensor(novelty)))
        share = min(max((self.novelty - _FAMILIAR) / (_NOVEL - _FAMILIAR), 0), 1)
        if not self.is_pretrained:  # Random weights have nothing to lose.
            share = 1
        self.strength = self.config.strength or _FULL_STRENGTH * share
        if not self.strength:
            return (
                f"The model knows these images well, or there are too few to tell: their novelty is {self.novelty:.2f}."
                " Adapting could only harm it, so it is saved unchanged. To insist, add --set method.strength=0.3."
            )

        self.targets = step.max(self._targets(outputs, step))
        self.row_of_item[outputs.items] = torch.arange(images, dtype=torch.int32, device=outputs.items.device)
        return None

    def _targets(self, outputs: FrozenOutputs, step: Step) -> Tensor:
        """[n, d]. They are turned so that the model has to change least."""
        images = len(outputs.items)
        draws = min(outputs.draws, self.config.described_draws, max(_MOST_DESCRIBED_VIEWS // images, _FEWEST_DRAWS))
        features = outputs.read("features", images, draws)
        parts = [_unit_variance(features), _unit_variance(_standardised(outputs.read("middle", images, draws)))]
        if self.config.texture:
            parts.append(self.config.texture * _unit_variance(_standardised(outputs.read("spread", images, draws))))
        stable = stable_directions(torch.cat(parts, -1), _DETAIL_WIDTH)
        neighbours = self.config.neighbours or math.ceil(0.4 * math.sqrt(len(stable)))
        noise = step.normal(len(stable), _MAP_WIDTH)
        clusters = diffusion_map(stable[:, :_GRAPH_WIDTH], neighbours, self.config.walk, noise)
        joined = torch.cat([clusters, self.config.detail * F.normalize(stable)], 1)
        return F.normalize(align(joined, features.mean(0)))

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """The student's features and what they should be, both [b, d], and how far its patches have drifted, [b]."""
        stock = batch.frozen or self._run_stock(batch)
        places = stock.get("places")
        if batch.frozen:
            features, patches = self._run_top(batch, places)
        else:
            features, patches = self.split.run_dense(self._view(batch))
            patches = patches if places is None else _at(patches, places)
        # The target of an unreadable image was made from its substitute too.
        items = batch.index if batch.asked is None else batch.asked
        target = torch.lerp(
            F.normalize(stock["features"].float()), self.targets[self.row_of_item[items]], self.strength
        )
        out = {"z": features, "target": target}
        return out if places is None else out | {"drift": self._drift(patches, stock["anchors"])}

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        """The mean cosine distances. Without strength it is zero, and nothing moves."""
        distance = 1 - F.cosine_similarity(out["z"], out["target"]).mean()
        metrics = {name: torch.full_like(distance, getattr(self, name)) for name in ("novelty", "strength")}
        if "drift" in out:
            metrics["patch_drift"] = out["drift"].mean()
            distance = distance + self.config.patch_weight * metrics["patch_drift"]
        return Loss(distance if self.strength else 0 * distance, metrics)

    def rules(self) -> list[Rule]:
        """The rate follows the strength. The trunk waits, and then its rate rises for as long again."""

        def trunk_lr_scale(clock: Clock) -> float:
            start = self._trunk_starts_at(clock)
            return _TRUNK_LR_SCALE * min(max(clock.index + 1 - start, 0) / start, 1)

        return [
            Rule(self.backbone, lr_scale=lambda clock: self.strength),
            Rule(self.split.trunk_weights(), trunk_lr_scale, active=lambda clock: trunk_lr_scale(clock) > 0),
        ]

    def _trunk_starts_at(self, clock: Clock) -> int:
        """It does not depend on the data, so that `--from` never goes back to the cache once the trunk has moved."""
        return math.ceil(self.config.trunk_after / clock.batch_size)

    def _view(self, batch: Batch) -> Tensor:
        if len(batch.views) != 1:
            raise UserError("adapt takes one view of an image in each step, so views.count must be 1.")
        return batch.views[0]

    def _run_stock(self, batch: Batch) -> dict[str, Tensor]:
        """What a step with fresh views needs of `frozen`."""
        features, patches = self.stock.run(lambda network: self.stock_split.run_dense(self._view(batch)))
        return {"features": features, **self._anchors(batch, patches)}

    def _anchors(self, batch: Batch, patches: Tensor) -> dict[str, Tensor]:
        """A few random `places` [b, k] among the patches [b, positions, channels], and the `anchors` there."""
        positions = patches.shape[1]
        if not self.config.patch_weight or positions < 2:
            return {}
        places = batch.uniform("anchors", positions).argsort(1)[:, : min(_ANCHORS, self._seen_patches(positions))]
        return {"places": places, "anchors": _at(patches, places)}

    def _seen_patches(self, positions: int) -> int:
        return math.ceil(self.config.patches * positions) if self.split.drops_patches else positions

    def _drift(self, patches: Tensor, anchors: Tensor) -> Tensor:
        """The mean cosine distance [b] between the student's and the stock model's patches, both [b, k, channels]."""
        both = torch.stack([patches.float(), anchors.float()])
        if getattr(self.backbone.model, "global_pool", None) != "token":
            both = both - both.mean(2, keepdim=True)  # The patches' mean makes the features, so it must be free.
        return 1 - F.cosine_similarity(both[0], both[1], dim=-1).mean(1)

    def _run_top(self, batch: Batch, places: Tensor | None) -> tuple[Tensor, Tensor]:
        """The features, and the patches at these places."""
        side = self.views[0].pixels
        keep = None
        if self.split.drops_patches:
            positions = (side // self.backbone.patch_size) ** 2
            ranks = batch.uniform("patches", positions)
            if places is not None:  # These come first, in their order.
                first = torch.arange(places.shape[1], device=places.device).expand_as(places)
                ranks = ranks.scatter(1, places, (first - places.shape[1]).to(ranks.dtype))
                places = first
            keep = ranks.argsort(1)[:, : self._seen_patches(positions)]
        try:
            features, patches = self.split.run_top_dense(batch.frozen["trunk"], (self.data.channels, side, side), keep)
        except RuntimeError as error:
            if "size" not in str(error).lower():
                raise
            raise UserError(
                f"This backbone's last blocks do not run on their own: {error}\nAdd --set method.cache_trunk=false."
            ) from error
        return features, patches if places is None else _at(patches, places)

    family = "teacher and student"
    separable = True
    any_size = False
    relative_cost = 0.1
    recipe = Recipe(
        backbone="vit_small_patch14_dinov2",
        init="vit_small_patch14_dinov2",
        epochs=10,
        batch_size=64,
        optimizer=Optimizer(name="adamw", lr=6e-4, lr_scaling="sqrt", betas=(0.9, 0.95), warmup_epochs=1, clip_norm=1),
    )


def _at(patches: Tensor, places: Tensor) -> Tensor:
    """Each example's patches [b, positions, channels] at its places [b, k]."""
    return patches.take_along_dim(places[..., None], 1)


def _standardised(x: Tensor) -> Tensor:
    """Each channel of [draws, n, channels] gets a mean of 0 and a variance of 1, unless it is all but constant."""
    deviations = x.std((0, 1))
    return (x - x.mean((0, 1))) / (deviations + 1e-3 * deviations.mean() + 1e-12)


def _unit_variance(x: Tensor) -> Tensor:
    """[draws, n, channels], centred, and scaled so that the channels' variances add up to 1."""
    centred = x - x.mean((0, 1))
    return centred / (centred.square().sum(-1).mean().sqrt() + 1e-12)
