"""Stochastic depth and token dropping, drawn from each example's own seed so that no layout or replay changes them.

A layer's input has one row for each view of each example, laid out as `torch.cat(views)` does.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from timm.layers import DropPath
from timm.models.eva import EvaBlock
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from untaught.core.backbones.multicrop import by_view
from untaught.core.layers.batch_norm import GroupedBatchNorm
from untaught.core.layers.replace import replace_layers
from untaught.data_pipeline.base.devices import to_device
from untaught.data_pipeline.base.randomness import derive, uniform

_FEWEST_TOKENS = 16  # that token dropping leaves
_SKIP_ABOVE_RATE = 0.1  # Up to this rate, gathering the kept rows costs about what skipping the others saves.
_ROW_MULTIPLE = 8  # A branch runs on a multiple of this many rows, so that few shapes occur, and never an empty one.


class Paths(NamedTuple):
    """Which rows one call of one drop-path layer keeps."""

    factors: Tensor  # for each row that the branch runs on: 0 if it is dropped, and otherwise the layer's `scale`
    rows: Tensor | None = None  # the numbers of those rows, unless the branch runs on all


class SeededNoise:
    """Replaces a model's `DropPath` layers, and draws for them from the current micro-batch's seeds.

    Attributes:
        calls: How often each layer, by its number, has drawn in this micro-batch. Each call gets its own numbers.
        token_drops: How often tokens have been dropped in this micro-batch.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._layers: list[SeededDropPath] = []
        replace_layers(model, self._replacement)
        for block in model.modules():
            if _can_skip_rows(block):
                _make_skip_rows(block)
        self.begin(torch.empty(0))

    def begin(self, seeds: Tensor, tokens: float = 1.0) -> None:
        """Starts a micro-batch, or its replay, in which students see this share of their `tokens`.

        `seeds` [examples] are on the host, so that the number of kept rows is known without waiting for a GPU.
        """
        self._seeds = seeds
        self._token_share = tokens
        self.token_drops = 0
        self.calls: Counter[int] = Counter()
        self._draws: dict[tuple[int, int], _Draw] = {}  # by the call's number and its number of views

    def draw(self, layer: int, rows: int) -> Paths:
        """The paths for the next call of this layer, on an input of this many rows."""
        call = self.calls[layer]
        self.calls[layer] += 1
        views = rows // len(self._seeds)
        if (call, views) not in self._draws:
            self._draws[call, views] = self._draw_for_all_layers(call, views)
        draw = self._draws[call, views]
        return draw.kept_rows(layer) if self._layers[layer].skips else draw.all_rows(layer)

    def kept_tokens(self, rows: int, patches: int) -> Tensor | None:
        """[rows, kept]: the numbers of the patches that a student sees in each row, or None for all of them."""
        kept = max(round(patches * self._token_share), _FEWEST_TOKENS)
        if kept >= patches or rows % len(self._seeds):
            return None
        views = rows // len(self._seeds)
        self.token_drops += 1
        seeds = to_device(derive(self._seeds, "tokens", self.token_drops), self._device)
        scores = by_view(uniform(seeds, views, patches))  # [rows, patches]
        return scores.argsort(dim=-1, stable=True)[:, :kept]

    def _replacement(self, name: str, layer: nn.Module) -> nn.Module | None:
        if not isinstance(layer, DropPath | SeededDropPath) or not layer.drop_prob:
            return None
        replacement = SeededDropPath(layer.drop_prob, layer.scale_by_keep, self, number=len(self._layers))
        self._layers.append(replacement)
        return replacement

    def _draw_for_all_layers(self, call: int, views: int) -> "_Draw":
        """One hash serves a whole pass through the model, since a hash for each layer would cost the host more."""
        numbers = uniform(derive(self._seeds, "drop path", call), views, len(self._layers))  # [examples, views, layers]
        numbers = numbers.permute(2, 1, 0).flatten(1)  # [layers, rows]
        settings = torch.tensor([(layer.drop_prob, layer.scale) for layer in self._layers])
        rates, scales = settings.T[..., None]  # each [layers, 1]
        is_kept = numbers >= rates
        return _Draw(is_kept * scales, self._device)


class _Draw:
    """The factors [layers, rows] of one pass through the model. Those of all layers go to the device together."""

    def __init__(self, factors: Tensor, device: torch.device) -> None:
        self._factors = factors
        self._device = device

    def all_rows(self, layer: int) -> Paths:
        return Paths(self._on_device[layer])

    def kept_rows(self, layer: int) -> Paths:
        """The kept rows, padded with dropped ones, whose factor is 0."""
        factors, rows, kept_counts = self._kept_first
        multiples = max(math.ceil(kept_counts[layer] / _ROW_MULTIPLE), 1)
        count = multiples * _ROW_MULTIPLE
        return Paths(factors[layer, :count], rows[layer, :count])

    @cached_property
    def _on_device(self) -> Tensor:
        return to_device(self._factors, self._device)

    @cached_property
    def _kept_first(self) -> tuple[Tensor, Tensor, list[int]]:
        factors, rows = self._factors.sort(dim=1, descending=True, stable=True)
        kept_counts = (factors > 0).sum(1).tolist()
        return to_device(factors, self._device), to_device(rows, self._device), kept_counts


