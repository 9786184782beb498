"""Detection and segmentation: a feature pyramid on the encoder, under torchvision's R-CNN or a small decoder.

Shapes: b is the number of images, and `side` the height and width of their views.
"""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from typing_extensions import override

from untaught.core.backbones.backbone import Backbones
from untaught.core.contract.method import Data, Loss, Recipe
from untaught.core.contract.step import Step
from untaught.core.evaluation.finetune import Transfer
from untaught.core.evaluation.intervals import Estimate, jackknife
from untaught.core.evaluation.pyramid import Pyramid, in_fp32
from untaught.core.optim.segments import Rule
from untaught.core.optim.settings import Optimizer
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.sources.annotations import IGNORED, Annotated, instance_mask, label_map, read_annotations
from untaught.data_pipeline.views.view import View

_SIDE_OF_STOCK_ANCHORS = 640  # A square view of this side gets torchvision's own anchors, and others scaled ones.
_SMALLEST_ANCHOR = 4  # Pixels.
_BLOCKS = 50  # For the intervals of the scores.


class Crop(NamedTuple):
    """Where a view lies in its image, in the image's pixels. The image's annotations are cut in the same way."""

    top: float
    left: float
    height: float
    width: float
    flipped: bool

    def of_mask(self, mask: np.ndarray, side: int) -> Tensor:
        """From the image's mask [height, width] to the view's [side, side], by the nearest pixel."""
        centres = (np.arange(side) + 0.5) / side  # Of the view's pixels, from 0 to 1.
        across = centres[::-1] if self.flipped else centres
        rows = (self.top + self.height * centres).astype(int).clip(0, mask.shape[0] - 1)
        columns = (self.left + self.width * across).astype(int).clip(0, mask.shape[1] - 1)
        return torch.from_numpy(mask[rows][:, columns])

    def of_boxes(self, image: Annotated, side: int) -> Tensor:
        """The image's boxes in the view's pixels: [objects, 4], as left, top, right and bottom."""
        boxes = torch.tensor([thing.box for thing in image.objects]).view(-1, 4)
        origin = torch.tensor([self.left, self.top] * 2)
        extent = torch.tensor([self.width, self.height] * 2)
        boxes = ((boxes - origin) * side / extent).clamp(0, side)
        if not self.flipped:
            return boxes
        left, top, right, bottom = boxes.unbind(1)
        return torch.stack([side - right, top, side - left, bottom], 1)


class Dense(Transfer):
    """What detection and segmentation share: the recipe, and finding each view's annotations."""

    class Config(Transfer.Config):
        """The settings of `evaluate segment`."""

        annotations: str  # Where the training set's are.
        classes: list[str]
        encoder_lr_scale: PositiveFloat = 0.2  # The new layers have more to learn.
        width: PositiveInt | None = None  # Of the pyramid. By default a quarter of the backbone's, from 64 to 256.

    any_size = False
    label_maps = False  # Whether the targets are a class for each pixel, and not objects.
    recipe = Recipe(
        epochs=12,
        batch_size=8,
        optimizer=Optimizer(
            name="adamw", lr=1e-3, lr_scaling="none", weight_decay=0.05, warmup_epochs=0.5, clip_norm=10
        ),
        vit={"optimizer": {"lr": 5e-4}},
    )
    views = (View(crop=(0.6, 1), aspect=(0.5, 2), flip=0),)  # `examples` flips, since the targets must follow.

    @cached_property
    def _annotations_by_path(self) -> dict[str, Annotated]:
        annotations = read_annotations(self.config.annotations, "train", self.label_maps)
        return {image.path: image for image in annotations.images}

    def _require_crops_alone(self) -> None:
        """Of what a view does to an image's geometry, a batch tells only the crop."""
        for name in ("flip", "vertical_flip", "rotation", "quarter_turns", "grid"):
            if any(getattr(view, name) for view in self.views):
                raise UserError(
                    f"Boxes and masks would not follow views.{name}, so leave it out. "
                    "This protocol mirrors half of its images itself, with their targets."
                )

    def examples(self, batch: Batch) -> tuple[Tensor, list[tuple[Annotated, Crop]]]:
        """The views [b, channels, side, side], half of them flipped, and for each its annotations and its crop."""
        self._require_crops_alone()
        (views,) = batch.views
        flips = batch.uniform("flip") < 0.5  # [b]
        views = torch.where(flips[:, None, None, None], views.flip(3), views)

        assert self.data.locations
        images = [self._annotations_by_path[path] for path in self.data.locations(batch.index.cpu())]
        sizes = torch.tensor([[image.height, image.width] * 2 for image in images])
        boxes = batch.boxes[:, 0].cpu() * sizes  # [b, 4]: top, left, height and width, from shares to pixels.
        crops = [Crop._make([*box, flipped]) for box, flipped in zip(boxes.tolist(), flips.tolist(), strict=True)]
        return views, list(zip(images, crops, strict=True))

    @override
    def rules(self) -> list[Rule]:
        return [*super().rules(), Rule(self.network, lr_scale=self.config.encoder_lr_scale)]

    @override
    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        terms = {name: term.mean() for name, term in out.items()}
        total = torch.stack(list(terms.values())).sum()
        return Loss(total, metrics=terms)


