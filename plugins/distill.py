"""Distillation from a frozen network. b is the number of examples."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from untaught.core import (
    WEAK,
    Backbone,
    Backbones,
    Batch,
    Clock,
    CodeName,
    Data,
    FixedViews,
    Loss,
    Method,
    Optimizer,
    Recipe,
    Settings,
    Step,
    Teacher,
    UserError,
    load_encoder,
)

_SMALLEST_TEACHER_SIZE = 64
_USES_OF_A_VIEW = 3  # The cache then saves two thirds of the teacher's work.
_FEWEST_DRAWS = 8  # Fewer views of each image would leave little of the augmentation.


class Distill(Method):
    """Distillation: any backbone learns the global and patch features of a frozen teacher, on the same views.

    With linear heads h and h' on the student's features s, and the teacher's features t standardised:

        loss = mean (h(s) - t)² + patch_weight · mean (h'(s_patch) - t_patch)²
    """

    class Config(Settings):
        """Which teacher to learn from, what it sees, and how much its patches count."""

        teacher: str | None = None  # --teacher
        teacher_backbone: CodeName | None = None  # the file.py:Class that builds the teacher, if one does
        teacher_size: PositiveInt | None = None  # by default the views' size, at least 64, at most the teacher's own
        teacher_channels: tuple[NonNegativeInt, ...] | None = None  # those of the images that it sees, in its order
        patch_weight: NonNegativeFloat = 1.0
        cache_teacher: bool = True  # whether a long run may fix its views, and run the teacher once for each

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        if not config.teacher:
            raise UserError("distill needs --teacher: a run folder, or a timm model such as vit_base_patch14_dinov2.")
        encoder = load_encoder(config.teacher, backbone=config.teacher_backbone)
        network = encoder.network
        if not isinstance(network, Backbone):
            raise UserError(f"--teacher {config.teacher} must be a plain backbone.")
        _check_channels(config, encoder.channels, data.channels)
        self.teacher_takes = encoder.channels
        default_size = min(max(data.image_size, _SMALLEST_TEACHER_SIZE), encoder.image_size)
        self.teacher_size = network.fit(config.teacher_size or default_size)

        self.teacher = Teacher(encoder, momentum=None)
        self.backbone = backbone()
        self.head = nn.Linear(self.backbone.width, network.width)
        self.patch_head = nn.Linear(self.backbone.grid_width, network.grid_width) if config.patch_weight else None

    def fixed_views(self, clock: Clock, room: int) -> FixedViews | None:
        """Views of every image, if the run is long enough to reuse them and the cache has room for enough."""
        views = min(clock.total * clock.batch_size // _USES_OF_A_VIEW, room)
        draws = views // self.data.size
        if not self.config.cache_teacher or draws < _FEWEST_DRAWS:
            return None
        return FixedViews(self.data.size, draws, clock.total)

    def frozen(self, batch: Batch) -> dict[str, Tensor]:
        """The teacher's features [b, width], and its grid [b, rows, columns, grid_width] if the loss has patches."""
        (x,) = batch.views
        pixels = self._teachers_pixels(x)
        if self.patch_head is None:
            return {"image": self.teacher(pixels)}
        features, grid = self.teacher.run(lambda encoder: encoder.network.dense(encoder.normalise(pixels)))
        return {"image": features, "patch": grid}

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Each example's errors, [b]: on the whole image, and on its patches."""
        (x,) = batch.views
        t = batch.frozen or self.frozen(batch)
        if self.patch_head is None:
            return {"image": _error(self.head(self.backbone(x)), t["image"])}

        s, s_grid = self.backbone.dense(x)  # [b, width] and [b, rows, columns, grid_width]
        channels_first = s_grid.permute(0, 3, 1, 2)
        s_grid = F.interpolate(channels_first, t["patch"].shape[1:3], mode="bilinear").permute(0, 2, 3, 1)
        patch_errors = _error(self.patch_head(s_grid), t["patch"])
        return {"image": _error(self.head(s), t["image"]), "patch": patch_errors.mean((1, 2))}

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        """The weighted sum of the mean errors."""
        terms = {name: errors.mean() for name, errors in out.items()}
        return Loss(terms["image"] + self.config.patch_weight * terms.get("patch", 0), metrics=terms)

    def _teachers_pixels(self, x: Tensor) -> Tensor:
        """The student's pixels in [0, 1], but with the teacher's own channels and size."""
        pixels = self.data.pixels(x)
        if self.config.teacher_channels:
            pixels = torch.stack([pixels[:, channel] for channel in self.config.teacher_channels], 1)
        elif self.data.channels != self.teacher_takes:
            # Each of its channels is the mean of neighbouring ones, so that the student learns from them all.
            pixels = F.adaptive_avg_pool3d(pixels, (self.teacher_takes, None, None))
        shrinks = self.teacher_size < x.shape[-1]
        return F.interpolate(pixels, self.teacher_size, mode="bilinear", antialias=shrinks)

    family = "teacher and student"
    separable = True
    views = (WEAK.but(crop=(0.14, 1), interpolation="bicubic"),)
    recipe = Recipe(
        epochs=100,
        optimizer=Optimizer(name="adamw", lr=1e-3, lr_scaling="sqrt", weight_decay=0.04, warmup_epochs=5),
        small={
            "backbone": "resnet18",
            "batch_size": 64,
            "optimizer": {"lr": 5e-3},
            "views": {"crop": (0.5, 1), "blur": 0, "jitter": 0, "greyscale": 0},
        },
        small_stem_up_to=56,  # At 64 px the usual stem leaves a 2 × 2 map, and trains ten times as fast.
    )


def _check_channels(config: Distill.Config, teachers: int, images: int) -> None:
    """Raises unless a teacher with so many channels can be shown images with so many."""
    chosen = config.teacher_channels
    if chosen is None and teachers != 3 and images not in (teachers, 1):
        raise UserError(
            f"--teacher {config.teacher} takes {teachers} channels, and the images have {images}. "
            "Say which it sees with method.teacher_channels."
        )
    if chosen is not None and (len(chosen) != teachers or max(chosen) >= images):
        raise UserError(
            f"Bad setting method.teacher_channels={list(chosen)}: the teacher takes {teachers} channels, and those "
            f"of the images are numbered from 0 to {images - 1}."
        )


def _error(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean squared error against standardised targets, so that one learning rate suits every teacher."""
    target = F.layer_norm(teacher.float(), teacher.shape[-1:])
    return (student - target).square().mean(-1)
