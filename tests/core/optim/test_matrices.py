"""Which tensors Muon orthogonalises, and how the workers divide them."""

import pytest
from timm.models import VisionTransformer
from torch import nn

from untaught.core import Optimizer
from untaught.core.optim.matrices import multiplications
from untaught.core.optim.orthogonaliser import ROUND_ELEMENTS, share_out
from untaught.core.optim.segments import SegmentTable
from untaught.core.parts.heads import Prototypes


def test_only_hidden_layers_are_matrices():
    model = nn.ModuleDict(
        {
            "vit": VisionTransformer(8, 4, in_chans=13, num_classes=0, embed_dim=8, depth=1, num_heads=1),
            "second_stem": nn.Conv2d(3, 8, 3),
            "depthwise": nn.Conv2d(8, 8, 3, groups=8),
            "convolution": nn.Conv2d(8, 6, 3),
            "frozen": nn.Linear(8, 8).requires_grad_(False),
            "score": nn.Linear(8, 1),
            "embedding": nn.Embedding(8, 8),
            "prototypes": Prototypes(8, 8),
        }
    )
    table = SegmentTable(model, Optimizer(name="muon", lr=1))
    assert {table.names[segment]: shape for segment, shape in table.matrices.items()} == {
        "vit.blocks.0.attn.qkv.weight": (24, 8),
        "vit.blocks.0.attn.proj.weight": (8, 8),
        "vit.blocks.0.mlp.fc1.weight": (32, 8),
        "vit.blocks.0.mlp.fc2.weight": (8, 32),
        "convolution.weight": (6, 72),
    }


@pytest.mark.parametrize("workers", [1, 3, 8])
def test_each_matrix_of_a_large_vit_has_one_owner_and_the_workers_finish_together(workers):
    shapes = dict(enumerate([(3072, 1024), (1024, 1024), (4096, 1024), (1024, 4096)] * 24))
    rounds = list(share_out(shapes, workers))
    shares = [share for owned in rounds for share in owned]
    assert sorted(segment for share in shares for segment in share) == list(shapes)
    assert all(sum(shapes[n][0] * shapes[n][1] for n in share) < ROUND_ELEMENTS + 4096 * 1024 for share in shares)
    waited_for = sum(max(sum(multiplications(shapes[n]) for n in share) for share in owned) for owned in rounds)
    assert waited_for < 1.2 * sum(map(multiplications, shapes.values())) / workers
