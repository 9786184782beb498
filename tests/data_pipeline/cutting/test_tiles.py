"""Tiles, against the whole image as tifffile or Pillow reads it."""

from contextlib import closing

import numpy as np
import pytest
import tifffile
import torch
from data_sets import pieces_in
from measuring.raw_data import scene
from PIL import Image

from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.cutting.names import Piece, split_fragment
from untaught.data_pipeline.cutting.tiles import tile_starts
from untaught.data_pipeline.sources.discovery import canonical_sources, open_index
from untaught.data_pipeline.sources.fetcher import Fetcher

RGB = scene(150, 340)
DEEP = RGB.astype(np.uint16) * 17
BANDS = np.dstack([DEEP, DEEP[::-1, :, :2]])
LAYOUTS = {
    "tiled": (RGB, {"tile": (64, 48), "compression": "zlib", "predictor": True}),
    "jpeg": (RGB, {"tile": (32, 32), "compression": "jpeg"}),
    "jpeg 2000": (RGB, {"tile": (64, 64), "compression": "jpeg2000"}),
    "strips": (RGB, {"rowsperstrip": 7, "compression": "lzw"}),
    "one strip": (RGB[..., 0], {"rowsperstrip": 150, "compression": "zstd"}),
    "raw, big-endian": (DEEP, {"byteorder": ">", "photometric": "rgb"}),
    "interleaved bands": (BANDS, {"tile": (32, 32), "photometric": "minisblack", "planarconfig": "contig"}),
    "separate bands": (BANDS.transpose(2, 0, 1), {"photometric": "minisblack", "planarconfig": "separate"}),
    "OME channels": (BANDS.transpose(2, 0, 1), {"tile": (32, 32), "ome": True, "metadata": {"axes": "CYX"}}),
    "near infrared as alpha": (BANDS[..., :4], {"tile": (32, 32), "photometric": "rgb"}),
}


def assert_tiles_of(whole, tiles):
    for piece, pixels in tiles.items():
        np.testing.assert_array_equal(pixels, whole[piece.y : piece.y + piece.h, piece.x : piece.x + piece.w])


@pytest.mark.parametrize("store", ["", "file://"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tile_is_that_window_of_the_tiff(layout, store, tmp_path):
    pixels, options = LAYOUTS[layout]
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    whole = np.atleast_3d(tifffile.imread(tmp_path / "a.tif"))
    tiles = pieces_in(f"{store}{tmp_path}/a.tif@tile=40")
    assert {piece.y for piece in tiles} == {0, 40, 80, 110} and len(tiles) == 4 * 9
    assert_tiles_of(whole if len(whole) == 150 else whole.transpose(1, 2, 0), tiles)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "palette.tif", "cmyk.tif", "rgba.tif", "turned.jpg"])
def test_other_images_give_the_tiles_of_what_a_run_sees_whole(name, tmp_path):
    mode = {"palette.tif": "P", "cmyk.tif": "CMYK", "rgba.tif": "RGBA"}.get(name, "RGB")
    exif = Image.Exif()
    exif[274] = 6 if name == "turned.jpg" else 1
    Image.fromarray(RGB).convert(mode).save(tmp_path / name, exif=exif)
    (whole,) = pieces_in(tmp_path / name).values()
    tiles = pieces_in(f"{tmp_path}@tile=50")
    assert len(tiles) == 21 and whole.shape[2] == 3
    assert_tiles_of(whole, tiles)


def test_tiles_reach_within_half_a_tile_of_the_edge():
    for length, side in np.random.default_rng(0).integers((1, 8), (3000, 500), (300, 2)).tolist():
        starts = tile_starts(length, side)
        assert starts[0] == 0 and all(side / 2 <= step <= side for step in np.diff(starts))
        assert length - side / 2 < starts[-1] + side <= max(length, side)


def test_a_scale_reads_the_level_of_the_pyramid_that_suits_it(tmp_path):
    levels = [scene(256, 512, 1), scene(64, 128, 2)]  # They differ, so the pixels show which was read.
    with tifffile.TiffWriter(tmp_path / "a.svs") as writer:
        writer.write(levels[0], tile=(64, 64), description="Aperio Image Library\n|AppMag = 20", metadata=None)
        writer.write(scene(16, 32), description="Aperio Image Library\nthumbnail", metadata=None)
        writer.write(levels[1], tile=(64, 64), description="Aperio Image Library\nlevel", metadata=None)
    quarter = pieces_in(f"{tmp_path}@tile=32@tile_scale=0.25")
    assert len(quarter) == 8
    np.testing.assert_array_equal(quarter[Piece(x=128, y=128, w=128, h=128, scale=0.25)], levels[1][32:, 32:64])
    half = pieces_in(f"{tmp_path}@tile=32@tile_scale=0.5")[Piece(x=64, y=0, w=64, h=64, scale=0.5)]
    np.testing.assert_array_equal(half, Image.fromarray(levels[0][:64, 64:128]).resize((32, 32)))


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_glass_and_black_are_left_out_and_calm_water_is_not(name, tmp_path):
    rng = np.random.default_rng(0)
    pixels = scene(128, 640)
    for column, (level, noise) in enumerate([(240, 2), (0, 0), (60, 1), (240, 0)]):
        pixels[:, 128 * column : 128 * (column + 1)] = rng.normal(level, noise, (128, 128, 3)).round()
    pixels[50:62, 420:432] = 90  # one cell on the glass
    Image.fromarray(pixels).save(tmp_path / name)
    assert [piece.x for piece in pieces_in(f"{tmp_path}@tile=128")] == [256, 384, 512]
    assert "2 blank and 0 no-data" in " ".join(open_index(f"{tmp_path}@tile=128").notes)
    assert len(open_index(f"{tmp_path}@tile=128@blanks=keep")) == 5


