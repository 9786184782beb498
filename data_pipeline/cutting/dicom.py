"""The slices of a DICOM file as a viewer shows them, in 8 bits, through pydicom.

Of the header, only what describes the pixels is interpreted. The series leaves this module as a hash.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.cutting.names import Piece
from untaught.data_pipeline.cutting.settings import Cutting
from untaught.data_pipeline.cutting.source import Source, import_extra
from untaught.data_pipeline.decoding.reader import MOST_PIXELS

_PACKAGES = "pydicom python-gdcm"
_AIR_TO_BONE = (0.0, 2000.0)  # The centre and the width, in Hounsfield units, for a CT slice without a window.
_MOST_SLICES = 10**6
_SLICES_PER_BLOCK = 32
_HASH_DIGITS = 12


class Dicom(Source):
    """One file, with one slice or many."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._pydicom = import_extra("pydicom", "Reading DICOM", _PACKAGES)
        self._stream = stream
        try:
            self._header = self._pydicom.dcmread(stream, stop_before_pixels=True)
        except self._pydicom.errors.InvalidDicomError:
            raise BadFile("it lacks the preamble of a DICOM file") from None
        self.height = self._header.get("Rows") or 0
        self.width = self._header.get("Columns") or 0
        self.pixel_bytes = self._header.get("SamplesPerPixel") or 1
        self._slices = int(self._header.get("NumberOfFrames") or 1)
        if self.height * self.width > MOST_PIXELS or self._slices > _MOST_SLICES:
            raise BadFile(f"it is past the limits of {MOST_PIXELS:,} pixels a slice and {_MOST_SLICES:,} slices")
        self._syntax = self._header.file_meta.TransferSyntaxUID
        if self.height:
            self._require_decoder()

    def planes(self, cutting: Cutting) -> list[Piece]:
        """A report or a directory has none."""
        if not self.height:
            return []
        series = self._series()
        return [Piece(slice=number, series=series, window=cutting.window) for number in range(self._slices)]

    def _series(self) -> str | None:
        # The raw bytes are taken, since pydicom would quote a malformed value in a warning, and so in a run's log.
        element = self._header.get_item("SeriesInstanceUID")
        if element is None or not element.value:
            return None
        return hashlib.sha256(element.value.rstrip(b"\0 ")).hexdigest()[:_HASH_DIGITS]

    def as_listed(self, piece: Piece, cutting: Cutting) -> Piece:
        """A window that the user gives wins over the one in a manifest."""
        return piece._replace(window=cutting.window or piece.window)

    def block_of(self, piece: Piece) -> int | None:
        """Each read parses a header that grows with the slices, so several are read at a time."""
        return (piece.slice or 0) // _SLICES_PER_BLOCK if piece.is_tile or self._slices > 1 else None

    def pixels_of(self, planes: Sequence[Piece]) -> Iterator[np.ndarray]:
        """Grey or RGB."""
        numbers = [plane.slice or 0 for plane in planes]
        self._stream.seek(0)
        # In a deflated file, no slice can be found without inflating all.
        file = self._pydicom.dcmread(self._stream) if self._syntax.is_deflated else self._stream
        slices = self._pydicom.pixels.iter_pixels(file, indices=[number for number in numbers if number < self._slices])
        for plane, number in zip(planes, numbers, strict=True):
            if number >= self._slices:
                raise BadFile(f"it has only {self._slices:,} slices")
            brightness = self._brightness(next(slices), plane)
            yield np.atleast_3d((255 * brightness.clip(0, 1)).round().astype(np.uint8))

    def _require_decoder(self) -> None:
        """It is asked for when the file is opened, and so before a run starts."""
        if not self._pydicom.pixels.get_decoder(self._syntax).is_available:
            packages = "pylibjpeg pylibjpeg-openjpeg" if "High-Throughput" in self._syntax.name else _PACKAGES
            raise UserError(f"Reading DICOM files in {self._syntax.name} needs a decoder. Run: pip install {packages}")

    def _brightness(self, stored: np.ndarray, plane: Piece) -> np.ndarray:
        """Black is 0 and white is 1."""
        header = self._header
        interpretation = header.PhotometricInterpretation
        if interpretation == "PALETTE COLOR":
            colours = self._pydicom.pixels.apply_color_lut(stored, header)[..., :3]
            return colours / np.iinfo(colours.dtype).max
        if stored.ndim == 3:
            return stored / (2**header.BitsStored - 1)
        brightness = self._grey(stored, plane)
        is_inverted = interpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
        return 1 - brightness if is_inverted else brightness

    def _grey(self, stored: np.ndarray, plane: Piece) -> np.ndarray:
        """Rescales to the modality's units, and applies the first of the ways to show them that there is."""
        header = self._header
        pixels = self._pydicom.pixels
        values = pixels.apply_modality_lut(stored, self._for_slice(plane, "PixelValueTransformationSequence"))
        if plane.window:
            centre, width = map(float, plane.window.split(":"))
            return _windowed(values, centre, width)
        display = self._for_slice(plane, "FrameVOILUTSequence")
        if display.get("VOILUTSequence"):
            bits = display.VOILUTSequence[0].LUTDescriptor[2]
            return pixels.apply_voi(values.round().astype(np.int64), display) / (2**bits - 1)
        if display.get("WindowCenter") is not None and display.get("WindowWidth"):
            centre, width = (float(np.ravel(value)[0]) for value in (display.WindowCenter, display.WindowWidth))
            return _windowed(values, centre, width, display.get("VOILUTFunction"))
        if stored.dtype == np.uint8 and header.BitsStored == 8 and (values == stored).all():
            return values / 255
        if header.get("Modality") == "CT":
            return _windowed(values, *_AIR_TO_BONE)
        measured = values[stored != header.get("PixelPaddingValue", np.nan)].astype(np.float64)
        if not measured.size:
            return np.zeros(values.shape)
        return (values - measured.min()) / (np.ptp(measured) or 1)

    def _for_slice(self, plane: Piece, group: str) -> Any:
        """An enhanced file keeps these settings in functional groups, for each slice or for all."""
        own = self._header.get("PerFrameFunctionalGroupsSequence") or []
        shared = self._header.get("SharedFunctionalGroupsSequence") or []
        number = plane.slice or 0
        for groups in (*own[number : number + 1], *shared):
            if groups.get(group):
                return groups.get(group)[0]
        return self._header


def _windowed(values: np.ndarray, centre: float, width: float, function: str | None = None) -> np.ndarray:
    """DICOM's three functions (PS3.3, C.11.2), not yet clipped. pydicom's have a range that depends on the header."""
    values = values.astype(np.float64)
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function == "LINEAR_EXACT":
        return (values - centre) / width + 0.5
    if width <= 1:
        return (values > centre - 0.5).astype(np.float64)
    return (values - (centre - 0.5)) / (width - 1) + 0.5
