"""The `unfreeze` settings: which part of the backbone trains, and from when."""

import math

from pydantic import Field, PositiveInt
from torch import nn

from untaught.core.backbones.pretrained import factory_built
from untaught.core.base.clock import Clock
from untaught.core.layers.freezing import freeze_all_but_last
from untaught.core.optim.segments import Rule
from untaught.data_pipeline.base.settings import Settings


class Unfreeze(Settings):
    """By default the whole backbone trains from the first step."""

    blocks: PositiveInt | None = None
    """How many of the backbone's last blocks train. Everything before them is frozen. None trains all of it."""
    after: float = Field(0.0, ge=0, lt=1)
    """The share of the run during which the backbone's weights stand still, and only the heads learn."""
    ramp: float = Field(0.0, ge=0, le=1)
    """The share of the run over which the backbone's learning rate then rises linearly to that of the schedule."""

    def freeze_early_blocks(self, method: nn.Module) -> None:
        """Freezes them in teachers' copies too, whose BatchNorm must keep the same statistics."""
        if self.blocks:
            for backbone in factory_built(method):
                freeze_all_but_last(backbone, self.blocks)

    def rules(self, method: nn.Module) -> list[Rule]:
        """What the optimizer does for `after` and `ramp`."""
        if not (self.after or self.ramp):
            return []
        return [Rule(factory_built(method), lr_scale=self._lr_scale, active=self._has_started)]

    def _steps_since_start(self, clock: Clock) -> int:
        """It rounds the wait down, so that the backbone moves in even the shortest run."""
        return clock.index - math.floor(self.after * clock.total)

    def _has_started(self, clock: Clock) -> bool:
        return self._steps_since_start(clock) >= 0

    def _lr_scale(self, clock: Clock) -> float:
        ramp_steps = max(self.ramp * clock.total, 1)
        return min(max(self._steps_since_start(clock) + 1, 0) / ramp_steps, 1.0)
