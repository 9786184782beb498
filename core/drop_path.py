"""Dropped paths and tokens, drawn from each row's own seed so that no layout or replay changes them."""

from collections import Counter

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from untaught.core.crops import by_view
from untaught.core.surgery import replace_layers
from untaught.data_pipeline.randomness import derive, uniform

_FEWEST_TOKENS = 16


class RowNoise:
    """Takes over a model's DropPath layers and feeds them the current micro-batch's seeds."""

    def __init__(self, model: nn.Module) -> None:
        self._layers: dict[str, int] = {}
        replace_layers(model, self._substitute)
        self.begin(torch.empty(0))

    def _substitute(self, name: str, layer: nn.Module) -> nn.Module | None:
        if not isinstance(layer, DropPath | RowDropPath) or not layer.drop_prob:
            return None
        number = self._layers.setdefault(name, len(self._layers))
        return RowDropPath(layer.drop_prob, layer.scale_by_keep, self, number)

    def begin(self, seeds: Tensor, tokens: float = 1.0) -> None:
        self._seeds, self._tokens, self.thinned = seeds, tokens, 0
        self.calls: Counter[int] = Counter()
        self._drawn: dict[tuple[int, int], Tensor] = {}

    def draw(self, layer: int, rows: int) -> Tensor:
        """A number for each row, laid out as `torch.cat(views)`. One hash serves all layers of a pass."""
        key = (self.calls[layer], rows // len(self._seeds))
        self.calls[layer] += 1
        if key not in self._drawn:
            numbers = uniform(derive(self._seeds, "drop path", key[0]), key[1], len(self._layers))
            self._drawn[key] = numbers.permute(2, 1, 0).flatten(1)
        return self._drawn[key][layer]

    def kept_tokens(self, rows: int, patches: int) -> Tensor | None:
        """[rows, kept] patches for a student to see, or None for all."""
        if (kept := max(round(patches * self._tokens), _FEWEST_TOKENS)) >= patches or rows % len(self._seeds):
            return None
        self.thinned += 1
        numbers = uniform(derive(self._seeds, "tokens", self.thinned), rows // len(self._seeds), patches)
        return by_view(numbers).argsort(dim=-1, stable=True)[:, :kept]


class RowDropPath(nn.Module):
    def __init__(self, drop_prob: float, scale_by_keep: bool, noise: RowNoise, number: int) -> None:
        super().__init__()
        self.drop_prob, self.scale_by_keep, self.noise, self.number = drop_prob, scale_by_keep, noise, number
        self.ahead: Tensor | None = None

    def draw_ahead(self, rows: int) -> None:
        """For the next call, so that a compiled block needs no variant for each layer, rate and call."""
        self.ahead = self._factors(rows) if self.training else None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        factors, self.ahead = self.ahead, None
        factors = self._factors(len(x)) if factors is None or len(factors) != len(x) else factors
        return x * factors.to(x.dtype).view(-1, *[1] * (x.ndim - 1))

    def _factors(self, rows: int) -> Tensor:
        scale = 1 / (1 - self.drop_prob) if self.scale_by_keep and self.drop_prob < 1 else 1.0
        return (self.noise.draw(self.number, rows) >= self.drop_prob) * scale
