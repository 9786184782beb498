"""The `unfreeze` settings."""

import pytest
import torch
from support import contents, train, trainer

from untaught.core import Backbones, UserError, freeze_all_but_last
from untaught.core.backbones.backbone import BackboneSettings

RESNET = {"name": "resnet10t", "channels": [8, 8, 16, 16], "stem_width": 8}


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("vit_tiny_patch16_224", ("blocks.10.", "blocks.11.", "norm.")),
        ("swin_tiny_patch4_window7_224", ("layers.3.blocks.", "norm.")),
        ("resnet18", ("layer4.",)),
        ("convnext_atto", ("stages.3.blocks.", "head.")),
        ("convnet_tiny", ("6.", "7.", "9.", "10.")),
    ],
)
def test_the_last_two_blocks_and_what_follows_them_train(name, trained):
    with torch.device("meta"):
        backbone = Backbones(BackboneSettings(name=name), 224)()
    freeze_all_but_last(backbone, 2)
    assert all(x.requires_grad == key.startswith(trained) for key, x in backbone.model.named_parameters())
    with pytest.raises(UserError, match="its last 13 cannot"):
        freeze_all_but_last(backbone, 13)


def test_the_frozen_part_keeps_its_weights_and_statistics_and_can_be_freed_later(images, tmp_path):
    settings = {"backbone": RESNET, "unfreeze.blocks": 1, "checkpoint_every": 1}
    run = train(images, tmp_path / "run", "byol", **settings)["run"]
    first, last = contents(tmp_path / "run", 1), contents(tmp_path / "run", 3)
    names = [name for name in first if ".model." in name]
    assert all("layer4" in name for name in names if not name.startswith("weights/"))
    assert all("layer4" in name for name in names if not first[name].equal(last[name]))
    assert not first[key := "weights/backbone.model.layer4.0.bn1.running_mean"].equal(last[key])

    train(images, tmp_path / "free", "byol", **settings | {"unfreeze.blocks": 2, "origin": run, "max_steps": 4})
    assert not contents(tmp_path / "free", 4)[key := "weights/backbone.model.layer3.0.conv1.weight"].equal(last[key])


def test_the_backbone_waits_and_is_then_ramped_in(images, tmp_path):
    constant = {"name": "sgd", "lr": 1, "lr_scaling": "none", "schedule": "constant", "warmup_epochs": 0}
    run = trainer(images, tmp_path, max_steps=8, optimizer=constant, unfreeze={"after": 0.25, "ramp": 0.5})
    table = run.engine.optimizer.table
    rates = torch.stack([table.rates(run.config.clock(40, step)) for step in range(8)])  # [steps, 4, segments]
    assert table.names[0].startswith("backbone.") and not table.names[-1].startswith("backbone.")
    assert rates[:, 0, 0].tolist() == [0, 0, 0.25, 0.5, 0.75, 1, 1, 1]
    assert rates[:, 2, 0].tolist() == [0, 0, 1, 1, 1, 1, 1, 1]
    assert rates[:, [0, 2], -1].eq(1).all()
