"""Every command, parsed and printed in this process. What the verbs compute is tested with each of them."""

import json
import re
import shutil
from typing import get_origin, get_type_hints

import pytest
from support import QUICK, as_options
from typer.testing import CliRunner

import untaught
from untaught.launch.cli import build_app
from untaught.launch.verbs import evaluation, models, results
from untaught.launch.verbs.comparison import ComparedTrial

COMMANDS = [name.replace("_", "-") for name in untaught.launch.__all__ if name.islower() and name != "metrics"]
SMALL = ["--backbone", "convnet_tiny", "--set", "loader=torch"]


def invoke(*arguments, status=0):
    words = list(map(str, arguments))
    result = CliRunner().invoke(build_app(words), words, catch_exceptions=False, env={"NO_COLOR": "1"})
    assert result.exit_code == status, result.output
    return result


def printed(*arguments, status=0):
    return invoke(*arguments, status=status).stdout


def as_json(kind, *arguments):
    """The command's result, which must have every key that its type promises."""
    result = json.loads(printed(*arguments, "--json"))
    for record in result if isinstance(result, list) else [result]:
        assert kind.__required_keys__ <= set(record)
        for key, hint in get_type_hints(kind).items():
            if key in record and hint in (int, str, bool):
                assert isinstance(record[key], hint), key
            elif key in record and get_origin(hint) in (list, dict):
                assert isinstance(record[key], get_origin(hint)), key
    return result


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    result = invoke("pretrain", images, "--out", folder, "--lr", "0.05", *as_options(QUICK))
    assert result.stdout == ""
    assert "peak rate 0.05" in result.stderr
    return folder


def test_the_list_of_commands_has_every_verb():
    listing = printed("--help")
    assert [command for command in COMMANDS if f" {command} " not in listing] == []
    assert "<bool>" not in listing


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_flags_as_flags_and_nothing_of_python(command):
    shown = printed(command, "--help")
    assert "--json" in shown
    assert not re.search("<bool>|BOOL|Args:|Returns:|None", shown)


def test_pretrain(run, images):
    result = as_json(results.PretrainResult, "pretrain", images, "--out", run)
    assert (result["run"], result["step"]) == (str(run), 3)


def test_pretrain_takes_text_numbers_flags_and_repeats(run, images, tmp_path):
    options = ["--from", f"{run}@3", "--max-steps", 4, "--checkpoint-every", "2h", "--workers", 1, "--fast", "--quiet"]
    result = invoke("pretrain", images, "--out", tmp_path, *options, "--set", "log_every=2", "--set=keep_encoders=0")
    assert result.output == ""
    saved = (tmp_path / "config.yaml").read_text().splitlines()
    assert {f"origin: {run}@3", "max_steps: 4", "checkpoint_every: 2h", "log_every: 2", "keep_encoders: 0"} < set(saved)
    assert "fast: null" not in saved


def test_a_mistake_or_a_bad_value_exits_with_2(images, tmp_path):
    result = invoke("pretrain", tmp_path / "absent", "--out", tmp_path / "run", status=2)
    assert result.stdout == ""
    assert result.stderr.startswith(f"error: {tmp_path}/absent does not exist")
    assert "--epochs" in invoke("pretrain", images, "--out", tmp_path, "--epochs", "many", status=2).stderr


def test_evaluate(run, images, twins):
    command = ["evaluate", "knn", run, "--train", images, "--test", twins, "--k", 1, "--set", "loader=torch"]
    assert printed(*command).startswith("knn (k 1): tested on 100 images of 10 classes")
    assert as_json(evaluation.EvaluateResult, *command)["top1"] == 100


def test_fit_and_predict(run, images, tmp_path):
    command = ["fit", run, images, "--out", tmp_path / "model", "--limit", 40, "--folds", 2, "--set", "loader=torch"]
    assert as_json(models.FitResult, *command)["images"] == 40
    assert re.search(r"top1 +\d+ \(\d+ to \d+\)", printed(*command))
    command = ["predict", tmp_path / "model", images / "dots", "--set", "loader=torch"]
    assert "--out" in invoke(*command, status=2).stderr
    file = tmp_path / "labels.csv"
    assert as_json(models.PredictResult, *command, "--out", file)["images"] == 10
    assert printed(*command, "--out", file) == f"10 predictions in {file}\n"


def test_embed_needs_out(run, images, tmp_path):
    command = ["embed", run, images / "bricks", images / "dots", "--set", "loader=torch"]
    assert "--out" in invoke(*command, status=2).stderr
    file = tmp_path / "features.npy"
    width = as_json(results.EmbedResult, *command, "--out", file)["width"]
    assert printed(*command, "--out", file) == f"20 × {width} in {file}\n"


