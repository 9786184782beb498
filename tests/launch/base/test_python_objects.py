"""Verbs take classes, factories, instances, each other's results and loaded encoders."""

import copy
import json
import shutil
import sys
import threading
from functools import partial

import numpy as np
import pytest
import timm
import torch
from support import QUICK, assert_identical, contents, run, train
from torch import nn

from untaught.core import Data, Monitor, UserError, load_encoder
from untaught.core.backbones.backbone import Backbones, BackboneSettings
from untaught.core.base.code_store import CODE
from untaught.core.base.plugin_loading import BACKBONES, code_to_ship, receive_code
from untaught.core.formats.run_folder import RunFolder
from untaught.launch import embed, evaluate, inspect, pack, pretrain, report
from untaught.plugins.simclr import SimCLR

CELL = """
import torch
from torch import nn
from untaught.plugins.simclr import SimCLR

WIDTH = 6

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, WIDTH, 3), nn.BatchNorm2d(WIDTH))

    def forward(self, images):
        return torch.tanh(self.layers(images))

class Mine(SimCLR):
    class Config(SimCLR.Config):
        gain: float = 2.0

    def loss(self, out, step):
        loss = super().loss(out, step)
        return self.config.gain * getattr(loss, "value", loss)

    def encoder(self):
        return nn.Sequential(self.backbone)
"""
SMALL_HEAD = {"method.hidden": 16, "method.dim": 8}
BASE = {key: value for key, value in QUICK.items() if key not in ("backbone", "max_steps")}


def run_cell(source=CELL):
    """As a notebook does: the classes belong to `__main__`, and have no file."""
    names = {"__name__": "__main__"}
    exec(source, names)
    return names


def start(images, out, max_steps=1, settings=SMALL_HEAD, **options):
    return pretrain(images, out=out, max_steps=max_steps, set=BASE | settings, quiet=True, **options)


def config_of(result):
    return RunFolder.at(result["run"]).read_config()


def features_of(encoder, images, file):
    embed(encoder, images, out=file, limit=8, set={"loader": "torch"}, quiet=True)
    return np.load(file)


