"""A run with `--val` keeps the best of its start, its steps and blends of them."""

import json
import shutil
from functools import partial

import pytest
import torch
from scipy.stats import t as student
from support import assert_identical, contents, settings, train

from untaught.core import UserError, load_encoder
from untaught.core.formats.encoder_file import read_description, read_weights, save_encoder
from untaught.core.formats.run_folder import RunFolder
from untaught.core.training import monitor_budget
from untaught.core.training.candidates import Candidate, load_candidates, save_candidates
from untaught.core.training.validation import ValFeatures, ValLabels
from untaught.launch import evaluate, pretrain
from untaught.launch.base.loaded_encoders import checkpoint_of_loaded
from untaught.launch.commands.pretrain.val_choice import settle_val
from untaught.launch.commands.report.scores import validation_section

TARGETS = torch.arange(200) % 2
SECOND_STEP_IS_BEST = """
from untaught.core import Monitor, Verdict

class Second(Monitor):
    def observe(self, seen):
        return Verdict(best=seen.step == 2)
"""


def features(wrong=0, noise=0.1, kept=slice(None)):
    """Features by which kNN gets the first `wrong` of the 200 images wrong."""
    apparent = torch.cat([1 - TARGETS[:wrong], TARGETS[wrong:]])
    x = torch.eye(8)[apparent] + noise * torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    return x[kept], torch.arange(200)[kept]


def settled(folder, start, last, others, **labels):
    """A run of nine steps whose every weight is its step's number, and whose best step is the fourth."""
    folder = RunFolder(folder)
    labels = {"chooses": True, "trained_start": True, "hashes": list(range(1, 201))} | labels
    ValLabels({}, list(range(200)), TARGETS.tolist(), None, **labels).save(folder)
    files = {folder.start_encoder: 0, folder.best_encoder: 4, folder.last_encoder: 9, folder.encoder: 9}
    for file, step in files.items():
        weights = {"weight": torch.tensor(float(step)), "count": torch.tensor(step)}
        save_encoder(file, weights, {"format_version": 1, "step": step})
    ValFeatures(0, *start).save(folder.val_start)
    ValFeatures(9, *last).save(folder.val_end)
    save_candidates(folder, {Candidate(*key): ValFeatures(9, *each) for key, each in others.items()})
    settle_val(folder)
    weights = read_weights(folder.encoder)
    return json.loads(folder.val_outcome.read_text()), (float(weights["weight"]), int(weights["count"]))


@pytest.mark.parametrize(
    ("wrong", "kind", "weights"),
    [
        ((0, 6, 6, 6), "start", (0, 0)),
        ((6, 6, 6, 6), "start", (0, 0)),
        ((6, 0, 2, 2), "last", (9, 9)),
        ((6, 2, 0, 2), "checkpoint", (4, 4)),
        ((6, 2, 2, 0), "blend", (1, 4)),
    ],
)
def test_the_best_is_kept(tmp_path, wrong, kind, weights):
    start, last, step, blend = map(features, wrong)
    outcome, kept = settled(tmp_path, start, last, {(4, 1.0): step, (4, 0.25): blend})
    assert (outcome["kept"]["kind"], kept) == (kind, weights)
    assert outcome["kept"]["score"] == 100 - min(wrong) / 2 and outcome["end"] == 100 - wrong[1] / 2
    assert validation_section(outcome)["kept"] == outcome["kept"]


def test_the_votes_decide_between_equal_accuracies_and_features_that_are_not_finite_lose(tmp_path):
    broken = torch.full((200, 8), torch.nan), torch.arange(200)
    outcome, _ = settled(
        tmp_path, *(features(noise=noise, kept=slice(20)) for noise in (0.15, 0.01)), {(9, 0.5): broken}
    )
    assert [each["score"] for each in outcome["candidates"]] == [100, 100] and outcome["kept"]["kind"] == "last"


def test_the_verdict_allows_for_the_choice(tmp_path):
    others = {(9, share): features(10) for share in (0.25, 0.5, 0.75)}
    outcome, _ = settled(tmp_path, features(10), features(), others)
    kept = outcome["kept"]
    widening = (kept["interval"][1] - kept["difference"]) / (outcome["interval"][1] - outcome["difference"])
    assert widening == pytest.approx(student.ppf(1 - 0.025 / 4, 199) / student.ppf(0.975, 199))
    assert (outcome["verdict"], kept["verdict"], kept["best_of"]) == ("better", "can't tell", 5)


@pytest.mark.parametrize(("wrong_at_last", "weights"), [(2, (9, 9)), (40, (4, 4))])
def test_from_random_weights_only_a_clear_lead_displaces_the_last_step(tmp_path, wrong_at_last, weights):
    _, kept = settled(tmp_path, features(60), features(wrong_at_last), {(4, 1.0): features()}, trained_start=False)
    assert kept == weights and ("chosen_on" in read_description(RunFolder(tmp_path).encoder)) == (weights != (9, 9))


