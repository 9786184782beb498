"""Every kind of source gives the same images with the same labels."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from data_sets import everything, touch, write_tar
from support import assert_identical, contents, train
from torchvision.datasets import ImageFolder

from untaught.core import UserError
from untaught.data_pipeline.index import block_shuffle
from untaught.data_pipeline.index import cache as index_cache
from untaught.data_pipeline.index.files import load_index, save_index
from untaught.data_pipeline.sources import listing
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.sources.python_datasets import find_dataset, naming
from untaught.data_pipeline.storage.cache import cache_folder
from untaught.launch import evaluate, inspect, pack


@pytest.fixture(scope="module")
def forms(images, tmp_path_factory):
    folder, index = tmp_path_factory.mktemp("forms"), open_index(images)
    labels, data = zip(*everything(images), strict=True)
    rows = [
        {"path": os.path.relpath(images / n, folder), "label": x} for n, x in zip(index.names(), labels, strict=True)
    ]
    for name, separator in (("list.csv", ","), ("list.tsv", "\t")):
        (folder / name).write_text(
            "".join(separator.join(row) + "\n" for row in [rows[0], *(r.values() for r in rows)])
        )
    (folder / "list.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), folder / "list.parquet")
    names = {"huggingface": json.dumps({"info": {"features": {"label": {"names": index.classes}}}})}
    table = pa.table({"img": [{"bytes": x, "path": None} for x in data], "label": index.labels.numpy()}, metadata=names)
    for name in ("hub", "web"):
        (folder / name).mkdir()
    for number in range(2):
        pq.write_table(table.slice(50 * number, 50), folder / f"hub/train-{number}.parquet", row_group_size=8)
        with webdataset.TarWriter(str(folder / f"web/part-0{number}.tar")) as writer:
            for row in range(50 * number, 50 * number + 50):
                writer.write({"__key__": f"{row}", "jpg": data[row], "cls": labels[row].encode()})
    pack(images, out=folder / "packed", shard_size=30, quiet=True)
    return folder


@pytest.mark.parametrize(("name", "cause"), [("absent", "does not exist"), ("a.zip", "Unpack it"), (".", "no images")])
def test_what_is_not_a_folder_of_images_is_named(tmp_path, name, cause):
    touch(tmp_path, "a.zip")
    with pytest.raises(UserError, match=cause):
        open_index(tmp_path / name)


@pytest.mark.parametrize("scheme", ["", "file://"], ids=["local", "fsspec"])
@pytest.mark.parametrize(
    "form",
    [
        "list.csv",
        "list.tsv",
        "list.jsonl",
        "list.parquet",
        "hub",
        "web",
        "web/part-{00..01}.tar",
        "packed",
        "packed/*.tar",
    ],
)
def test_the_same_images(images, forms, form, scheme):
    assert everything(f"{scheme}{forms}/{form}") == everything(images)


def test_several_sources_join_their_classes_by_name(images, forms, tmp_path):
    parts = [f"{forms}/web/part-01.tar", f"file://{images}", f"{forms}/hub/train-0.parquet", f"{images}/dots"]
    expected = everything(images)
    assert everything(parts) == expected[50:] + expected + expected[:50] + [
        (None, x) for c, x in expected if c == "dots"
    ]
    save_index(index := open_index(parts), tmp_path / "index.parquet")
    loaded = load_index((tmp_path / "index.parquet").open("rb"))
    assert loaded.about() == index.about() and loaded.digested().digest == index.digest
    with pytest.raises(UserError, match="count double"):
        open_index([str(images), f"{images}/dots"])


@pytest.fixture(scope="module")
def run_on_folder(images, tmp_path_factory):
    """The last checkpoint of a run on the plain folder of images."""
    scratch = tmp_path_factory.mktemp("run_on_folder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNTAUGHT_HOME", str(scratch / "store"))
        train(images, scratch / "run", "supervised")
    return contents(scratch / "run", 3)


@pytest.mark.parametrize("form", ["list.csv", "packed", "dataset"])
def test_the_run_is_the_folders(images, twins, forms, run_on_folder, tmp_path, form):
    data = ImageFolder(images) if form == "dataset" else forms / form
    train(data, tmp_path / "other", "supervised")
    torch.testing.assert_close(contents(tmp_path / "other", 3), run_on_folder)
    assert evaluate("knn", tmp_path / "other", train=data, test=twins, k=1)["top1"] == 100


@pytest.mark.slow
def test_a_data_set_that_only_the_caller_has_reaches_two_workers(tmp_path):
    pytest.importorskip("deepspeed")

    class Noise:
        def __len__(self):
            return 40

        def __getitem__(self, number):
            return {"image": torch.rand(5, 16, 16, generator=torch.Generator().manual_seed(number))}

    assert train(Noise(), tmp_path, workers=2)["step"] == 3


def test_remote_shards_resume_exactly_through_a_tiny_cache(forms, tmp_path, monkeypatch):
    monkeypatch.setattr(block_shuffle, "_BLOCK_BYTES", (2**13, 2**13))
    data = f"file://{forms}/packed"
    train(data, tmp_path / "run", max_steps=8, checkpoint_every=3)
    expected = contents(tmp_path / "run", 8)
    (tmp_path / "run/checkpoints/step-00000008/manifest.json").unlink()
    for file in cache_folder("blocks").iterdir():
        file.unlink()
    train(data, tmp_path / "run", max_steps=8, cache_size="30kB")
    assert_identical(contents(tmp_path / "run", 8), expected)
    assert "shuffle: shares" in (tmp_path / "run/config.yaml").read_text()
    assert 0 < sum(file.stat().st_size for file in cache_folder("blocks").iterdir()) <= 30_000


def test_tar_members_are_only_ever_read(images, tmp_path):
    data = next(images.rglob("*.jpg")).read_bytes()
    members = {
        "../../escape.jpg": data,
        f"{tmp_path}/absolute.jpg": data,
        "a.jpg": data,
        "a.mask.png": b"",
        "._a.jpg": b"",
    }
    write_tar(tmp_path / "odd.tar", members)
    assert [x for _, x in everything(f"file://{tmp_path}/odd.tar")] == [data] * 3
    assert not [*tmp_path.parent.rglob("escape.jpg"), *tmp_path.rglob("absolute.jpg")]


@pytest.mark.parametrize("kept", [1024, 1500, 5000])
def test_a_cut_shard_is_not_taken_for_a_short_one(forms, tmp_path, kept):
    (tmp_path / "cut.tar").write_bytes((forms / "packed/shard-000000.tar").read_bytes()[:kept])
    with pytest.raises(UserError, match=r"Cannot read the shard .*cut\.tar"):
        open_index(tmp_path)


def test_a_large_folder_is_listed_again_only_when_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "LARGE", 2)
    (folder := tmp_path / "data/deep").mkdir(parents=True)

    def found(*new):
        for name in new:
            (folder / name).touch()
        counts = []
        return len(open_index(folder.parent, counts.append)), bool(counts)

    assert found("a.jpg", "b.jpg") == found() == (2, True)  # too fresh to trust
    monkeypatch.setattr(listing, "_SETTLED_NS", 0)
    time.sleep(0.02)  # a tick of the file system's clock
    assert [found(), found(), found("c.jpg")] == [(2, True), (2, False), (3, True)]


def test_a_resumed_run_keeps_its_list_and_says_what_changed(tmp_path, images, capsys):
    (data := tmp_path / "data").mkdir()
    for file in images.rglob("*.jpg"):
        (data / file.name).symlink_to(file)
    train(data, tmp_path / "run", checkpoint_every=2)
    (tmp_path / "run/checkpoints/step-00000003/manifest.json").unlink()
    (data / "1.jpg").rename(data / "new.jpg")
    (data / "newer.jpg").symlink_to(file)
    train(data, tmp_path / "run")
    assert "2 images have been added and 1 removed" in capsys.readouterr().err
    assert "1.jpg" in load_index((tmp_path / "run/index.parquet").open("rb")).names()


def test_a_rewritten_shard_is_refused(tmp_path, images):
    members = {file.name: file.read_bytes() for file in images.rglob("*.jpg")}
    train(write_tar(tmp_path / "a.tar", members), tmp_path / "run", checkpoint_every=2)
    (tmp_path / "run/checkpoints/step-00000003/manifest.json").unlink()
    with pytest.raises(UserError, match="has been rewritten"):
        train(write_tar(tmp_path / "a.tar", dict(reversed(members.items()))), tmp_path / "run")


def test_an_address_with_a_password_is_not_saved():
    with pytest.raises(UserError, match="has a password") as error:
        open_index("s3://key:secret@bucket/data")
    assert "secret" not in str(error.value)


def test_packed_shards_are_webdatasets(images, forms):
    samples = list(webdataset.WebDataset(sorted(map(str, forms.glob("packed/*.tar"))), shardshuffle=False))
    assert [(json.loads(s["json"])["label"], s["jpg"]) for s in samples] == everything(images)
    assert [int(sample["cls"]) for sample in samples] == open_index(images).labels.tolist()


def test_linked_manifests_tables_beside_shards_and_odd_items(images, forms, tmp_path):
    (tmp_path / "blob").write_text("path\nimages/rows/0.jpg\n")
    (tmp_path / "snapshot").mkdir()
    for name, target in (("list.csv", tmp_path / "blob"), ("images", images)):
        (tmp_path / "snapshot" / name).symlink_to(target)
    assert everything(tmp_path / "snapshot/list.csv") == [(None, (images / "rows/0.jpg").read_bytes())]
    crawl = shutil.copytree(forms / "web", tmp_path / "crawl")
    pq.write_table(pa.table({"url": ["a"]}), crawl / "part-00.parquet")
    assert everything(crawl) == everything(images)

    class Odd(list):
        def __getitem__(self, number):
            return torch.rand(3, 8, 8) + 1 / number, torch.zeros(8, 8)

    found = inspect(Odd([b""] * 3))
    assert (found["unlabelled"], [bad["reason"][:17] for bad in found["bad_files"]]) == (3, ["ZeroDivisionError"])


def test_forbidden_and_missing_links_are_bad_files(images, tmp_path):
    class Server(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403) if "secret" in self.path else super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Server, directory=images)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [f"http://127.0.0.1:{server.server_port}/{name}.jpg" for name in ("rows/0", "secret", "gone")]
        (tmp_path / "crawl.csv").write_text("\n".join(["url", *rows]))
        assert [bad["path"] for bad in inspect(tmp_path / "crawl.csv")["bad_files"]] == rows[1:]
        server.shutdown()


def test_a_data_set_has_its_name_in_every_thread_until_its_verb_ends():
    first, second = [b"a"], [b"b"]
    with naming(first) as name, naming(second) as other_name, ThreadPoolExecutor(1) as pool:
        assert [dataset.items for dataset in pool.map(find_dataset, [name, other_name])] == [first, second]
    with pytest.raises(UserError, match="Pass that object again"):
        find_dataset(name)
