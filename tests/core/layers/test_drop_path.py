import copy
from functools import partial

import pytest
import torch
from timm.layers import DropPath
from timm.models.eva import EvaBlock
from timm.models.vision_transformer import Block
from torch import nn

from untaught.core import Teacher
from untaught.core.layers.drop_path import SeededNoise
from untaught.data_pipeline.base.randomness import derive


def test_drop_path_follows_the_row_and_spares_the_teacher():
    model = nn.ModuleDict({"student": nn.Sequential(DropPath(0.25), DropPath(0.25))})
    model["teacher"] = Teacher(model.student, 0.9)
    noise, seeds, x = (
        SeededNoise(model.train(), torch.device("cpu")),
        derive(0, torch.arange(4000)),
        torch.ones(4000, 1),
    )
    noise.begin(seeds)
    whole, second_call = model.student(x), model.student(x)
    noise.begin(seeds[100:200])
    assert model.student(x[:100]).equal(whole[100:200]) and not whole.equal(second_call)
    assert [whole.mean(), (whole > 0).float().mean()] == pytest.approx([1, 0.75**2], abs=0.04)
    assert model.teacher(x).equal(x)


@pytest.mark.parametrize("rate", [0.1, 0.4, 0.999])
def test_a_vit_block_runs_its_branches_on_the_kept_rows_alone_with_the_same_result(device, rate):
    model = nn.Sequential(*(Block(8, 2, drop_path=rate, init_values=0.5) for _ in range(2))).to(device)
    reference, rows_seen = copy.deepcopy(model), []
    for network in (model, reference):
        SeededNoise(network, device).begin(derive(1, torch.arange(48)))
    for block in reference:  # timm's own forward pass, which multiplies the dropped rows by zero
        vars(block).pop("forward", None)
    model[0].mlp.register_forward_pre_hook(lambda layer, inputs: rows_seen.append(len(inputs[0])))
    x = torch.randn(2 * 48, 5, 8, device=device, requires_grad=True)
    results = []
    for network in (model, reference):
        y = network(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), (x, *network.parameters()))])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
    assert rows_seen == [{0.1: 96, 0.4: pytest.approx(60, abs=12), 0.999: 8}[rate]]


@pytest.mark.parametrize(("rotations", "rows_run"), [((4, 8), pytest.approx(28, abs=8)), ((48, 1, 4, 8), 48)])
def test_a_rotary_block_does_so_unless_each_row_has_its_own_rotations(rotations, rows_run):
    block, rows_seen = EvaBlock(8, 2, drop_path=0.5, init_values=0.5), []
    noise = SeededNoise(block, torch.device("cpu"))
    block.mlp.register_forward_pre_hook(lambda layer, inputs: rows_seen.append(len(inputs[0])))
    x, rope, results = torch.randn(48, 5, 8), torch.randn(rotations), []
    for forward in (block.forward, partial(EvaBlock.forward, block)):
        noise.begin(derive(1, torch.arange(48)))
        results.append(forward(x, rope=rope, attn_mask=None))
    torch.testing.assert_close(*results)
    assert rows_seen == [rows_run, 48]