def test_only_the_first_of_another_launchers_workers_prints(run, images, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert printed("pretrain", images, "--out", run, "--json") == ""


def test_report(run):
    assert printed("report", run, "--limit", 5, "--set", "loader=torch") == f"{run}/report.html\n"
    assert "Nearest neighbours" in (run / "report.html").read_text()


def test_plan(images):
    command = ["plan", images, "--gpus", 2, "--gpu-memory", 15.5, "--batch-size", 16, "--lr", 0.1, *SMALL]
    assert as_json(results.PlanResult, *command)["fits"]
    assert "layout   --workers 2 " in printed(*command)


def test_doctor(images, tmp_path):
    assert as_json(results.DoctorResult, "doctor", images)["ok"]
    (tmp_path / "a.jpg").write_text("not an image")
    assert "PROBLEM" in printed("doctor", tmp_path, status=1)


def test_inspect_and_pack(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "dots/bad.jpg").write_text("not an image")
    assert as_json(results.InspectResult, "inspect", data)["readable"] == 100
    assert printed("inspect", data, "--limit", 7).startswith("images      7,")
    command = ["pack", data, "--out", tmp_path / "shards", "--shard-size", 60]
    assert as_json(results.PackResult, *command)["shards"] == 2
    assert printed(*command).startswith(f"100 images in 2 shards in {tmp_path}/shards; 1 bad files left out")


def test_preview_loads_no_weights(images, tmp_path, monkeypatch):
    monkeypatch.delattr("untaught.core.backbones.backbone.Backbone.download")
    small = ["--image-size", 28, "--set", "backbone.depth=4"]
    printed("preview", images, "--method", "adapt", "--out", tmp_path / "views.png", "--count", 1, *small)


def test_preview(images, tmp_path):
    command = ["preview", images, "--out", tmp_path / "views.png", "--count", 2, *SMALL]
    assert as_json(results.PreviewResult, *command)["views"]
    assert printed(*command) == f"{tmp_path}/views.png\n"


def test_methods():
    names = [method["name"] for method in as_json(results.InstalledMethod, "methods")]
    assert "simclr" in names
    assert sorted(re.findall(r"^  (\S+) ", printed("methods"), re.MULTILINE)) == sorted(names)


def test_new_method(tmp_path):
    assert as_json(results.NewMethodResult, "new-method", "Idea", "--out", tmp_path / "first")["name"] == "idea"
    assert f"pip install -e '{tmp_path}/a b'" in printed("new-method", "idea", "--out", tmp_path / "a b")


# The work of the last three commands starts processes, so it is replaced here.


def test_export_prints_the_code_that_loads_it(run, monkeypatch):
    def run_export(settings):
        assert (settings.encoder, settings.format, settings.out) == (str(run), "mlflow", "model")
        assert settings.register_as == "mine"
        return {"difference": 2e-7, "usage": "import mlflow"}

    monkeypatch.setattr("untaught.launch.commands.export.command.run_export", run_export)
    shown = printed("export", run, "--format", "mlflow", "--out", "model", "--register-as", "mine")
    assert shown == "# Its outputs agree to 2e-07.\nimport mlflow\n"


@pytest.mark.parametrize("errors", [[], ["It crashed."]])
def test_compare_prints_its_table_and_exits_with_1_if_a_trial_failed(images, twins, monkeypatch, errors):
    def run_comparison(launcher, comparison, shared, out, quiet):
        assert comparison.methods == ["simclr", "byol"]
        assert comparison.sweep == {"method.dim": [8, 16]}
        assert (comparison.seeds, comparison.baselines, comparison.time) == (2, False, "1m")
        assert (comparison.labelled, comparison.shots, comparison.encoders) == (str(twins), 3, ["a", "b"])
        assert shared == {"data": str(images), "optimizer": {"lr": 0.1, "lr_scaling": "none"}}
        trial = dict.fromkeys(ComparedTrial.__required_keys__)
        trial |= {"name": "simclr", "image_size": 16, "score": "top1", "knn": 61.5, "errors": errors}
        trial |= {"runs": [], "not_trained": []}
        return {"out": out, "rows": [trial]}

    monkeypatch.setattr("untaught.launch.commands.compare.command.run_comparison", run_comparison)
    options = ["--methods", "simclr, byol", "--sweep", "method.dim=8,16", "--seeds", 2, "--time", "1m", "--lr", 0.1]
    command = ["compare", images, "--data", twins, "--shots", 3, "--encoders", "a,b", "--no-baselines", *options]
    assert re.search(r"simclr +\| 16 px +\| 61\.5", printed(*command, status=len(errors)))


@pytest.mark.parametrize("ok", [True, False])
def test_check_method_prints_every_report_and_exits_with_1_if_one_failed(monkeypatch, ok):
    def run_checks(names, asked):
        assert asked == {"backbone": {"name": "resnet18"}}
        reports = [{"method": name, "ok": ok, "checks": {"purity": "ok" if ok else "Mend it."}} for name in names]
        if not ok:
            raise untaught.CheckFailed("A check failed.", reports)
        return reports

    monkeypatch.setattr("untaught.launch.commands.check_method.command.run_checks", run_checks)
    shown = printed("check-method", "simclr", "byol", "--backbone", "resnet18", status=0 if ok else 1)
    assert re.findall(r"(\w+): (passed|FAILED)", shown) == [
        (name, "passed" if ok else "FAILED") for name in ("simclr", "byol")
    ]


def test_search(run, images):
    query = next(images.glob("dots/*"))
    lines = printed("search", run, images, "--like", query, "--top", "3").splitlines()
    assert len(lines) == 3 and all(re.fullmatch(rf"[01]\.\d{{3}}  {images}/.*jpg", line) for line in lines)