class SeededDropPath(nn.Module):
    """Replaces timm's `DropPath`, and takes its randomness from a `SeededNoise`.

    Attributes:
        skips: Whether its block calls `add_branch`, which does not compute the dropped rows at all.
        scale: What a kept row is multiplied by.
        ahead: The paths that `draw_ahead` has drawn for the next call.
    """

    skips = False

    def __init__(self, drop_prob: float, scale_by_keep: bool, noise: SeededNoise, number: int) -> None:
        super().__init__()
        self.drop_prob = drop_prob
        self.scale_by_keep = scale_by_keep
        self.noise = noise
        self.number = number
        self.scale = 1 / (1 - drop_prob) if scale_by_keep and drop_prob < 1 else 1.0
        self.ahead: Paths | None = None

    def draw_ahead(self, rows: int) -> None:
        """Draws for the next call outside a compiled block, which so needs no variant for each layer, rate and call."""
        self.ahead = self.noise.draw(self.number, rows) if self.training else None
        if self.ahead is not None and self.ahead.rows is not None:
            # The number of kept rows differs from call to call.
            torch._dynamo.maybe_mark_dynamic(self.ahead.factors, 0)
            torch._dynamo.maybe_mark_dynamic(self.ahead.rows, 0)

    def forward(self, x: Tensor) -> Tensor:
        """In training, zeroes the dropped rows of `x` and scales the others."""
        if not self.training:
            return x
        factors, rows = self._next_paths(len(x))
        if rows is not None:
            factors = factors.new_zeros(len(x)).index_copy(0, rows, factors)
        return x * _broadcastable(factors, x)

    def add_branch(self, x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        """`x + self(branch(x))`, with the branch run on the kept rows alone. It must treat each row on its own."""
        factors, rows = self._next_paths(len(x))
        assert rows is not None
        kept = branch(x.index_select(0, rows))
        return x.index_add(0, rows, (kept * _broadcastable(factors, x)).to(x.dtype))

    def _next_paths(self, rows: int) -> Paths:
        ahead = self.ahead
        self.ahead = None
        # `draw_ahead` knows only the block's input, and a layer within the block may get another number of rows.
        if ahead is not None and (self.skips or len(ahead.factors) == rows):
            return ahead
        return self.noise.draw(self.number, rows)


def _broadcastable(factors: Tensor, x: Tensor) -> Tensor:
    """[rows] as [rows, 1, ...], in the type of `x`."""
    ones = [1] * (x.ndim - 1)
    return factors.to(x.dtype).view(-1, *ones)


def _can_skip_rows(block: Any) -> bool:
    """Whether this is a ViT block whose forward pass is repeated below, at a high enough rate."""
    if type(block) not in (Block, EvaBlock):
        return False
    mixes_rows = any(isinstance(layer, _BatchNorm | GroupedBatchNorm) for layer in block.modules())
    return not mixes_rows and _drops_enough(block.drop_path1) and _drops_enough(block.drop_path2)


def _drops_enough(layer: nn.Module) -> bool:
    # timm's rates have been through fp32, in which 0.1 is a little more than 0.1.
    return isinstance(layer, SeededDropPath) and round(layer.drop_prob, 6) > _SKIP_ABOVE_RATE


def _make_skip_rows(block: Any) -> None:
    block.drop_path1.skips = True
    block.drop_path2.skips = True
    block.forward = partial(_skipping_forward if type(block) is Block else _skipping_rotary_forward, block)


def _skipping_forward(block: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Any further argument, such as an attention mask, may have a value for each row.
    if args or kwargs or not block.drop_path1.training:
        return Block.forward(block, x, *args, **kwargs)
    x = block.drop_path1.add_branch(x, lambda kept: block.ls1(block.attn(block.norm1(kept))))
    return block.drop_path2.add_branch(x, lambda kept: block.ls2(block.mlp(block.norm2(kept))))


def _skipping_rotary_forward(block: Any, x: Tensor, rope: Tensor | None = None, **kwargs: Any) -> Tensor:
    # Where tokens were dropped, the rotations [rows, heads, kept, angles] have a value for each row, as a mask may.
    differs_by_row = (rope is not None and rope.ndim == 4) or kwargs.get("attn_mask") is not None
    if differs_by_row or not block.drop_path1.training:
        return EvaBlock.forward(block, x, rope, **kwargs)
    x = block.drop_path1.add_branch(
        x, lambda kept: _scaled(block.attn(block.norm1(kept), rope, **kwargs), block.gamma_1)
    )
    return block.drop_path2.add_branch(x, lambda kept: _scaled(block.mlp(block.norm2(kept)), block.gamma_2))


def _scaled(x: Tensor, layer_scale: Tensor | None) -> Tensor:
    return x if layer_scale is None else layer_scale * x
