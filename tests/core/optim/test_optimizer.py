import copy
import math
from typing import get_args

import pytest
import torch
from timm.optim import Lamb
from torch import nn

from untaught.core import Clock, Optimizer, Rule
from untaught.core.base.world import World
from untaught.core.optim.algorithms import ALGORITHMS, OptimizerName
from untaught.core.optim.flat import FlatOptimizer
from untaught.core.optim.segments import Piece, SegmentTable
from untaught.core.optim.torch_kernels import TorchKernels
from untaught.core.sharding.single_process import Replicated

BASE = {"lr": 0.1, "lr_scaling": "none", "warmup_epochs": 0, "weight_decay": 0.05}


@pytest.fixture(params=["torch", "triton"])
def build(request, device):
    """Returns a model, and a function that steps it with the given gradients."""

    def make(settings, rules=lambda model: (), layers=None, precision="fp32"):
        model = nn.Sequential(*layers or [nn.Linear(70, 70), nn.LayerNorm(70), nn.Linear(70, 3, bias=False)])
        nn.init.zeros_(model[2].weight)
        optimizer = FlatOptimizer(SegmentTable(model, settings, rules(model)))
        sharding = Replicated(model, optimizer, World(device=device), precision=precision)
        optimizer.kernels = TorchKernels(optimizer.pieces, len(optimizer.table))
        if request.param == "triton":
            optimizer.kernels = triton_kernels(optimizer.pieces, len(optimizer.table), device)

        def step(index, grads):
            sharding.begin()
            for p, grad in zip(model.parameters(), grads, strict=True):
                p.grad.copy_(grad)
            optimizer.prepare(clock(index))
            sharding.step()
            return optimizer

        return model, step

    return make


def triton_kernels(*arguments):
    pytest.importorskip("triton")
    from untaught.core.optim.triton_kernels import TritonKernels

    return TritonKernels(*arguments)


def clock(index):
    return Clock(index, total=6, batch_size=8, epoch_size=8, recipe_epochs=6)


def random_grads(model):
    return [torch.randn(p.shape, dtype=torch.float64) for p in model.parameters()]


