"""Default settings against the reference repositories' own numbers."""

import math
from functools import partial

import pytest
import torch
from support import train
from timm.layers import DropPath

from untaught.core import Backbones, Data, Method, UserError
from untaught.core.assembly.builders import build_method, describe_data
from untaught.core.assembly.config import RunConfig
from untaught.core.base.plugin_loading import METHODS
from untaught.core.contract.registry import load_method
from untaught.core.formats.run_folder import RunFolder
from untaught.core.optim.segments import SegmentTable
from untaught.launch.base.display import find_images, new_console
from untaught.launch.settings.defaults import new_run_defaults
from untaught.launch.settings.overrides import merge
from untaught.launch.settings.resolve import resolve
from untaught.launch.settings.training_data import find_training_data
from untaught.plugins.simclr import SimCLR

VIT = {"name": "vit_tiny_patch16_224", "depth": 3, "embed_dim": 64, "num_heads": 2}
VIT_L = {**VIT, "embed_dim": 1024}


@pytest.fixture(scope="module")
def defaults(images):
    index = find_images(str(images), new_console(quiet=True))

    def defaults(method, backbone="convnet_tiny", **more):
        asked = merge({"data": str(images), "method": method, "backbone": backbone, "image_size": 224}, more)
        config = RunConfig.parse(merge(new_run_defaults(asked, lambda config: index)[0], asked))
        return config, load_method(method).Config.parse(config.method.model_extra)

    return defaults


def build(config, own):
    return load_method(config.method.name)(own, Backbones(config.backbone, 224), Data(100, 224))


@pytest.fixture(scope="module")
def needs(images, tmp_path_factory):
    """What some methods cannot be built without."""
    folder = tmp_path_factory.mktemp("needs")
    (folder / "rankings.csv").write_text("query,item,relevance\n0,1,2\n0,2,1\n3,4,1\n")
    rankings = {"rankings": str(folder / "rankings.csv")}
    teacher = train(images, folder / "teacher", max_steps=0)["run"]
    return {"gcml": rankings, "rank": rankings, "distill": {"method.teacher": teacher}}


@pytest.mark.parametrize("name", METHODS.names())
def test_every_recipe_resolves_and_builds_at_224_px(images, needs, name):
    """Other tests have small images, which take the `small` recipe and never call `large`."""
    asked = merge({"data": str(images), "method": name, "image_size": 224}, needs.get(name, {}))
    layer, index = new_run_defaults(asked, partial(find_training_data, whole=None, console=None))
    config = RunConfig.parse(merge(layer, asked))
    recipe = load_method(name).recipe
    assert (config.backbone.name, config.epochs) == (recipe.backbone, recipe.epochs)

    data = describe_data(config, index)
    with torch.device("meta"):
        method = build_method(config, data)
    assert all(tensor.is_meta for tensor in method.state_dict().values())
    assert max(view.size for view in method.views) >= (112 if name == "adapt" else 224)
    assert len(SegmentTable(method, config.optimizer, method.rules())) > 0


@pytest.mark.parametrize(
    ("method", "momentum", "batch"),
    [
        ("dino", 0.996, 512),
        ("ibot", 0.996, 1024),
        ("dinov2", 0.992, 2048),
        ("dinov3", 0.992, 2048),
        ("ijepa", 0.996, 2048),
        ("byol", 0.99, 4096),
        ("mocov3", 0.99, 4096),
        ("mocov2", 0.999, 256),
    ],
)
def test_a_teacher_forgets_as_much_per_image_as_in_its_paper(defaults, method, momentum, batch):
    assert defaults(method, batch_size=batch)[1].momentum == momentum
    config, own = defaults(method)
    assert config.batch_size == 96 and own.momentum ** (batch / 96) == pytest.approx(momentum, abs=1e-7)


def test_a_given_momentum_and_a_small_recipes_are_not_scaled(defaults):
    assert defaults("byol", **{"method.momentum": 0.5})[1].momentum == 0.5
    assert defaults("byol", image_size=32, batch_size=8)[1].momentum == 0.9


def test_from_with_another_batch_keeps_the_teachers_pace(images, tmp_path):
    old = train(images, tmp_path / "old", "byol", image_size=72, batch_size=4, max_steps=1)["run"]
    asked = {"data": str(images), "origin": old, "batch_size": 8, "max_steps": 5}
    assert resolve(RunFolder(tmp_path / "new"), asked)[0].method.momentum == pytest.approx(0.99 ** (8 / 4096), abs=1e-9)


