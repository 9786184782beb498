"""Chooses the kind of `Source` for a file."""

import os
import weakref
from typing import IO

from untaught.data_pipeline.base.errors import BadFile
from untaught.data_pipeline.cutting.dicom import Dicom
from untaught.data_pipeline.cutting.source import Source, WholeImage
from untaught.data_pipeline.cutting.tiff_planes import TiffPlanes
from untaught.data_pipeline.cutting.video import Video
from untaught.data_pipeline.decoding.formats import (
    DICOM_SUFFIXES,
    SIGNATURE_LENGTH,
    VIDEO_SUFFIXES,
    has_dicom_signature,
)
from untaught.data_pipeline.decoding.reader import errors_as_bad_file
from untaught.data_pipeline.decoding.tiff import TIFF_SIGNATURES
from untaught.data_pipeline.storage.remote import is_remote, open_file

_REMOTE_READ_BYTES = 2**20


def open_source(location: str, whole_images: bool = True) -> Source | None:
    """The file stays open as long as the source lives. Raises `BadFile` or `OSError`.

    Without `whole_images`, it returns None for a file that would have to be read whole.
    """
    if not is_remote(location) and not os.path.isfile(location):
        raise BadFile("it is not a regular file" if os.path.exists(location) else "it does not exist")
    stream = open_file(location, block_size=_REMOTE_READ_BYTES)
    source = None
    try:
        with errors_as_bad_file():
            source = _source_in(stream, location, whole_images)
    finally:
        if source is None:
            stream.close()
        else:
            weakref.finalize(source, stream.close)
    return source


def _source_in(stream: IO[bytes], location: str, whole_images: bool) -> Source | None:
    name = location.lower()
    first_bytes = stream.read(SIGNATURE_LENGTH)
    stream.seek(0)
    if not first_bytes:
        raise BadFile("it is empty")
    if name.endswith(VIDEO_SUFFIXES):
        return Video(stream)
    if name.endswith(DICOM_SUFFIXES) or has_dicom_signature(first_bytes):
        return Dicom(stream)
    if first_bytes.startswith(TIFF_SIGNATURES):
        tiff = TiffPlanes(stream, is_remote(location))
        if tiff.has_windows:
            return tiff
        stream.seek(0)
    return WholeImage(stream) if whole_images else None
