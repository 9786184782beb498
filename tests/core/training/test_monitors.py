import numpy as np
import pytest
import torch
from support import assert_identical, contents, custom, metrics, train

from untaught.core import UserError, knn_accuracy
from untaught.core.formats.encoder_file import read_description
from untaught.core.training import monitor_budget
from untaught.launch import embed
from untaught.plugins.monitors import rankme, spread

SIMSIAM = {"method.dim": 64, "method.predictor_hidden": 16, "batch_size": 32, "log_every": 50, "image_size": 8}
MEDDLER = """
from untaught.core import Monitor, Verdict

class Meddler(Monitor):
    def observe(self, seen):
        for x in (seen.features, seen.embeddings):
            x is None or x.zero_()
        return Verdict({"loss": 0, "doubled": 2 * seen.metrics["loss"]})

class Broken(Monitor):
    def observe(self, seen):
        seen.metrics["loss"] = 0
"""


def test_spread_and_rank_of_known_clouds():
    assert spread(torch.randn(4000, 32)) == pytest.approx(1, abs=0.01) and spread(torch.ones(9, 32)) < 1e-6
    assert rankme(torch.eye(20)[:, :7]) == pytest.approx(7, abs=0.01)
    assert rankme(torch.randn(50, 1) * torch.randn(30)) == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_simsiam_without_its_stop_gradient_is_announced_and_stopped(images, tmp_path, capsys):
    with pytest.raises(UserError, match=r"has collapsed.*stop-gradient.*saved and stopped"):
        train(images, tmp_path, custom("NoStopGradient"), max_steps=1000, collapse_patience=100, **SIMSIAM)
    (announced,) = (row["step"] for row in metrics(tmp_path) if "warning" in row)
    assert announced <= 300 and metrics(tmp_path)[-1]["step"] == announced + 100
    assert "warning: The model has collapsed" in capsys.readouterr().err


@pytest.mark.slow
def test_with_it_the_monitor_stays_quiet(images, tmp_path):
    train(images, tmp_path, "simsiam", max_steps=400, **SIMSIAM)
    looks = [row for row in metrics(tmp_path) if "rankme" in row]
    assert len(looks) == 8 and not any(row["collapsed"] or "warning" in row for row in looks)
    assert all(0 <= row["data_wait"] < 1 and row["grad_norm"] > 0 and row["spread"] > 0.1 for row in looks)


def test_no_monitor_changes_a_run_and_a_broken_one_is_named(images, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor_budget, "LOOK_EVERY", 1)
    (file := tmp_path / "mine.py").write_text(MEDDLER)
    train(images, tmp_path / "alone", monitors=[])
    train(
        images,
        tmp_path / "watched",
        val=str(images),
        monitors=[f"{file}:Broken", f"{file}:Meddler", "health", "validation"],
    )
    assert_identical(contents(tmp_path / "alone", 3), contents(tmp_path / "watched", 3))
    first, _, last = metrics(tmp_path / "watched")
    assert "mine.py:Broken failed" in first["warning"] and last["doubled"] == 2 * last["loss"] != 0 < last["spread"]


@pytest.mark.parametrize("layout", [{}, pytest.param({"workers": 2, "zero": 3}, marks=pytest.mark.slow)])
def test_val_keeps_the_best_encoder(images, tmp_path, layout):
    result = train(images, tmp_path / "run", val=str(images), val_every=2, max_steps=7, **layout)
    scores = {0: result["val"]["start"]}
    scores |= {row["step"]: row["val_top1"] for row in metrics(tmp_path / "run") if "val_top1" in row}
    best = tmp_path / "run/encoders/best.safetensors"
    assert list(scores) == [0, 2, 4, 6, 7] and read_description(best)["step"] == max(scores, key=scores.get)
    features, labels = (
        torch.tensor(np.load(embed(best, images, out=tmp_path / "a.npy")["out"])),
        torch.arange(100) // 10,
    )
    assert knn_accuracy(features, labels, features, labels)["top1"] == pytest.approx(max(scores.values()), abs=1)
