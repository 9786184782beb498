"""Tiles, frames and slices through the verbs."""

import shutil
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
import tifffile
from data_sets import pieces_in
from measuring.raw_data import pan, scene, write_dicom, write_video
from PIL import Image
from support import assert_identical, contents, settings, train

import untaught
from untaught import UserError
from untaught.data_pipeline.labels.piece_columns import piece_groups
from untaught.data_pipeline.sources.discovery import open_index

TORCH = {"loader": "torch"}


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    """Three reddish and three bluish ones, of 12 tiles each."""
    folder = tmp_path_factory.mktemp("slides")
    for number in range(6):
        pixels = scene(48, 64, number)
        pixels[..., 2 * (number % 2)] = 250
        (folder / ("red", "$blue$")[number % 2]).mkdir(exist_ok=True)
        tifffile.imwrite(folder / ("red", "$blue$")[number % 2] / f"{number}.tif", pixels, tile=(32, 32))
    return folder


@pytest.fixture(scope="module")
def run(slides, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return untaught.pretrain(slides, out=folder, tile=16, set=settings(max_steps=4, checkpoint_every=2), quiet=True)[
        "run"
    ]


def test_a_run_on_tiles_is_the_run_on_them_as_files_and_resumes_without_the_option(slides, run, tmp_path):
    packed = untaught.pack(slides, out=tmp_path / "packed", tile=16, quiet=True)
    assert_identical(contents(train(packed, tmp_path / "of files", max_steps=4)["run"], 4), contents(run, 4))

    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/step-00000004")
    untaught.pretrain(slides, out=copy, set="device=cpu", quiet=True)
    assert_identical(contents(copy, 4), contents(run, 4))
    with pytest.raises(UserError, match="tile=16 there"):
        untaught.pretrain(slides, out=copy, tile=24)


def test_features_have_their_place_and_their_files_columns_and_can_be_searched(slides, run, tmp_path):
    (tmp_path / "list.csv").write_text(f"path,width\n{slides}/red/0.tif,40\n{slides}/red/2.tif,50\n")
    saved = untaught.embed(run, tmp_path / "list.csv", out=tmp_path / "a.parquet", tile=16, set=TORCH, quiet=True)
    table = pd.read_parquet(saved["out"])
    expected = {"source": f"{slides}/red/2.tif", "x": 16, "y": 32, "width": 16, "height": 16, "original_width": 50}
    assert table.iloc[21].drop(["path", "embedding"]).to_dict() == expected

    Image.fromarray(tifffile.imread(slides / "red/2.tif")[32:, 16:32]).save(tmp_path / "query.png")
    found = untaught.search(run, saved, like=tmp_path / "query.png", top=1, out=tmp_path / "a.html", set=TORCH)
    assert found["queries"][0]["matches"] == [{"path": table.path[21], "similarity": pytest.approx(1)}]
    assert "no picture" not in (tmp_path / "a.html").read_text()


def test_the_tiles_of_a_slide_stay_on_one_side_of_a_split(slides, run, tmp_path):
    options = {"set": TORCH | {"tracking": "none"}, "quiet": True}
    packed = untaught.pack(slides, out=tmp_path / "packed", tile=16, shard_size=10, quiet=True)
    saved = untaught.embed(run, slides, out=tmp_path / "a.parquet", tile=16, set=TORCH, quiet=True)
    assert untaught.evaluate("knn", run, data=slides, tile=16, **options)["groups"] == 6
    assert untaught.evaluate("knn", run, data=packed, **options)["groups"] == 6
    of_pack = untaught.embed(run, packed, set=TORCH, quiet=True).table
    assert len(set(piece_groups(open_index(packed["out"])))) == of_pack.source.nunique() == 6

    table = pd.read_parquet(saved["out"])[["path", "label"]]
    table[::2].to_csv(tmp_path / "even.csv", index=False)
    table[1:12:2].to_csv(tmp_path / "odd.csv", index=False)
    with pytest.raises(UserError, match="groups of --test are also in --train"):
        untaught.evaluate("knn", run, train=tmp_path / "even.csv", test=tmp_path / "odd.csv", **options)


def test_a_map_shows_each_tiles_answer_where_it_lies(slides, run, tmp_path):
    model = untaught.fit(run, slides, out=tmp_path / "model", tile=16, folds=3, set=TORCH, quiet=True)
    halves = np.hstack([tifffile.imread(slides / name) for name in ("red/0.tif", "$blue$/1.tif")])
    tifffile.imwrite(tmp_path / "both.tif", halves)
    table = untaught.predict(model, tmp_path / "both.tif", tile=16, map=tmp_path / "map.png", set=TORCH, quiet=True)
    assert (table.label == np.where(table.x < 64, "red", "$blue$")).all()

    # The first class is drawn in blue, and the second in orange.
    picture = np.array(Image.open(tmp_path / "map.png").convert("RGB")).astype(int)
    warmth = (picture[..., 0] - picture[..., 2]).mean(0)
    signs = [sign for sign, _ in groupby(np.sign(warmth[np.abs(warmth) > 20]))]
    assert signs[:4] == [1, -1, 1, -1]  # the image's two halves, and then the map's
    with pytest.raises(UserError, match="6 tiled images"):
        untaught.predict(model, slides, tile=16, map=tmp_path / "other.png", set=TORCH, quiet=True)


def test_a_scene_without_tiles_names_the_option(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    for number in range(2):
        Image.fromarray(scene(1030, 1030, number)).save(tmp_path / f"data/{number}.jpg")
    train(tmp_path / "data", tmp_path / "run", max_steps=0, batch_size=2, image_size=32)
    assert "--tile 32" in capsys.readouterr().err


def test_frames_train_alike_in_any_cache(tmp_path):
    video = write_video(tmp_path / "a.mp4", pan(40, 32, 32), g=8)
    options = {"frame_interval": 0.1, "max_steps": 2, "shuffle": "shares"}
    runs = [train(video, tmp_path / size, cache_size=size, **options)["run"] for size in ("1GB", "30kB")]
    assert_identical(contents(runs[0], 2), contents(runs[1], 2))
    train(video, tmp_path / "chosen", frame_interval=0.1, max_steps=0, cache_size="200kB")
    assert "shuffle: shares" in (tmp_path / "chosen/config.yaml").read_text()


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_nothing_of_a_patient_leaves_the_header(tmp_path, capfd, recwarn):
    (tmp_path / "study").mkdir()
    private = {"PatientName": "Private^Name", "PatientID": "Private", "SeriesInstanceUID": "1.2.Private"}
    for number in range(20):
        write_dicom(tmp_path / f"study/IM{number}", scene(16, 16, number)[..., 0].copy(), **private)
    (tmp_path / "study/IM0").write_bytes((tmp_path / "study/IM0").read_bytes()[:-50])
    recwarn.clear()
    capfd.readouterr()

    run = train(tmp_path / "study", tmp_path / "out/run")
    untaught.report(run, set=TORCH)
    untaught.embed(run, tmp_path / "study", out=tmp_path / "out/a.npy", set=TORCH)
    assert untaught.pack(tmp_path / "study", out=tmp_path / "out/packed")["images"] == 19
    assert len(pieces_in(tmp_path / "study/IM1")) == 1
    written = [file for folder in ("out", "store") for file in (tmp_path / folder).rglob("*") if file.is_file()]
    assert [file for file in written if b"Private" in file.read_bytes()] == []
    assert "Private" not in str([capfd.readouterr(), *(warning.message for warning in recwarn)])