def test_a_run_of_an_earlier_release_keeps_its_last_step_and_only_images_read_both_times_are_paired(tmp_path):
    outcome, kept = settled(tmp_path, features(kept=slice(5, None)), features(5, kept=slice(190)), {}, chooses=False)
    assert kept == (9, 9) and "kept" not in outcome
    assert (outcome["images"], outcome["interval"], outcome["verdict"]) == (185, [0, 0], "can't tell")


@pytest.fixture(scope="module")
def options(images, tmp_path_factory):
    """Those of a run from trained weights, whose second of three steps counts as the best."""
    folder = tmp_path_factory.mktemp("choice")
    (folder / "second.py").write_text(SECOND_STEP_IS_BEST)
    start = train(images, folder / "start", max_steps=1)["run"]
    monitors = [f"{folder / 'second.py'}:Second"]
    return {"init": start, "val": str(images), "val_every": 2, "monitors": monitors, "optimizer.lr": 1}


@pytest.fixture(scope="module")
def finished(images, options, tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("chosen") / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monitor_budget, "_FEWEST_SCORED", 30)
        patch.setattr(monitor_budget, "_FEWEST_SCORED_PER_CLASS", 4)
        train(images, folder.path, **options)
    return folder


def assert_candidates_are_blends(folder, images, step, trained_file):
    """Embeds the images again, with a plain network whose weights are blended in float64."""
    encoder = load_encoder(folder.start_encoder)
    start, trained = read_weights(folder.start_encoder), read_weights(trained_file)
    paths = sorted(images.glob("*/*"))
    measured = load_candidates(folder.val_candidates)
    assert {(step, share) for share in (0.25, 0.5, 0.75)} <= measured.keys()
    assert not measured[step, 0.25].features.allclose(measured[step, 0.75].features, atol=0.01)
    for (_, share), (_, found, positions) in measured.items():
        blended = {name: (1 - share) * start[name].double() + share * trained[name].double() for name in start}
        encoder.network.load_state_dict(blended)
        torch.testing.assert_close(found, encoder([paths[i] for i in positions]), atol=1e-3, rtol=1e-3)


def test_the_scored_blends_are_the_real_ones_and_leave_the_run_as_it_was(images, options, finished, tmp_path):
    assert_candidates_are_blends(finished, images, 2, finished.best_encoder)
    assert json.loads(finished.val_outcome.read_text())["images"] == 40
    alone = train(images, tmp_path, init=options["init"], **{"optimizer.lr": 1})
    assert_identical(contents(finished.path, 3), contents(tmp_path, 3))
    assert_identical(read_weights(finished.last_encoder), read_weights(RunFolder.at(alone["run"]).encoder))


@pytest.mark.slow
def test_blends_on_sharded_weights(images, options, tmp_path):
    train(images, tmp_path, **options | {"monitors": []}, workers=2, zero=3)
    folder = RunFolder(tmp_path)
    assert_candidates_are_blends(folder, images, 3, folder.last_encoder)


def test_a_run_that_is_resumed_or_killed_while_it_settles_ends_the_same(
    images, options, finished, tmp_path, monkeypatch
):
    monkeypatch.setattr(monitor_budget, "_FEWEST_SCORED", 40)
    monkeypatch.setattr(monitor_budget, "_FEWEST_SCORED_PER_CLASS", 0)
    folder = RunFolder(shutil.copytree(finished.path, tmp_path / "run"))
    repeat = partial(pretrain, images, out=folder.path, set={"monitors": options["monitors"]}, quiet=True)
    for lose in (folder.val_outcome.unlink, lambda: shutil.rmtree(folder.checkpoints / "step-00000003")):
        shutil.copy(folder.last_encoder, folder.encoder)
        lose()
        assert repeat()["val"] == json.loads(finished.val_outcome.read_text())
        assert folder.encoder.read_bytes() == finished.encoder.read_bytes()

    shutil.rmtree(folder.checkpoints / "step-00000003")
    folder.start_encoder.unlink()
    with pytest.raises(UserError, match=r"start\.safetensors is gone"):
        repeat()


def test_a_blend_knows_the_images_that_chose_it_and_has_no_checkpoint(images, finished, tmp_path, capsys):
    folder = RunFolder(shutil.copytree(finished.path, tmp_path / "run"))
    measured = load_candidates(folder.val_candidates)
    blend = measured[Candidate(2, 0.5)]
    targets = torch.tensor(ValLabels.load(folder).targets)[blend.positions]
    save_candidates(folder, measured | {Candidate(2, 0.5): blend._replace(features=torch.eye(10)[targets])})
    folder.val_outcome.unlink()
    pretrain(images, out=folder.path, set={"monitors": []})
    printed = " ".join(capsys.readouterr().err.split())
    assert "keeps a blend that is 50% the start and 50% step 2" in printed and "optimistic" in printed
    with pytest.raises(UserError, match="is a blend"):
        checkpoint_of_loaded(load_encoder(folder.path))

    copy = shutil.copy(folder.encoder, tmp_path / "copy.safetensors")
    quick = {key: settings()[key] for key in ("device", "loader", "tracking")}
    assert evaluate("knn", copy, data=images, folds=2, set=quick, quiet=True)["chosen_on_images"] == 40
    assert "was chosen by its score on --val" in " ".join(capsys.readouterr().err.split())
