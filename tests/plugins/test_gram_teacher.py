"""Which weights DINOv3's Gram teacher holds, and when."""

from contextlib import closing
from dataclasses import replace

import torch
from support import TINY_VIT, train, trainer

from untaught.core import Clock
from untaught.plugins.dinov3 import GramSchedule

SMALL = {"backbone": TINY_VIT, "batch_size": 4, "method.prototypes": 8, "method.hidden": 8}


def follow(loop):
    """For each step: whether it was anchored, and after which step the Gram teacher's weights were the average's."""
    method = loop.method

    def flat(network):
        return torch.nn.utils.parameters_to_vector(network.parameters())

    averages, anchored, origins = [flat(method.encoder())], [], []
    with closing(loop.steps()) as steps:
        for metrics in steps:
            averages.append(flat(method.encoder()))
            anchored.append("gram" in metrics)
            assert method.step_kind(replace(loop.clock, index=len(origins))) == anchored[-1]
            origins.append([average.equal(flat(method.gram_teacher)) for average in averages].index(True))
    return anchored, origins


def test_it_is_fixed_early_used_late_and_then_refreshed(images, tmp_path):
    schedule = {"gram_teacher_step": 2, "gram_start": 0.5, "gram_refreshes": 1}
    more = {f"method.{name}": value for name, value in schedule.items()}
    anchored, origins = follow(trainer(images, tmp_path, {"name": "dinov3"}, max_steps=8, **SMALL, **more))
    assert anchored == [False] * 4 + [True] * 4
    assert origins == [1, 2, 2, 2, 2, 6, 6, 6]


def test_pretrained_weights_are_the_anchor_throughout(images, tmp_path):
    start = train(images, tmp_path / "start", backbone=TINY_VIT, max_steps=0, seed=1)["run"]
    assert follow(trainer(images, tmp_path, {"name": "dinov3"}, init=start, **SMALL)) == ([True] * 3, [0] * 3)


def test_a_long_run_has_the_references_schedule():
    schedule = GramSchedule(start=0.8, teacher_step=200_000, refreshes=3, interval=10_000)
    done = range(190_000, 1_250_001, 10_000)
    copies = [steps for steps in done if schedule.copy_due(Clock(steps - 1, 1_250_000, 1, 1, 1))]
    assert copies == [190_000, 200_000, 1_010_000, 1_020_000, 1_030_000]
