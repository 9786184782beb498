"""`--init` and `--teacher`."""

import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import assert_identical, contents, train, trainer

from untaught.core import UserError, load_encoder
from untaught.core.contract.registry import load_method
from untaught.core.formats.run_folder import RunFolder
from untaught.launch import pretrain
from untaught.launch.commands.check_method.command import TINY_VIT
from untaught.launch.settings.resolve import resolve

QUIET = {"set": {"tracking": "none", "loader": "torch"}, "quiet": True, "batch_size": 16}


def test_a_run_brings_its_backbone_and_reaches_the_teacher(images, tmp_path):
    first = train(images, tmp_path / "first", "mae", **{"normalisation.std": [1, 2, 3]})["run"]
    second = pretrain(images, out=tmp_path / "second", method="dinov2", init=first, max_steps=0, **QUIET)["run"]
    assert_identical(load_encoder(second).state_dict(), load_encoder(first).state_dict())
    assert load_encoder(second).normalisation.std == (1, 2, 3)
    saved = contents(tmp_path / "second", 0)
    assert saved["weights/backbone.model.pos_embed"].equal(load_encoder(first).network.model.pos_embed)


@pytest.mark.parametrize("method", ["mae", "ijepa", "mocov3"])
def test_a_methods_own_initialisation_overwrites_nothing(images, tmp_path, method):
    arguments = {key: value for key, value in TINY_VIT.items() if key != "name"}
    weights = timm.create_model(TINY_VIT["name"], img_size=16, **arguments).state_dict()
    torch.save({"state_dict": {f"module.{name}": x for name, x in weights.items()}}, file := tmp_path / "vit.pth")
    ours = trainer(images, tmp_path, method, backbone=TINY_VIT, init=str(file)).method.encoder().model.state_dict()
    assert_identical(ours, {name: x for name, x in weights.items() if not name.startswith("head.")})


def test_positions_are_kept_whole_at_any_size_and_filters_the_channels(images, tmp_path):
    first = train(images, tmp_path / "vit", "dino")["run"]
    vit = trainer(images, tmp_path, "dino", init=first, image_size=32).method.backbone.model
    assert vit.pos_embed.equal(load_encoder(first).network.model.pos_embed)
    first = train(images, tmp_path / "convnet")["run"]
    light = trainer(images, tmp_path, "cmc", init=first).method.streams.light.model[0].weight
    torch.testing.assert_close(light, load_encoder(first).network.model[0].weight.sum(1, keepdim=True))


def test_a_composite_encoder_goes_on_whole(images, tmp_path):
    first = train(images, tmp_path / "first", "cmc")["run"]
    ours = trainer(images, tmp_path, "cmc", init=first, seed=1).method.encoder()
    assert_identical(ours.state_dict(), load_encoder(first).network.state_dict())
    with pytest.raises(UserError, match="holds 2 backbones, and this method has 1"):
        train(images, tmp_path / "second", init=first)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weights: weights.pop("9.weight"), r"9.weight is absent there"),
        (lambda weights: weights.update(extra=torch.ones(1)), r"extra is \(1,\) there and absent here"),
        (lambda weights: weights.update({"1.bias": torch.ones(1)}), r"1.bias is \(1,\) there and \(32,\) here"),
    ],
)
def test_weights_that_do_not_match_are_refused(images, tmp_path, spoil, message):
    weights = {name: x.clone() for name, x in trainer(images, tmp_path).method.backbone.model.state_dict().items()}
    spoil(weights)
    save_file(weights, tmp_path / "weights.safetensors")
    with pytest.raises(UserError, match=message):
        train(images, tmp_path / "run", init=str(tmp_path / "weights.safetensors"))
    assert not (tmp_path / "run").exists()


def test_other_mistakes(images, tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "pickled.pt")
    (tmp_path / "notes.txt").write_text("not weights")
    for name in ("pickled.pt", "notes.txt"):
        with pytest.raises(UserError, match="is not a state dict"):
            train(images, tmp_path / "run", init=str(tmp_path / name))
    with pytest.raises(UserError, match="Did you mean resnet18"):
        train(images, tmp_path / "run", init="resnet18x")
    with pytest.raises(UserError, match=r"no pretrained weights called resnet18\.nope"):
        train(images, tmp_path / "run", init="timm/resnet18.nope")
    with pytest.raises(UserError, match="distill needs --teacher"):
        train(images, tmp_path / "run", "distill")


