"""Weights that other libraries saved, as `--init`, `--teacher` and `ENCODER`."""

import argparse
import json
import os

import numpy as np
import pytest
import timm
import torch
import torchvision
from support import TINY_VIT, assert_identical, settings, train

from untaught.core import UserError, load_encoder
from untaught.core.backbones.foreign import recognition
from untaught.core.formats import hub
from untaught.core.formats.encoder_file import canonical_source
from untaught.launch import export, pretrain

PIXELS = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
RESNET = {"hidden_sizes": [16, 32, 32, 64], "depths": [1, 2, 1, 1]}


class HyperParameters(dict):
    """Like Lightning's `AttributeDict`."""


class RunsCode:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return np.save, (self.folder, 0)


@pytest.fixture(autouse=True)
def tiny_is_a_standard_size(monkeypatch):
    monkeypatch.setitem(recognition._VITS, (24, 2), ("tiny", 2))


def randomised(model):
    """New models have constant norms and scales, which would hide a mix-up of them."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "running_var" in name else tensor.normal_(std=0.2)
    return model.eval()


def vit(**more):
    arguments = {key: value for key, value in TINY_VIT.items() if key != "name"}
    return randomised(timm.create_model(TINY_VIT["name"], img_size=16, num_classes=0, **arguments, **more))


def under(prefix, model):
    return model.state_dict(prefix=prefix)


def assert_features(source, expected, **code):
    encoder = load_encoder(source, **code)
    torch.testing.assert_close(encoder.network(PIXELS), expected, atol=2e-4, rtol=1e-4)
    return encoder


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("ViTForImageClassification", SMALL | {"intermediate_size": 50, "hidden_act": "gelu_new"}),
        ("Dinov2Model", SMALL | {"use_swiglu_ffn": True}),
        ("Dinov2WithRegistersModel", SMALL | {"num_register_tokens": 3}),
        ("ResNetForImageClassification", RESNET),
        ("ResNetModel", RESNET | {"layer_type": "basic"}),
    ],
)
def test_a_model_of_transformers_gives_its_own_features(tmp_path, kind, config):
    model_class = getattr(pytest.importorskip("transformers"), kind)
    model = randomised(model_class(model_class.config_class(**config)))
    model.save_pretrained(tmp_path)
    output = model.base_model(PIXELS)
    assert_features(tmp_path, output.pooler_output.flatten(1) if "ResNet" in kind else output.last_hidden_state[:, 0])


@pytest.mark.parametrize("format", ["timm", "transformers"])
def test_a_model_of_the_hub_by_its_name_and_by_its_file_in_the_cache(images, tmp_path, monkeypatch, format):
    run = train(images, tmp_path / "run", "dino", max_steps=0, **{"normalisation.std": [1, 2, 3]})["run"]
    snapshot = tmp_path / "snapshot"
    export(run, format=format, out=snapshot)
    (snapshot / "model.safetensors").rename(tmp_path / "0a1b")
    (snapshot / "model.safetensors").symlink_to("../0a1b")

    def download(name, file, revision):
        if name != "someone/model" or not (snapshot / file).exists():
            raise hub.EntryNotFoundError("404")
        return snapshot / file

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", tmp_path / "cache")
    with pytest.raises(UserError, match=r"neither a run folder.*hf-hub:OWNER/NAME"):
        load_encoder("someone/model")  # It may be a mistyped path.
    assert canonical_source("facebook/model") == "hf-hub:facebook/model"

    cached = tmp_path / "cache/models--someone--model/snapshots/0a1b"
    cached.mkdir(parents=True)
    (cached / "config.json").touch()
    for source in ("someone/model", "hf-hub:someone/model@main", canonical_source(snapshot / "model.safetensors")):
        encoder = load_encoder(source)
        torch.testing.assert_close(encoder(PIXELS), load_encoder(run)(PIXELS))
        assert encoder.view == load_encoder(run).view
    with pytest.raises(UserError, match="someone/typo is neither a run folder"):
        load_encoder("hf-hub:someone/typo")

    os.mkdir("someone")  # Now it is a mistyped path.
    assert canonical_source("someone/model") == os.path.abspath("someone/model")
    config = json.loads((snapshot / "config.json").read_text()) | {"architecture": "evil.py:Net"}
    (snapshot / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="has no model of that name"):
        load_encoder(snapshot)


@pytest.mark.parametrize("config", [{"architecture": "untaught_convnet_tiny"}, {"model_type": "other"}])
def test_weights_beside_an_unknown_config_load_with_a_backbone(images, tmp_path, config):
    run = train(images, tmp_path / "run", backbone="convnet_tiny", max_steps=0)["run"]
    export(run, format="timm", out=tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    assert_features(tmp_path / "model", load_encoder(run).network(PIXELS), backbone="convnet_tiny")


def test_init_keeps_the_whole_preprocessing(images, tmp_path):
    export(
        train(images, tmp_path / "run", "dino", max_steps=0)["run"], format="timm", out=(model := tmp_path / "model")
    )
    config = json.loads((model / "config.json").read_text())
    config["pretrained_cfg"] |= {"crop_mode": "squash", "interpolation": "bilinear"}
    (model / "config.json").write_text(json.dumps(config))
    view = load_encoder(model).view
    assert view.crop
    assert view.interpolation == "bilinear"
    for start, out in ((model, tmp_path / "first"), (tmp_path / "first", tmp_path / "second")):
        train(images, out, "dino", init=str(start), max_steps=1)
        assert load_encoder(out).view == view


def test_dinos_checkpoint_gives_its_teacher_and_says_so(images, tmp_path, capsys):
    teacher = vit()
    checkpoint = {
        "student": under("module.backbone.", vit()),
        "teacher": under("backbone.", teacher) | under("head.", torch.nn.Linear(2, 2)),
        "args": argparse.Namespace(out=tmp_path, rate=np.float64(1), x=HyperParameters(a=RunsCode(tmp_path / "ran"))),
    }
    torch.save(checkpoint, file := tmp_path / "checkpoint.pth")
    assert_features(file, teacher(PIXELS))
    assert not list(tmp_path.glob("ran*"))

    asked = settings("distill", init=str(file), max_steps=1, **{"method.teacher": str(file)})
    del asked["backbone"]
    run = pretrain(images, out=tmp_path / "run", set=asked)["run"]
    assert load_encoder(run).image_size == 16
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("tensors under teacher.backbone. Left out: student, teacher.head. Assumed") == 2


def test_dinov2s_checkpoint_has_chunks_and_registers(tmp_path):
    model = vit(reg_tokens=2, no_embed_class=True, init_values=1)
    weights = {name.replace("blocks.0", "blocks.0.0"): x for name, x in model.state_dict().items()}
    weights = {name.replace("blocks.1", "blocks.1.1"): x for name, x in weights.items()}
    weights["register_tokens"] = weights.pop("reg_token")
    weights["pos_embed"] = torch.cat([torch.ones(1, 1, 24), weights["pos_embed"]], 1)
    weights |= {"cls_token": weights["cls_token"] - 1, "mask_token": torch.zeros(1, 24)}
    torch.save({"teacher": {f"backbone.{name}": x for name, x in weights.items()}}, tmp_path / "teacher.pth")
    assert "out: teacher.backbone.mask_token." in assert_features(tmp_path / "teacher.pth", model(PIXELS)).provenance


def test_maes_checkpoint_has_a_decoder_beside_the_encoder(tmp_path):
    model = vit()
    decoder = under("decoder_blocks.", vit().blocks) | {"mask_token": torch.zeros(1, 1, 8)}
    torch.save({"model": model.state_dict() | decoder}, tmp_path / "mae.pth")
    assert_features(tmp_path / "mae.pth", model(PIXELS))


def test_resnets_of_moco_lightning_and_solo_learn(tmp_path):
    model = torchvision.models.resnet18(num_classes=2).eval()
    trunk = torch.nn.Sequential(*list(model.children())[:-1])
    other = {"layer1.0.conv1.weight": torch.zeros(1)}
    moco = {f"module.encoder_k.{name}": x for name, x in other.items()} | under("module.encoder_q.", model)
    old_format = {"_use_new_zipfile_serialization": False}
    torch.save({"state_dict": moco, "args": argparse.Namespace(kind=dict)}, tmp_path / "moco.pth.tar", **old_format)
    assert_features(tmp_path / "moco.pth.tar", trunk(PIXELS).flatten(1))
    torch.save({"state_dict": under("backbone.", trunk)}, tmp_path / "last.ckpt")
    assert assert_features(tmp_path / "last.ckpt", trunk(PIXELS).flatten(1)).image_size == 224

    model.conv1 = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = model.fc = torch.nn.Identity()
    torch.save({"state_dict": under("backbone.", model)}, tmp_path / "cifar.ckpt")
    assert assert_features(tmp_path / "cifar.ckpt", model(PIXELS)).image_size == 32


def test_what_a_file_leaves_open_is_asked_for(images, tmp_path):
    network = load_encoder(train(images, tmp_path / "run", max_steps=0)["run"]).network
    torch.save({"net": under("encoder.", network.model)}, file := tmp_path / "own.pt")
    with pytest.raises(UserError, match="Name that with --backbone"):
        load_encoder(file)
    assert_identical(load_encoder(file, backbone="convnet_tiny").network.state_dict(), network.state_dict())

    torch.save(under("left.", vit()) | under("right.", vit()), file)
    with pytest.raises(UserError, match=r"several backbones, under 'left\.' and 'right\.'"):
        load_encoder(file)
