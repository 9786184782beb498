"""`--time`. No test here depends on the machine's speed: the costs are given, or else only their kinds are checked."""

import shutil
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from support import assert_identical, contents, metrics, settings, train, trainer

from untaught.core import UserError
from untaught.core.base.clock import Clock
from untaught.core.formats.run_folder import RunFolder
from untaught.core.training import time_trial
from untaught.core.training import trainer as trainer_module
from untaught.core.training.time_estimate import Costs, Pass, lasting, looks
from untaught.data_pipeline.storage.lock import exclusively
from untaught.launch import plan, pretrain
from untaught.launch.base.display import new_console
from untaught.launch.commands.pretrain import preparation
from untaught.launch.launchers.local import LocalLauncher

START = Clock(index=0, total=1, batch_size=10, epoch_size=100, recipe_epochs=1)
# A cache that grows with the run up to a limit, cheap steps that read it, dear steps, and a look every 7 steps.
TWO_PHASES = Costs(
    kind_of_step=lambda clock: "cached" if clock.progress < 0.75 else "whole",
    step_seconds={"cached": 0.1, "whole": 0.9},
    passes={"fill": Pass(2.0, lambda start: min(start.total / 20, 8)), "look": Pass(0.5, partial(looks, interval=7))},
)


def simulated_seconds(first, total):
    seconds = 2.0 * min(total / 20, 8)
    for step in range(first, total):
        seconds += 0.1 if step < 0.75 * total else 0.9
        if (step + 1) % 7 == 0 or step + 1 == total:
            seconds += 0.5
    return seconds


@pytest.mark.parametrize(("first", "seconds"), [(0, 0.75), (0, 10.05), (0, 99.95), (30, 45.05)])
def test_the_length_is_the_longest_that_fits(first, seconds):
    start = replace(START, index=first)
    steps = TWO_PHASES.steps_within(seconds, start)
    assert simulated_seconds(first, first + steps) <= seconds < simulated_seconds(first, first + steps + 1)
    assert TWO_PHASES.seconds(lasting(start, steps)) == pytest.approx(simulated_seconds(first, first + steps))


def test_a_long_run_is_sampled_closely_and_no_time_gives_no_steps():
    assert 0.99 * 20_000 < simulated_seconds(0, TWO_PHASES.steps_within(20_000, START)) <= 20_000
    assert TWO_PHASES.steps_within(0.6, START) == TWO_PHASES.steps_within(-5, START) == 0


@pytest.fixture
def measured(monkeypatch):
    """Lists what each real trial measures. The run is then told that a step takes an hour, and nothing else counts."""
    found = []

    def an_hour_a_step(*arguments):
        found.append(time_trial.measure_costs(*arguments))
        return Costs(lambda clock: "any", {"any": 3600}, {})

    monkeypatch.setattr(time_trial, "_MOST_TIMED_SECONDS", 0)
    monkeypatch.setattr(trainer_module, "measure_costs", an_hour_a_step)
    return found


@pytest.mark.parametrize(("method", "more"), [("mocov2", {"precision": "fp16"}), ("deepcluster", {})], ids=str)
def test_a_timed_run_is_bit_for_bit_the_run_of_its_steps(images, tmp_path, measured, method, more):
    more = {"image_size": 16, "batch_size": 8, **more}
    if method == "deepcluster":
        more["val"] = str(images)
    result = train(images, tmp_path / "timed", method, time="3.5h", **more)
    train(images, tmp_path / "counted", method, max_steps=3, **more)
    assert result["max_steps"] == result["step"] == 3
    assert_identical(contents(tmp_path / "timed", 3), contents(tmp_path / "counted", 3))
    extra_passes = set(measured[0].passes) - {"first look", "look", "save"}
    assert extra_passes == ({"refresh", "an image of val"} if method == "deepcluster" else set())


