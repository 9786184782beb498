"""How a source's files are cut. The settings follow its path, as in `slides@tile=224@tile_scale=0.5`."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from untaught.data_pipeline.base.settings import Settings
from untaught.data_pipeline.cutting.names import WINDOW, as_text

_LARGEST_BOX = 15_000  # A square of this side is within the limit of pixels.
_DEFAULT_INTERVAL = 1.0


class Cutting(Settings):
    """The default cuts no tiles."""

    tile: int | None = Field(None, ge=8, le=8192)
    """The side of a tile, in pixels."""

    tile_scale: float = Field(1.0, ge=0.001, le=1)
    """The resolution at which tiles are cut, as a share of the image's own."""

    blanks: Literal["drop", "keep"] = "drop"
    """What becomes of tiles that are blank, or are mostly no-data."""

    frame_interval: float | None = Field(None, ge=0)
    """The seconds between two frames. 0 takes every frame. Giving it also takes stray videos among images."""

    window: str | None = Field(None, pattern=f"^{WINDOW}$")
    """CENTRE:WIDTH, in the place of the window in each DICOM file's header."""

    pages: Literal["bands", "slices"] = "bands"
    """What the grey pages of a TIFF are, if the file does not say."""

    @field_validator("tile_scale", "frame_interval")
    @classmethod
    def _as_it_is_written(cls, value: float | None) -> float | None:
        return None if value is None else float(as_text(value))

    @model_validator(mode="after")
    def _check_tiles(self) -> Self:
        if self.tile is None and (self.tile_scale != 1 or self.blanks != "drop"):
            raise ValueError("tile_scale and blanks are about tiles, so give --tile too")
        if self.tile and self.box_side > _LARGEST_BOX:
            raise ValueError(
                f"a tile would span {self.box_side:,} pixels of the image, and {_LARGEST_BOX:,} is the most"
            )
        return self

    @property
    def box_side(self) -> int:
        """The side of a tile, in pixels of the image at its full resolution."""
        return round((self.tile or 0) / self.tile_scale)

    @property
    def interval(self) -> float:
        """`frame_interval`, or its default."""
        return _DEFAULT_INTERVAL if self.frame_interval is None else self.frame_interval

    @property
    def suffix(self) -> str:
        """The settings as they follow a path, in one order and spelling."""
        return "".join(f"@{key}={as_text(value)}" for key, value in self.model_dump(exclude_defaults=True).items())
