"""Frames and slices, against PyAV's and pydicom's own readings."""

import shutil
import sys
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pydicom
import pytest
import torch
from data_sets import pieces_in
from measuring.raw_data import pan, scene, write_dicom, write_video
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_windowing

from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.labels.piece_columns import piece_groups
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.sources.fetcher import Fetcher

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"  # Real files, which come with pydicom.
CODECS = {"mp4": "libx264", "mkv": "libx264", "ts": "libx264", "avi": "mpeg4", "webm": "libvpx", "mpg": "mpeg2video"}


def decoded(file):
    with av.open(str(file)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.parametrize("suffix", [*CODECS, "h264.avi"])
def test_frames_are_those_of_decoding_from_the_start(suffix, tmp_path):
    # MPEG-PS has a time for each 2 kB, and so none for each of several tiny frames.
    rng = np.random.default_rng(0)
    pictures = rng.integers(0, 255, (90, 160, 192, 3), np.uint8) if suffix == "mpg" else pan(90)
    file = write_video(tmp_path / f"a.{suffix}", pictures, 25, CODECS.get(suffix, "libx264"), g=16, bf=2)
    frames = pieces_in(f"{file}@frame_interval=0.4")
    assert [piece.t for piece in frames] == pytest.approx(np.arange(9) * 0.4)
    np.testing.assert_array_equal(list(frames.values()), decoded(file)[::10])
    np.testing.assert_array_equal(list(pieces_in(f"{file}@frame_interval=0").values()), decoded(file))


def test_a_frame_has_its_videos_label_and_can_be_tiled(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        write_video(tmp_path / name / "a.mp4", pan(25, 32, 64))
    index = open_index(tmp_path)
    assert index.names() == [f"{name}/a.mp4#t={time}" for name in ("cat", "dog") for time in range(3)]
    assert index.labels.tolist() == [0, 0, 0, 1, 1, 1]
    tiles = list(pieces_in(f"{tmp_path}/cat@tile=32").values())
    np.testing.assert_array_equal(tiles[3], decoded(tmp_path / "cat/a.mp4")[10][:, 32:])


def test_a_phones_video_is_turned_upright(tmp_path):
    file = write_video(tmp_path / "a.mov", pan(3), rotation=-90)  # PyAV counts anticlockwise.
    (pixels,) = pieces_in(file).values()
    np.testing.assert_array_equal(pixels, decoded(file)[0].transpose(1, 0, 2)[:, ::-1])


def test_a_large_frame_is_close_and_takes_little_room(tmp_path):
    smooth = np.array(np.broadcast_to(scene(1000, 1100)[..., :1], (1000, 1100, 3)))
    file = write_video(tmp_path / "a.mp4", [smooth], preset="ultrafast")
    (pixels,) = pieces_in(file).values()
    assert np.abs(pixels.astype(int) - decoded(file)[0]).mean() < 1.5
    assert sum(block.stat().st_size for block in tmp_path.glob("store/cache/blocks/*")) < smooth.nbytes / 4


def test_a_damaged_video_and_a_playlist_are_bad_files(tmp_path):
    whole = write_video(tmp_path / "a.mp4", pan(20)).read_bytes()
    (tmp_path / "b.mp4").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "c.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    index = open_index(tmp_path)
    assert "2 files cannot be read" in index.notes[-1]
    with closing(Fetcher(index)) as fetcher:
        assert [isinstance(each, BadFile) for each in fetcher.read(torch.arange(4))] == [False, False, True, True]


def test_a_stray_video_among_photographs_is_passed_over(images, tmp_path):
    data = shutil.copytree(images / "dots", tmp_path / "data")
    write_video(data / "a.mp4", pan(20))
    assert len(open_index(data)) == 10 and "--frame-interval" in open_index(data).notes[0]
    assert len(open_index(f"{data}@frame_interval=1")) == 12


@pytest.mark.parametrize(("library", "file"), [("av", "a.mp4"), ("pydicom", "a.dcm")])
def test_a_missing_library_is_named_with_its_command(library, file, tmp_path, monkeypatch):
    (tmp_path / file).write_bytes(b"anything")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UserError, match=f"pip install {library}"):
        open_index(tmp_path)


def as_pydicom_shows(header):
    """Its window's output has the range of the stored type, after rescaling."""
    values = apply_modality_lut(header.pixel_array, header)
    black, white = apply_windowing(np.array([-1e5, 1e5]), header)
    return 255 * (apply_windowing(values, header) - black) / (white - black)


@pytest.mark.parametrize(
    "name",
    [
        "MR_small",
        "MR_small_RLE",
        "MR_small_bigendian",
        "MR_small_jp2klossless",
        "MR_small_jpeg_ls_lossless",
        "693_J2KI",
    ],
)
def test_a_real_slice_has_its_own_window(name):
    (pixels,) = pieces_in(SAMPLES / f"{name}.dcm").values()
    np.testing.assert_allclose(pixels[..., 0], as_pydicom_shows(pydicom.dcmread(SAMPLES / f"{name}.dcm")), atol=0.51)


@pytest.mark.parametrize(("suffix", "window"), [("", (0, 2000)), ("@window=-600:1500", (-600, 1500))])
def test_a_real_ct_slice_is_windowed_in_hounsfield_units(suffix, window):
    header = pydicom.dcmread(SAMPLES / "CT_small.dcm")
    header.WindowCenter, header.WindowWidth = window
    (pixels,) = pieces_in(f"{SAMPLES}/CT_small.dcm{suffix}").values()
    np.testing.assert_allclose(pixels[..., 0], as_pydicom_shows(header), atol=0.51)


@pytest.mark.parametrize("name", ["examples_ybr_color", "examples_palette", "SC_rgb_jpeg_gdcm", "image_dfl"])
def test_real_colour_and_8_bit_files_keep_their_values(name):
    header = pydicom.dcmread(SAMPLES / f"{name}.dcm")
    expected = apply_color_lut(header.pixel_array, header) / 257 if "palette" in name else header.pixel_array
    slices = np.array(list(pieces_in(SAMPLES / f"{name}.dcm").values()))
    np.testing.assert_allclose(slices, expected.reshape(slices.shape), atol=0.51)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_inverted_greys_are_turned_round_after_the_window(function, tmp_path):
    stored = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    window = {"WindowCenter": [900, 5], "WindowWidth": [1200, 7], "VOILUTFunction": function}
    file = write_dicom(tmp_path / "IM1", stored, "MONOCHROME1", RescaleSlope=0.5, RescaleIntercept=-100, **window)
    (pixels,) = pieces_in(tmp_path).values()
    np.testing.assert_allclose(pixels[..., 0], 255 - as_pydicom_shows(pydicom.dcmread(file)), atol=0.51)


def test_each_slice_of_an_enhanced_file_has_its_own_rescaling(tmp_path):
    def groups(name, **elements):
        inner, outer = pydicom.Dataset(), pydicom.Dataset()
        inner.update(elements)
        setattr(outer, name, [inner])
        return outer

    own = [groups("PixelValueTransformationSequence", RescaleSlope=slope, RescaleIntercept=0) for slope in (1, 2)]
    shared = [groups("FrameVOILUTSequence", WindowCenter=128, WindowWidth=256)]
    stored = np.full((2, 8, 8), 100, np.uint16)
    write_dicom(tmp_path / "a.dcm", stored, PerFrameFunctionalGroupsSequence=own, SharedFunctionalGroupsSequence=shared)
    assert [pixels.max() for pixels in pieces_in(tmp_path).values()] == [100, 200]


def test_a_series_is_a_group_and_a_report_is_no_image(tmp_path):
    for number in range(4):
        write_dicom(tmp_path / f"{number}.dcm", scene(8, 8)[..., 0].copy(), SeriesInstanceUID=f"1.2.{number // 3}")
    shutil.copy(SAMPLES / "reportsi.dcm", tmp_path)
    index = open_index(tmp_path)
    assert (len(index), index.other_files) == (4, 1)
    assert (piece_groups(index) == piece_groups(index)[0]).tolist() == [True, True, True, False]
