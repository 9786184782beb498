"""Defaults, overrides and mistakes. Every mistake is found before the run's folder is made."""

import ast
import inspect
import shutil
from dataclasses import replace

import pytest
import yaml
from support import QUICK, custom, metrics, settings, train

from untaught.core import UserError
from untaught.core.assembly.config import Layout, RunConfig
from untaught.core.formats.run_folder import RunFolder
from untaught.core.hardware.machine import Hardware
from untaught.core.planning.auto_layout import fit_to_hardware
from untaught.launch import methods, pretrain
from untaught.launch.settings.overrides import gather_overrides
from untaught.launch.settings.resolve import resolve

LAPTOP = Hardware(gpus=0, gpu_memory=0, gpu_bf16=False, cores=8, host_memory=16 * 2**30, cpu_bf16=False)
SERVER = replace(LAPTOP, gpus=8, gpu_memory=80 * 2**30, gpu_bf16=True, cores=64)


def plan(data, tmp_path, hardware=LAPTOP, **asked):
    config, _, dry_run = resolve(RunFolder(tmp_path / "run"), gather_overrides({"data": data, "set": asked}))
    return fit_to_hardware(config, dry_run, hardware).config


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"method": "simclear"}, "Did you mean simclr.*Installed: .*byol"),
        ({"method": "absent.py:Method"}, "absent.py.* does not import"),
        ({"backbone": "resnet81"}, "Unknown backbone 'resnet81'.*resnet18"),
        ({"backbone": {"name": "resnet18", "depht": 3}}, "depht"),
        ({"method": "mae"}, "convnet_tiny is not a plain ViT"),
        (
            {"backbone": {"name": "vit_tiny_patch16_224", "depth": 1, "patch_size": 5}, "image_size": 16},
            "divisible by patch size",
        ),
        ({"method.temprature": 1}, "Unknown setting method.temprature. Did you mean temperature"),
        ({"optimizer.learning_rate": 1}, "Unknown setting optimizer.learning_rate.*lr_scaling"),
        ({"epoch": 1}, "Unknown setting epoch. Did you mean epochs"),
        ({"views.blurr": 0}, "Unknown setting views.blurr"),
        ({"views": 0}, "group of settings"),
        ({"method": "byol", "views.count": 2}, "cannot run on convnet_tiny with views of 2 × 16 px"),
        ({"method.temperature": 0}, "method.temperature=0.*greater than 0"),
        ({"optimizer.lr": float("nan")}, "finite"),
        ({"precision": "fp8"}, "'auto', 'bf16', 'fp16' or 'fp32'"),
        ({"zero": 7}, "zero=7"),
        ({"workers": 0}, "workers=0"),
        ({"checkpoint_every": "soon"}, "such as 90s"),
        ({"epochs": 1, "max_steps": 1}, "not both"),
        ({"workers": 3}, "does not divide among 3 workers; use 15 or 18"),
        ({"micro_batch": 5}, "use one of 1, 2, 4, 8, 16"),
        ({"micro_batch": 4, "norm_batch": 8}, "use --micro-batch 8, 16"),
        ({"micro_batch": 1}, "BatchNorm needs at least 2"),
        ({"batch_size": 128}, "more than the 100 images"),
        ({"limit": 1}, "at least 2 images"),
        ({"device": "cuda", "workers": 16}, "needs a GPU"),
        ({"method": custom("WronglySeparable")}, "separable = False"),
        ({"method": custom("ViewsAsRows")}, "one row per example"),
    ],
    ids=str,
)
def test_a_mistake_is_named_and_leaves_nothing(images, tmp_path, mistake, message):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(QUICK))
    with pytest.raises(UserError, match=message):
        pretrain(images, out=tmp_path / "run", config=tmp_path / "config.yaml", **options(mistake))
    assert not (tmp_path / "run").exists()


def options(mistake):
    direct = {key: value for key, value in mistake.items() if key in ("epochs", "max_steps")}
    return direct or {"set": mistake}


def test_an_occupied_folder_is_left_alone(images, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: true")
    for out, message in ((tmp_path, "not a run and not empty"), (tmp_path / "config.yaml", "is a file")):
        with pytest.raises(UserError, match=message):
            train(images, out)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("config.yaml", "mine: true")]


