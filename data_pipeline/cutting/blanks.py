"""What counts as blank, for tiles and for `curate`. Levels run from 0 to 255. Shapes: N images, C channels."""

import numpy as np

from untaught.data_pipeline.decoding.normalisation import real_values

# An image is blank if no channel's standard deviation reaches the limit for its brightness.
_GLASS_FROM, _GLASS_DEVIATION = 200, 4.0  # An empty slide, or paper, has the scanner's noise and shading.
_DARK_UP_TO, _DARK_DEVIATION = 16, 2.0
_ONE_COLOUR_DEVIATION = 0.1  # Between those, a flat image may well be water or sky.
_MOST_NO_DATA = 0.5


def are_blank(means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """[N], from each channel's mean and standard deviation [N, C]."""
    is_glass = means.min(1) >= _GLASS_FROM
    is_dark = means.max(1) <= _DARK_UP_TO
    limits = np.select([is_glass, is_dark], [_GLASS_DEVIATION, _DARK_DEVIATION], _ONE_COLOUR_DEVIATION)
    return deviations.max(1) < limits


def judge_tiles(samples: np.ndarray, no_data: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Which tiles are blank, and which others are mostly no-data, from some pixels of each [N, C, pixels]."""
    is_real = real_values(samples)
    if no_data is not None:
        is_real &= samples != no_data
    is_missing = (~is_real.any(1)).mean(1) > _MOST_NO_DATA
    if samples.dtype == np.uint8:
        values = samples.astype(np.float32)
        is_blank = are_blank(values.mean(2), values.std(2))
    else:  # Nothing says how faint a signal in such units may be.
        is_blank = (samples == samples[..., :1]).all((1, 2))
    return is_blank & ~is_missing, is_missing
