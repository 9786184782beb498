"""What the teacher of `distill` sees, and that its cached outputs belong to the student's pixels."""

import shutil
from contextlib import closing
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import TESTS, metrics, train, trainer

from untaught.core import Backbones, Data, UserError, load_encoder
from untaught.core.backbones.backbone import BackboneSettings
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.launch.settings.saved_run import read_saved_config
from untaught.plugins.distill import Distill

RELEASED = TESTS / "released" / "0.4.0"
TEACHER = str(RELEASED / "simclr")
LONG = {"method.teacher": TEACHER, "limit": 8, "batch_size": 8, "max_steps": 24, "monitors": []}  # 24 passes


def distill(channels=3, **config):
    data = Data(8, 16, channels=channels, normalisation=Normalisation(mean=[0.5] * channels, std=[0.25] * channels))
    backbones = Backbones(BackboneSettings(name="convnet_tiny"), 16, channels)
    return Distill(Distill.Config(teacher=TEACHER, **config), backbones, data)


def first_batches(loop, steps):
    with closing(loop.batches()) as batches:
        return [batch for (batch,) in islice(batches, steps)]


def test_the_cached_outputs_are_the_teachers_for_the_pixels_of_the_step(images, tmp_path):
    loop = trainer(images, tmp_path, "distill", **LONG)
    batches = first_batches(loop, 9)
    for batch in batches:
        torch.testing.assert_close(batch.frozen, loop.method.frozen(batch))
    first, second, *_, ninth = (batch.views[0][batch.index.argsort()] for batch in batches)
    assert torch.equal(first, ninth) and not torch.equal(first, second)


def test_fast_shows_the_student_the_same_crops_at_a_smaller_size(images, tmp_path):
    long = LONG | {"image_size": 32}
    (full,) = first_batches(trainer(images, tmp_path, "distill", **long), 1)
    (fast,) = first_batches(trainer(images, tmp_path, "distill", fast=True, **long), 1)
    torch.testing.assert_close((fast.frozen, fast.boxes), (full.frozen, full.boxes))
    assert (fast.views[0] - F.avg_pool2d(full.views[0], 2)).abs().mean() < 0.1 * full.views[0].std()


def test_a_run_with_the_cache_resumes_to_the_same_losses(images, tmp_path):
    train(images, tmp_path / "whole", "distill", checkpoint_every=20, **LONG)
    stopped = shutil.copytree(tmp_path / "whole", tmp_path / "stopped")
    shutil.rmtree(stopped / "checkpoints" / "step-00000024")
    (stopped / "metrics.jsonl").unlink()
    train(images, stopped, "distill", **LONG)
    assert [row["loss"] for row in metrics(stopped)] == [row["loss"] for row in metrics(tmp_path / "whole")[20:]]


def test_views_are_fixed_only_where_that_pays_and_all_images_fit(images, tmp_path):
    loop = trainer(images, tmp_path, "distill", **LONG, **{"method.patch_weight": 0}).loop
    assert set(first_batches(loop, 1)[0].frozen) == {"image"}

    def draws(method, steps, room):
        plan = method.fixed_views(replace(loop.clock, total=steps), room)
        return plan and plan.draws

    assert [draws(loop.method, steps, 1000) for steps in (23, 24, 90)] == [None, 8, 30]
    assert [draws(loop.method, 90, room) for room in (63, 64)] == [None, 8]
    assert draws(distill(cache_teacher=False), 90, 1000) is None


def test_a_run_from_before_the_cache_keeps_its_fresh_views():
    assert read_saved_config(RunFolder(RELEASED / "distill")).method.cache_teacher is False


@pytest.mark.parametrize(
    ("channels", "chosen", "groups"),
    [
        (1, None, [[0], [0], [0]]),
        (2, None, [[0], [0, 1], [1]]),
        (6, None, [[0, 1], [2, 3], [4, 5]]),
        (5, (3, 2, 1), [[3], [2], [1]]),
    ],
)
def test_an_rgb_teacher_serves_any_channels(channels, chosen, groups):
    method, pixels = distill(channels, teacher_channels=chosen), torch.rand(2, channels, 16, 16)
    batch = SimpleNamespace(views=[(pixels - 0.5) / 0.25], frozen={})
    rgb = torch.stack([pixels[:, group].mean(1) for group in groups], 1)
    torch.testing.assert_close(method.frozen(batch)["image"], load_encoder(TEACHER)(rgb))
    assert method.embed(batch, None)["patch"].shape == (2,)


@pytest.mark.parametrize("chosen", [(), (0, 1), (0, 1, 4)])
def test_channels_that_the_teacher_or_the_images_lack_are_refused(chosen):
    with pytest.raises(UserError, match=r"takes 3 channels.*from 0 to 3"):
        distill(4, teacher_channels=chosen)
