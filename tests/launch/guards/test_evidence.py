"""No score that means nothing, and no saved work from other inputs."""

import shutil
import sqlite3

import pytest
from support import QUICK, contents, train
from torchvision.datasets import ImageFolder

from untaught.core import UserError, load_encoder
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.storage.json_lines import read_json_lines
from untaught.data_pipeline.survey.fingerprints import fingerprint, shared_items
from untaught.launch import compare, evaluate, pack, pretrain, report
from untaught.launch.commands.compare import trial

FAST = {"set": {"loader": "torch"}, "precision": "fp32", "quiet": True}


@pytest.fixture(scope="module")
def encoder(images, tmp_path_factory):
    return train(images, tmp_path_factory.mktemp("encoder"), max_steps=0)["run"]


@pytest.fixture
def data(images, tmp_path):
    return shutil.copytree(images, tmp_path / "data")


def write_manifest(file, images, label):
    paths = sorted(images.rglob("*.jpg"))
    file.write_text("path,label\n" + "".join(f"{path},{label(path)}\n" for path in paths))
    return file


def interrupt(run, step=3):
    (run / f"checkpoints/step-{step:08}/manifest.json").unlink()


@pytest.mark.parametrize("protocol", ["knn", "linear", "finetune", "multilabel", "retrieval"])
def test_one_class_and_training_images_are_refused(encoder, images, twins, data, tmp_path, protocol):
    nested = [shutil.copytree(x, tmp_path / name / "images").parent for x, name in ((images, "a"), (twins, "b"))]
    with pytest.raises(UserError, match="any encoder would score 100%"):
        evaluate(protocol, encoder, train=nested[0], test=nested[1], **FAST)
    with pytest.raises(UserError, match="100 of the 100 images of --test are also in --train"):
        evaluate(protocol, encoder, train=images, test=data, **FAST)


def test_the_other_commands_that_score_refuse_them_too(encoder, images, data, squares, tmp_path):
    with pytest.raises(UserError, match="also in --train"):
        compare(images, train=images, test=data, out=tmp_path / "out", max_steps=1)
    with pytest.raises(UserError, match="also in --train"):
        evaluate("detect", encoder, train=squares / "coco.json", test=squares, **FAST)
    with pytest.raises(UserError, match="also in DATA, whose labels"):
        train(images, tmp_path / "run", "supervised", val=str(data))
    with pytest.raises(UserError, match=f"one class, 'data'.*you may mean {data}"):
        train(images, tmp_path / "run", val=str(tmp_path))


def test_a_few_copies_are_left_out_and_counted(encoder, images, twins, tmp_path):
    test = shutil.copytree(twins, tmp_path / "test")
    for number in (0, 10, 20):  # under the wrong label, so that keeping one would show
        shutil.copy(images / f"rows/{number}.jpg", test / f"dots/copy{number}.jpg")
    (test / "dots").rename(test / "DOTS")
    result = evaluate("knn", encoder, train=images, test=test, k=1, **FAST)
    assert (result["top1"], result["test_images"], result["shared_images"]) == (100, 100, 3)
    shutil.copy(test / "rows/0.png", test / "rows/again.png")
    assert evaluate("retrieval", encoder, test=test, **FAST)["shared_images"] == 1


def changed_in_memory(run):
    encoder = load_encoder(run)
    next(encoder.parameters()).data += 0.01
    return encoder


def test_copies_are_found_in_any_kind_of_source(images, twins, tmp_path):
    pack(images / "rows", out=tmp_path / "packed", quiet=True)
    expected = [name.startswith("rows/") for name in open_index(images).names()]
    for other in (tmp_path / "packed", f"file://{images}/rows"):
        assert shared_items(open_index(images), open_index(other)).tolist() == expected
    run = train(images, tmp_path / "run", "supervised", max_steps=1)["run"]
    with pytest.raises(UserError, match=r"100 of the 100 .* also in --train"):
        evaluate("knn", run, train=ImageFolder(twins), test=twins, **FAST)
    with pytest.raises(UserError, match="also in the labelled data that the encoder was trained on"):
        evaluate("knn", run, train=twins, test=images, **FAST)
    with pytest.raises(UserError, match="also in the labelled data that the encoder was trained on"):
        evaluate("knn", changed_in_memory(run), train=twins, test=images, **FAST)


