"""Declarative views: what is done to an image, without how."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat
from torch import Tensor

from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.settings import Settings

LARGEST_SIZE = 8192
SMALL_IMAGE_SIZE = 64  # Images of up to this size get their own recipes, stems and loading.
_MOST_DRAWS = 256  # of one view
_MOST_PIXELS = 4 * LARGEST_SIZE**2  # in all the views of one image


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


def _none_if_off(value: Any) -> Any:
    """`crop=0` and `crop=false` switch cropping off, as they do any other operation."""
    return value or None


Probability = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Range = Annotated[tuple[Positive, Positive], AfterValidator(_ascending)]
AreaRange = Annotated[tuple[Fraction, Fraction], AfterValidator(_ascending)]


class View(Settings):
    """One augmentation of an image: a crop, and the operations that follow it.

    A method lists its views, and `batch.views` then has one tensor for each draw of each. The operations run in the
    order of the fields below, and a value of 0 switches one off. The defaults are a random resized crop, a
    horizontal flip and normalisation.

        views = (View(count=2, jitter=0.8), View(name="local", count=6, size=96, crop=(0.05, 0.4)))
    """

    name: str = Field("", exclude=True)
    """What `--set views.NAME.blur=0` calls this view. By default the names are view1, view2 and so on."""
    count: int = Field(1, ge=0, le=_MOST_DRAWS)
    """How many independent draws of this view each image gets."""
    size: int | None = Field(None, gt=0, le=LARGEST_SIZE)
    """The side of the square that the crop is resized to, in pixels. By default it is the run's image size."""

    crop: Annotated[AreaRange | None, BeforeValidator(_none_if_off)] = (0.08, 1.0)
    """The range of the random crop's area, as shares of the image's. None takes the central square instead."""
    aspect: Range = (3 / 4, 4 / 3)
    """The range of the random crop's width over its height."""
    centre: Fraction = 1.0
    """Without `crop`: the side of the central square, as a share of the image's shorter side."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """How the crop is resized. Both are antialiased."""

    quarter_turns: bool = False
    """Turns the view by 0, 1, 2 or 3 right angles, each as often. Unlike `rotation`, it leaves no black corners."""
    upright: bool = Field(False, exclude=True)
    """Says that the method's task is to tell which way up the view is, so that `quarter_turns` are refused."""
    stain: float = Field(0.0, ge=0, le=1)
    """Multiplies each stain of an H&E slide by a factor within 1 ± this, and shifts it by up to a quarter of this."""
    gamma: NonNegativeFloat = 0.0
    """Raises every value to one power, which is between 1 / (1 + this) and 1 + this."""

    grid: int = Field(0, ge=0, le=64)
    """Cuts the view into grid × grid patches, so that a batch of it is [b, grid², channels, side, side]."""
    cell: Fraction | None = None
    """The side of a cell of the grid, as a share of the view's. It is 1 / grid by default; larger cells overlap."""
    patch: Fraction = 1.0
    """The side of the square that is taken at random from each cell, as a share of the cell's."""
    each_patch: bool = False
    """Draws the operations below for each patch, instead of once for the image."""

    flip: Probability = 0.5
    """The probability of mirroring left and right."""
    vertical_flip: Probability = 0.0
    """The probability of mirroring top and bottom."""
    rotation: float = Field(0.0, ge=0, le=180)
    """The largest angle of a random rotation, in degrees either way."""

    jitter: Probability = 0.0
    """The probability of colour jitter, which changes the next four properties in a random order."""
    brightness: NonNegativeFloat = 0.4
    """Jitter multiplies the brightness by a factor within 1 ± this."""
    contrast: NonNegativeFloat = 0.4
    """Jitter multiplies the contrast by a factor within 1 ± this."""
    saturation: NonNegativeFloat = 0.4
    """Jitter multiplies the saturation by a factor within 1 ± this."""
    hue: float = Field(0.1, ge=0, le=0.5)
    """Jitter shifts the hue of an RGB image by up to this share of a full turn, either way."""
    greyscale: Probability = 0.0
    """The probability of making the image grey. It keeps its number of channels."""
    blur: Probability = 0.0
    """The probability of a Gaussian blur."""
    blur_sigma: Range = (0.1, 2.0)
    """The range of the blur's standard deviation, in pixels of the view."""
    solarise: Probability = 0.0
    """The probability of inverting every value above one half."""
    one_channel: Probability = 0.0
    """The probability of replacing all channels with one of them, chosen at random."""
    channel_shift: int = Field(0, ge=0, le=LARGEST_SIZE)
    """How many pixels each channel may move on its own, so that chromatic aberration gives no position away."""
    noise: NonNegativeFloat = 0.0
    """The standard deviation of added Gaussian noise, where 1 is white."""

    standardise: bool = False
    """Normalises each image or patch by its own mean and standard deviation, in the place of `normalise`."""
    then: Callable[[Tensor], Tensor] | None = Field(None, exclude=True)
    """Your own operation on [n, channels, side, side] in [0, 1]. It runs just before `standardise` or `normalise`."""
    normalise: bool = True
    """Normalises each channel by the run's mean and standard deviation."""

    def but(self, **changes: Any) -> "View":
        """A copy with these settings changed and validated."""
        return View.parse({**dict(self), **changes}, prefix="views.")

    @property
    def pixels(self) -> int:
        """`size`, once `resolve_views` has filled it in."""
        assert self.size is not None
        return self.size

    @property
    def resizes_first(self) -> bool:
        """Whether the image is resized and then cropped, as in the standard evaluation.

        The other order would shift the view by part of a pixel.
        """
        return self.crop is None and self.centre < 1

    def centre_window(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The height and width that an image is resized to, and the view's top and left in the result.

        This is for a view that `resizes_first`. The rounding is torchvision's.
        """
        shorter_side = min(height, width)
        new_shorter_side = math.floor(self.pixels / self.centre)
        new_height = int(new_shorter_side * height / shorter_side)
        new_width = int(new_shorter_side * width / shorter_side)
        top = round((new_height - self.pixels) / 2)
        left = round((new_width - self.pixels) / 2)
        return new_height, new_width, top, left

    @property
    def cell_pixels(self) -> int:
        """The side of one cell of the grid."""
        if self.cell:
            return max(round(self.pixels * self.cell), 1)
        return max(self.pixels // max(self.grid, 1), 1)

    @property
    def side(self) -> int:
        """The side of what the network sees, which is a patch or else the whole view."""
        if self.grid:
            return max(round(self.cell_pixels * self.patch), 1)
        return self.pixels

    @property
    def area(self) -> int:
        """The number of pixels that the network sees of one draw, in all of its patches together."""
        return (max(self.grid, 1) * self.side) ** 2


# The whole image, squeezed into the square.
WHOLE = View(name="whole", crop=(1, 1), aspect=(1e-5, 1e5), flip=0, normalise=False)

# The colour recipes that many papers share: MoCo v2's, SimCLR's, and BYOL's pair.
WEAK = View(jitter=0.8, greyscale=0.2, blur=0.5)
STRONG = WEAK.but(brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2)
ASYMMETRIC = (
    WEAK.but(saturation=0.2, interpolation="bicubic", blur=1.0),
    WEAK.but(saturation=0.2, interpolation="bicubic", blur=0.1, solarise=0.2),
)


# Settings for the views, or a function that changes each view.
Override = Mapping[str, Any] | Callable[[View], View]


def each_draw(views: Sequence[View]) -> list[View]:
    """Each view `count` times over, which is the order of `Batch.views`."""
    return [view for view in views for _ in range(view.count)]


def resolve_views(views: Sequence[View], image_size: int, *layers: Override) -> list[View]:
    """Names and sizes the views, and then applies each layer of overrides.

    In a mapping, a view's name leads to changes for that view. Any other key changes every view.
    """
    resolved = [
        view.but(name=view.name or f"view{number}", size=view.size or image_size)
        for number, view in enumerate(views, 1)
    ]
    _check_names(resolved)
    for layer in layers:
        resolved = [layer(view) for view in resolved] if callable(layer) else _override(resolved, layer)
    resolved = [view.but(size=view.size or image_size) for view in resolved]  # An override may have cleared a size.
    _check_amounts(resolved)
    _check_upright(resolved)
    return resolved


def _check_names(views: Sequence[View]) -> None:
    names = [_as_key(view.name) for view in views]
    for view, name in zip(views, names, strict=True):
        if names.count(name) > 1:
            raise UserError(
                f"Two views are called {view.name}, so they would draw the same random numbers. "
                "Give each its own name, or keep one with count=2."
            )
        if "." in name:
            raise UserError(f"A view is called {view.name}, which no setting can refer to. Leave out the dot.")


def _override(views: Sequence[View], layer: Mapping[str, Any]) -> list[View]:
    names = [_as_key(view.name) for view in views]
    for_all: dict[str, Any] = {}
    for_one: dict[str, Mapping[str, Any]] = {}
    for written_key, value in layer.items():
        key = _as_key(written_key)
        names_a_view = key in names
        if names_a_view != isinstance(value, Mapping):
            raise UserError(
                f"Bad setting views.{key}: write views.SETTING for every view, or views.NAME.SETTING for "
                f"one. This method's views are {', '.join(names)}."
            )
        if names_a_view:
            for_one[key] = value
        else:
            for_all[key] = value

    changed = []
    for view, name in zip(views, names, strict=True):
        changes = {**for_all, **for_one.get(name, {})}
        changed.append(view.but(**changes))
    return changed


def _check_amounts(views: Sequence[View]) -> None:
    if not any(view.count for view in views):
        raise UserError("Every view has count 0. Keep at least one.")
    pixels = sum(view.count * view.area for view in views)
    if pixels > _MOST_PIXELS:
        raise UserError(
            f"The views of one image have {pixels:,} pixels, and the limit is {_MOST_PIXELS:,}. "
            "Lower views.count or views.size."
        )


def _check_upright(views: Sequence[View]) -> None:
    if any(view.upright and view.quarter_turns for view in views):
        raise UserError(
            "This method learns by telling which way up an image is, so it has nothing to learn from images that may "
            "lie any way up, as --domain or views.quarter_turns says these do. Choose another --method."
        )


def _as_key(name: str) -> str:
    """In settings, a hyphen and an underscore are the same."""
    return name.strip().replace("-", "_")
