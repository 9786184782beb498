"""`adapt`: what it learns, what it leaves alone, and the cache of its frozen work."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY_VIT, assert_identical, contents, metrics, train, trainer

from untaught.core import Clock, UserError, load_encoder
from untaught.core.engine import frozen_cache
from untaught.core.formats.run_folder import RunFolder
from untaught.core.training.time_estimate import lasting
from untaught.core.training.time_trial import measure_costs
from untaught.core.training.trainer import Trainer
from untaught.data_pipeline.sources.synthetic import generate_images
from untaught.launch import plan, pretrain
from untaught.launch.base.errors import RunStopped
from untaught.launch.commands.compare import trial
from untaught.plugins import adapt

RANDOM = {"init": "none", "backbone": TINY_VIT, "method.strength": 0.5}
WHOLE_NETWORK = {"method.trunk_images": 1, "method.trunk_after": 48}  # three steps


def changed(first, second):
    return {name for name, tensor in first.items() if not tensor.equal(second[name])}


@pytest.fixture(scope="module")
def stock(images, tmp_path_factory):
    return train(images, tmp_path_factory.mktemp("stock"), backbone=TINY_VIT, max_steps=0)["run"]


def test_it_moves_the_last_blocks_towards_its_targets_and_saves_a_plain_backbone(images, tmp_path, stock):
    train(images, tmp_path, "adapt", init=stock, backbone=TINY_VIT, max_steps=30, **{"method.strength": 1})
    losses = [record["loss"] for record in metrics(tmp_path)]
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 0.02
    before, after = (load_encoder(run) for run in (stock, tmp_path))
    assert {name.split(".")[2] for name in changed(before.state_dict(), after.state_dict())} == {"blocks", "norm"}
    assert not any(".blocks.0." in name for name in changed(before.state_dict(), after.state_dict()))
    assert "backbone" in after.about and not (tmp_path / ".frozen-cache").exists()
    assert json.loads(RunFolder(tmp_path).frozen_speed.read_text())["views_per_s"] > 0
    assert trial._costs(RunFolder(tmp_path))["steps"] == 30


def test_a_folder_of_the_users_is_never_taken_for_the_cache(images, tmp_path):
    train(images, tmp_path)
    (tmp_path / "frozen").mkdir()
    (tmp_path / "frozen/model.onnx").write_text("mine")
    train(images, tmp_path)
    assert (tmp_path / "frozen/model.onnx").read_text() == "mine"


def test_a_long_run_frees_the_trunk_and_leaves_the_stock_model_alone(images, tmp_path):
    train(images, tmp_path, "adapt", max_steps=6, checkpoint_every=1, keep_checkpoints=9, **RANDOM, **WHOLE_NETWORK)
    first, last_cached, last = (contents(tmp_path, step) for step in (1, 3, 6))
    stem = "weights/backbone.model.patch_embed.proj.weight"
    assert stem not in changed(first, last_cached) and stem in changed(last_cached, last)
    assert not any("stock" in name for name in changed(first, last))


def test_a_model_that_knows_the_images_is_saved_unchanged_at_once(images, tmp_path, stock, monkeypatch, capfd):
    monkeypatch.setattr(adapt, "_FAMILIAR", 1.0)
    monkeypatch.setattr(adapt, "_NOVEL", 2.0)
    assert train(images, tmp_path, "adapt", init=stock, backbone=TINY_VIT, max_steps=10**6)["step"] == 10**6
    assert_identical(load_encoder(tmp_path).state_dict(), load_encoder(stock).state_dict())
    assert "it is saved unchanged" in " ".join(capfd.readouterr().err.split())
    costs = trial._costs(RunFolder(tmp_path))  # as `compare` shows them
    assert costs.keys() == {"steps", "not_trained"} and not costs["steps"] and "unchanged" in costs["not_trained"]


@pytest.mark.parametrize(("asked", "step", "chunks", "lacking"), [(1, 0, 1, 140), (3, 1, 2, 0)])
def test_it_resumes_bit_for_bit_and_computes_only_what_the_cache_lacks(
    images, tmp_path, monkeypatch, asked, step, chunks, lacking
):
    """The run is stopped when it has `asked` so often: while it fills the cache, or after its first step."""
    monkeypatch.setattr(frozen_cache, "CHUNK_ROWS", 160)
    options = {"max_steps": 6, **RANDOM, **WHOLE_NETWORK}
    train(images, tmp_path / "unbroken", "adapt", **options)
    run = Trainer.run
    answers = iter([False] * (asked - 1))

    def run_and_stop(self, is_stopped):
        run(self, lambda: next(answers, True))
        is_stopped.__self__.set()

    with monkeypatch.context() as stopping:
        stopping.setattr(Trainer, "run", run_and_stop)
        with pytest.raises(RunStopped, match=f"step {step} of 6"):
            train(images, tmp_path / "run", "adapt", **options)
    assert len(list((tmp_path / "run/.frozen-cache").glob("chunk-*"))) == chunks

    computed = []
    frozen = adapt.Adapt.frozen
    monkeypatch.setattr(adapt.Adapt, "frozen", lambda self, batch: computed.append(len(batch)) or frozen(self, batch))
    pretrain(images, out=tmp_path / "run", set="device=cpu", quiet=True)
    assert sum(computed) == 4 + 1 + lacking  # The dry run takes four images, and one measures the size.
    assert_identical(contents(tmp_path / "run", 6), contents(tmp_path / "unbroken", 6))


@pytest.mark.slow
def test_two_workers_share_the_frozen_work_through_the_run_folder(images, tmp_path):
    pytest.importorskip("deepspeed")
    # The 1,101 views are three chunks, so that one worker has none of its own in the second round.
    data = generate_images(tmp_path / "images", 367, (16, 16))
    options = {**RANDOM, "batch_size": 360, "max_steps": 10, "optimizer": "sgd"}
    train(data, tmp_path / "one", "adapt", **options)
    train(data, tmp_path / "two", "adapt", workers=2, zero=3, **options)
    torch.testing.assert_close(contents(tmp_path / "two", 10), contents(tmp_path / "one", 10), rtol=1e-3, atol=1e-5)


def test_the_cache_changes_nothing_but_the_work(images, tmp_path):
    run = trainer(images, tmp_path, "adapt", **RANDOM, **{"method.patches": 1})
    (cached,) = next(run.batches())
    fixed = run.loop.fixed
    rows = fixed.cache.rows_of(cached.index, cached.index % fixed.plan.draws)
    (with_pixels,) = run.loader.load([fixed.cache.request(rows)])
    assert not cached.views and not with_pixels.frozen
    torch.testing.assert_close(run.engine.embed(cached, 0, run.clock), run.engine.embed(with_pixels, 0, run.clock))


@pytest.mark.parametrize("backbone", [TINY_VIT, "convnet_tiny"], ids=["class token", "pooled"])
def test_the_drift_compares_each_anchor_with_the_students_patch_at_its_place(images, tmp_path, backbone):
    run = trainer(images, tmp_path, "adapt", **RANDOM | {"backbone": backbone, "method.patches": 1}, image_size=32)
    (batch,) = next(run.batches())
    assert run.engine.embed(batch, 0, run.clock)["drift"].abs().max() < 1e-5  # The student is still the stock model.

    stock = batch.frozen["anchors"].double()
    moved = stock + torch.randn_like(stock) * stock.std()
    batch.frozen["anchors"] = moved.float()
    if backbone != TINY_VIT:
        stock, moved = (x - x.mean(1, keepdim=True) for x in (stock, moved))
    cosines = (stock * moved).sum(2) / (stock.norm(dim=2) * moved.norm(dim=2))
    drift = run.engine.embed(batch, 0, run.clock)["drift"]
    torch.testing.assert_close(drift, 1 - cosines.mean(1).float(), atol=1e-4, rtol=0)


def test_the_patch_term_holds_the_patches(images, tmp_path):
    options = RANDOM | {"backbone": {**TINY_VIT, "init_values": 1.0}, "method.patches": 1, "optimizer.lr": 0.03}
    drifts = []
    for weight in (1e-6, 40):
        train(images, tmp_path / str(weight), "adapt", max_steps=12, **options, **{"method.patch_weight": weight})
        drifts.append(metrics(tmp_path / str(weight))[-1]["patch_drift"])
    assert drifts[1] < drifts[0] / 2


def test_a_plan_counts_the_time_and_the_space_of_the_cache(images, tmp_path, monkeypatch):
    def planned(**more):
        return plan(images, method="adapt", set={"batch_size": 16, "precision": "fp32", **RANDOM, **more})

    run = trainer(images, tmp_path, "adapt", **RANDOM)
    short, long = (planned(max_steps=steps) for steps in (1, 1000))  # 300 and 800 views
    assert (long["disk_gib"] - short["disk_gib"]) * 2**30 == pytest.approx(500 * run.loop.draw_bytes)

    monkeypatch.setattr("untaught.launch.commands.plan._speeds_of_one_worker", lambda *_: (16.0, 2.0))
    assert planned(time="1000.5s")["steps"] == 600  # The 800 views take 400 s, and a step takes 1.
    with_fresh_steps = planned(time="1000.5s", **{"method.trunk_after": 16 * 270})  # Each takes 1 + 4 · 8 s.
    assert with_fresh_steps["steps"] == 280


def test_the_fixed_views_grow_with_the_run_and_stay_within_the_cache(images, tmp_path):
    method = trainer(images, tmp_path, "adapt", **RANDOM).method
    method.most_images = 50_000
    plans = [method.fixed_views(Clock(0, 2**power, 64, 10**6, 10), room=200_000) for power in range(20)]
    views = [plan.images * plan.draws for plan in plans]
    assert views == sorted(views) and (plans[0].images, plans[-1].images, views[-1]) == (256, 50_000, 200_000)
    with pytest.raises(UserError, match="frozen_cache holds"):
        train(images, tmp_path / "small", "adapt", frozen_cache="10kB", **RANDOM)


def test_it_takes_five_channels_and_lists_the_files_that_it_cannot_read(tmp_path, stock):
    tifffile = pytest.importorskip("tifffile")
    (tmp_path / "bands").mkdir()
    for number, image in enumerate(np.random.default_rng(0).integers(0, 255, (20, 5, 16, 16), dtype=np.uint8)):
        tifffile.imwrite(tmp_path / f"bands/{number}.tif", image, photometric="minisblack", planarconfig="separate")
    (tmp_path / "bands/7.tif").write_bytes(b"II*\0 cut short")
    result = train(tmp_path / "bands", tmp_path / "run", "adapt", **RANDOM | {"init": stock})
    assert result["bad_files"] == 1 and load_encoder(result).channels == 5


def test_too_many_bad_files_stop_every_start_until_they_are_mended(tmp_path):
    data = generate_images(tmp_path / "images", 20, (16, 16))
    file = next(data.glob("*/*.jpg"))
    whole = file.read_bytes()
    file.write_bytes(b"\0" * len(whole))
    options = {"max_bad_share": 0, "max_steps": 4, **RANDOM}
    for _ in range(2):
        with pytest.raises(UserError, match="1 images cannot be read"):
            train(data, tmp_path / "run", "adapt", **options)
    file.write_bytes(whole)
    assert train(data, tmp_path / "run", "adapt", **options)["step"] == 4


@pytest.mark.parametrize("trunk_after", [48, 10**7])
def test_a_time_counts_the_frozen_work_and_times_only_the_steps_within_reach(images, tmp_path, trunk_after):
    run = trainer(images, tmp_path, "adapt", max_steps=None, time="8s", **RANDOM, **{"method.trunk_after": trunk_after})
    costs = measure_costs(run.loop, run.config, run.folder)
    fresh = [seconds for kind, seconds in costs.step_seconds.items() if not kind.is_fixed]
    assert fresh and (set(fresh) == {8}) == (trunk_after > 48)
    assert [costs.passes["a fixed view"].times(lasting(run.clock, steps)) for steps in (1, 1000)] == [300, 800]
    assert run.loop.fixed is None


def test_an_epoch_is_a_pass_over_the_images_that_it_learns_from(images, tmp_path):
    run = trainer(images, tmp_path, "adapt", **RANDOM, **{"method.images": 32})
    first, second = (run.method.order(epoch).tolist() for epoch in range(2))
    assert run.clock.epoch_size == 32 and first != second and sorted(first) == sorted(second)


def test_images_that_are_all_alike_give_a_finite_encoder(tmp_path):
    (tmp_path / "blank").mkdir()
    for number in range(16):
        Image.new("RGB", (16, 16)).save(tmp_path / f"blank/{number}.png")
    assert train(tmp_path / "blank", tmp_path / "run", "adapt", **RANDOM)["skipped"] == 0


def test_init_keeps_the_crop_of_its_weights(images, tmp_path):
    start = train(images, tmp_path / "start", max_steps=0, centre=0.75)
    assert load_encoder(train(images, tmp_path / "next", init=start["run"], max_steps=0)).view.centre == 0.75
