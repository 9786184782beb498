"""The order in which each machine reads its own blocks."""

import hashlib

import pytest
import torch
from measuring.machine_shares import batches_of, class_imbalance, largest_share, sorted_shards

from untaught.data_pipeline.index.block_shuffle import Blocks

INDEX = sorted_shards(20_010, 30_000)
BLOCKS = Blocks.of(INDEX)


@pytest.mark.parametrize(("batch_size", "machines", "micro_steps"), [(256, 4, 1), (256, 4, 4), (64, 8, 2), (96, 3, 1)])
def test_a_machine_needs_little_more_than_its_part_in_any_number_of_epochs(batch_size, machines, micro_steps):
    shares = BLOCKS.in_shares(INDEX, batch_size)
    assert largest_share(shares, batches_of(shares, batch_size, 3), machines, micro_steps) < 1.3 / machines
    assert largest_share(BLOCKS, batches_of(BLOCKS, batch_size, 1), machines, micro_steps) > 0.8


def test_batches_are_mixed_as_well_as_without_shares():
    before, now = (class_imbalance(INDEX, batches_of(each, 256, 2)) for each in (BLOCKS, BLOCKS.in_shares(INDEX, 256)))
    assert now < 1.05 * before


@pytest.mark.parametrize(("images", "size", "batch_size"), [(10, 100, 3), (370, 9000, 7), (1000, 10**6, 1000)])
def test_an_epoch_has_every_image_once(images, size, batch_size):
    index = sorted_shards(images, size)
    orders = [Blocks.of(index).in_shares(index, batch_size).shuffled(1, epoch) for epoch in range(3)]
    assert all(order.sort().values.equal(torch.arange(images)) for order in orders)
    assert not orders[0].equal(orders[1])


def test_the_orders_that_saved_runs_rely_on_never_change():
    orders = [blocks.shuffled(3, 1) for blocks in (BLOCKS, BLOCKS.in_shares(INDEX, 256))]
    assert [hashlib.sha256(order.numpy()).hexdigest()[:12] for order in orders] == ["b101c46ac874", "e3de8c1d6108"]
