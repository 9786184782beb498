import shutil

import numpy as np
import pandas as pd
import pytest
from measuring.raw_data import NEAR_COPIES, scene
from PIL import Image
from support import train

import untaught
from untaught import UserError
from untaught.data_pipeline.sources.discovery import open_index

QUIETLY = {"set": {"loader": "torch"}, "quiet": True}


@pytest.fixture(scope="module")
def encoder(images, tmp_path_factory):
    return train(images, tmp_path_factory.mktemp("run"), max_steps=0, image_size=48)["run"]


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    """40 distinct images, 9 near-copies of them, a copy of a test image, two blanks and a broken file."""
    folder = tmp_path_factory.mktemp("messy")
    for name in ("data/a", "data/z", "test"):
        (folder / name).mkdir(parents=True)
    rng = np.random.default_rng(0)
    pictures = [Image.fromarray(scene(32, 32, seed)).resize((64, 64)) for seed in range(43)]
    for number, picture in enumerate(pictures):
        picture.save(folder / (f"data/a/{number}.png" if number < 40 else f"test/{number}.png"))
    for number in (*range(9), 40):
        NEAR_COPIES[number % 3](pictures[number], rng).save(folder / f"data/z/<b>{number}.png")
    for colour in ("white", "black"):
        Image.new("RGB", (64, 64), colour).save(folder / f"data/z/{colour}.png")
    (folder / "data/z/broken.png").write_text("not an image")
    return folder


def test_each_image_is_kept_or_has_its_reason(messy, encoder, tmp_path):
    data = messy / "data"
    result = untaught.curate(data, out=tmp_path / "kept.csv", against=messy / "test", encoder=encoder, **QUIETLY)
    kept = open_index(result["out"])
    assert sorted(kept.names()) == sorted(map(str, data.glob("a/*"))) and kept.classes == ("a",)
    expected = {f"{data}/z/<b>{number}.png": ["duplicate", f"{data}/a/{number}.png"] for number in range(9)}
    expected[f"{data}/z/<b>40.png"] = ["too like test", f"{messy}/test/40.png"]
    expected[f"{data}/z/broken.png"] = ["unreadable", "it is not an image"]
    expected |= {f"{data}/z/{colour}.png": ["blank", ""] for colour in ("white", "black")}
    assert pd.read_csv(result["left_out"], index_col="path").fillna("").T.to_dict("list") == expected
    page = (tmp_path / "kept.html").read_text()
    assert page.count("<img") > 60 and "<b>" not in page

    again = untaught.curate(data, out=tmp_path / "kept.csv", duplicates=0, encoder=encoder, **QUIETLY)
    assert again["images"] == 50


def test_a_manifest_of_images_in_shards_is_data(messy, encoder, tmp_path):
    packed = untaught.pack(messy / "data", out=tmp_path / "packed", shard_size=20, quiet=True)
    result = untaught.curate(packed, out=tmp_path / "kept.csv", keep=12, encoder=encoder, **QUIETLY)
    assert untaught.inspect(result, quiet=True)["readable"] == 12
    with (tmp_path / "kept.csv").open("a") as file:
        file.write(f"{packed['out']}/shard-000000.tar/absent.png,a,false,1\n")
    with pytest.raises(UserError, match="absent"):
        open_index(tmp_path / "kept.csv")


@pytest.mark.slow
def test_workers_give_the_same_verdicts(messy, encoder, tmp_path):
    for workers in (1, 2):
        untaught.curate(messy / "data", out=tmp_path / f"{workers}.csv", encoder=encoder, workers=workers, **QUIETLY)
    assert (tmp_path / "1.left-out.csv").read_text() == (tmp_path / "2.left-out.csv").read_text()


def test_features_lose_their_copies_and_a_sample_of_them_is_balanced(tmp_path):
    rng = np.random.default_rng(0)
    kinds = np.concatenate([np.zeros(1600, int), np.arange(400) % 8 + 1])
    # They are look-alikes: every cosine is above 0.99.
    features = 30 + rng.normal(size=(9, 96))[kinds] + 0.3 * rng.normal(size=(2000, 6)) @ rng.normal(size=(6, 96)) / 3
    copies = features[[5] * 30 + [7, 1700]] + 1e-3 * rng.normal(size=(32, 96))
    outlier = 30 + 3 * rng.normal(size=(1, 96))
    np.save(tmp_path / "a.npy", np.concatenate([features, copies, outlier]).astype(np.float32))

    result = untaught.curate(tmp_path / "a.npy", out=tmp_path / "kept.csv", quiet=True)
    left_out = set(pd.read_csv(result["left_out"]).path)
    assert left_out >= set(range(2000, 2032)) and len(left_out) < 32 + 10
    assert pd.read_csv(result["out"], index_col="path").outlier[2032]

    for count, most_frequent in ((18, 0.6), (300, 0.5)):
        untaught.curate(tmp_path / "a.npy", out=tmp_path / "kept.csv", keep=count, quiet=True)
        shares = np.bincount(kinds[pd.read_csv(tmp_path / "kept.csv").path], minlength=9) / count
        assert shares.sum() == pytest.approx(1) and shares[0] < most_frequent and shares.min() > 0


def test_bursts_of_one_scene_each_keep_one_image(encoder, tmp_path):
    (tmp_path / "data").mkdir()
    rng = np.random.default_rng(0)
    for number in range(30 * 12):
        noisy = scene(32, 32, number % 30) + rng.normal(0, 6, (32, 32, 3))
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(tmp_path / f"data/{number:03}.png")
    result = untaught.curate(tmp_path / "data", out=tmp_path / "kept.csv", encoder=encoder, **QUIETLY)
    assert open_index(result["out"]).names() == [f"{tmp_path}/data/{number:03}.png" for number in range(30)]


def test_features_with_ids_give_a_manifest_of_their_images(messy, encoder, tmp_path):
    pd.DataFrame({"path": list(messy.glob("data/a/*")), "id": range(100, 140)}).to_csv(tmp_path / "a.csv", index=False)
    saved = untaught.embed(encoder, tmp_path / "a.csv", out=tmp_path / "a.parquet", **QUIETLY)
    result = untaught.curate(saved, out=tmp_path / "kept.csv", keep=5, quiet=True)
    assert untaught.inspect(result, quiet=True)["readable"] == 5 and pd.read_csv(result["out"]).id.min() >= 100
    with pytest.raises(UserError, match="No image is kept"):
        untaught.curate(saved, out=tmp_path / "kept.csv", against=saved, duplicates=0, quiet=True)


def test_it_replaces_nothing_of_the_users(messy, encoder, tmp_path):
    shutil.copy(messy / "data/z/broken.png", tmp_path / "kept.html")
    for out, cause in (("kept.csv", "kept.html exists"), ("kept.txt", "must end in .csv")):
        with pytest.raises(UserError, match=cause):
            untaught.curate(messy / "data", out=tmp_path / out, encoder=encoder, **QUIETLY)