def test_the_length_is_shown_and_saved_and_then_holds(images, tmp_path, measured, capsys):
    run = tmp_path / "run"
    options = settings(time="3.5h", checkpoint_every=2, image_size=16)
    pretrain(images, out=run, set=options)
    shown = capsys.readouterr().err
    assert "3.5h in steps of 16" in shown and shown.index("time      3 steps") < shown.index("step 1/3")
    assert RunFolder(run).read_config().items() >= {"time": "3.5h", "max_steps": 3, "epochs": None}.items()
    expected = contents(run, 3)

    shutil.rmtree(run / "checkpoints/step-00000003")
    pretrain(images, out=run, set=options)
    assert "Resuming from step 2" in capsys.readouterr().err
    pretrain(images, out=tmp_path / "copy", config=run / "config.yaml", quiet=True)
    assert_identical([contents(run, 3), contents(tmp_path / "copy", 3)], [expected, expected])
    assert len(measured) == 1
    assert plan(images, config=run / "config.yaml")["steps"] == 3
    with pytest.raises(UserError, match=r"other settings:\n  time: 3.5h there, 5h now\nRepeat"):
        train(images, run, time="5h")


def test_a_run_from_another_adds_the_steps_that_fit_and_may_retry_a_short_time(images, tmp_path, measured):
    train(images, tmp_path / "old", image_size=16, max_steps=2)
    go_on = partial(pretrain, images, from_=tmp_path / "old", set="device=cpu", quiet=True)
    with pytest.raises(UserError, match=r"--time 1h is too short: .* one step takes 3600.0 s"):
        go_on(out=tmp_path / "timed", time="1h")
    go_on(out=tmp_path / "timed", time="2.5h")
    go_on(out=tmp_path / "counted", max_steps=4)
    assert [record["step"] for record in metrics(tmp_path / "timed")] == [3, 4]
    assert_identical(contents(tmp_path / "timed", 4), contents(tmp_path / "counted", 4))


@pytest.mark.parametrize(("address", "waited"), [(None, 0), ("cluster:6379", 500)])
def test_the_time_counts_from_the_command_but_not_while_it_waits_for_a_cluster(
    images, tmp_path, monkeypatch, address, waited
):
    now = [1000]

    class SlowToOffer(LocalLauncher):
        def survey(self, *arguments):
            now[0] += 500
            return super().survey(*arguments)

    monkeypatch.setattr(preparation, "time", SimpleNamespace(time=lambda: now[0]))
    asked = settings(data=str(images), time="10m", address=address)
    run = preparation.Preparation(RunFolder(tmp_path), asked, SlowToOffer(), new_console(quiet=True), started_at=900)
    with exclusively(tmp_path):
        deadline = run.next_start(threading.Event()).assignment.job.deadline
    assert deadline == pytest.approx(900 + waited + 600, abs=2)


def test_every_kind_of_step_is_timed(images, tmp_path, measured):
    timed = trainer(images, tmp_path, time="1h", image_size=16, **{"fast.sizes": [0.5, 1], "fast.tokens": 1})
    costs = time_trial.measure_costs(timed.loop, timed.config, timed.folder)
    kinds = {(kind.effort.size, kind.from_memory) for kind in costs.step_seconds}
    assert kinds == {(0.5, False), (0.5, True), (1, False), (1, True)}
    assert costs.seconds(lasting(timed.clock, 100)) > 0


def test_a_plan_for_a_time_has_the_steps_that_fit_at_the_measured_speed(images, monkeypatch):
    monkeypatch.setattr("untaught.launch.commands.plan._speeds_of_one_worker", lambda *_: (4.0, None))
    found = plan(images, time="1h", gpus=2, backbone="convnet_tiny", batch_size=16)
    assert (found["steps"], found["hours"]) == (1800, 1)


@pytest.mark.parametrize("length", ["epochs", "max_steps"])
def test_a_second_length_is_refused(images, tmp_path, length):
    with pytest.raises(UserError, match=f"Give --{length.replace('_', '-')} or --time, not both"):
        pretrain(images, out=tmp_path, time="1m", **{length: 1})
