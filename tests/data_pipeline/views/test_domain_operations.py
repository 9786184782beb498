"""Quarter turns, stain jitter and gamma, against NumPy in float64."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from torchvision_reference import PLAIN

from untaught.data_pipeline.base.accelerated import accelerated
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.loading.in_memory import InMemoryImages
from untaught.data_pipeline.loading.loader import Loader
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.views.domains import suited_to
from untaught.data_pipeline.views.operations import apply_operations
from untaught.data_pipeline.views.parameters import draw_parameters
from untaught.data_pipeline.views.view import View

ALL = PLAIN.but(name="all", size=12, quarter_turns=True, stain=0.5, gamma=0.5, flip=0.5)


def draw(view, count, *keys):
    return draw_parameters(view, torch.full((count, 2), 16), derive(derive(0, torch.arange(count)), *keys))


def restained(image, factors, shifts):
    """Colour deconvolution of [height, width, 3], one step at a time."""
    haematoxylin, eosin = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
    stains = np.stack([v / np.linalg.norm(v) for v in (haematoxylin, eosin, np.cross(haematoxylin, eosin))], 1)
    density = -np.log(np.maximum(image, 1 / 255))
    amounts = np.linalg.solve(stains, density[..., None])[..., 0]
    return np.minimum(np.exp(-(amounts * factors + shifts) @ stains.T), 1)


def reference(images, drawn):
    results = []
    for n, image in enumerate(images.double().permute(0, 2, 3, 1).numpy()):
        image = np.rot90(image, int(drawn.quarter_turns[n]))
        if drawn.view.stain:
            image = restained(image, drawn.stain_factors[n].numpy(), drawn.stain_shifts[n].numpy())
        image = image ** float(drawn.gamma[n])
        results.append(np.fliplr(image) if drawn.flip[n] else image)
    return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("channels", "size", "fused"), [(3, 12, False), (3, 12, True), (3, 150, False), (1, 12, False), (5, 12, False)]
)
def test_the_operations_are_the_formulas(channels, size, fused, device):
    if fused:
        pytest.importorskip("triton")
        accelerated.allow(device, ["views"])
    drawn = draw(ALL.but(size=size, stain=0.5 if channels == 3 else 0), 8)
    assert len(drawn.quarter_turns.unique()) > 2
    crops = torch.randint(256, (8, size, size, channels)).float().permute(0, 3, 1, 2)
    given = crops.to(device, copy=True)
    assert (apply_operations(given, drawn).cpu() - reference(crops / 255, drawn)).abs().max() < 1e-4
    assert given.cpu().equal(crops)  # A GPU finishes the same crops twice.


@pytest.mark.parametrize("in_memory", [False, True])
def test_every_route_of_the_loader_applies_them(images, executor, device, in_memory):
    index = open_index(images).select(torch.arange(8))

    def load(view):
        resident = InMemoryImages(8, 16) if in_memory else None
        loader = Loader(index, [view], Normalisation(), executor, device, 1, resident)
        with closing(loader.load_in_order(torch.arange(8), 8)) as batches:
            return next(batches).views[0].cpu()

    expected = reference(load(PLAIN.but(name="all", size=12)), draw(ALL, 8, "item", 0, "all", 0))
    assert (load(ALL) - expected).abs().max() < 1e-4


def test_all_eight_orientations_are_equally_likely():
    view = suited_to("overhead", View(size=2, flip=0.1))
    crops = torch.arange(1.0, 5).view(1, 1, 2, 2).expand(8000, -1, -1, -1)
    results = (255 * apply_operations(crops, draw(view, 8000))).round().flatten(1).tolist()
    counts = Counter(map(tuple, results))
    assert all(sorted(corners) == [1, 2, 3, 4] for corners in counts)
    assert len(counts) == 8 and all(900 < count < 1100 for count in counts.values())


def test_the_amounts_fill_their_ranges():
    drawn = draw(ALL, 2000)
    ranges = [(drawn.stain_factors, 0.5, 1.5), (drawn.stain_shifts, -0.125, 0.125), (drawn.gamma, 1 / 1.5, 1.5)]
    for amounts, least, most in ranges:
        assert [float(end) for end in amounts.aminmax()] == pytest.approx([least, most], abs=0.005)


def test_the_patches_of_a_grid_are_turned_and_stained_together():
    whole = ALL.but(flip=0)
    crops = torch.randint(256, (8, 3, 12, 12), dtype=torch.uint8)
    patches = apply_operations(crops, draw(whole.but(grid=2, each_patch=True), 8))
    torch.testing.assert_close(patches[:, 1], apply_operations(crops, draw(whole, 8))[..., :6, 6:])


def test_stain_jitter_needs_rgb():
    with pytest.raises(UserError, match="RGB images, and this run has channels=4"):
        apply_operations(torch.zeros(2, 4, 12, 12), draw(ALL, 2))
