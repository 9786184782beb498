"""`--fast`: smaller views and fewer tokens early in a run."""

import shutil

import pytest
import torch
from support import TINY_VIT, assert_identical, contents, custom, settings, train, trainer

from untaught.core import Backbones, UserError, View
from untaught.core.assembly.fast_schedule import Fast, shrunk
from untaught.core.backbones.backbone import BackboneSettings
from untaught.core.base.world import World
from untaught.core.contract.registry import load_method
from untaught.core.formats.run_folder import RunFolder
from untaught.core.hardware.machine import Hardware
from untaught.launch import methods, pretrain
from untaught.launch.commands.check_method.checks import caching, trace
from untaught.launch.commands.compare.planning import plan_trials
from untaught.launch.commands.compare.settings import Comparison
from untaught.launch.settings.defaults import new_run_defaults
from untaught.launch.settings.overrides import merge
from untaught.launch.settings.resolve import resolve
from untaught.launch.settings.training_data import find_training_data

FAST = {"fast.sizes": [0.5, 0.75, 1], "fast.tokens": [0.5, 1], "image_size": 48, "max_steps": 6}
SAME_CROPS = {"fast.draws": 1, "fast.area": 1}


def test_views_grow_and_only_the_student_drops_tokens(images, tmp_path):
    loop, seen = trainer(images, tmp_path, "byol", backbone=TINY_VIT, **FAST), {"student": [], "teacher": []}
    for name, backbone in zip(seen, (loop.method.backbone, loop.method.teacher.network[0]), strict=True):
        block = backbone.model.blocks[0]
        block.register_forward_pre_hook(lambda _, x, name=name: seen[name].append(x[0].shape[1] - 1))
    assert all(step["loss"].isfinite() for step in loop.steps())
    assert seen["teacher"][::2] == [36, 36, 81, 81, 144, 144]
    assert seen["student"][::2] == [18, 18, 40, 81, 144, 144]


def test_with_the_plain_draws_and_area_it_sees_the_same_crops_as_a_plain_run(images, tmp_path):
    loops = (trainer(images, tmp_path, **more) for more in (FAST | SAME_CROPS, {"image_size": 48, "max_steps": 6}))
    for (fast,), (plain,) in zip(*(loop.batches() for loop in loops), strict=True):
        assert fast.index.equal(plain.index) and fast.boxes.equal(plain.boxes)
    assert_identical(fast.views, plain.views)


def test_smaller_views_are_more_and_closer_but_never_have_more_pixels(images, tmp_path):
    loop = trainer(images, tmp_path, **FAST, **{"fast.draws": 9, "fast.area": 0.5, "views.crop": [0.4, 0.6]})
    batches = [batch for (batch,) in loop.batches()][::2]
    assert [(len(batch.views), batch.views[0].shape[-1]) for batch in batches] == [(8, 24), (2, 36), (2, 48)]
    assert [batch.boxes[..., 2:].prod(-1).mean() for batch in batches] == pytest.approx([0.25, 0.375, 0.5], abs=0.03)


def test_more_draws_need_a_method_that_takes_them(images, tmp_path):
    with pytest.raises(UserError, match=r"no use for fast\.draws"):
        train(images, tmp_path, "byol", **{"fast.draws": 2})
    assert trainer(images, tmp_path, custom("Crashing"), fast=True).config.fast.draws == 1


def test_it_resumes_exactly_across_a_change_of_size_and_is_a_setting_of_the_run(images, tmp_path):
    more = {"backbone": TINY_VIT, "checkpoint_every": 1, "keep_checkpoints": 9}
    train(images, tmp_path, **FAST, **more)
    unbroken = contents(tmp_path, 6)
    for step in range(2, 7):
        shutil.rmtree(tmp_path / f"checkpoints/step-{step:08}")
    pretrain(images, out=tmp_path, fast=True, set="device=cpu")
    assert_identical(contents(tmp_path, 6), unbroken)
    with pytest.raises(UserError, match=r"fast: \{.*there, None now"):
        pretrain(images, out=tmp_path, fast=False)


def test_a_plain_run_refuses_it_later(images, tmp_path):
    train(images, tmp_path, max_steps=1)
    with pytest.raises(UserError, match="fast: None there"):
        pretrain(images, out=tmp_path, fast=True)


def test_dropped_tokens_are_the_same_in_micro_batches(images):
    case = settings(data=str(images), backbone=TINY_VIT, **FAST)
    assert caching(case, trace(case, World())) is None


@pytest.mark.parametrize(
    ("method", "said"),
    [
        ("simclr", "sizes 50%, 75%, 100%, with up to 2 times as many small views\n"),
        ("dino", "sizes 50%, 75%, 100%; tokens 50%, 100%"),
        ("mae", "no views to shrink or tokens to drop"),
        ("stacked-autoencoder", "no views to shrink or tokens to drop; stacked-autoencoder keeps its own recipe"),
    ],
)
def test_it_says_what_it_changes(images, tmp_path, method, said, capsys):
    pretrain(images, out=tmp_path, set=settings(method, **FAST | {"max_steps": 0}))
    assert f"fast      {said}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("small_stem", "size", "side"), [(False, 224, 112), (False, 96, 64), (False, 32, 32), (True, 32, 16)]
)
def test_a_resnet_keeps_a_last_map_of_two_by_two(small_stem, size, side):
    with torch.device("meta"):
        backbone = Backbones(BackboneSettings(name="resnet18", small_stem=small_stem), size)()
    (view,) = shrunk([View(size=size)], 0.5, Fast(), backbone)
    assert (view.size, view.blur_sigma[1]) == (side, 2 * side / size)


