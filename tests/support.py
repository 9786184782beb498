"""Small runs, and ways to compare them."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from untaught.core.base.world import World
from untaught.core.formats.checkpoint import open_checkpoint
from untaught.core.formats.run_folder import RunFolder
from untaught.launch import pretrain
from untaught.launch.commands.check_method.command import TINY_VIT
from untaught.launch.commands.check_method.tracing import build_trainer
from untaught.launch.settings.overrides import merge

TESTS = Path(__file__).parent
ROOT = TESTS.parent
UNTAUGHT = [sys.executable, "-m", "untaught.launch"]
QUICK = {
    "backbone": "convnet_tiny",
    "batch_size": 16,
    "max_steps": 3,
    "precision": "fp32",
    "device": "cpu",
    "loader": "torch",
    "tracking": "none",
    "log_every": 1,
}


def custom(name):
    return f"{TESTS / 'custom_methods.py'}:{name}"


# One method for each way to use the contract, at a size for tests. `test_check_method.py` takes all the others.
METHODS = {
    "simclr": {"method": {"name": "simclr", "hidden": 32, "dim": 8}},
    "byol": {"method": {"name": "byol", "hidden": 32, "dim": 8}},
    "mocov2": {"method": {"name": "mocov2", "hidden": 32, "dim": 8, "queue": 40, "norm_group": 4}},
    "dino": {
        "method": {"name": "dino", "hidden": 32, "dim": 8, "prototypes": 16, "centring": "average", "head_norm": False},
        "backbone": TINY_VIT,
        "views.local.count": 2,
    },
    "mae": {"method": {"name": "mae", "decoder_width": 16, "decoder_depth": 1}, "backbone": TINY_VIT},
    "dinov2": {
        "method": {"name": "dinov2", "hidden": 16, "dim": 8, "prototypes": 12, "koleo_group": 8, "drop_path": 0.3},
        "backbone": TINY_VIT,
        "optimizer": "sgd",
        "method.centring": "sinkhorn",
        "method.shared_head": False,
    },
    "deepcluster": {
        "method": {"name": "deepcluster", "pca_dim": 4, "fewest_steps": 1},
        "limit": 40,
        "optimizer.lr": 0.01,
    },
    "cmc": {"method": {"name": "cmc", "dim": 8, "negatives": 20}},
}


def settings(method="simclr", **more):
    return merge(QUICK, METHODS[method] if method in [*METHODS] else {"method": method}, more)


def train(data, out, method="simclr", **more):
    return pretrain(data, out=out, set=settings(method, **more), quiet=True)


def trainer(data, out, method="simclr", world=None, **more):
    """The loop's object, for tests that look inside a step."""
    return build_trainer(settings(method, data=str(data), **more), world or World(), Path(out))


def as_options(values, prefix=""):
    options = []
    for key, value in values.items():
        if isinstance(value, dict):
            options += as_options(value, f"{prefix}{key}.")
        elif value is not None:
            options += ["--set", f"{prefix}{key}={value}"]
    return options


def pretrain_command(data, out, method="simclr", **more):
    return [*UNTAUGHT, "pretrain", str(data), "--out", str(out), *as_options(settings(method, **more))]


def run(command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)


def contents(run, step):
    checkpoint = open_checkpoint(RunFolder(Path(run)), step)
    return {name: checkpoint.read(name) for name in checkpoint.shapes}


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_same(ours, theirs, *inputs):
    """Two losses, and their gradients."""
    torch.testing.assert_close(ours, theirs.to(ours).reshape(ours.shape), rtol=2e-5, atol=2e-6)
    for a, b in zip(*(torch.autograd.grad(value, inputs, retain_graph=True) for value in (ours, theirs)), strict=True):
        assert (a - b).norm() < 1e-4 * b.norm()


def metrics(out):
    file = Path(out, "metrics.jsonl")
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def unshare(*kinds):
    """The start of a command that runs in new namespaces."""
    unshare = ["unshare", "--user", "--map-root-user", *kinds]
    if not (shutil.which("unshare") and shutil.which("ip")) or run([*unshare, "true"]).returncode:
        pytest.skip("this needs namespaces, and `unshare` or `ip` cannot make them here")
    return unshare


def without_network(command):
    """The command, in a network namespace that has loopback and no route out."""
    return [*unshare("--net"), "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]
