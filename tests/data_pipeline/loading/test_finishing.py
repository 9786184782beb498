"""Small views that are alike are finished together."""

import torch

from untaught.core import STRONG
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.loading.loader import Loader
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.views.view import resolve_views


def test_each_view_is_what_it_would_be_alone(images, device):
    def load(views):
        loader = Loader(open_index(str(images)), views, Normalisation(), "torch", device, threads=1)
        (batch,) = loader.load_in_order(torch.arange(6), 6)
        return batch.views

    tiles = STRONG.but(grid=2, each_patch=True, noise=0.1)
    views = resolve_views([STRONG, STRONG, STRONG.but(solarise=1), tiles, tiles], 16)
    torch.testing.assert_close(load(views), [load([view])[0] for view in views])
