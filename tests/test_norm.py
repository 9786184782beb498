import copy

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, DropPath
from torch import nn

from untaught.core import Teacher
from untaught.core.drop_path import RowNoise
from untaught.core.grouping import Grouping
from untaught.core.norm import NormGroups
from untaught.core.synced_norm import SyncedBatchNorm
from untaught.core.world import World
from untaught.data_pipeline.randomness import derive, generator


def take_over(model, device, norm_batch):
    return NormGroups(model.to(device), World(device=device), batch_size=8, micro_batch=8, norm_batch=norm_batch)


def test_one_group_is_plain_batch_norm_with_the_same_state(device):
    model = nn.Sequential(nn.BatchNorm2d(3), BatchNormAct2d(3), nn.Flatten(), nn.BatchNorm1d(48, affine=False))
    plain, groups = copy.deepcopy(model).to(device), take_over(model, device, 8)
    x = torch.randn(8, 3, 4, 4, device=device) + 2
    torch.testing.assert_close(model(x), plain(x))
    groups.commit(torch.tensor(True, device=device))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model.eval()(x), plain.eval()(x))


@pytest.mark.parametrize("kernels", ["native", "native bf16", "synced", "synced bf16"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_groups_of_two_concatenated_views_match_float64(device, kernels, shuffle):
    model = nn.Sequential(nn.BatchNorm2d(3))
    nn.init.normal_(model[0].weight)
    groups, dtype = take_over(model, device, 8), torch.bfloat16 if "bf16" in kernels else torch.float32
    x = (torch.randn(16, 3, 4, 4, device=device) + 1).to(dtype, memory_format=torch.channels_last).requires_grad_()
    with groups.split(4, generator(3) if shuffle else None):
        groups.current.shared = "synced" in kernels
        ours, members = model(x), groups.current.own.repeat(2).to(device)
    assert members.bincount().tolist() == [8, 8] and members[:8].equal(members[:8].sort().values) != shuffle
    weight, bias = model[0].weight, model[0].bias
    expected = torch.zeros_like(x, dtype=torch.float64)
    for rows in (members == 0, members == 1):
        expected[rows] = F.batch_norm(x[rows].double(), None, None, weight.double(), bias.double(), training=True)
    upstream = torch.randn_like(ours)
    grads = [torch.autograd.grad(y, (x, weight, bias), upstream.to(y)) for y in (ours, expected)]
    tolerance = {"atol": 0.05, "rtol": 0.02} if dtype == torch.bfloat16 else {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close((ours, *grads[0]), (expected.to(ours), *grads[1]), **tolerance)
    groups.commit(torch.tensor(True, device=device))
    variance = torch.stack([x[members == group].float().var((0, 2, 3)) for group in (0, 1)]).mean(0)
    torch.testing.assert_close(model[0].running_var, 0.9 + 0.1 * variance)


def test_drop_path_follows_the_row_and_spares_the_teacher():
    model = nn.ModuleDict({"student": nn.Sequential(DropPath(0.25), DropPath(0.25))})
    model["teacher"] = Teacher(model.student, 0.9)
    noise, seeds, x = RowNoise(model.train()), derive(0, torch.arange(4000)), torch.ones(4000, 1)
    noise.begin(seeds)
    whole, second_call = model.student(x), model.student(x)
    noise.begin(seeds[100:200])
    assert model.student(x[:100]).equal(whole[100:200]) and not whole.equal(second_call)
    assert [whole.mean(), (whole > 0).float().mean()] == pytest.approx([1, 0.75**2], abs=0.04)
    assert model.teacher(x).equal(x)


def test_synchronised_groups_have_the_native_gradient_in_bf16():
    x, weight = torch.randn(8, 4, 5, 5).bfloat16().requires_grad_(), (1 + torch.rand(4)).requires_grad_()
    grouping, upstream = Grouping(torch.zeros(8, dtype=torch.long), 8, World()), torch.randn_like(x)
    ours = SyncedBatchNorm.apply(grouping, 1e-5, weight, None, x)[0]
    expected = torch.nn.functional.batch_norm(x.double(), None, None, weight.double(), training=True)
    for a, b in zip(*(torch.autograd.grad(y, (x, weight), upstream.to(y)) for y in (ours, expected)), strict=True):
        assert (a - b).norm() < 1e-2 * b.norm()