@pytest.mark.parametrize("missing", [np.nan, -9999, 7])
def test_tiles_that_are_mostly_no_data_are_left_out(missing, tmp_path):
    pixels = scene(32, 96)[..., 0].astype(np.float32) + 0.5
    pixels[:, :40] = missing
    declared = [(42113, "s", 0, "7", True)] * (missing == 7)
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(16, 16), extratags=declared)
    index = open_index(f"{tmp_path}@tile=32")
    assert index.names() == ["a.tif#x=32&y=0&w=32&h=32", "a.tif#x=64&y=0&w=32&h=32"]
    assert "0 blank and 1 no-data" in index.notes[-1]


def test_a_slide_past_the_limit_of_pixels_is_read_by_window_or_names_the_option(tmp_path):
    side, segment = 1024 * 20, scene(1024, 1024)
    segments = (segment if number == 21 else None if number else 0 * segment for number in range(400))
    tifffile.imwrite(tmp_path / "a.tif", segments, shape=(side, side, 3), dtype=np.uint8, tile=(1024, 1024))
    tiles = pieces_in(f"{tmp_path}@tile=512")
    assert len(tiles) == 4
    np.testing.assert_array_equal(tiles[Piece(x=1536, y=1024, w=512, h=512)], segment[:512, 512:])
    with pytest.raises(UserError, match=r"20,480 × 20,480.*--tile"):
        open_index(tmp_path)


def test_an_edited_image_is_not_served_from_the_cache(tmp_path):
    (tmp_path / "data").mkdir()
    for seed in (0, 1):
        Image.fromarray(scene(64, 64, seed)).save(tmp_path / "data/a.png")
        assert_tiles_of(scene(64, 64, seed), pieces_in(f"{tmp_path}/data@tile=32"))


@pytest.mark.parametrize("axes", ["ZYX", "TZYX", "ZCYX", "TYXS", "CZYX"])
def test_a_stack_gives_its_planes_with_their_channels(axes, tmp_path):
    sizes = {"T": 2, "Z": 4, "C": 2, "Y": 20, "X": 24, "S": 3}
    stack = np.random.default_rng(0).integers(0, 255, [sizes[axis] for axis in axes], np.uint8)
    kind = {"ome": True, "compression": "zlib"} if axes in ("CZYX", "TYXS") else {"imagej": True}
    tifffile.imwrite(tmp_path / "a.tif", stack, metadata={"axes": axes}, **kind)
    stack = np.moveaxis(stack, axes.index("C"), -1) if "C" in axes else stack if "S" in axes else stack[..., None]
    planes = pieces_in(tmp_path / "a.tif")
    np.testing.assert_array_equal(list(planes.values()), stack.reshape(-1, *stack.shape[-3:]))
    assert [piece.slice for piece in planes] == list(range(len(planes)))


def test_pages_that_nothing_describes_are_bands_unless_the_user_says(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", BANDS.transpose(2, 0, 1), photometric="minisblack", metadata=None)
    assert [pixels.shape for pixels in pieces_in(tmp_path / "a.tif").values()] == [(150, 340, 5)]
    np.testing.assert_array_equal(np.dstack(list(pieces_in(f"{tmp_path}/a.tif@pages=slices").values())), BANDS)


def test_a_manifest_names_tiles_in_any_order_and_a_wrong_one_is_a_bad_file(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "b.tif", RGB, rowsperstrip=8, compression="zlib")
    boxes = ["y=100&x=3&w=20&h=9", "x=0&y=200&w=20&h=9", "x=300&y=0&w=20&h=9"]
    names = [f"{file}#{box}" for box in boxes for file in ("a.png", "b.tif")]
    (tmp_path / "list.txt").write_text("\n".join(names))
    index = open_index(tmp_path / "list.txt")
    assert index.names() == names
    with closing(Fetcher(index)) as fetcher:
        contents = fetcher.read(torch.arange(6))
    assert [isinstance(content, BadFile) for content in contents] == [False, False, True, True, False, False]
    np.testing.assert_array_equal(contents[:2], [RGB[100:109, 3:23]] * 2)
    np.testing.assert_array_equal(contents[4:], [RGB[:9, 300:320]] * 2)


def test_names_and_settings_have_one_spelling(tmp_path):
    piece = Piece(t=1e-5, window="-600:1500", x=0, y=8, w=2, h=2, scale=0.5)
    file, fragment = split_fragment(f"a#1/b#2.mp4{piece.fragment}")
    assert (file, Piece.parse(fragment)) == ("a#1/b#2.mp4", piece)
    assert canonical_sources(f"{tmp_path}@tile_scale=.50@test@tile=64") == f"{tmp_path}@test@tile=64@tile_scale=0.5"
    for suffix, cause in {"@tile=2": "tile='2'", "@tile_scale=0.5": "give --tile", "@window=lung": "window"}.items():
        with pytest.raises(UserError, match=cause):
            open_index(f"{tmp_path}{suffix}")