def test_a_size_that_the_backbone_refuses_is_found_before_the_run(images, tmp_path):
    with pytest.raises(UserError, match=r"--fast gives views of (24|36) px"):
        train(images, tmp_path, backbone=TINY_VIT | {"dynamic_img_size": False}, **FAST)


def test_a_hybrid_vit_keeps_its_tokens(images, tmp_path):
    hybrid = {"name": "vit_tiny_r_s16_p8_224", "depth": 1, "small_stem": False}
    assert trainer(images, tmp_path, backbone=hybrid, fast=True, image_size=64).method.backbone.kept_tokens is None


def chosen(data, **asked):
    """The defaults of a new run with `--fast`."""
    asked = merge({"data": str(data), "fast": True, "device": "cpu"}, asked)
    return new_run_defaults(asked, lambda draft: find_training_data(draft, None, None))[0]


def test_a_longer_run_gets_a_larger_network_and_batch(images):
    runs = [chosen(images, max_steps=examples // 256, image_size=32) for examples in (10**4, 2 * 10**5, 10**6, 10**7)]
    networks = [run["backbone"].get("widths", run["backbone"]["name"]) for run in runs]
    assert networks == [[64, 128, 256], [96, 192, 384], [128, 256, 512], "resnet18"]
    assert [chosen(images, epochs=epochs)["batch_size"] for epochs in (1, 160)] == [32, 64]


def test_a_time_buys_more_on_more_cores(images, monkeypatch):
    widths = []
    for cores in (2, 32):
        machine = Hardware(gpus=0, gpu_memory=0, gpu_bf16=False, cores=cores, host_memory=2**34, cpu_bf16=True)
        monkeypatch.setattr(Hardware, "detect", lambda machine=machine: machine)
        widths.append(chosen(images, time="2m", image_size=32)["backbone"]["widths"][0])
    assert widths == [64, 128]


@pytest.mark.parametrize(("steps", "lr", "decay"), [(100, 0.008, 0.4), (2000, 0.008, 0.4), (16_000, 0.004, 0.2)])
def test_a_long_run_is_calmer(images, steps, lr, decay):
    optimizer = chosen(images, max_steps=steps)["optimizer"]
    assert (optimizer["name"], optimizer["lr"], optimizer["weight_decay"]) == ("muon", lr, decay)


def test_what_the_user_gives_wins_over_the_recipe(images):
    run = chosen(images, backbone="resnet34", optimizer="sgd", epochs=1)
    assert "widths" not in run["backbone"]
    assert (run["optimizer"]["lr"], run["optimizer"]["vector_lr_scale"]) == (0.03, 1)


@pytest.mark.parametrize("given", [{"optimizer.lr": 2}, {"optimizer": "lars"}, {"optimizer.trust": 0.01}])
def test_settings_for_the_papers_optimizer_keep_it_and_its_batch(images, given):
    fast, plain = (chosen(images, epochs=1, fast=fast, **given) for fast in (True, False))
    assert (fast["optimizer"], fast["batch_size"]) == (plain["optimizer"], plain["batch_size"])
    assert chosen(images, epochs=1, optimizer={"name": "muon", "lr": 0.002})["optimizer"]["hold"] == 0.5


def test_an_instance_is_taken_to_be_pretrained(images, tmp_path):
    pretrain(images, out=tmp_path, backbone=torch.nn.Conv2d(3, 8, 3), fast=True, max_steps=0, set="tracking=none")
    assert RunFolder(tmp_path).read_config()["optimizer"]["name"] == "lars"


@pytest.mark.parametrize("layout", [{"micro_batch": 64}, {"norm_batch": 64}, {"micro_batch": 16, "workers": 4}])
def test_the_batch_suits_the_users_layout(images, layout):
    assert chosen(images, epochs=1, **layout)["batch_size"] == 64


def test_the_users_shape_goes_to_the_quick_network_and_any_other_argument_to_the_usual_one(images):
    shaped = chosen(images, backbone={"widths": [8, 8, 8]}, image_size=96)["backbone"]
    assert (shaped["name"], shaped["stem_stride"]) == ("convnet_quick", 4)
    assert chosen(images, backbone={"drop_path_rate": 0.1})["backbone"]["name"] == "resnet18"


def test_a_vit_is_costed_at_a_size_that_it_takes(images):
    assert chosen(images, method="mae", time="5m", image_size=30)["image_size"] == 30


@pytest.mark.parametrize(("names", "network"), [(["simclr"], [96, 192, 384]), (["simclr", "barlow-twins"], "resnet18")])
def test_every_trial_of_a_comparison_has_one_network(images, tmp_path, names, network):
    shared = merge({"data": str(images), "fast": True, "epochs": 2000})
    trials = plan_trials(Comparison(methods=names, train=str(images)), shared, tmp_path)
    backbones = [resolve(RunFolder(trial.folder), merge(trial.asked)).config.backbone for trial in trials]
    assert [getattr(backbone, "widths", backbone.name) for backbone in backbones] == [network] * (len(names) + 2)


def test_only_the_methods_that_it_was_measured_for_change_their_optimizer():
    built_in = [method["name"] for method in methods() if method["package"] == "untaught"]
    assert {name for name in built_in if load_method(name).recipe.fast} == {"simclr", "byol", "dino", "mae"}


def test_a_method_may_have_a_setting_of_that_name():
    assert merge({"fast.sizes": 1}, {"fast": True, "method.fast": True}) == {
        "fast": {"sizes": 1},
        "method": {"fast": True},
    }
