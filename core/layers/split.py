"""A backbone in two parts: its last blocks, which are the top, and the trunk before them.

Shapes: b is the number of images, and d the backbone's `width`.
"""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from untaught.core.backbones.backbone import Backbone
from untaught.core.layers.freezing import first_layers_of_blocks, freeze_all_but_last
from untaught.data_pipeline.base.errors import UserError

_MIDDLE_DEPTHS = (1 / 2, 3 / 4, 1)  # as shares of the trunk


class Inside(NamedTuple):
    """What one forward pass shows of a backbone."""

    features: Tensor  # [b, d]
    trunk: Any  # the first top block's input, usually a tensor [b, ...]
    middle: Tensor  # [b, channels] the outputs of a few blocks of the trunk, each averaged over the image
    spread: Tensor  # [b, channels] the standard deviations of those outputs over the image, which describe its texture
    patches: Tensor  # [b, positions, channels] as `Split.run_dense` gives them


class Split:
    """Runs a backbone's top alone, on an output of its trunk that was kept. It takes any architecture.

    Args:
        backbone: The network. A `Split` holds no weights of its own.
        top_blocks: How many residual or transformer blocks the top has. By default it has a third of them.
    """

    def __init__(self, backbone: Backbone, top_blocks: int | None = None) -> None:
        self._backbone = backbone
        self._blocks = first_layers_of_blocks(backbone)
        self._top_blocks = top_blocks or max(len(self._blocks) // 3, 1)
        self._cut = len(self._blocks) - self._top_blocks
        if self._cut < 0:
            name = backbone.settings.name
            raise UserError(f"{name} has {len(self._blocks)} blocks, so its last {self._top_blocks} cannot be trained.")
        # A hybrid ViT has convolutional blocks too.
        self._is_stack_of_vit_blocks = backbone.is_vit and list(backbone.model.blocks) == self._blocks

    def trunk_weights(self) -> list[nn.Parameter]:
        """All that come before the top, a ViT's class token and positions among them."""
        layers = list(self._backbone.model.modules())
        trunk = layers[: layers.index(self._blocks[self._cut])]
        return [weight for layer in trunk for weight in layer.parameters(recurse=False)]

    def freeze_trunk(self) -> None:
        """Leaves it without gradients and optimizer state for good. Call it in the method's `__init__`."""
        freeze_all_but_last(self._backbone, self._top_blocks)

    def look_inside(self, images: Tensor) -> Inside:
        """Runs the whole backbone."""
        trunk = []
        middle = []
        spread = []

        def keep_moments(block: nn.Module, inputs: Any, output: Tensor) -> None:
            # Each position is normalised, since a few of a transformer's tokens are far longer than the others.
            positions = self._by_position(output, images)
            normalised = F.layer_norm(positions, positions.shape[-1:]).float()
            middle.append(normalised.mean(1))
            spread.append((normalised - middle[-1][:, None]).square().mean(1).sqrt())

        with ExitStack() as hooks:
            first_of_top = self._blocks[self._cut]
            hooks.enter_context(first_of_top.register_forward_pre_hook(lambda block, inputs: trunk.append(inputs[0])))
            for depth in sorted({max(math.ceil(self._cut * share), 1) for share in _MIDDLE_DEPTHS}):
                hooks.enter_context(self._blocks[depth - 1].register_forward_hook(keep_moments))
            features, patches = self.run_dense(images)
        return Inside(features, trunk[0], torch.cat(middle, 1), torch.cat(spread, 1), patches)

    def run_dense(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The features [b, d], and the last layer's patches [b, positions, channels].

        A user's module that gives only vectors has no positions.
        """
        model = self._backbone.model
        if hasattr(model, "forward_features") and hasattr(model, "forward_head"):
            unpooled = model.forward_features(images)
            return model.forward_head(unpooled), self._by_position(unpooled, images)
        output = model(images)
        if output.ndim == 4:
            return output.mean((2, 3)), self._by_position(output, images)
        return output, output[:, None][:, :0]

    def _by_position(self, x: Tensor, images: Tensor) -> Tensor:
        """A block's output as [b, positions, channels], without the prefix tokens that the model declares."""
        if x.ndim == 2:
            return x[:, None]
        if x.ndim == 3:
            return x[:, getattr(self._backbone.model, "num_prefix_tokens", 0) :]
        return self._backbone.as_grid(x, images).flatten(1, 2)

    def run_top(self, trunk: Tensor, image_shape: tuple[int, int, int], keep: Tensor | None = None) -> Tensor:
        """The features [b, d], from the `Inside.trunk` of images [b, *image_shape].

        `keep` is as in `Backbone.tokens`, and needs `drops_patches`.
        """
        return self.run_top_dense(trunk, image_shape, keep)[0]

    def run_top_dense(
        self, trunk: Tensor, image_shape: tuple[int, int, int], keep: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `run_top`, with the patches of `run_dense` too. With `keep`, they are the kept ones, in its order."""
        # The blank images differ in number from the real ones, so that no path around the cut can broadcast unnoticed.
        blank = trunk.new_zeros(3 if len(trunk) == 2 else 2, *image_shape)
        if self._is_stack_of_vit_blocks:
            return self._run_vit_top(trunk, blank[:1], keep)
        # The model's own `forward` runs, on the blank images as far as the cut.
        with self._blocks[self._cut].register_forward_pre_hook(lambda block, inputs: (trunk, *inputs[1:])):
            return self.run_dense(blank)

    @property
    def drops_patches(self) -> bool:
        """Whether the top can run on some of the patches, which it can where they carry their own positions."""
        return self._is_stack_of_vit_blocks and getattr(self._backbone.model, "rope", None) is None

    def _run_vit_top(self, x: Tensor, blank: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
        vit = self._backbone.model
        rotations = None if self.drops_patches else self._backbone.embed_patches(blank)[1]
        if keep is not None:
            patches = x[:, vit.num_prefix_tokens :].take_along_dim(keep[..., None], 1)
            x = torch.cat([x[:, : vit.num_prefix_tokens], patches], 1)
        tokens = vit.norm(self._backbone.run_blocks(x, rotations, start=self._cut))
        return vit.forward_head(tokens), tokens[:, vit.num_prefix_tokens :]
