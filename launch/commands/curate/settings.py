"""The settings of `curate`."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from untaught.launch.inference.runner import Inference

STOCK_ENCODER = "vit_small_patch14_dinov2.lvd142m"


class Curation(Inference):
    """Feature vectors need no `encoder`."""

    encoder: str = STOCK_ENCODER
    data: str | list[str]
    out: str
    against: str | list[str] | None = None
    keep: PositiveInt | None = None

    duplicates: float = Field(1.0, ge=0, le=3)
    """Multiplies the limit below which two images count as copies. With 0, none do."""

    blanks: Literal["drop", "keep"] = "drop"

    outliers: PositiveFloat = 4.0
    """An image is flagged if its neighbours are farther than is usual by so many standard deviations."""
