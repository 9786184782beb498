"""DINOv3. b is the number of examples, and L that of a global crop's patches."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from untaught.core import Backbones, Batch, Clock, Data, Loss, Snapshot, Step, by_example
from untaught.plugins.dinov2 import DINOv2


@dataclass(frozen=True)
class GramSchedule:
    """When Gram anchoring applies, and when its teacher is taken from the moving average."""

    start: float  # the share of the run before anchoring
    teacher_step: int  # after which the first Gram teacher is taken, unless anchoring starts sooner
    refreshes: int
    interval: int  # the steps between refreshes, unless the run is too short for that

    def first_step(self, clock: Clock) -> int:
        """The index of the first step that is anchored."""
        return round(self.start * clock.total)

    def copy_due(self, clock: Clock) -> bool:
        """Whether the Gram teacher becomes the moving average at the end of this step."""
        done = clock.index + 1
        first = self.first_step(clock)
        # Until it is fixed, it is copied in every step, so that `--from` never anchors to untrained weights.
        if done <= min(self.teacher_step, first):
            return True
        interval = min(self.interval, math.ceil((clock.total - first) / (self.refreshes + 1)))
        return any(done == first + number * interval for number in range(1, self.refreshes + 1))


class DINOv3(DINOv2):
    """DINOv3 (Siméoni et al., 2025): DINOv2, where the patches stay as similar to each other as they were earlier.

        loss = dino + ibot + 0.1 * koleo + 2 * gram

    With the unit features [L, width] of a global crop's patches, S by the student and G by a frozen earlier teacher:

        gram = mean (S·Sᵀ - G·Gᵀ)²

    From random weights, `gram` joins late in the run. With pretrained weights, those are the anchor throughout.
    """

    class Config(DINOv2.Config):
        """The reference's ImageNet recipe, and its Gram anchoring. `GramSchedule` explains the last four settings."""

        shared_head: bool = False
        centring: Literal["average", "sinkhorn"] = "sinkhorn"
        gram: NonNegativeFloat = 2.0  # that term's weight
        gram_scale: float = Field(2.0, ge=1, le=4)  # how much larger the Gram teacher sees a crop
        gram_start: float | None = Field(None, ge=0, lt=1)  # None, here and below, depends on --init
        gram_teacher_step: NonNegativeInt | None = None
        gram_refreshes: NonNegativeInt | None = None
        gram_interval: PositiveInt = 10_000

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.gram_schedule = _gram_schedule(config, backbone.pretrained)
        self.gram_teacher = Snapshot(self.encoder(), self.gram_schedule.copy_due) if config.gram else None

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """As in DINOv2, and each global crop's error in its Gram matrix, `gram` [b, 2]."""
        # The first step measures it too, so that planning sees its memory, and a fault shows at once and not hours in.
        if self.gram_teacher is None or not (self._is_anchored(step) or step.index == 0):
            return super().embed(batch, step)
        anchor = by_example(self._anchor(self.gram_teacher, torch.cat(batch.views[:2])), len(batch))
        out = self.masked_pass(batch, self.mask_token, with_grid=True)
        errors = _gram_matrix(out.pop("grid")) - _gram_matrix(anchor)  # [b, 2, L, L]
        return out | {"gram": errors.square().mean((2, 3))}

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        """DINOv2's three terms, and the fourth once anchoring has started."""
        loss = super().loss(out, step)
        if not self._is_anchored(step):
            return loss
        gram = out["gram"].mean()
        return replace(loss, value=loss.value + self.config.gram * gram, metrics=loss.metrics | {"gram": gram})

    def step_kind(self, clock: Clock) -> bool:
        """Anchored steps cost more."""
        return self._is_anchored(clock)

    def _is_anchored(self, clock: Clock) -> bool:
        return self.gram_teacher is not None and clock.index >= self.gram_schedule.first_step(clock)

    def _anchor(self, teacher: Snapshot, crops: Tensor) -> Tensor:
        """The Gram teacher's features [2b, rows, columns, width]: a finer grid, which shrinking it smooths."""
        side = crops.shape[-1]
        enlarged = F.interpolate(crops, self.backbone.fit(side * self.config.gram_scale), mode="bicubic")
        fine_grid = teacher.run(lambda network: network.dense(enlarged)[1])
        grid = F.interpolate(fine_grid.movedim(-1, 1), side // self.backbone.patch_size, mode="bicubic")
        return grid.movedim(1, -1)

    recipe = DINOv2.recipe.but({"backbone": "vit_small_patch16_dinov3"})


def _gram_schedule(config: DINOv3.Config, pretrained: bool) -> GramSchedule:
    """The user's schedule, with defaults for what it leaves open."""
    # Pretrained weights have good patches, which adapting should not lose. From random weights, patches get better for
    # about 200,000 steps, so a shorter run has no earlier teacher that is worth going back to.
    start, teacher_step, refreshes = (0.0, 0, 0) if pretrained else (0.7, 200_000, 3)
    return GramSchedule(
        start=start if config.gram_start is None else config.gram_start,
        teacher_step=teacher_step if config.gram_teacher_step is None else config.gram_teacher_step,
        refreshes=refreshes if config.gram_refreshes is None else config.gram_refreshes,
        interval=config.gram_interval,
    )


def _gram_matrix(grid: Tensor) -> Tensor:
    """From features [..., rows, columns, width] to the cosines between their patches, [..., L, L]."""
    patches = F.normalize(grid.flatten(-3, -2), dim=-1)
    return (patches @ patches.mT).float()