FORMS = {
    "class": lambda cell: cell["Net"],
    "factory": lambda cell: partial(cell["Net"]),
    "instance": lambda cell: cell["Net"](),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_run_resumes_and_loads_once_the_cell_has_run_again(images, tmp_path, form):
    def backbone(source=CELL):
        return FORMS[form](run_cell(source))

    out, settings = tmp_path / "run", SMALL_HEAD | {"checkpoint_every": 1}
    result = start(images, out, 2, settings, backbone=backbone())
    expected = contents(out, 2)
    shutil.rmtree(out / "checkpoints/step-00000002")
    start(images, out, 2, settings, backbone=backbone("# A comment changes nothing.\n" + CELL))
    assert_identical(contents(out, 2), expected)
    assert load_encoder(result, backbone=backbone())(torch.rand(2, 3, 16, 16)).shape == (2, 6)

    for without_it in (partial(load_encoder, out), partial(pretrain, images, out=out)):
        with pytest.raises(UserError, match=r"built by (an instance of )?Net.*pass it again, as backbone="):
            without_it()
    changed = backbone(CELL.replace("tanh", "sigmoid"))
    with pytest.raises(UserError, match=r"with other code or settings.*as it was then"):
        load_encoder(out, backbone=changed)
    with pytest.raises(UserError, match=r"backbone\.name: python:Net"):
        start(images, out, 2, settings, backbone=changed)
    assert not CODE.objects()


@pytest.mark.parametrize("through_a_factory", [False, True])
def test_an_instances_weights_are_the_start_and_it_stays_as_it_is(images, tmp_path, through_a_factory):
    net = run_cell()["Net"]().eval()
    before = copy.deepcopy(net.state_dict())
    backbone = (lambda: net) if through_a_factory else net
    untrained = start(images, tmp_path / "untrained", 0, backbone=backbone)
    assert_identical(load_encoder(untrained, backbone=backbone).network.model.state_dict(), before)
    trained = load_encoder(start(images, tmp_path / "trained", 2, backbone=backbone), backbone=backbone)
    assert not trained.network.model.layers[0].weight.equal(before["layers.0.weight"])
    assert_identical(net.state_dict(), before)
    assert not net.training and type(net.layers[1]) is nn.BatchNorm2d


def test_a_vit_instance_keeps_its_weights_under_a_method_that_initialises(images, tmp_path, capsys):
    vit = timm.create_model("vit_tiny_patch16_224", img_size=16, patch_size=4, embed_dim=24, depth=1, num_classes=0)
    settings = {"method.decoder_width": 16, "method.decoder_depth": 1}
    result = start(images, tmp_path / "run", 0, settings, method="mae", backbone=vit)
    assert_identical(load_encoder(result, backbone=vit).network.model.state_dict(), vit.state_dict())
    start(images, tmp_path / "run", 0, settings, method="mae", backbone=vit)
    assert "keeps its own weights" in capsys.readouterr().err


def test_an_instance_is_announced_with_its_own_weights(images, tmp_path, capsys):
    pretrain(images, out=tmp_path, max_steps=0, set=BASE | SMALL_HEAD, backbone=nn.Conv2d(3, 6, 3))
    assert "from its own weights" in " ".join(capsys.readouterr().err.split())


def test_resuming_says_that_a_factorys_weights_are_not_used(images, tmp_path, capsys):
    def factory():
        net = nn.Conv2d(3, 6, 3)
        net.load_state_dict(torch.load(tmp_path / "weights.pt"))
        return net

    for resumes in (False, True):
        torch.save(nn.Conv2d(3, 6, 3).state_dict(), tmp_path / "weights.pt")
        start(images, tmp_path / "run", 0, backbone=factory)
        assert ("keeps its own weights" in capsys.readouterr().err) == resumes


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_a_verb_trains_where_its_caller_has_switched_gradients_off(images, tmp_path, without_gradients):
    with without_gradients():
        net = run_cell()["Net"]()
        result = start(images, tmp_path / "run", 2, backbone=net)
        assert not torch.is_grad_enabled()
    assert not load_encoder(result, backbone=net).network.model.layers[0].weight.equal(net.layers[0].weight)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (nn.Conv2d(1, 4, 3), r"fails on images of shape \[2, 3, 16, 16\]"),
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(2)), r"must give features \[n, d\] or a feature map"),
        (lambda: 3, "gives a int, and not an nn.Module"),
    ],
)
def test_a_backbone_that_does_not_fit_is_explained(images, tmp_path, backbone, message):
    with pytest.raises(UserError, match=message):
        start(images, tmp_path / "run", backbone=backbone)


def test_a_cells_method_and_backbone_evaluate_and_move_to_a_file(images, twins, tmp_path):
    cell = run_cell()
    code = {"method": cell["Mine"], "backbone": cell["Net"]}
    result = start(images, tmp_path / "run", **code)
    with pytest.raises(UserError, match="pass it again, as method="):
        load_encoder(result, backbone=cell["Net"])

    tuned = tmp_path / "tuned"
    scoring = {"train": images, "test": twins, "max_steps": 1, "batch_size": 16, "set": {"loader": "torch"}}
    evaluate("finetune", load_encoder(result, **code), out=tuned, quiet=True, **scoring)
    file = tmp_path / "cell.py"
    file.write_text(CELL)
    x = torch.rand(2, 3, 16, 16)
    for source in (result, tuned):
        from_the_file = load_encoder(source, method=f"{file}:Mine", backbone=f"{file}:Net")
        assert_identical(from_the_file(x), load_encoder(source, **code)(x))
    for saved in (tmp_path / "run").rglob("*"):
        assert saved.is_dir() or not any(mark in saved.read_bytes() for mark in (b"cloudpickle", b"636c6f7564"))


def build_mine(config, backbone, data) -> SimCLR:
    return SimCLR(config.model_copy(update={"dim": 5}), backbone, data)


