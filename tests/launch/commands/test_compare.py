import json
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from support import QUICK, custom, train

from untaught.core import UserError, load_encoder
from untaught.core.evaluation.intervals import Estimate, format_score
from untaught.launch import compare, evaluate
from untaught.launch.commands.compare.command import format_table
from untaught.launch.commands.compare.estimates import as_json, difference_over_seeds, from_json, mean_over_seeds

HERE = {key: QUICK[key] for key in ("precision", "device", "loader", "tracking")}
SHARED = {key: QUICK[key] for key in ("backbone", "batch_size", "precision", "device", "loader")}


@pytest.mark.slow
def test_a_comparison_has_baselines_nests_its_runs_and_resumes(images, twins, tmp_path):
    options = {"train": images, "test": twins, "out": tmp_path / "out", "max_steps": 3, "set": SHARED, "quiet": True}
    rows = compare(images, methods=f"simclr,{custom('Crashing')}", **options)["rows"]
    assert [row["name"] for row in rows] == ["untrained", "simclr", "Crashing", "supervised"]
    assert "on the last worker" in rows[2]["errors"][0] and "Crashing failed" in format_table(rows)
    assert rows[1]["images_per_s"] > 0 < rows[1]["memory_gb"] and (tmp_path / "out/results.png").stat().st_size > 5000
    assert rows[1]["knn"] == evaluate("knn", rows[1]["runs"][0], train=images, test=twins, precision="fp32")["top1"]
    with sqlite3.connect(tmp_path / "store/mlflow.db") as store:
        parents = store.execute("select value from tags where key = 'mlflow.parentRunId'").fetchall()
        assert parents == [(json.loads((tmp_path / "out/mlflow.json").read_text())["run_id"],)] * 4
        assert store.execute("select count(*) from latest_metrics where key = 'linear_top1'").fetchone() == (3,)
    assert compare(images, methods="simclr", **options)["rows"] == [rows[0], rows[1], rows[3]]
    with pytest.raises(UserError, match="max_steps: 3 there, 4 now"):
        compare(images, methods="simclr", **options | {"max_steps": 4})


@pytest.mark.slow
def test_a_sweep_in_a_time_budget_has_a_spread_over_seeds(images, twins, tmp_path):
    options = {
        "train": images,
        "test": twins,
        "out": tmp_path,
        "set": {**SHARED, "tracking": "none"},
        "baselines": False,
    }
    with pytest.raises(UserError, match=r"Unknown setting method\.heat"):
        compare(images, sweep=["method.heat=1,2"], time="1s", **options)
    (row,) = compare(images, sweep=["method.temperature=0.5"], time="1s", seeds=2, **options)["rows"]
    assert row["name"] == "simclr method.temperature=0.5" and row["images_per_s_std"] > 0
    assert "temperature: 0.5" in (tmp_path / "trials/simclr_method.temperature=0.5-seed1/config.yaml").read_text()


@pytest.fixture(scope="module")
def tiles(images, tmp_path_factory):
    """All the images, from ten slides that each have every class."""
    file = tmp_path_factory.mktemp("tiles") / "tiles.csv"
    lines = [f"{path},{path.parent.name},s{n % 10},{n / 3}" for n, path in enumerate(sorted(images.glob("*/*")))]
    file.write_text("\n".join(["path,label,slide,age", *lines]))
    return file