def assert_same_weights(model, reference):
    for ours, theirs in zip(model.parameters(), reference, strict=True):
        torch.testing.assert_close(ours.detach().cpu().double(), theirs.detach().cpu().double(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("lr_in_momentum", [False, True])
@pytest.mark.parametrize("clip", [0, 3])
def test_lars_follows_its_formula(build, lr_in_momentum, clip):
    settings = Optimizer(name="lars", **BASE, trust=0.5, lr_in_momentum=lr_in_momentum, clip_norm=clip)
    model, step = build(settings)
    weights = [p.detach().cpu().double() for p in model.parameters()]
    velocities = [torch.zeros_like(w) for w in weights]
    for index in range(5):
        grads, lr = random_grads(model), 0.1 * (1 + math.cos(math.pi * index / 6)) / 2
        step(index, grads)
        factor = min(clip / torch.cat([g.flatten() for g in grads]).norm(), 1) if clip else 1
        for w, g, v in zip(weights, grads, velocities, strict=True):
            u = factor * g + (0.05 * w if w.ndim > 1 else 0)
            ratio = 0.5 * w.norm() / u.norm() if w.ndim > 1 and w.norm() > 0 else 1
            v.mul_(0.9).add_(ratio * u * (lr if lr_in_momentum else 1))
            w.sub_(v if lr_in_momentum else lr * v)
    assert_same_weights(model, weights)


def test_larc_follows_its_formula_through_a_drop(build):
    settings = {**BASE, "trust": 0.5, "larc": True, "decay_vectors": True, "schedule": "steps", "drops": [0.5]}
    model, step = build(Optimizer(name="lars", **settings))
    weights = [p.detach().cpu().double() for p in model.parameters()]
    velocities = [torch.zeros_like(w) for w in weights]
    for index in range(5):
        step(index, grads := random_grads(model))
        for w, g, v in zip(weights, grads, velocities, strict=True):
            ratio = 0.5 * w.norm() / (g.norm() + 0.05 * w.norm()) if w.norm() > 0 else 1
            w.sub_((0.1 if index < 3 else 0.01) * v.mul_(0.9).add_(ratio * (g + 0.05 * w)))
    assert_same_weights(model, weights)


def test_nesterov_is_pytorchs_with_a_layer_that_has_no_momentum(build):
    settings = Optimizer(name="sgd", **BASE, schedule="constant", nesterov=True, decay_vectors=True)
    model, step = build(settings, lambda model: [Rule(model[0], momentum=False)])
    weights = list(copy.deepcopy(model).cpu().double().parameters())
    groups = [{"params": weights[:2]}, {"params": weights[2:], "momentum": 0.9, "nesterov": True}]
    reference = torch.optim.SGD(groups, lr=0.1, weight_decay=0.05)
    for index in range(5):
        step(index, grads := random_grads(model))
        for w, grad in zip(weights, grads, strict=True):
            w.grad = grad
        reference.step()
    assert_same_weights(model, weights)


def test_lamb_is_timms(build):
    model, step = build(Optimizer(name="lamb", **BASE, schedule="constant"))
    weights = list(copy.deepcopy(model).cpu().double().parameters())
    groups = [{"params": [w], "weight_decay": 0.05 * (w.ndim > 1)} for w in weights]
    reference = Lamb(groups, lr=0.1, eps=1e-8, max_grad_norm=None)
    for index in range(5):
        step(index, grads := random_grads(model))
        for w, grad in zip(weights, grads, strict=True):
            w.grad = grad
        reference.step()
    assert_same_weights(model, weights)


@pytest.mark.parametrize("name", ["adamw", "sgd", "adagrad"])
@pytest.mark.parametrize("clipping", [{}, {"clip_norm": 3}, {"clip_norm": 10, "clip_each_tensor": True}])
def test_the_others_are_pytorchs_with_a_layer_frozen_at_first(build, name, clipping):
    decay = 0.05 * (name != "adagrad")  # PyTorch's adds it to the gradient
    settings = Optimizer(name=name, **BASE | {"weight_decay": decay}, schedule="constant", **clipping)
    model, step = build(settings, lambda model: [Rule(model[0], lr_scale=0.5, active=lambda now: now.index >= 2)])
    weights = list(copy.deepcopy(model).cpu().double().parameters())
    groups = [
        {"params": [w], "lr": 0.05 if number < 2 else 0.1, "weight_decay": decay * (w.ndim > 1)}
        for number, w in enumerate(weights)
    ]
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}[name]
    reference = kind(groups, **({"momentum": 0.9} if name == "sgd" else {"eps": 1e-8}))
    for index in range(5):
        grads = random_grads(model)
        step(index, grads)
        for number, (w, grad) in enumerate(zip(weights, grads, strict=True)):
            w.grad = None if number < 2 and index < 2 else grad
        for together in [[w] for w in weights] if settings.clip_each_tensor else [weights]:
            nn.utils.clip_grad_norm_(together, settings.clip_norm or math.inf)
        reference.step()
    assert_same_weights(model, weights)


def muons_direction(update):
    """The Newton-Schulz polynomial applied to the singular values themselves."""
    u, s, vt = torch.linalg.svd(update.flatten(1), full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return 0.2 * max(len(u), vt.shape[1]) ** 0.5 * ((u * s) @ vt).view_as(update)


@pytest.mark.parametrize("round_elements", [2**24, 100])
def test_muon_follows_its_formula_with_clipping_and_rules(build, round_elements, monkeypatch):
    monkeypatch.setattr("untaught.core.optim.orthogonaliser.ROUND_ELEMENTS", round_elements)
    sizes = [(5, 6), (6, 20), (20, 6), (6, 20)]
    layers = [*(nn.Linear(*size, bias=False) for size in sizes), nn.Conv2d(4, 7, 3)]

    def rules(model):
        return [Rule(model[1], lr_scale=0.5, active=lambda now: now.index >= 2), Rule(model[2], momentum=False)]

    model, step = build(Optimizer(name="muon", **BASE, schedule="constant", clip_norm=3), rules, layers)
    weights = first, *matrices, bias = list(copy.deepcopy(model).cpu().double().parameters())
    adamw = torch.optim.AdamW([{"params": [first], "weight_decay": 0.05}, {"params": [bias]}], 0.1, weight_decay=0)
    means = [torch.zeros_like(w) for w in matrices]
    for index in range(4):
        step(index, grads := [(1 + index) * grad for grad in random_grads(model)])
        for w, grad in zip(weights, grads, strict=True):
            w.grad = None if w is matrices[0] and index < 2 else grad
        nn.utils.clip_grad_norm_(weights, 3)
        adamw.step()
        for w, mean, lr, beta in zip(matrices, means, [0.05, 0.1, 0.1, 0.1], [0.9, 0, 0.9, 0.9], strict=True):
            if w.grad is not None:
                mean.mul_(beta).add_(w.grad)
                w.data -= lr * (muons_direction(w.grad + beta * mean) + 0.05 * w.data)
    assert_same_weights(model, weights)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_muon_is_pytorchs_up_to_its_bf16(build, precision):
    layers = [nn.Linear(4, 4, bias=False), nn.Linear(16, 48, bias=False), nn.Linear(48, 16, bias=False)]
    model, step = build(Optimizer(name="muon", **BASE, schedule="constant"), layers=layers, precision=precision)
    before, weights = (list(copy.deepcopy(model[1:]).cpu().parameters()) for _ in range(2))
    reference = torch.optim.Muon(weights, 0.1, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for index in range(3):
        step(index, grads := [1e-7 * grad.float() for grad in random_grads(model)])  # too small for fp16
        for w, grad in zip(weights, grads[1:], strict=True):
            w.grad = grad
        reference.step()
    for ours, theirs, start in zip(model[1:].parameters(), weights, before, strict=True):
        assert (ours.cpu() - theirs).norm() < 0.04 * (theirs - start).norm()


@pytest.mark.parametrize("name", get_args(OptimizerName))
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_non_finite_gradient_changes_nothing(build, name, bad):
    model, step = build(Optimizer(name=name, **BASE, clip_norm=1))
    optimizer = step(0, random_grads(model))
    state = [optimizer.flat, optimizer.steps, *optimizer.moments.values()]
    before, grads = [x.clone() for x in state], random_grads(model)
    grads[2][5] = bad
    assert not step(1, grads).finite
    assert all(map(torch.equal, state, before))


def test_triton_sums_a_shard_that_cuts_tensors_and_misses_some(device):
    pieces = [Piece(3, 0, 100, 9000), Piece(1, 9000, 0, 1), Piece(4, 9010, 0, 4096), Piece(5, 13106, 0, 0)]
    x, weights = torch.randn(2, 13200, device=device)
    ours = triton_kernels(pieces, 7, device).products(x, weights)
    torch.testing.assert_close(ours, TorchKernels(pieces, 7).products(x, weights), rtol=1e-5, atol=1e-3)


def test_the_rate_warms_up_scales_with_the_batch_and_ends_on_a_cosine():
    settings = Optimizer(name="lars", lr=0.3, final_lr=0.2, weight_decay=0.04, final_weight_decay=0.4)

    def at(index, total=1000):
        return Clock(index, total, batch_size=1024, epoch_size=10240, recipe_epochs=100)

    assert [settings.lr_at(at(n)) for n in (0, 49, 99, 550, 1000)] == pytest.approx([0.012, 0.6, 1.2, 0.7, 0.2])
    assert [settings.weight_decay_at(at(n)) for n in (0, 500, 1000)] == pytest.approx([0.04, 0.22, 0.4])
    assert [at(0, total).steps(10) for total in (50, 1000, 9000)] == [5, 100, 100]
    assert [settings.model_copy(update={"lr_scaling": s}).peak_lr(1024) for s in ("sqrt", "none")] == [0.6, 0.3]


def test_a_linear_rate_falls_evenly_from_the_peak_to_the_final_rate():
    settings = Optimizer(name="sgd", lr=1, final_lr=0.2, warmup_epochs=2, schedule="linear")
    rates = [settings.lr_at(Clock(index, 6, 256, 256, recipe_epochs=6)) for index in range(7)]
    assert rates == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4, 0.2])


def test_a_held_rate_stays_at_the_peak_before_it_falls():
    settings = Optimizer(name="sgd", lr=1, warmup_epochs=2, schedule="linear", hold=0.5)
    rates = [settings.lr_at(Clock(index, 10, 256, 256, recipe_epochs=10)) for index in range(11)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0])