@pytest.mark.parametrize(("count", "batch"), [(2, 2), (7, 7), (10, 8)])
def test_a_small_flat_folder_trains_with_a_smaller_batch(images, tmp_path, count, batch):
    flat = shutil.copytree(images / "dots", tmp_path / "flat")
    pretrain(flat, out=tmp_path / "run", backbone="convnet_tiny", epochs=2, limit=count, set="tracking=none")
    assert RunFolder(tmp_path / "run").read_config()["batch_size"] == batch
    assert 2 <= metrics(tmp_path / "run")[-1]["epoch"] < 3


def test_defaults_follow_the_images_and_the_hardware(images, photos, tmp_path):
    small, large = plan(images, tmp_path), plan(photos, tmp_path, SERVER, workers=4)
    assert (small.image_size, small.backbone.name, small.backbone.small_stem) == (16, "resnet18", True)
    assert (large.image_size, large.backbone.name, large.backbone.small_stem) == (96, "resnet50", False)
    assert (small.views["view1"]["blur"], large.views["view1"]["blur"]) == (0, 0.5)
    assert (small.device, small.precision, large.device, large.precision) == ("cpu", "fp32", "cuda", "bf16")
    assert (large.batch_size, large.micro_batch, large.norm_batch) == (24, 6, 24)


def test_a_batch_that_memory_cannot_hold_is_split(images, tmp_path):
    config = plan(images, tmp_path, replace(LAPTOP, host_memory=8 * 2**30), image_size=224)
    assert (config.batch_size, config.micro_batch, config.norm_batch) == (96, 48, 48)
    assert config.activation_checkpointing  # without it, BatchNorm would have spanned fewer than 32 images


def test_another_optimizer_brings_its_own_rate(images, tmp_path):
    assert plan(images, tmp_path, backbone="convnet_tiny", optimizer="AdamW").optimizer.lr == 1e-3
    assert plan(images, tmp_path, backbone="convnet_tiny", optimizer={"name": "sgd", "lr": 7}).optimizer.lr == 7


def test_set_wins_over_options_and_options_over_the_file(tmp_path):
    file = tmp_path / "config.yaml"
    text = "epochs: 9\r\nseed: 1\r\nbatch-size: 8\r\nmethod: byol\r\nbackbone:\r\n  drop_rate: 1e-4\r\n"
    file.write_text(text, encoding="utf-8-sig", newline="")
    asked = {"config": file, "seed": 2, "max_steps": 5, "set": ["seed=3", "method.dim = 4", "views.crop=[0.5, 1]"]}
    assert gather_overrides(asked) == {
        "epochs": None,
        "max_steps": 5,
        "seed": 3,
        "batch_size": 8,
        "method": {"name": "byol", "dim": 4},
        "backbone": {"drop_rate": 1e-4},
        "views": {"crop": [0.5, 1]},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed: 1\nseed: 2", "(?s)seed is set twice.*line 2"), ("a: [", "not valid YAML"), ("- 1", "name: value")],
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        gather_overrides({"config": tmp_path / "config.yaml"})


def test_a_runs_config_repeats_the_run(images, tmp_path):
    train(images, tmp_path / "a", "dino")
    pretrain(images, out=tmp_path / "b", config=tmp_path / "a/config.yaml")
    assert (tmp_path / "a/encoder.safetensors").read_bytes() == (tmp_path / "b/encoder.safetensors").read_bytes()


def test_a_third_partys_entry_points_work_and_a_broken_one_hides_no_other(images, tmp_path, monkeypatch):
    (tmp_path / "extra-1.0.dist-info").mkdir()
    (tmp_path / "extra-1.0.dist-info/METADATA").write_text("Name: extra\nVersion: 1.0\n")
    points = "[untaught.methods]\npairs = custom_methods:Pairs\nbroken = absent_module:Method\n"
    (tmp_path / "extra-1.0.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    listed = {method["name"]: method for method in methods()}
    assert listed["pairs"]["package"] == "extra" and "absent_module" in listed["broken"]["error"]
    assert pretrain(images, out=tmp_path / "run", set=settings("pairs"))["step"] == 3


def test_a_length_replaces_an_earlier_one_however_it_is_spelt():
    assert gather_overrides({"epochs": 2, "set": "max-steps=5"}) == {"epochs": None, "max_steps": 5}


def test_every_setting_is_documented_where_it_is_declared():
    for model in (Layout, RunConfig):
        body = ast.parse(inspect.getsource(model)).body[0].body
        for statement, following in zip(body, [*body[1:], None], strict=True):
            if isinstance(statement, ast.AnnAssign):
                assert isinstance(following, ast.Expr), f"{statement.target.id} has no docstring"