@pytest.fixture(scope="module")
def runs(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return [train(images, folder / name, max_steps=0, seed=seed) for seed, name in enumerate(("a", "$b^$"))]


@pytest.fixture
def trials_run(monkeypatch):
    """Trials run in this process. This is the list of their folders."""
    folders = []

    def call_here(function, out, *arguments, **options):
        folders.append(out)
        return function(out, *arguments)

    monkeypatch.setattr("untaught.launch.commands.compare.trial.call_in_child", call_here)
    return folders


def test_existing_encoders_need_no_data_to_train_on_and_are_scored_as_evaluate_does(runs, tiles, tmp_path):
    changed = load_encoder(runs[0])
    next(changed.parameters()).data.zero_()
    options = {"group": "slide", "shots": 1, "draws": 2, "folds": 2, "set": HERE, "quiet": True}
    encoders = [runs[0], load_encoder(runs[1]), changed]
    first, second, third = rows = compare(encoders=encoders, labelled=tiles, out=tmp_path, **options)["rows"]

    assert [first["name"], second["name"]] == [run["run"] for run in runs] and "loaded encoder" in third["name"]
    assert (first["against"], first["knn_verdict"], first["image_size"]) == (None, None, 16)
    assert second["knn_difference"] == pytest.approx(second["knn"] - first["knn"])
    assert (third["against"], third["linear_verdict"]) == (first["name"], "can't tell")
    alone = evaluate("linear", runs[1], data=tiles, **options)
    assert (second["linear"], second["linear_interval"]) == (alone["top1"], pytest.approx(alone["top1_interval"]))
    assert json.loads((tmp_path / "results.json").read_text()) == rows
    assert format_score(first["knn"], first["knn_interval"]) in (tmp_path / "results.md").read_text()

    table = format_table([first, second | {"name": "adapt", "not_trained": ["It knows the images."]}])
    assert "adapt (not trained)" in table and "adapt was not trained: It knows the images." in table


def test_init_is_the_baseline_and_a_result_of_an_earlier_release_is_scored_again(
    images, runs, tiles, tmp_path, trials_run, capsys
):
    def rows(**more):
        options = {"labelled": tiles, "label": "age", "group": "slide", "folds": 2, "max_steps": 1, "seeds": 2}
        options["methods"] = "simclr"
        return compare(images, init=runs[0], encoders=runs[0], out=tmp_path, set=SHARED | HERE, **options | more)[
            "rows"
        ]

    stock, trained, itself = before = rows()
    assert "no supervised baseline" in capsys.readouterr().err
    assert (stock["name"], len(stock["runs"]), stock["score"]) == (f"stock {runs[0]['run']}", 1, "mae")
    assert (itself["knn_difference"], itself["knn_verdict"]) == (0, "can't tell")
    assert trained["knn_std"] > 0 and "r2_interval" in trained["scores"]["linear"]
    assert f"init: {runs[0]['run']}" in Path(trained["runs"][1], "config.yaml").read_text()

    scored = {"train": "a", "test": "b", "time": None, "contents": []}
    Path(trained["runs"][0], "result.json").write_text(json.dumps({"knn": 1.0, "linear": 2.0, "scored": scored}))
    trials_run.clear()
    assert rows() == before and trials_run == trained["runs"][:1]


def test_no_row_is_scored_on_labels_that_it_learnt(images, tiles, tmp_path):
    with pytest.raises(UserError, match="of --data are also in the data whose labels supervised would learn"):
        compare(images, methods="supervised", labelled=tiles, max_steps=1, out=tmp_path / "out", set=SHARED)
    run = train(images, tmp_path / "run", "supervised", max_steps=1)
    with pytest.raises(UserError, match="of --data are also in the labelled data that"):
        compare(images, methods="simclr", init=run, labelled=tiles, max_steps=1, out=tmp_path / "out", set=SHARED)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"labelled": "a"}, "Give DATA, the images to train on, or existing --encoders"),
        ({"encoders": "a", "train": "b"}, "or --train and --test"),
        ({"encoders": "a", "labelled": "b", "test": "c"}, "Give it, or those two"),
        ({"encoders": "a", "train": "b", "test": "c", "shots": 1}, "no use for --shots"),
        ({"encoders": "a", "labelled": "b", "methods": "simclr"}, "no use for --methods"),
        ({"encoders": "a", "labelled": "b", "seeds": 2}, "no use for --seeds"),
        ({"encoders": "a", "labelled": "b", "init": "c"}, "no use for init"),
        ({"encoders": "nowhere", "labelled": "b"}, "nowhere is neither a run folder"),
    ],
)
def test_what_is_missing_or_would_have_no_effect_is_refused(tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        compare(out=tmp_path / "out", **given)
    assert not (tmp_path / "out").exists()


def test_the_interval_over_seeds_covers_the_truth_whether_images_or_seeds_vary_most():
    generator = np.random.default_rng(0)

    def seeds(hardness, spread):
        """Three trainings of a method whose true accuracy is 50%."""
        estimates = []
        for luck in generator.normal(0, spread, 3):
            right = 100.0 * (hardness + generator.normal(0, 0.3, len(hardness)) < luck)
            without_each = (right.sum() - right) / (len(right) - 1)
            estimate = Estimate(right.mean(), "percentage", without_each, len(right), len(right))
            estimates.append(from_json(json.loads(json.dumps(as_json(estimate)))))
        return estimates

    for spread in (0, 0.3):
        covered = called_different = 0
        for _ in range(100):
            hardness = generator.normal(size=200)
            ours = seeds(hardness, spread)
            low, high = mean_over_seeds(ours).interval
            covered += low < 50 < high
            called_different += difference_over_seeds(ours, seeds(hardness, spread))[1] != "can't tell"
        assert covered >= 92 and called_different <= 7


def test_a_lower_error_is_better_unless_the_seeds_disagree():
    def errors(*values):
        return [Estimate(value, "error", value + np.linspace(0, 0.001, 20) * value, 20, 20) for value in values]

    assert difference_over_seeds(errors(3.0, 3.1, 2.9), errors(5.0))[1] == "better"
    assert difference_over_seeds(errors(5.0), errors(3.0, 3.1, 2.9))[1] == "worse"
    assert difference_over_seeds(errors(1.0, 5.0, 3.0), errors(5.0))[1] == "can't tell"
