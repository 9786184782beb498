"""Other layouts against one process, through real DeepSpeed. `benchmarks/layouts.py` says why ReLU is smoothed.

These methods cover the ways to use the contract. `check-method` takes every other one to two workers.
"""

import pytest
from measuring.layout_errors import FAULTS, compare, describe, within_limits
from support import METHODS, TINY_VIT, settings

pytestmark = pytest.mark.slow

CACHED, DIRECT = {"workers": 2, "micro_batch": 4}, {"workers": 2, "micro_batch": 8}
RESNET = {"backbone": {"name": "resnet10t", "channels": [8, 8, 16, 16], "stem_width": 8, "drop_path_rate": 0.3}}
SWIN = {"backbone": {"name": "swin_tiny_patch4_window7_224", "embed_dim": 12, "depths": [2, 2], "num_heads": [1, 2]}}
# Of three steps, the second has no Gram term, and the third has the teacher that was copied after the second.
DINOV3 = {"method.name": "dinov3", "backbone.name": "vit_small_patch16_dinov3", "backbone.init_values": 1.0}
# It trains on cached views for five steps, and then trains on fresh ones.
ADAPT = {"init": "none", "method.strength": 0.5, "method.trunk_after": 80, "method.trunk_images": 1}
ADAPT |= {"optimizer": "sgd"}
RECOMPUTE = {"activation_checkpointing": True}
MUON = {"optimizer": "muon", "optimizer.lr": 1e-3}
LAYOUTS = [
    # Every method on one stage, and every stage twice. `make test-layouts` has all pairs.
    *((method, {**CACHED, "zero": number % 4}) for number, method in enumerate(METHODS)),
    ("simclr", {"micro_batch": 8}),
    ("dinov2", {**DIRECT, "zero": 3}),
    ("deepcluster", {**CACHED, "zero": 3}),
    *(("dinov2", {**CACHED, **DINOV3, "zero": zero}) for zero in (1, 3)),
    ("adapt", {**CACHED, **ADAPT, "backbone": TINY_VIT, "zero": 3}),
    ("adapt", {**CACHED, **ADAPT, **RESNET, "zero": 2}),
    ("simclr", {**CACHED, "zero": 2}),
    ("simclr", {"zero": 3}),
    ("simclr", {**DIRECT, "zero": 1, "norm_batch": 16}),
    ("mocov2", {**DIRECT, "zero": 0, "norm_batch": 16}),
    ("mocov2", {"workers": 4, "micro_batch": 2, "zero": 3}),
    ("simclr", {"workers": 4, "micro_batch": 2, "zero": 2}),
    *(("simclr", {**CACHED, "zero": zero, "optimizer": "lamb"}) for zero in (1, 3)),
    *(("deepcluster", {**CACHED, "zero": zero, "offload_optimizer": True}) for zero in (1, 2, 3)),
    *(("dinov2", {**CACHED, **RECOMPUTE, "zero": zero}) for zero in (1, 3)),
    *(("simclr", {**DIRECT, **MUON, "zero": zero}) for zero in (0, 1)),
    ("simclr", {**DIRECT, **MUON, "zero": 2, "offload_optimizer": True}),
    ("simclr", {"workers": 4, "micro_batch": 4, **MUON, "zero": 3}),
    ("mocov2", {**RESNET, **RECOMPUTE}),
    ("byol", {**DIRECT, **RESNET, **RECOMPUTE, "zero": 3}),
    ("simclr", {**CACHED, **SWIN, "zero": 3, "optimizer.lr": 0.3}),
]
SOUND = {f"{method}, {describe(layout)}": (method, layout) for method, layout in LAYOUTS}
FAULTY = {fault: ("simclr", {"workers": 2, "zero": 1, "fault": fault}) for fault in FAULTS}


@pytest.fixture(scope="module")
def errors(images):
    pytest.importorskip("deepspeed")
    cases = SOUND | FAULTY
    common = {"data": str(images), "smooth": True, "norm_batch": 8}
    listed = [settings(method, **{**common, **layout}) for method, layout in cases.values()]
    return dict(zip(cases, compare(listed), strict=True))


@pytest.mark.parametrize("case", SOUND)
def test_the_layout_changes_nothing(errors, case):
    assert within_limits(errors[case]), errors[case]


def test_the_comparison_catches_the_usual_mistakes(errors):
    assert errors["detached gather"]["gradient"] > 1e-2
    assert errors["per-shard LARS"]["weights"] > 1e-2