class Detect(Dense):
    """Faster R-CNN on the pyramid, or Mask R-CNN where the objects have masks."""

    class Config(Dense.Config):
        """The settings of `evaluate detect`."""

        masks: bool = False
        regions: PositiveInt = 128  # How many the box head learns from, in each image.

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        detector_class = MaskRCNN if config.masks else FasterRCNN
        self.detector = detector_class(
            Pyramid(self.network, config.width),
            num_classes=len(config.classes) + 1,  # Class 0 is the background.
            # The views are normalised and sized already.
            image_mean=[0.0] * data.channels,
            image_std=[1.0] * data.channels,
            fixed_size=(data.image_size, data.image_size),
            box_batch_size_per_image=config.regions,
            rpn_pre_nms_top_n_train=1000,
            rpn_post_nms_top_n_train=1000,
            rpn_post_nms_top_n_test=300,
        )
        for head in (self.detector.rpn.head, self.detector.roi_heads.box_predictor):
            head.register_forward_hook(lambda layer, inputs, outputs: in_fp32(outputs))
        self._scale_anchors(data.image_size)

    def _scale_anchors(self, side: int) -> None:
        anchors = self.detector.rpn.anchor_generator
        sizes = [max(size * side // _SIDE_OF_STOCK_ANCHORS, _SMALLEST_ANCHOR) for (size,) in anchors.sizes]
        anchors.sizes = tuple((size,) for size in sizes)
        with torch.device("cpu"):  # They are no buffers, so they would stay on a dry run's meta device.
            anchors.cell_anchors = list(map(anchors.generate_anchors, anchors.sizes, anchors.aspect_ratios))

    @override
    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        views, examples = self.examples(batch)
        targets = [self._target(image, crop, views.device) for image, crop in examples]
        losses = self.detector(views, targets)
        # torchvision gives each loss for the whole micro-batch, and the engine wants one value for each example.
        return {name.removeprefix("loss_"): loss.expand(len(batch)) for name, loss in losses.items()}

    def _target(self, image: Annotated, crop: Crop, device: torch.device) -> dict[str, Tensor]:
        """The objects that are still in the view, in torchvision's form."""
        side = self.data.image_size
        boxes = crop.of_boxes(image, side)  # [objects, 4]
        visible = (boxes[:, 2:] - boxes[:, :2]).amin(1) >= 1  # At least a pixel each way.
        kept = [number for number, thing in enumerate(image.objects) if visible[number] and not thing.ignored]
        objects = [image.objects[number] for number in kept]

        target = {"boxes": boxes[kept], "labels": torch.tensor([thing.label + 1 for thing in objects]).long()}
        if self.config.masks:
            masks = [crop.of_mask(instance_mask(image, thing.mask), side) for thing in objects]
            target["masks"] = torch.stack(masks) if masks else torch.zeros(0, side, side, dtype=torch.uint8)
        return {name: tensor.to(device) for name, tensor in target.items()}

    @override
    def encoder(self) -> nn.Module:
        return self.detector


class Segmenter(nn.Module):
    """Two convolutions on the sum of a pyramid's maps."""

    def __init__(self, pyramid: Pyramid, classes: int) -> None:
        super().__init__()
        self.pyramid = pyramid
        width = pyramid.out_channels
        self.head = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(1, width), nn.ReLU(), nn.Conv2d(width, classes, 1)
        )

    def forward(self, images: Tensor) -> Tensor:
        """The logits [b, classes, side / 4, side / 4]."""
        total, *coarser, _ = self.pyramid(images).values()  # The last map is only a pooled copy, for detection.
        for feature_map in coarser:
            total = total + F.interpolate(feature_map, total.shape[2:], mode="bilinear")
        return self.head(total)


class Segment(Dense):
    """Semantic segmentation, trained by cross-entropy at half the view's resolution."""

    label_maps = True

    def __init__(self, config: Dense.Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.segmenter = Segmenter(Pyramid(self.network, config.width), len(config.classes))

    @override
    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        views, examples = self.examples(batch)
        half = self.data.image_size // 2
        labels = torch.stack([crop.of_mask(label_map(image), half) for image, crop in examples])  # [b, half, half]
        logits = F.interpolate(self.segmenter(views).float(), half, mode="bilinear")  # [b, classes, half, half]
        errors = F.cross_entropy(logits, labels.to(views.device).long(), ignore_index=IGNORED, reduction="none")
        return {"cross_entropy": errors.mean((1, 2))}

    @override
    def encoder(self) -> nn.Module:
        return self.segmenter


def count_pixels(predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
    """One image's pixels of each class [3, classes]: those that are predicted rightly, true, and predicted.

    Both arguments are class numbers [height, width]. Pixels that `truth` marks as ignored do not count.
    """
    counted = truth != IGNORED
    predicted = predicted[counted]
    truth = truth[counted]
    return torch.stack([pixels.bincount(minlength=classes) for pixels in (truth[predicted == truth], truth, predicted)])


def segmentation_scores(counts: Tensor) -> dict[str, Estimate]:
    """`miou`, over the classes that are true or predicted anywhere, and `pixel_accuracy`. Both are in per cent.

    `counts` [images, 3, classes] are those of `count_pixels`.
    """

    def score(counted: np.ndarray) -> dict[str, float]:
        right, true, predicted = counts[counted].sum(0).double()
        union = true + predicted - right
        return {
            "miou": 100 * float((right / union)[union > 0].mean()),
            "pixel_accuracy": 100 * float(right.sum() / true.sum()),
        }

    # Whole images are left out in turn, but a score rests on all their pixels.
    pixels = int(counts[:, 1].sum())
    estimates = jackknife(score, np.arange(len(counts)), _BLOCKS)
    return {name: dataclasses.replace(estimate, examples=pixels) for name, estimate in estimates.items()}
