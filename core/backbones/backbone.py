"""A backbone as a method sees it, whichever architecture it has.

Shapes: b is the number of images, and d the backbone's `width`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from pydantic import ConfigDict
from timm.layers import build_sincos2d_pos_embed
from timm.models import Eva
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from untaught.core.backbones.architectures import create, examine, is_plain_vit, is_plugin, pooling_of_authors
from untaught.core.backbones.multicrop import join_by_size
from untaught.core.backbones.timm_additions import QUICK, TINY, adapt
from untaught.core.base.trust import is_object_name
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.settings import Settings

Edit = Callable[[Tensor], Tensor]
ANY_SIZE = {"dynamic_img_size": True, "strict_img_size": False}  # With these, a ViT and a Swin take crops of any size.
_SMALLEST_SIDE = 16


class NeedsViT(UserError):
    """The method works on patches, and the backbone is not a plain ViT."""


class BackboneSettings(Settings):
    """The user's choice of backbone. Any other key is an argument of the model."""

    model_config = ConfigDict(extra="allow")

    name: str
    small_stem: bool = False  # The first layers keep the resolution, for small images.
    authors_pooling: bool = False  # Pools as the model's authors do, where timm differs. Every new run sets it.


class Stage(NamedTuple):
    """A consecutive part of a network, from `Backbone.stages`."""

    path: str  # The name, within the model, of the module whose output is the stage's.
    channels: int
    reduction: int  # The image's side over the side of the stage's output.
    weights: list[nn.Parameter]


