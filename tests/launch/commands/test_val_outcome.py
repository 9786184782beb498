"""`--val`: the start is scored and kept, groups are respected, and the run says how its end compares."""

import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from support import assert_identical, contents, metrics, settings, train

from untaught.core import Observation, UserError, WatchedRun
from untaught.core.formats.encoder_file import read_description, read_weights
from untaught.core.formats.run_folder import RunFolder
from untaught.core.training.validation import ValFeatures
from untaught.launch import pretrain
from untaught.plugins.monitors import Validation

EVERY_STEP = {"val_every": 1, "checkpoint_every": 1}


@pytest.fixture(scope="module")
def tiles(images, tmp_path_factory):
    """A manifest of 100 images on five slides. Six of each class have a label, and all have an age."""
    lines = ["path,label,slide,age,site"]
    for number, path in enumerate(sorted(images.glob("*/*"))):
        label = path.parent.name if number % 10 < 6 else ""
        lines.append(f"{path},{label},s{number % 5},{number / 3:.2f},here")
    file = tmp_path_factory.mktemp("tiles") / "tiles.csv"
    file.write_text("\n".join(lines))
    return str(file)


@pytest.fixture(scope="module")
def finished(tiles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    return folder, pretrain(tiles, out=folder, val=tiles, group="slide", set=settings(**EVERY_STEP), quiet=True)


@pytest.fixture
def copied(finished, tmp_path):
    return RunFolder(shutil.copytree(finished[0], tmp_path / "copy"))


def rewind(folder):
    shutil.rmtree(folder.checkpoints / "step-00000003")


def seen_at(step, features, targets, groups=None, kept=slice(None)):
    positions = torch.arange(len(targets))[kept]
    groups = None if groups is None else groups[kept]
    return Observation(step, {}, val=(features[kept], targets[kept]), val_groups=groups, val_positions=positions)


def watch(folder, start, history=(), since=0):
    return Validation(WatchedRun(folder, {}, 9, 0, history, "", val_start=start, val_since=since))


@pytest.mark.parametrize("score", ["top1", "mae"])
def test_the_score_is_scikit_learns_with_each_group_left_out(tmp_path, score):
    groups = torch.arange(600) % 7
    classes = torch.randint(4, (600,))
    features = torch.randn(600, 8) + torch.randn(4, 8)[classes] + torch.randn(7, 8)[groups]
    targets = classes if score == "top1" else classes + torch.rand(600).double()
    kind = KNeighborsClassifier if score == "top1" else KNeighborsRegressor
    model = kind(20, metric="cosine", weights=lambda distances: np.exp(-distances / 0.07))
    predicted = cross_val_predict(model, features.numpy(), targets.numpy(), groups=groups, cv=LeaveOneGroupOut())
    expected = 100 * (predicted == targets.numpy()) if score == "top1" else abs(predicted - targets.numpy())

    start = seen_at(0, torch.randn(600, 8), targets, groups)
    verdict = watch(tmp_path, start).observe(seen_at(9, features, targets, groups))
    low, value, high = (verdict.metrics[f"val_{score}{suffix}"] for suffix in ("_low", "", "_high"))
    assert low < value < high and value == pytest.approx(expected.mean(), rel=1e-4) and verdict.best
    if score == "top1":
        shares = cross_val_predict(
            model, features, targets, groups=groups, cv=LeaveOneGroupOut(), method="predict_proba"
        )
        assert verdict.metrics["val_vote_share"] == pytest.approx(100 * shares[range(600), targets].mean(), rel=1e-4)


def test_the_best_must_beat_the_start_and_the_scores_with_the_same_labels(tmp_path):
    targets = torch.arange(50) % 2
    good = seen_at(5, torch.eye(2)[targets], targets)
    poor = seen_at(0, torch.randn(50, 2), targets)
    history = [{"step": 4, "val_top1": 100, "val_vote_share": 100}]
    assert not watch(tmp_path, good).observe(good).best and not watch(tmp_path, poor, history).observe(good).best
    assert watch(tmp_path, poor, history, since=4).observe(good).best
    assert watch(tmp_path, poor, [history[0] | {"val_vote_share": 90}]).observe(good).best


def test_the_start_is_the_untrained_encoder_and_changes_nothing(tiles, finished, tmp_path):
    folder, result = finished
    untrained = train(tiles, tmp_path / "untrained", max_steps=0, val=tiles, val_group="slide")
    assert untrained["val"]["end"] == result["val"]["start"]
    assert_identical(
        read_weights(RunFolder(folder).start_encoder), read_weights(RunFolder(tmp_path / "untrained").encoder)
    )
    train(tiles, tmp_path / "alone")
    assert_identical(contents(folder, 3), contents(tmp_path / "alone", 3))

    val = result["val"]
    assert val == json.loads((folder / "val.json").read_text()) and val["score"] == "top1"
    assert val["difference"] == pytest.approx(result["val_top1"] - val["start"])
    assert val["end_interval"] == [result["val_top1_low"], result["val_top1_high"]]
    assert [(record["step"], record["val_top1_start"]) for record in metrics(folder)] == [
        (step, val["start"]) for step in (1, 2, 3)
    ]


def test_a_resumed_run_compares_with_its_true_start_and_a_finished_one_says_it_again(tiles, finished, copied, capsys):
    rewind(copied)
    for _ in range(2):
        assert pretrain(tiles, out=copied.path)["val"] == finished[1]["val"]
        printed = capsys.readouterr().err
        assert "went from" in printed and "rest on 5 groups" in printed
    assert "has finished already" in printed


@pytest.mark.parametrize("resumes", [False, True])
def test_the_labels_may_change(tiles, copied, capsys, resumes):
    if resumes:
        rewind(copied)
    result = pretrain(tiles, out=copied.path, label="age", set=["val_group=null"])
    printed = capsys.readouterr().err
    assert result["val"]["score"] == "mae" and ("val_r2" in result) == resumes
    assert "60 of these 100" in printed and "give --group" in printed


def test_a_worse_result_is_said_even_in_a_quiet_run(tiles, copied, capsys):
    targets = torch.tensor(json.loads(copied.val_labels.read_text())["targets"])
    ValFeatures(0, torch.eye(10)[targets], torch.arange(60)).save(copied.val_start)
    rewind(copied)
    assert pretrain(tiles, out=copied.path, quiet=True)["val"]["verdict"] == "worse"
    printed = capsys.readouterr().err
    assert "keeps the start" in printed and str(copied.last_encoder) in printed
    assert_identical(read_weights(copied.encoder), read_weights(copied.start_encoder))


def test_from_starts_at_its_checkpoint(tiles, finished, tmp_path):
    folder, result = finished
    longer = pretrain(tiles, out=tmp_path, from_=folder, max_steps=4, set={"monitors": []}, quiet=True)
    assert longer["val"]["start"] == result["val"]["end"] and longer["val"]["kept"]["best_of"] == 5
    assert read_description(RunFolder(tmp_path).start_encoder)["step"] == 3


def test_a_run_of_an_earlier_release_resumes_without_a_start(tiles, copied):
    rewind(copied)
    for file in (copied.val_labels, copied.val_start, copied.start_encoder):
        file.unlink()
    copied.write_config({key: value for key, value in copied.read_config().items() if key != "val_group"})
    result = pretrain(tiles, out=copied.path, quiet=True)
    assert result["val"] is None and result["val_top1"] >= 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": None, "group": "slide"}, "needs --val"),
        ({"group": "site"}, "one group"),
        ({"group": r"([^/]+)/[^/]+$"}, "would mean nothing"),
        ({"label": "weight"}, "not a column"),
        ({"task": "ranking"}, "val_task"),
    ],
)
def test_what_would_mean_nothing_is_refused_before_training(tiles, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        pretrain(tiles, out=tmp_path / "run", set=settings(), quiet=True, **{"val": tiles, **options})
    assert not (tmp_path / "run").exists()
