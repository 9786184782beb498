"""Packing keeps every image, and repeating it writes only what has changed."""

import io
import shutil
import tarfile

import numpy as np
import pytest
import tifffile
from data_sets import everything, rewrite_keeping_its_time
from PIL import Image

from untaught.core import UserError
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.sources.synthetic import generate_images
from untaught.launch import inspect, pack


def test_packing_shrinks_resumes_and_leaves_bad_files_out(photos, tmp_path):
    (extra := tmp_path / "extra").mkdir()
    (extra / "bad.jpg").touch()
    Image.fromarray(np.full((64, 96), 3001, np.uint16)).save(extra / "deep.png")
    options = {"data": [extra, photos], "out": tmp_path / "out", "shard_size": 10, "image_size": 32, "quiet": True}
    result = pack(**options)
    assert (result["images"], [bad["reason"] for bad in result["bad_files"]]) == (25, ["it is empty"])
    expected, kept = everything(tmp_path / "out"), (tmp_path / "out/shard-000000.tar").stat().st_mtime_ns
    for name in ("shard-000001.tar", "pack-index.parquet"):
        (tmp_path / "out" / name).unlink()
    with pytest.raises(UserError, match="not completely packed"):
        open_index(tmp_path / "out")
    assert pack(**options) == result and everything(tmp_path / "out") == expected
    assert (tmp_path / "out/shard-000000.tar").stat().st_mtime_ns == kept
    assert inspect(tmp_path / "out")["sizes"]["height"] == {"min": 32, "median": 32, "max": 69}
    assert (np.asarray(Image.open(io.BytesIO(expected[0][1]))) == 3001).all()
    with pytest.raises(UserError, match="other settings"):
        pack(**options | {"image_size": 16})


@pytest.mark.parametrize(
    ("kind", "gap"), [("float32", -9999), ("float32", np.nan), ("int16", -9999), ("uint16", 65535)]
)
def test_packing_keeps_gaps_out_of_real_values(tmp_path, kind, gap):
    pixels = np.full((64, 64), 700, kind)
    pixels[:, :21], pixels[-1, -1] = gap, 701
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    pack(tmp_path / "a.tif", out=tmp_path / "out", image_size=16, quiet=True)
    packed = tifffile.imread(io.BytesIO(everything(tmp_path / "out")[0][1]))
    np.testing.assert_allclose(packed, np.tile([gap] * 5 + [700] * 11, (16, 1)), atol=0.1)


@pytest.mark.parametrize("scheme", ["", "file://"], ids=["local", "fsspec"])
def test_packing_again_writes_only_the_shards_whose_images_changed(images, tmp_path, scheme):
    data, out = shutil.copytree(images, tmp_path / "data"), tmp_path / "out"

    def times():
        pack(f"{scheme}{data}", out=out, shard_size=40, quiet=True)
        assert everything(out) == everything(data)
        return np.array([shard.stat().st_mtime_ns for shard in sorted(out.glob("*.tar"))])

    before = times()
    rewrite_keeping_its_time(file := data / "zigzags/8.jpg", lambda: shutil.copy(data / "dots/5.jpg", file))
    assert (times() != before).tolist() == [False, False, True]
    (out / "shard-000001.tar").unlink()
    with pytest.raises(UserError, match=r"lacks 1 of its 3 shards, such as shard-000001\.tar"):
        open_index(out)
    assert len(open_index(out / "*.tar")) == 60 and len(times()) == 3


def test_packing_again_never_loses_an_image_whose_original_has_gone(tmp_path):
    files = sorted(generate_images(tmp_path / "images", 10, (16, 16)).rglob("*.jpg"))
    (manifest := tmp_path / "list.txt").write_text("".join(f"{file}\n" for file in files))
    pack(manifest, out=tmp_path / "packed", quiet=True)
    files[3].unlink()
    with pytest.raises(UserError, match="holds 1 images that cannot be read any more"):
        pack(manifest, out=tmp_path / "packed", quiet=True)
    assert inspect(tmp_path / "packed", quiet=True)["images"] == 10
    with pytest.raises(UserError, match="no splits"):
        open_index(f"{tmp_path}/packed@test")


def test_threads_that_share_a_shard_keep_each_image_with_its_name(tmp_path):
    (tmp_path / "images").mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (40, 80, 80, 3), np.uint8)  # too large to be encoded inline
    for number, pixels in enumerate(noise):
        Image.fromarray(pixels).save(tmp_path / f"images/{number:02}.png")
    broken = tmp_path / "images/07.png"
    broken.write_bytes(broken.read_bytes()[:10_000])

    result = pack(tmp_path / "images", out=tmp_path / "shards", workers=4, quiet=True)
    assert [bad["path"] for bad in result["bad_files"]] == [str(broken)]
    with tarfile.open(tmp_path / "shards/shard-000000.tar") as shard:
        packed = {member.name: shard.extractfile(member).read() for member in shard if member.name.endswith(".png")}
    assert packed == {f"{n:09}.png": (tmp_path / f"images/{n:02}.png").read_bytes() for n in range(40) if n != 7}