class Backbone(nn.Module):
    """A network from images [b, channels, height, width] to features [b, d].

    A method gets one by calling the factory that its `__init__` is given. Calling the backbone and `each` work with
    every architecture. `dense` and `stages` need more of the model, and `tokens` needs a plain ViT.

    Attributes:
        model: The network itself: a timm model, or the user's own module.
        width: d, the number of features.
    """

    # These three are for the engine. A method neither reads nor sets them.
    number: int | None = None  # Which call of the factory built it. A teacher's copy keeps its student's number.
    kept_tokens: Callable[[int, int], Tensor | None] | None = None  # Under --fast, picks the patches a student sees.
    joins_views = False  # Whether `each` may run several views in one forward pass.

    def __init__(
        self,
        settings: BackboneSettings,
        arguments: dict[str, Any],
        pretrained: bool = False,
        input_shape: tuple[int, int, int] = (3, 224, 224),
    ) -> None:
        """`settings` and `arguments` are enough to build it again. A user's module is tried on `input_shape`."""
        super().__init__()
        self.settings = settings
        self.arguments = arguments

        model_arguments = {key: value for key, value in arguments.items() if key != "batch_norm"}
        if pretrained:
            model_arguments["pretrained"] = True
        self.model: Any = create(settings.name, model_arguments)

        # A transformer gets smaller patches instead, and the others are taken as they are.
        keeps_its_stem = "patch_size" in arguments or settings.name in (TINY, QUICK) or is_plugin(settings.name)
        self.changes = {
            "small_stem": settings.small_stem and not keeps_its_stem,
            "batch_norm": arguments.get("batch_norm", True),
        }
        adapt(self.model, **self.changes)

        self.width: int = getattr(self.model, "head_hidden_size", None) or getattr(self.model, "num_features", 0)
        self._gives_a_map = False
        if is_object_name(settings.name) or not self.width:
            output = self._trial_output(input_shape)
            self.width = output.shape[1]
            self._gives_a_map = output.ndim == 4
            self.model.to(torch.get_default_device())

    @staticmethod
    def download(name: str) -> "Backbone":
        """A timm model with its pretrained weights."""
        accepted = examine(name).arguments
        arguments = {key: value for key, value in (ANY_SIZE | pooling_of_authors(name)).items() if key in accepted}
        try:
            return Backbone(BackboneSettings(name=name, authors_pooling=True), arguments, pretrained=True)
        except OSError as error:
            raise UserError(f"Cannot download the weights of {name}: {error}") from None

    # What works with every architecture.

    def forward(self, images: Tensor) -> Tensor:
        """The features [b, d]. If the model gives a feature map, they are its average over all positions."""
        if self.training and self.kept_tokens:
            patches = math.prod(side // self.patch_size for side in images.shape[2:])
            keep = self.kept_tokens(len(images), patches)
            if keep is not None:
                return self.model.forward_head(self.tokens(images, keep))
        output = self.model(images)
        return output.mean((2, 3)) if self._gives_a_map else output

    def each(self, views: Sequence[Tensor]) -> list[Tensor]:
        """`[self(x) for x in views]`. On a GPU, and without BatchNorm, views of one size take one forward pass."""
        if not self.joins_views:
            return [self(view) for view in views]
        features = torch.cat([self(joined) for joined in join_by_size(views)])
        return list(features.split([len(view) for view in views]))

    @property
    def is_vit(self) -> bool:
        """Whether the model is a plain ViT, with learned or rotary positions, so that `tokens` works."""
        return is_plain_vit(type(self.model))

    @property
    def patch_size(self) -> int:
        """The side of a transformer's patches, of which an image's side must be a multiple. For a ConvNet it is 1."""
        patch_embedding = getattr(self.model, "patch_embed", None)
        return getattr(patch_embedding, "patch_size", (1,))[0]

    @property
    def takes_any_size(self) -> bool:
        """Whether it runs on images of another size than the one that it was built for, as far as can be told."""
        if any(key in self.arguments for key in ANY_SIZE):
            return True
        name = self.settings.name
        return "img_size" not in self.arguments and not (is_plugin(name) or is_object_name(name))

    @property
    def smallest_side(self) -> int:
        """The side that leaves the last stage a 2 × 2 map. A smaller view saves little and teaches less."""
        feature_info = [] if self.settings.small_stem else getattr(self.model, "feature_info", [])
        sides = [2 * stage["reduction"] for stage in feature_info]
        return max([_SMALLEST_SIDE, *sides])

    def fit(self, side: float) -> int:
        """The nearest side that a view can have: a multiple of the patch size, or of 4. A tie rounds up."""
        stride = max(self.patch_size, 4)
        return max(round(side / stride + 0.1), 1) * stride

    # Feature maps.

    @property
    def grid_width(self) -> int:
        """The channels of the grid that `dense` gives. It differs from `width` where the model has a head."""
        if self._gives_a_map:
            return self.width
        return self._required("num_features")

    def dense(self, images: Tensor, edit: Edit | None = None) -> tuple[Tensor, Tensor]:
        """The features [b, d], and the last layer's grid [b, rows, columns, grid_width], from one forward pass.

        `edit` is as in `tokens`, and is for a ViT only.
        """
        if self._gives_a_map:
            feature_map = self.model(images)  # [b, d, rows, columns]
            return feature_map.mean((2, 3)), feature_map.permute(0, 2, 3, 1)
        unpooled = self._required("forward_features")(images) if edit is None else self.tokens(images, edit=edit)
        features = self._required("forward_head")(unpooled)
        return features, self.as_grid(unpooled, images)

    def as_grid(self, x: Tensor, images: Tensor) -> Tensor:
        """A layer's output `x` for `images`, in whichever layout the model has, as [b, rows, columns, channels].

        A transformer's class and register tokens are dropped.
        """
        if x.ndim == 3:
            patches = x[:, getattr(self.model, "num_prefix_tokens", 0) :]  # [b, rows · columns, channels]
            height, width = images.shape[2:]
            rows = round(math.sqrt(patches.shape[1] * height / width))
            return patches.unflatten(1, (rows, -1))
        if getattr(self.model, "output_fmt", None) == "NHWC":
            return x
        return x.permute(0, 2, 3, 1)

    def stages(self, most: int = 4) -> list[Stage]:
        """The network in at most `most` consecutive parts, which end where timm's `feature_info` has an entry."""
        entries = [entry for entry in self._required("feature_info") if entry["module"]]
        stage_count = min(most, len(entries))
        modules = list(self.model.modules())
        stages = []
        start = 0
        for number in range(1, stage_count + 1):
            entry = entries[math.ceil(len(entries) * number / stage_count) - 1]
            last_module = self.model.get_submodule(entry["module"])
            end = modules.index(last_module) + len(list(last_module.modules()))
            weights = [weight for module in modules[start:end] for weight in module.parameters(recurse=False)]
            stages.append(Stage(entry["module"], entry["num_chs"], entry["reduction"], weights))
            start = end
        return stages

    def watch(self, stage: Stage, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """Calls `hook` with the stage's output in each forward pass. A tensor that it returns replaces that output.

        Use it as `with backbone.watch(stage, hook): ...`, which removes the hook at the end.
        """
        layer = self.model.get_submodule(stage.path)
        return layer.register_forward_hook(lambda layer, inputs, output: hook(output))

    # For a plain ViT only.

    def tokens(self, images: Tensor, keep: Tensor | None = None, edit: Edit | None = None) -> Tensor:
        """A ViT's output tokens [b, prefix + patches, d]. The prefix is the class token, and then any registers.

        Args:
            images: [b, channels, height, width].
            keep: The numbers [b, kept] of the only patches that the transformer sees, as in MAE.
            edit: Maps the patch embeddings [b, patches, d] to new ones before positions are added. iBOT masks so.
        """
        return self.model.norm(self.run_blocks(*self.embed_patches(images, keep, edit)))

    def embed_patches(
        self, images: Tensor, keep: Tensor | None = None, edit: Edit | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The first block's input [b, prefix + patches, d], and the patches' rotations if positions are rotary.

        The arguments are those of `tokens`. Without `keep`, the rotations depend on the images' size alone.
        """
        vit = self.model
        x = vit.patch_embed(images)  # [b, patches, d], or [b, rows, columns, d] if the ViT takes any size.
        if edit is not None:
            x = edit(x.flatten(1, -2)).reshape(x.shape)
        x, rotations = vit._pos_embed(x) if isinstance(vit, Eva) else (vit._pos_embed(x), None)
        if keep is not None:
            prefix = x[:, : vit.num_prefix_tokens]
            kept = x[:, vit.num_prefix_tokens :].take_along_dim(keep[..., None], 1)
            x = torch.cat([prefix, kept], 1)
            if rotations is not None:
                # From [..., patches, angles] to [..., b, heads or 1, kept, angles], as attention broadcasts them.
                by_head = rotations if vit.rope_mixed else rotations[None]
                rotations = by_head[..., keep, :].transpose(-4, -3)
        return vit.norm_pre(x), rotations

    def run_blocks(self, x: Tensor, rotations: Tensor | None, start: int = 0, stop: int | None = None) -> Tensor:
        """Runs `blocks[start:stop]` on tokens [b, prefix + patches, d], without the final norm."""
        for number, block in list(enumerate(self.model.blocks))[start:stop]:
            if rotations is None:
                x = block(x)
            else:  # RoPE-Mixed learns other rotations for each block.
                x = block(x, rope=rotations[number] if self.model.rope_mixed else rotations)
        return x

    def fix_positions(self) -> None:
        """Gives a ViT sine-cosine position embeddings that do not train. Call it in the method's `__init__`.

        A ViT whose positions are rotary alone stays as it is.
        """
        positions = self.model.pos_embed  # [1, prefix + patches, d]
        if positions is None:
            return
        rows, columns = self.model.patch_embed.grid_size
        positions.requires_grad_(False).zero_()
        positions[0, -rows * columns :] = build_sincos2d_pos_embed([rows, columns], self.model.embed_dim)

    def _required(self, member: str) -> Any:
        if not hasattr(self.model, member):
            raise UserError(
                f"This needs a backbone with `{member}`, as timm's have, and {self.settings.name} has none."
            )
        return getattr(self.model, member)

    def _trial_output(self, input_shape: tuple[int, int, int]) -> Tensor:
        """Runs two blank images through a user's module, which need not say how wide its features are."""
        name = self.settings.name
        first_weight = next(self.model.parameters(), torch.empty(0))
        images = torch.zeros(2, *input_shape, device=first_weight.device)
        self.model.eval()  # So that BatchNorm's statistics stay as they are.
        try:
            with torch.no_grad(), first_weight.device:
                output = self.model(images)
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise UserError(
                f"The backbone {name} fails on images of shape {list(images.shape)}: {error}\n"
                "Check --image-size, and the number of channels, which --set channels= changes."
            ) from error
        self.model.train()
        if not (isinstance(output, Tensor) and output.ndim in (2, 4)):
            found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise UserError(
                f"The backbone {name} must give features [n, d] or a feature map [n, d, height, width], and for 2 "
                f"images it gives {found}."
            )
        return output


@dataclass(frozen=True)
class Backbones:
    """The factory that a method's `__init__` gets. Each call builds a new backbone of the user's choice.

    Attributes:
        pretrained: Whether the backbones will get weights after the method's `__init__`, from `--init` or from the
            user's own instance. A method must then not change their architecture.
    """

    settings: BackboneSettings
    image_size: int
    channels: int = 3
    pretrained: bool = False
    _numbers: Iterator[int] = field(default_factory=count)

    def __call__(
        self,
        *,
        channels: int | None = None,
        image_size: int | None = None,
        vit: bool = False,
        drop_path: float = 0.0,
        batch_norm: bool = True,
        **wishes: Any,
    ) -> Backbone:
        """Builds a backbone. The user's own `backbone.*` settings win over all that is asked for here.

        Args:
            channels: Of its input, if not the run's.
            image_size: Of its input, if not the run's.
            vit: Insists on a plain ViT, for `Backbone.tokens`.
            drop_path: A transformer's rate of stochastic depth.
            batch_norm: With False, each BatchNorm becomes a layer that normalises each image alone.
            wishes: More arguments for the model. Those that it does not take are dropped.
        """
        name = self.settings.name
        channels = channels or self.channels
        image_size = image_size or self.image_size
        kind, accepted = examine(name)
        if vit and not is_plain_vit(kind):
            raise NeedsViT(
                f"This method works on a ViT's patches, and {name} is not a plain ViT. "
                "Use one such as --backbone vit_small_patch16_224."
            )
        # A module from Python may be written for just these channels, which its trial will show.
        if channels != 3 and "in_chans" not in accepted and not is_object_name(name):
            raise UserError(f"This run feeds {name} with {channels} channels, so it must take an argument `in_chans`.")

        pooling = pooling_of_authors(name) if self.settings.authors_pooling else {}
        wanted = {"in_chans": channels, "img_size": image_size, **ANY_SIZE, **pooling, **wishes}
        is_transformer = "img_size" in accepted
        if is_transformer:
            wanted["drop_path_rate"] = drop_path
        if self.settings.small_stem:
            wanted["patch_size"] = self._small_patch_size(is_pyramid="depths" in accepted)
        arguments = {key: value for key, value in wanted.items() if key in accepted}
        if not batch_norm:
            arguments["batch_norm"] = False
        arguments |= self.settings.model_extra or {}

        backbone = Backbone(self.settings, arguments, input_shape=(channels, image_size, image_size))
        backbone.number = next(self._numbers)
        return backbone

    def _small_patch_size(self, is_pyramid: bool) -> int:
        """A plain transformer gets a grid of about 8 × 8. A pyramid halves its grid three times, so it starts finer."""
        side = self.image_size
        if is_pyramid:
            return max(side // 32, 1)
        divisors = [size for size in range(1, side) if side % size == 0]
        return min(divisors, key=lambda size: abs(size - side / 8))