def test_a_data_sets_root_serves_for_training_and_testing(images, twins, tmp_path, capsys):
    for name, folder in (("train", images), ("test", twins)):
        shutil.copytree(folder, tmp_path / "root" / name)
    pretrain(root := tmp_path / "root", out=tmp_path / "run", set=QUICK | {"max_steps": 0})
    assert "train is read, and test left out" in capsys.readouterr().err
    assert RunFolder(tmp_path / "run").read_index().names() == [f"train/{x}" for x in open_index(images).names()]
    result = evaluate("knn", tmp_path / "run", train=root, test=root, k=1, **FAST)
    assert (result["top1"], result["test_images"], result["classes"]) == (100, 100, 10)


def test_a_fingerprint_follows_contents_and_labels_but_not_places(images, data):
    seen = [fingerprint(open_index(data))]
    assert seen == [fingerprint(open_index(images))]
    (file := data / "rays/7.jpg").write_bytes(file.read_bytes()[::-1])
    seen.append(fingerprint(open_index(data)))
    (data / "rays").rename(data / "razors")
    assert len({*seen, fingerprint(open_index(data))}) == 3


def test_a_finetuned_run_is_reused_only_for_the_same_encoder_and_data(encoder, images, twins, data, tmp_path):
    source, test = shutil.copytree(encoder, tmp_path / "source"), shutil.copytree(twins, tmp_path / "test")

    def finetune():
        return evaluate("finetune", source, train=data, test=test, out=tmp_path / "out", max_steps=1, **FAST)

    assert finetune() == finetune()
    for folder in (data, test):
        (folder / "zigzags").rename(folder / "angles")
    with pytest.raises(UserError, match="from before --train changed"):
        finetune()
    shutil.rmtree(source)
    train(images, source, max_steps=0, seed=1)
    with pytest.raises(UserError, match="from before the encoder and --train changed"):
        finetune()


def test_a_comparison_scores_a_changed_test_set_anew(images, twins, data, tmp_path, monkeypatch):
    def in_this_process(function, out, *arguments, **options):
        started.append(out)
        return function(out, *arguments)

    def knn():
        shared = {key: QUICK[key] for key in ("backbone", "batch_size", "precision", "loader", "tracking")}
        options = {"out": tmp_path / "out", "max_steps": 1, "baselines": False, "set": shared, "quiet": True}
        return compare(data, train=images, test=test, **options)["rows"][0]["knn"]

    started, test = [], shutil.copytree(twins, tmp_path / "test")
    monkeypatch.setattr(trial, "call_in_child", in_this_process)
    monkeypatch.setattr("untaught.core.evaluation.linear._FEWEST_STEPS", 2)
    before = knn()
    assert knn() == before and len(started) == 1
    for file in (test / "rows").iterdir():  # the same names, with other pictures
        shutil.copy(test / "dots/5.png", file)
    assert knn() < before
    shutil.copy(data / "dots/5.jpg", data / "rows/0.jpg")
    with pytest.raises(UserError, match="from before its training data changed"):
        knn()


def test_a_relabelling_stops_a_resume_and_reaches_a_run_from_it(images, tmp_path):
    file, run = write_manifest(tmp_path / "a.csv", images, lambda path: int(path.stem) < 50), tmp_path / "run"
    train(file, run, "triplet", checkpoint_every=2)
    interrupt(run)
    write_manifest(file, images, lambda path: path.parent.name)
    with pytest.raises(UserError, match=r"100 images have other labels.*--from"):
        train(file, run, "triplet")
    pretrain(file, from_=run, out=tmp_path / "new", set={"device": "cpu"}, quiet=True)
    assert RunFolder(tmp_path / "new").read_index().classes == open_index(images).classes