def simclr_instance():
    backbones = Backbones(BackboneSettings(name="convnet_tiny"), 16)
    return SimCLR(SimCLR.Config(hidden=16, dim=5), backbones, Data(100, 16))


@pytest.mark.parametrize("form", ["partial", "builder", "lambda", "function", "instance"])
def test_a_method_as_a_factory_or_an_instance(images, tmp_path, form):
    method = {
        "partial": partial(SimCLR, dim=5),
        "builder": build_mine,
        "lambda": lambda config, backbone, data: SimCLR(config.model_copy(update={"dim": 5}), backbone, data),
        "function": lambda: partial(SimCLR, dim=5),
        "instance": simclr_instance(),
    }[form]
    start(images, tmp_path / "run", 0, {}, method=method, backbone="convnet_tiny")
    assert any(len(x) == 5 for x in contents(tmp_path / "run", 0).values() if x.ndim == 2)


def test_methods_that_are_installed_misused_or_not_methods(images, tmp_path):
    assert (
        config_of(start(images, tmp_path / "run", 0, method=SimCLR, backbone="convnet_tiny"))["method"]["name"]
        == "simclr"
    )
    with pytest.raises(UserError, match=r"method\.dim is set twice"):
        start(images, tmp_path / "other", method=partial(SimCLR, dim=5))
    with pytest.raises(UserError, match=r"Unknown setting method\.dimm"):
        start(images, tmp_path / "other", method=partial(SimCLR, dimm=5))
    with pytest.raises(UserError, match="Linear is not a method"):
        start(images, tmp_path / "other", method=nn.Linear)
    with pytest.raises(UserError, match="cannot take Python objects"):
        start(images, tmp_path / "other", backbone=run_cell()["Net"], detach=True)


def test_monitors_as_classes_and_instances(images, tmp_path):
    folders = []

    class Notes(Monitor):
        def observe(self, seen):
            folders.append(self.run.folder)

    class Counts(Monitor):
        def __init__(self):
            self.calls = 0
            self.lock = threading.Lock()  # It cannot be pickled, which one worker does not need.

        def observe(self, seen):
            self.calls += 1

    counts = Counts()
    train(images, tmp_path / "run", max_steps=2, monitors=[Notes, counts, "health"])
    assert counts.calls == len(folders) > 0


def test_what_a_worker_receives():
    net = run_cell()["Net"]()
    locked = nn.Identity()
    locked.lock = threading.Lock()
    with CODE.scope() as scope:
        names = [scope.add(net), scope.add(locked)]
        shipped = json.loads(json.dumps(code_to_ship([*names, "resnet18"])))
    with CODE.scope():
        receive_code(shipped | {"sender": "another process"})
        assert_identical(BACKBONES.load(names[0]).state_dict(), net.state_dict())
        with pytest.raises(UserError, match="need a copy of Identity, and it cannot be pickled"):
            BACKBONES.load(names[1])
    assert not CODE.objects()


SCRIPT = """
import sys
from untaught.launch import pretrain
torch.manual_seed(0)
pretrain(sys.argv[1], out=sys.argv[2], method=Mine, backbone=Net(), workers=2, zero=0, max_steps=1, set={settings})
"""


@pytest.mark.slow
def test_a_scripts_objects_train_on_two_workers_and_load_in_another_process(images, tmp_path):
    process = run([sys.executable, "-c", CELL + SCRIPT.format(settings=BASE | SMALL_HEAD), images, tmp_path / "two"])
    assert process.returncode == 0, process.stderr
    cell = run_cell()
    torch.manual_seed(0)
    code = {"method": cell["Mine"], "backbone": cell["Net"]()}
    alone = start(images, tmp_path / "one", **code)
    ours, theirs = (load_encoder(source, **code).state_dict() for source in (tmp_path / "two", alone))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


@pytest.fixture(scope="module")
def trained(images, tmp_path_factory):
    return train(images, tmp_path_factory.mktemp("trained") / "run", max_steps=1)


