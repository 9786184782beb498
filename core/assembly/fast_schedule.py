"""The schedule of `--fast`: the early part of a run sees smaller views, and a ViT's student fewer of their patches."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field
from torch import nn

from untaught.core.backbones.backbone import Backbone
from untaught.core.base.clock import Clock
from untaught.data_pipeline.base.settings import Settings
from untaught.data_pipeline.views.view import Fraction, View


def _as_sequence(values: Any) -> Any:
    """A single value holds for the whole run."""
    return values if isinstance(values, list | tuple) else [values]


Value = TypeVar("Value")
ByPhase = Annotated[tuple[Value, ...], BeforeValidator(_as_sequence), Field(min_length=1, max_length=100)]
Draws = Annotated[int, Field(ge=1, le=16)]


class Effort(NamedTuple):
    """How much of the full input one step sees. `Effort()` is all of it."""

    size: float = 1.0  # The share of a view's side.
    tokens: float = 1.0  # The share of the patches at that size.


class Fast(Settings):
    """The schedule of `--fast`. Each list divides the run into as many equal phases as it has values."""

    sizes: ByPhase[Fraction] = (0.5, 0.5, 0.75, 0.75, 1.0)
    """The share of each view's side, in each phase."""

    tokens: ByPhase[Fraction] = (0.5, 0.5, 0.5, 0.5, 1.0)
    """The share of a view's patches that a ViT's student keeps, in each phase."""

    draws: Draws = 1
    """How many times as many views are drawn while they are smaller, as far as the pixels that they save allow."""

    area: Fraction = 1.0
    """Multiplies the area of a random crop for each halving of its view's side, so that less of its detail is lost."""

    def at(self, clock: Clock) -> Effort:
        """The shares for the clock's step."""
        return Effort(size=_share_at(self.sizes, clock), tokens=_share_at(self.tokens, clock))


def _share_at(shares: Sequence[float], clock: Clock) -> float:
    phase = clock.index * len(shares) // max(clock.total, 1)
    return shares[min(phase, len(shares) - 1)]


def shrunk(views: Sequence[View], share: float, fast: Fast, model: nn.Module) -> list[View]:
    """The views at about `share` of their side, rounded to sides that the model's backbones take.

    A view that is cut into tiles stays as it is, since tiles are small already.
    """
    backbones = [module for module in model.modules() if isinstance(module, Backbone)]
    if share == 1 or not backbones:
        return list(views)
    coarsest = max(backbones, key=lambda backbone: backbone.patch_size)
    return [view if view.grid else _shrink(view, share, fast, coarsest) for view in views]


def _shrink(view: View, share: float, fast: Fast, backbone: Backbone) -> View:
    side = backbone.fit(max(view.pixels * share, backbone.smallest_side))
    if side >= view.pixels:
        return view
    blur_sigma = [sigma * side / view.pixels for sigma in view.blur_sigma]  # It is measured in pixels.
    # Memory is planned for the full views, so the small ones may not have more pixels in all.
    draws = min(fast.draws, view.pixels**2 // side**2)
    halvings = math.log2(view.pixels / side)
    crop = view.crop and [fast.area**halvings * bound for bound in view.crop]
    return view.but(size=side, blur_sigma=blur_sigma, count=view.count * draws, crop=crop)
