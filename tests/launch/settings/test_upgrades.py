"""A config of 0.4.0 means the same training now. Each is made from a new run's, without the keys that came later."""

import json

import pytest
import yaml
from support import TINY_VIT, settings, train

from untaught.core.formats.run_folder import RunFolder
from untaught.launch.commands.compare.planning import plan_trials
from untaught.launch.commands.compare.settings import Comparison
from untaught.launch.settings.overrides import gather_overrides
from untaught.launch.settings.resolve import resolve
from untaught.launch.settings.saved_run import keep_earlier_choices, read_saved_config
from untaught.launch.settings.upgrades import upgraded

EVA = "eva02_tiny_patch14_224"


def write_as_0_4_0(config, folder, **changes):
    later = {"unfreeze", "centre", "squash", "interpolation", "time", "domain", "frozen_cache"}
    stored = config.model_dump(mode="json", exclude=later) | changes
    stored["backbone"] = {
        key: value for key, value in stored["backbone"].items() if key not in ("authors_pooling", "img_size")
    }
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(stored))
    return RunFolder(folder)


@pytest.fixture(scope="module")
def start(images, tmp_path_factory):
    run = train(images, tmp_path_factory.mktemp("start"), backbone=TINY_VIT, max_steps=0, centre=0.5, squash=False)
    return run["run"]


@pytest.fixture(scope="module")
def config(images, start, tmp_path_factory):
    asked = settings(data=str(images), backbone=TINY_VIT, init=start)
    return resolve(RunFolder(tmp_path_factory.mktemp("none")), asked).config


@pytest.mark.parametrize(
    ("method", "added"), [("mocov3", {"as_convnet": True}), ("evaluate:detect", {"layer_decay": 1})]
)
def test_an_eva_goes_on_as_no_vit(method, added):
    stored = {"method": {"name": method}, "backbone": {"name": EVA}, "fast": {"tokens": [0.5]}}
    assert upgraded(stored)["method"] == {"name": method, **added}
    assert upgraded(stored)["fast"] == {"tokens": [1]}
    for other in (stored | {"unfreeze": {}}, stored | {"backbone": TINY_VIT}):
        assert (upgraded(other)["method"], upgraded(other)["fast"]) == (stored["method"], stored["fast"])


def test_as_a_config_file_it_takes_no_new_defaults(config, tmp_path):
    old = write_as_0_4_0(config, tmp_path / "old")
    again = resolve(RunFolder(tmp_path / "new"), gather_overrides({"config": old.config})).config
    for key in ("unfreeze", "centre", "backbone"):
        assert getattr(again, key) == getattr(read_saved_config(old), key) != getattr(config, key)


def test_a_comparison_keeps_its_method_and_size_and_a_new_seed_trains_like_the_old(images, start, config, tmp_path):
    old = write_as_0_4_0(config, tmp_path / "trials/simclr-seed0", image_size=24)
    shared = {"data": str(images), "init": start, "max_steps": config.max_steps, "batch_size": config.batch_size}
    first, second = plan_trials(Comparison(seeds=2, baselines=False), shared, tmp_path)
    assert first.folder == old.path
    new, saved = resolve(RunFolder(second.folder), second.asked).config, read_saved_config(old)
    for key in ("image_size", "method", "backbone", "optimizer", "unfreeze", "centre"):
        assert getattr(new, key) == getattr(saved, key)


def test_a_fast_comparison_of_0_5_0_keeps_its_network_and_a_new_seed_its_recipe(images, tmp_path):
    shared = {"data": str(images), "fast": {}, "max_steps": 3}
    old = RunFolder(tmp_path / "trials/simclr-seed0")
    old.path.mkdir(parents=True)
    stored = resolve(old, shared | {"fast": False, "epochs": None}).config.model_dump(mode="json")
    old.config.write_text(yaml.safe_dump(stored | {"fast": {"sizes": [0.5, 1], "tokens": [1]}}))
    saved = read_saved_config(old)
    _, second = plan_trials(Comparison(seeds=2, baselines=False), shared, tmp_path)
    new = resolve(RunFolder(second.folder), second.asked).config
    assert new.backbone.name == "resnet18" and new.but(seed=0) == saved


def test_fine_tuning_a_stock_model_keeps_the_description_that_it_started_with(config):
    method = {"name": "evaluate:finetune", "encoder": json.dumps({"arguments": {}})}
    saved = config.but(init="vit_small_patch16_dinov3", method=method)
    rebuilt = method | {"encoder": json.dumps({"arguments": {"global_pool": "token"}})}
    asked = {"data": saved.data, "init": saved.init, "method": rebuilt}
    assert keep_earlier_choices(saved, asked)["method"] == method