@torch.no_grad()
def edited(result):
    encoder = load_encoder(result)
    encoder.network.model[0].weight.neg_()
    return encoder


def test_results_are_arguments(trained, images, tmp_path):
    packed = pack(images, out=tmp_path / "packed", workers=1, quiet=True)
    assert inspect([packed], quiet=True)["images"] == 100
    embedded = embed(trained, packed, out=tmp_path / "features.npy", set={"loader": "torch"}, quiet=True)
    with pytest.raises(UserError, match="takes images, and the data is feature vectors"):
        embed(trained, embedded, out=tmp_path / "twice.npy", quiet=True)
    assert config_of(train(images, tmp_path / "init", init=trained, max_steps=0))["init"] == trained["run"]
    for number, origin in enumerate((trained, load_encoder(trained))):
        later = pretrain(images, out=tmp_path / f"from{number}", from_=origin, max_steps=2, quiet=True)
        assert config_of(later)["origin"] == f"{trained['run']}@1"
    with pytest.raises(UserError, match="not what `pretrain` returned"):
        load_encoder(packed)
    with pytest.raises(UserError, match="and this is a run"):
        inspect(trained)
    with pytest.raises(UserError, match="Give `embed` an out="):
        inspect(embed(trained, images, limit=4, set={"loader": "torch"}, quiet=True))


def test_a_loaded_encoder_counts_with_the_weights_that_it_has_now(trained, images, twins, tmp_path):
    changed = edited(trained)
    changed.save(tmp_path / "saved.safetensors")
    features = features_of(changed, images, tmp_path / "changed.npy")
    assert (features == features_of(tmp_path / "saved.safetensors", images, tmp_path / "saved.npy")).all()
    assert (features != features_of(load_encoder(trained), images, tmp_path / "same.npy")).any()

    evaluations = RunFolder.at(trained["run"]).evaluations
    knn = partial(evaluate, "knn", train=images, test=twins, set={"loader": "torch", "tracking": "none"}, quiet=True)
    knn(changed)
    assert not evaluations.exists()  # The score is not the run's.
    knn(load_encoder(trained))
    assert evaluations.exists()

    with pytest.raises(UserError, match="pass it as init="):
        pretrain(images, out=tmp_path / "from", from_=changed, max_steps=2)
    with pytest.raises(UserError, match="this encoder has other weights"):
        report(changed)
    with pytest.raises(UserError, match="pass it as init="):
        pretrain(images, out=tmp_path / "from", backbone=changed)
    with pytest.raises(UserError, match="Linear is neither"):
        embed(nn.Linear(1, 1), images, out=tmp_path / "linear.npy")


def test_a_run_from_a_loaded_encoder_resumes_and_refuses_other_weights(trained, images, tmp_path):
    out = tmp_path / "run"
    result = train(images, out, init=edited(trained), max_steps=0)
    assert_identical(load_encoder(result).state_dict(), edited(trained).state_dict())
    train(images, out, init=edited(trained), max_steps=0)
    with pytest.raises(UserError, match=r"other settings:\n  init"):
        train(images, out, init=load_encoder(trained), max_steps=0)
    assert len(list(out.glob(".encoders/*"))) == 1
    with pytest.raises(UserError, match="Unknown setting"):
        train(images, tmp_path / "refused", init=edited(trained), no_such_setting=1)
    assert not (tmp_path / "refused").exists()


def test_a_loaded_encoder_brings_its_code_as_a_start_and_as_a_teacher(images, tmp_path):
    net = run_cell()["Net"]
    encoder = load_encoder(start(images, tmp_path / "first", backbone=net), backbone=net)
    again = start(images, tmp_path / "again", 0, method="simclr", init=encoder)
    assert_identical(load_encoder(again, backbone=net).state_dict(), encoder.state_dict())
    student = start(images, tmp_path / "student", 1, {}, method="distill", backbone=net, teacher=encoder)
    assert student["step"] == 1
