"""From stored values to what a network sees. A run saves this, so that evaluation and export agree with it."""

from typing import Self

import numpy as np
from pydantic import Field, model_validator

from untaught.data_pipeline.settings import Settings
from untaught.data_pipeline.views import Positive

_NO_DATA = (-9999, -99999, -32767, -32768)  # as rasters mark their gaps, if not with NaN or the largest number


class Normalisation(Settings):
    """One value for each channel."""

    mean: tuple[float, ...] = Field((0.485, 0.456, 0.406), min_length=1)
    std: tuple[Positive, ...] = (0.229, 0.224, 0.225)
    # The stored values that stand for 0 and 1 in images of more than 8 bits. Without them, each image's own.
    black: tuple[float, ...] | None = None
    white: tuple[float, ...] | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if any(len(values) != self.channels for _, values in self if values is not None):
            raise ValueError(
                f"give {self.channels} values for each of mean, std, black and white, one for each channel"
            )
        if (self.black is None) != (self.white is None) or any(map(float.__ge__, self.black or (), self.white or ())):
            raise ValueError("give both black and white, and black below white")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    def scale(self, pixels: np.ndarray) -> np.ndarray:
        """From stored values [height, width, channels] to float32 in which white is 1. Nothing is clipped."""
        black, white = (0, 255) if pixels.dtype == np.uint8 else self._levels(pixels)
        black, white = np.float32(black), np.float32(white)
        scaled = (pixels.astype(np.float32) - black) / (white - black)
        return scaled if pixels.dtype.kind in "ub" else np.where(_real(pixels), scaled, np.float32(0))

    def _levels(self, pixels: np.ndarray) -> tuple:
        if self.black is None or self.white is None:
            lows, highs = extremes(pixels)
            return levels_covering(lows.min(), highs.max(), pixels.dtype)
        return (self.black, self.white) if pixels.shape[2] == self.channels else (min(self.black), max(self.white))


def _real(pixels: np.ndarray) -> np.ndarray:
    return (np.abs(pixels) < np.float32(1e30)) & ~np.isin(pixels, _NO_DATA)


def extremes(pixels: np.ndarray) -> np.ndarray:
    """[2, channels]: the lowest and highest real values; infinite for a channel that has none."""
    if pixels.dtype.kind in "ub":
        return np.stack([pixels.min((0, 1)), pixels.max((0, 1))]).astype(np.float64)
    real, pixels = _real(pixels), pixels.astype(np.float32)
    return np.stack([pixels.min((0, 1), initial=np.inf, where=real), pixels.max((0, 1), initial=-np.inf, where=real)])


def levels_covering(low: float, high: float, dtype: np.dtype) -> tuple[float, float]:
    """Whole numbers from 0 get as many bits as they use, so that 12 bits in a 16-bit file keep their contrast."""
    if dtype.kind != "f" and 0 <= low <= high:
        return 0.0, 2.0 ** max(int(high).bit_length(), 8) - 1
    if low > high or (low >= 0 and 0.1 < high <= 1):
        return 0.0, 1.0
    return float(low), float(high if high > low else low + 1)
