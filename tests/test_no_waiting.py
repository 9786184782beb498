"""No method's step asks the device for a value. The meta device has none to give, so this needs no GPU."""

from contextlib import closing

import pytest
import torch
from support import TINY_VIT, trainer
from torch.overrides import TorchFunctionMode

from untaught.core.assembly import build_method
from untaught.core.engine import Engine
from untaught.core.extensions import METHODS
from untaught.core.optim.flat import FlatOptimizer
from untaught.core.passes import Passes
from untaught.core.world import World
from untaught.launch.checking import small_run
from untaught.launch.tracing import build_trainer


class NoBlockingCopies(TorchFunctionMode):
    """An ordinary copy from the host also waits for all that a GPU has queued."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs := kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            moves = function is torch.Tensor.to and args[0].is_cpu and not kwargs.get("non_blocking")
            index = args[1] if function is torch.Tensor.__getitem__ else ()
            parts = index if isinstance(index, tuple) else (index,)
            indexes = any(isinstance(x, list) or (isinstance(x, torch.Tensor) and x.is_cpu) for x in parts)
            assert not (moves or indexes or function in (torch.tensor, torch.Tensor.new_tensor)), function
        return result


@pytest.mark.parametrize("name", METHODS.names())
def test_a_step_runs_without_any_value_from_the_device(name, images, tmp_path, monkeypatch):
    loop = build_trainer(small_run(name, {"data": str(images), "limit": 40, "fast": True}, tmp_path), World())
    with closing(loop.batches()) as steps:
        batches = [batch.to(meta := torch.device("meta")) for batch in next(steps)]

    def step(optimizer):  # its CPU kernels do read values; test_devices.py has a GPU's
        optimizer.finite = optimizer.flat.new_ones((), dtype=torch.bool)

    monkeypatch.setattr(FlatOptimizer, "step", step)
    engine = Engine(build_method(loop.config, loop.method.data).to(meta), loop.config, World(device=meta))
    with NoBlockingCopies():
        assert engine.train_step(batches, loop.clock)["loss"].is_meta


@pytest.mark.parametrize(
    ("backbone", "passes"),
    [(TINY_VIT, [32]), (TINY_VIT | {"drop_path_rate": 0.1}, [16, 16]), ("convnet_tiny", [16, 16])],
)
def test_off_the_cpu_two_views_take_one_pass_where_that_changes_nothing(images, tmp_path, backbone, passes):
    loop, seen = trainer(images, tmp_path, backbone=backbone), []
    method = build_method(loop.config, loop.method.data)
    Passes(method, loop.config, World(device=torch.device("meta")))
    views = list(torch.randn(2, 16, 3, 16, 16))
    expected = [method.backbone.eval()(x) for x in views]
    method.backbone.register_forward_pre_hook(lambda _, x: seen.append(len(x[0])))
    torch.testing.assert_close(method.backbone.each(views), expected)
    assert seen == passes
