import threading
from contextlib import closing

import torch
from support import custom, trainer, wait_until

from untaught.core import View
from untaught.data_pipeline.loader import Loader
from untaught.data_pipeline.normalisation import Normalisation
from untaught.data_pipeline.resident import ResidentImages
from untaught.data_pipeline.sources import open_index
from untaught.data_pipeline.views import resolve_views


def test_loading_goes_on_while_the_consumer_is_busy_and_ends_with_it(images, executor):
    index, threads = open_index(images), set(threading.enumerate())
    resident = ResidentImages(len(index), 16)
    loader = Loader(index, resolve_views([View()], 16), Normalisation(), executor, torch.device("cpu"), 2, resident)
    with closing(loader.load_in_order(torch.arange(100), 10)) as batches:
        first = next(batches)
        wait_until(lambda: resident.sizes[10:30].all(), seconds=10)
    assert not resident.sizes[60:].any()
    assert first.index.tolist() == list(range(10)) and first.labels.equal(index.labels[:10])
    assert set(threading.enumerate()) <= threads


def test_an_example_of_two_items_has_both_each_with_its_own_crop(images, tmp_path):
    loop = trainer(images, tmp_path, custom("Pairs"))
    with closing(loop.batches()) as steps:
        (batch,) = next(steps)
    assert loop.clock.epoch_size == 50 and batch.index.equal(loop.method.order(0)[:16])
    assert batch.views[0].shape == (16, 2, 3, 16, 16) and batch.boxes.shape == (16, 2, 1, 4)
    assert not batch.boxes[:, 0].equal(batch.boxes[:, 1])
    assert loop.engine.train_step([batch], loop.clock)["grad_norm"] > 0
