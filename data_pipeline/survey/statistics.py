"""What a sample of the images says about all: their size, channels, depth and statistics.

A deep image has more than 8 bits a value. Its levels are the stored values that stand for black and white.
Shapes: H and W a thumbnail's sides, P its pixels, C channels.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.decoding.normalisation import Normalisation, extremes, levels_covering
from untaught.data_pipeline.decoding.reader import LUMA, fits, open_picture, stored_pixels
from untaught.data_pipeline.index.index import Index, spread_positions
from untaught.data_pipeline.sources.fetcher import Fetcher
from untaught.data_pipeline.storage.cache import DEFAULT_SIZE

_MOST_IMAGES = 256
_IMAGES_AT_ONCE = 32  # After each so many, the survey ends if there is nothing to measure.
_THUMBNAIL_SIDE = 64
_USUAL_QUANTILE = 0.9
_HOT_PIXEL_FACTOR = 4  # An image's maximum that is so many times the usual one does not set the white level.
_SMALLEST_STD = 1e-6


@dataclass(frozen=True)
class Survey:
    """A sample of a data set's images."""

    side: int  # The median of their shorter sides.
    channels: int  # What most of them have.
    thumbnails: list[np.ndarray]  # [H, W, C] each, in the file's own type.
    ranges: list[np.ndarray]  # [2, C] each: a deep image's lowest and highest values.

    @property
    def is_deep(self) -> bool:
        """Whether most of the images have more than 8 bits."""
        return 2 * sum(pixels.dtype != np.uint8 for pixels in self.thumbnails) > len(self.thumbnails)

    def normalisation(self, channels: int | None = None, given: dict[str, Any] | None = None) -> Normalisation:
        """ImageNet's for 8-bit RGB, and measured for anything else. `given` may hold the user's black and white."""
        channels = channels or self.channels
        fitting = self.fitting(channels)
        given_levels = {key: value for key, value in (given or {}).items() if key in ("black", "white")}
        levels = self._levels(fitting, channels) | given_levels
        if channels == 3 and not levels:
            return Normalisation()
        scaler = Normalisation.parse({"mean": [0] * channels, "std": [1] * channels, **levels}, "normalisation.")
        images = [_as_pixel_list(scaler.scale(self.thumbnails[number]), channels) for number in fitting]  # [P, C] each
        # Every image counts the same, whatever its size.
        mean = np.mean([pixels.mean(0) for pixels in images], 0)  # [C]
        variance = np.mean([((pixels - mean) ** 2).mean(0) for pixels in images], 0)
        std = np.sqrt(variance)
        std = np.where(std > _SMALLEST_STD, std, 1)
        return Normalisation.parse({"mean": _rounded(mean), "std": _rounded(std), **levels})

    def fitting(self, channels: int) -> list[int]:
        """The numbers of the thumbnails that a run of these channels takes. Raises if there are none."""
        fitting = [number for number, pixels in enumerate(self.thumbnails) if fits(pixels.shape[2], channels)]
        if not fitting:
            raise UserError(f"These images have {self.channels} channels, and {channels} are needed.")
        return fitting

    def _levels(self, fitting: list[int], channels: int) -> dict[str, Any]:
        """Black and white for each channel, or nothing unless most of the images are deep."""
        deep = [number for number in fitting if self.thumbnails[number].dtype != np.uint8]
        if 2 * len(deep) <= len(fitting):  # A few deep images among ordinary ones have nothing in common.
            return {}
        # An image of one value says nothing of the levels, and may be nothing but missing data.
        varied = [number for number in deep if (self.ranges[number][0] < self.ranges[number][1]).any()]
        deep = varied or deep
        lows = [self.ranges[number][0] for number in deep]
        highs = [self.ranges[number][1] for number in deep]
        if channels in (1, 3):  # Colours share their levels, which keeps the hue. Spectral bands have their own.
            lows = [values.min(keepdims=True) for values in lows]
            highs = [values.max(keepdims=True) for values in highs]
        low = np.min(lows, 0)  # [C] or [1]
        high = _highest_without_hot_pixels(np.array(highs), low)
        dtype = np.result_type(*{self.thumbnails[number].dtype for number in deep})
        levels = [levels_covering(lowest, highest, dtype) for lowest, highest in zip(low, high, strict=True)]
        black, white = zip(*levels * (channels // len(levels)), strict=True)
        return {"black": black, "white": white}


def _as_pixel_list(image: np.ndarray, channels: int) -> np.ndarray:
    """From [H, W, any channels] to [P, channels], with colour turned into grey or grey into colour."""
    pixels = image.reshape(-1, image.shape[2])
    if pixels.shape[1] > channels:
        return pixels @ np.array(LUMA)[:, None]
    return pixels * np.ones(channels)


def _highest_without_hot_pixels(highs: np.ndarray, low: np.ndarray) -> np.ndarray:
    """From each image's maxima [images, C] to [C]."""
    usual = np.quantile(highs, _USUAL_QUANTILE, axis=0, method="lower")
    is_hot = (highs > _HOT_PIXEL_FACTOR * usual) & (usual > low)
    return np.where(is_hot, usual, highs).max(0)


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


def survey(index: Index, cache_size: str = DEFAULT_SIZE, channels: int | None = None) -> Survey:
    """Decodes images from across the data. `channels` are the run's, if they are settled."""
    spread = spread_positions(len(index), _MOST_IMAGES)
    # They are shuffled, so that the first few are from across the data too.
    positions = spread[derive(0, spread).argsort()]
    sides = []
    thumbnails = []
    ranges = []
    faults = []
    with closing(Fetcher(index, cache_size)) as fetcher:
        for chunk in positions.split(_IMAGES_AT_ONCE):
            fetcher.read_ahead(chunk)
            for position in chunk.split(1):  # One at a time, since an image may be very large.
                try:
                    picture = open_picture(fetcher.read(position)[0])
                    pixels = stored_pixels(picture, _THUMBNAIL_SIDE, channels)
                except BadFile as fault:
                    faults.append(f"{index.locations(position)[0]}: {fault}")
                    continue
                sides.append(min(picture.height, picture.width))
                thumbnails.append(_thumbnail(pixels))
                # Only a deep image's range is used, so the others are spared the pass.
                ranges.append(extremes(pixels if picture.deep else pixels[:1, :1]))
            if _are_mostly_8_bit_rgb(thumbnails):
                break
    if not sides:
        raise UserError(
            f"None of {len(faults)} images from across the data can be read, such as {faults[0]}. "
            "A manifest's paths start from the manifest's own folder."
        )
    most_common_channels = usual_channels(thumbnail.shape[2] for thumbnail in thumbnails)
    return Survey(statistics.median_low(sides), most_common_channels, thumbnails, ranges)


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Subsamples with a stride, since averaging would shrink the variance and blend in missing data."""
    height, width, _ = pixels.shape
    return pixels[:: math.ceil(height / _THUMBNAIL_SIDE), :: math.ceil(width / _THUMBNAIL_SIDE)].copy()


def _are_mostly_8_bit_rgb(thumbnails: list[np.ndarray]) -> bool:
    count = sum(pixels.dtype == np.uint8 and pixels.shape[2] == 3 for pixels in thumbnails)
    return 2 * count > len(thumbnails)


def usual_channels(of_each_image: Iterable[int]) -> int:
    """The most common number of channels. Grey images count as colour ones if there are any of those."""
    counts = Counter(of_each_image)
    if counts[3]:
        counts[3] += counts.pop(1, 0)
    channels, _ = counts.most_common(1)[0]
    return channels
