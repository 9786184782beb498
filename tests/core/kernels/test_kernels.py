"""Each kernel against its plain form. Without a GPU, Triton's kernels run in its interpreter."""

import json
import os
import sys

import pytest
import torch
from support import TESTS, assert_same, run
from torch import nn

from untaught.core import Clock, Teacher, similarity_logsumexp, soft_assign, weighted_logsumexp
from untaught.core.kernels.matmul import inner_products
from untaught.data_pipeline.base.accelerated import KERNELS, accelerated


@pytest.fixture(params=["pytorch", "triton"])
def fused(request, device):
    if request.param == "triton":
        pytest.importorskip("triton")
        accelerated.allow(device, KERNELS)


@pytest.mark.parametrize(("count", "width"), [(5, 2), (11, 300), (3, 9000)])
def test_tiled_losses_equal_the_whole_matrix(fused, device, count, width, monkeypatch):
    monkeypatch.setattr("untaught.core.kernels.tiled_similarity._FEWEST_TILE_ROWS", 4)
    monkeypatch.setattr("untaught.core.kernels.tiled_similarity._TILE_ELEMENTS", {"cpu": 1, "cuda": 1})
    queries, keys = ((3 * torch.randn(n, 6, device=device)).requires_grad_() for n in (count, width))
    exclude, shares, bias = (
        torch.randint(width, (count,), device=device),
        torch.rand(count, device=device),
        keys[:, 0].detach(),
    )
    logits = queries.double() @ keys.double().T
    expected = logits.scatter(1, exclude[:, None], -torch.inf).logsumexp(1) @ shares.double()
    assert_same(2 * weighted_logsumexp(queries, keys, shares, exclude), 2 * expected, queries, keys)
    assert_same(similarity_logsumexp(queries, keys, exclude) @ shares, expected, queries, keys)
    assigned = (logits.detach() + bias).softmax(1) @ keys.double()
    assert_same(soft_assign(queries, keys, bias, keys).square().sum(), assigned.square().sum(), keys)


@pytest.mark.parametrize("finite", [True, False])
def test_the_teacher_moves_by_its_momentum_unless_the_step_was_skipped(fused, device, finite):
    student = nn.Sequential(nn.Linear(70, 130), nn.Linear(130, 1)).to(device)
    teacher = Teacher(student, 0.9)
    for _ in range(2):  # the student's tensors are elsewhere each time
        before = [p.double() for p in teacher.parameters()]
        for p in student.parameters():
            p.data = torch.randn_like(p)
        teacher.follow(Clock(0, 10, 4, 4, 1), torch.tensor(finite, device=device), lambda p: p)
        expected = [
            (old + 0.1 * finite * (p - old)).float() for old, p in zip(before, student.parameters(), strict=True)
        ]
        torch.testing.assert_close(list(teacher.parameters()), expected)


@pytest.mark.slow
def test_triton_kernels_compile_for_turing_and_hopper_and_spill_no_registers():
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    result = run([sys.executable, TESTS / "compile_kernels.py", 75, 90], env=environment)
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout)
    assert len(kernels) == 11 and not any(kernel["spilled"] for kernel in kernels.values()), kernels


@pytest.mark.parametrize("layout", ["rows", "transposed", "strided"])
def test_large_inner_products_are_the_matrix_product(layout):
    a, b = torch.randn(130, 600)[:, ::2], torch.randn(1000, 300)
    b = {"rows": b, "transposed": b.T.contiguous().T, "strided": b[::2]}[layout]
    torch.testing.assert_close(inner_products(a, b), (a.double() @ b.double().T).float(), rtol=0, atol=2e-4)


def test_keys_get_a_gradient_even_from_no_queries():
    queries, keys = torch.empty(0, 3, requires_grad=True), torch.randn(5, 3, requires_grad=True)
    values = (
        similarity_logsumexp(queries, keys),
        weighted_logsumexp(queries, keys, torch.ones(())),
        soft_assign(queries, keys, keys[:, 0], keys),
    )
    assert all(torch.autograd.grad(value.sum(), keys)[0].equal(torch.zeros(5, 3)) for value in values)


def test_soft_assign_has_its_gradient_under_autocast():
    queries, keys = torch.randn(4, 3), torch.randn(5, 3, requires_grad=True)
    with torch.autocast("cpu"):
        soft_assign(queries, keys, torch.zeros(5), keys).sum().backward()
    torch.testing.assert_close(keys.grad[:, 0], (queries @ keys.detach().T).softmax(1).sum(0), atol=0.05, rtol=0)