def test_a_run_from_a_classifier_keeps_the_numbers_of_its_classes(data, tmp_path):
    before = RunFolder.at(train(data, tmp_path / "run", "supervised", max_steps=1)["run"]).read_index()
    (data / "zigzags").rename(data / "angles")
    pretrain(data, from_=tmp_path / "run", out=tmp_path / "new", max_steps=2, set={"device": "cpu"}, quiet=True)
    after = RunFolder(tmp_path / "new").read_index()
    assert after.classes == (*before.classes[:-1], "angles")
    assert [after.classes[n] for n in after.labels] == [name.partition("/")[0] for name in after.names()]


def test_edited_pairs_and_added_images_reach_a_run_from_it(data, tmp_path, capsys):
    def write_pairs(count):
        pairs.write_text("a,b\n" + "".join(f"{n}.jpg,{n + 10}.jpg\n" for n in range(count)))

    pairs, run = tmp_path / "pairs.csv", tmp_path / "run"
    write_pairs(50)
    train(data, run, "triplet", pairs=str(pairs), max_steps=1)
    with pytest.raises(UserError, match="was trained on"):
        evaluate("retrieval", run, test=data, pairs=pairs, **FAST)
    with pytest.raises(UserError, match="was trained on"):
        evaluate("retrieval", changed_in_memory(run), test=data, pairs=pairs, **FAST)
    write_pairs(80)
    shutil.copy(data / "rows/0.jpg", data / "rows/new.jpg")
    with pytest.raises(UserError, match="--pairs has changed"):
        train(data, run, "triplet", pairs=str(pairs), max_steps=1)
    pretrain(data, from_=run, out=tmp_path / "new", max_steps=2, set={"device": "cpu"}, quiet=True)
    index = RunFolder(tmp_path / "new").read_index()
    assert (len(index), len(index.relations.keys)) == (101, 160)


def test_a_run_is_not_repeated_over_other_pixels_or_other_weights(encoder, images, data, tmp_path):
    source, run = shutil.copytree(encoder, tmp_path / "source"), tmp_path / "run"
    train(data, run, init=str(source), max_steps=1)
    shutil.copy(run / "encoder.safetensors", source)
    with pytest.raises(UserError, match="--init has changed"):
        train(data, run, init=str(source), max_steps=1)
    assert train(data, run, max_steps=1)["step"] == 1 and contents(run, 1)
    for file in [*data.glob("r*/*.jpg")]:
        shutil.copy(images / "dots/5.jpg", file)
    with pytest.raises(UserError, match="30 of 100 sampled images have been edited"):
        train(data, run, max_steps=1)


@pytest.mark.slow
def test_evaluations_are_told_apart(images, twins, tmp_path):
    run = train(images, tmp_path / "run")["run"]
    for k, tracking in ((20, "none"), (3, "mlflow"), (20, "none")):
        evaluate("knn", run, train=images, test=twins, k=k, set={"loader": "torch", "tracking": tracking}, quiet=True)
    assert [row["name"] for row in read_json_lines(tmp_path / "run/evaluations.jsonl")] == ["knn", "knn_k-3", "knn"]
    with sqlite3.connect(tmp_path / "store/mlflow.db") as store:
        assert store.execute("select key, step from metrics where key like '%top1'").fetchall() == [("knn_k-3_top1", 3)]
        assert str(twins) in store.execute("select value from tags where key = 'evaluation.knn_k-3'").fetchone()[0]
    report(run, limit=4, quiet=True)
    assert all(text in (tmp_path / "run/report.html").read_text() for text in (f"test={twins}", "k=3", "k=20"))