def test_vectors_have_a_rate_of_their_own():
    layer = nn.Linear(2, 2)
    settings = Optimizer(name="sgd", lr=1, warmup_epochs=0, schedule="constant", vector_lr_scale=4)
    lr, *_ = SegmentTable(layer, settings, [Rule(layer, lr_scale=0.5)]).rates(Clock(0, 6, 256, 256, recipe_epochs=6))
    assert lr.tolist() == [0.5, 2]


def test_rules_combine():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    rules = [
        Rule(model, lr_scale=2),
        Rule(model[1], 3, weight_decay_scale=0),
        Rule(model[2].weight, constant_lr=True, clip_alone=True),
    ]
    table = SegmentTable(model, Optimizer(name="sgd", **BASE), rules)
    torch.testing.assert_close(
        table.rates(clock(3)), torch.tensor([[0.1, 0.3, 0.2], [0.05, 0, 0.05], [1, 1, 1], [0.9] * 3])
    )
    assert table.clip_groups[0] == table.clip_groups[1] != table.clip_groups[2]


def test_each_optimizer_lists_exactly_the_settings_that_change_its_result():
    changes = {
        "momentum": 0.5,
        "nesterov": True,
        "lr_in_momentum": True,
        "trust": 0.5,
        "larc": True,
        "betas": (0.5, 0.5),
        "eps": 0.1,
        "newton_schulz_steps": 2,
    }

    def trained(**settings):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
        optimizer = FlatOptimizer(SegmentTable(model, Optimizer(**BASE, **settings)))
        sharding = Replicated(model, optimizer, World())
        for index in range(3):
            sharding.begin()
            optimizer.flat.grad.normal_()
            optimizer.prepare(clock(index))
            sharding.step()
        return optimizer.flat

    for name, algorithm in ALGORITHMS.items():
        usual = trained(name=name)
        effective = {key for key, value in changes.items() if not trained(name=name, **{key: value}).equal(usual)}
        assert effective == set(algorithm.own_settings), name