def test_a_run_resumes_after_its_initial_weights_are_gone(images, tmp_path):
    first = train(images, tmp_path / "first")["run"]
    train(images, tmp_path / "run", init=first, checkpoint_every=2)
    expected = contents(tmp_path / "run", 3)
    shutil.rmtree(first)
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000003")
    train(images, tmp_path / "run", init=first)
    assert_identical(contents(tmp_path / "run", 3), expected)


@pytest.mark.parametrize(("first", "second"), [("triplet", "triplet"), ("ijepa", "ijepa"), ("ijepa", "dino")])
def test_a_run_goes_on_with_all_of_its_encoder_at_a_lower_rate(images, tmp_path, first, second):
    source = train(images, tmp_path / "first", first, **({"backbone": TINY_VIT} if first == "ijepa" else {}))["run"]
    pretrain(images, out=tmp_path / "second", method=second, init=source, seed=1, max_steps=0, **QUIET)
    assert_identical(load_encoder(tmp_path / "second").state_dict(), load_encoder(source).state_dict())
    rates = [RunFolder(tmp_path / name).read_config()["optimizer"]["lr"] for name in ("first", "second")]
    assert first != second or rates[1] == pytest.approx(rates[0] / 10)


def test_the_default_size_suits_the_patches(photos, tmp_path):
    settings = {"backbone": {**TINY_VIT, "patch_size": 14}, "max_steps": 0}
    assert trainer(photos, tmp_path, "dinov2", **settings).config.image_size == 98


@pytest.mark.parametrize("method", ["mae", "ijepa", "dinov2"])
def test_at_another_size_the_start_gives_the_features_of_its_source(images, tmp_path, method):
    first = train(images, tmp_path / "first", "dino", image_size=24, max_steps=0)["run"]
    run = trainer(images, tmp_path / "second", method, backbone=TINY_VIT, init=first, image_size=16, max_steps=1)
    for size in (16, 24, 32):
        pixels = torch.rand(2, 3, size, size)
        assert run.method.backbone.eval().tokens(pixels).allclose(load_encoder(first).network.tokens(pixels), atol=1e-5)
    run.method.train()
    assert next(run.steps())["loss"].isfinite()


def test_the_defaults_suit_good_weights_and_the_users_settings_win(images, tmp_path):
    first = train(images, tmp_path / "first", "dino", image_size=24, max_steps=0)["run"]

    def config(**asked):
        return resolve(RunFolder(tmp_path / "no"), {"data": str(images), "method": "dinov2", "init": first, **asked})[0]

    usual = config()
    assert (usual.image_size, usual.unfreeze.after, usual.optimizer.final_weight_decay) == (24, 0.1, None)
    assert config(image_size=96).method.drop_path == 0.1
    own = config(unfreeze={"after": 0}, method={"name": "dinov2", "drop_path": 0.4})
    assert (own.unfreeze.after, own.unfreeze.ramp, own.method.drop_path) == (0, 0.1, 0.4)


def test_a_recipe_may_name_the_weights_that_it_is_for(images, tmp_path, monkeypatch):
    first = train(images, tmp_path / "first", "dino", max_steps=0)["run"]
    method = load_method("simclr")
    monkeypatch.setattr(method, "recipe", method.recipe.but({"init": first}))

    def config(**asked):
        return resolve(RunFolder(tmp_path / "no"), {"data": str(images), "method": "simclr", **asked})[0]

    ours, random = config(), config(init="none", backbone=TINY_VIT)
    assert (ours.init, ours.backbone.name, random.init) == (first, TINY_VIT["name"], None)
    assert (ours.optimizer, ours.unfreeze) == (random.optimizer, random.unfreeze)
    with pytest.raises(UserError, match="timm has none for --backbone convnet_tiny"):
        config(backbone="convnet_tiny")


def test_init_makes_adapt_the_default_method_of_a_new_run_alone(images, tmp_path):
    first = train(images, tmp_path / "first", "dino", max_steps=0)["run"]
    train(images, tmp_path / "old", "dino", init=first, max_steps=0)

    def method(folder, init):
        return resolve(RunFolder(tmp_path / folder), {"data": str(images), "init": init}).config.method.name

    assert [method("new", first), method("new", "none"), method("old", first)] == ["adapt", "simclr", "dino"]