def test_swav_meets_both_of_its_scripts(defaults):
    small, large = (defaults("swav", "resnet18", batch_size=size)[0] for size in (256, 4096))
    assert (small.optimizer.peak_lr(256), small.optimizer.final_lr, small.optimizer.warmup_epochs) == (0.6, 6e-4, 0)
    assert (large.optimizer.peak_lr(4096), large.optimizer.final_lr, large.optimizer.warmup_epochs) == (4.8, 0.0048, 10)
    assert Backbones(small.backbone, 224)().model.layer1[0].bn2.weight.eq(1).all()


def test_distill_keeps_a_resnets_usual_stem_at_64_px(defaults):
    def small_stem(method, backbone, size):
        return defaults(method, backbone, image_size=size)[0].backbone.small_stem

    assert not small_stem("distill", "resnet18", 64)
    assert small_stem("distill", "resnet18", 32) and small_stem("distill", VIT, 64)
    assert small_stem("simclr", "resnet18", 64)


def test_dino_on_a_resnet(defaults):
    config, _ = defaults("dino", "resnet18")
    clock = config.clock(100, index=99)
    assert (config.optimizer.name, config.optimizer.lr) == ("sgd", 0.03)
    assert config.optimizer.weight_decay_at(clock) == 1e-4
    assert [list(config.views[name]["crop"]) for name in ("global2", "local")] == [[0.14, 1], [0.05, 0.14]]
    assert defaults("dino", "resnet18", image_size=32)[0].optimizer.name == "adamw"


def test_dinov2s_short_recipe(defaults):
    config, own = defaults("dinov2", VIT, **{"method.prototypes": 8, "method.hidden": 8})
    epochs_of_the_reference = [config.epochs, config.optimizer.warmup_epochs, own.temperature_warmup_epochs]
    steps = [epochs * 1_281_167 / 2048 for epochs in epochs_of_the_reference]
    assert steps == pytest.approx([125_000, 12_500, 37_500], rel=0.01)
    layers = build(config, own).backbone.modules()
    assert [layer.drop_prob for layer in layers if isinstance(layer, DropPath)] == pytest.approx([0.1] * 6)
    assert defaults("dinov2", VIT_L)[1].drop_path == 0.3
    small, own = defaults("dinov2", VIT, image_size=32)
    assert (small.epochs, small.optimizer.warmup_epochs, own.uniform_drop_path) == (100, 10, False)


def test_mocov3s_vit_has_xaviers_bounds(defaults):
    config, own = defaults("mocov3", VIT, **{"method.hidden": 8})
    vit = build(config, own).backbone.model
    for layer, fans in ((vit.patch_embed.proj, 768 + 64), (vit.blocks[0].attn.qkv, 128), (vit.blocks[0].mlp.fc1, 320)):
        assert layer.weight.abs().max().item() == pytest.approx(math.sqrt(6 / fans), rel=0.01) and not layer.bias.any()
    assert config.views["interpolation"] == "bilinear"


def test_the_other_values_of_the_references(defaults):
    assert defaults("simclr")[0].views["interpolation"] == "bicubic"
    assert defaults("barlow-twins")[1].vector_lr_scale * 0.2 * 16 == pytest.approx(0.0048)
    assert [defaults("ibot", vit)[1].learn_gain for vit in (VIT, VIT_L)] == [True, False]
    assert [defaults("ijepa", vit)[1].predictor_depth for vit in (VIT, VIT_L)] == [6, 12]
    assert defaults("ijepa", VIT)[1].mask_group == 128
    assert build(*defaults("lejepa", VIT)).backbone.model.blocks[-1].drop_path1.drop_prob == pytest.approx(0.1)


def test_ijepas_context_does_not_shrink_with_the_batch(images, tmp_path, monkeypatch):
    from untaught.plugins import ijepa

    draw, counts = ijepa.draw_masks, []
    monkeypatch.setattr(ijepa, "draw_masks", lambda *given: counts.append(given[2]) or draw(*given))
    train(images, tmp_path, "ijepa", backbone=VIT, max_steps=1, **{"method.mask_group": 5})
    assert set(counts) == {5}


def test_a_variant_merges_settings_into_a_name():
    recipe = SimCLR.recipe.but({"small": {"backbone": {"drop_rate": 0.1}}})
    assert recipe.small["backbone"] == {"name": "resnet18", "drop_rate": 0.1}
    with pytest.raises(UserError, match=r"recipe\.backbone"):
        SimCLR.recipe.but({"backbone": {"drop_rate": 0.1}})


def test_forward_is_reserved():
    with pytest.raises(UserError, match="`forward`, which is reserved"):
        type("Mine", (Method,), {"forward": lambda self, x: torch.relu(x)})


def test_an_oblong_img_size_is_refused(defaults):
    with pytest.raises(UserError, match=r"views are square.*--image-size"):
        defaults("simclr", {**VIT, "img_size": [32, 64]})
