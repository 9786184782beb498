"""What an order costs several machines, and how well it mixes shards that are sorted by class."""

import numpy as np
import pyarrow as pa
import torch

from untaught.data_pipeline.index.builder import IndexBuilder
from untaught.data_pipeline.index.index import Container


def sorted_shards(images, size, shards=10, seed=0):
    """An index of remote shards with one class each. The images' sizes vary around `size` bytes."""
    rng, builder, each = np.random.default_rng(seed), IndexBuilder(), images // shards
    for shard in range(shards):
        builder.begin(Container("tar", f"s3://bucket/{shard}.tar"))
        lengths = (size * rng.uniform(0.5, 1.5, each)).astype(np.int64)
        spans = np.stack([lengths.cumsum() - lengths, lengths], 1)
        builder.add(pa.array(["x"] * each), pa.array([f"class {shard}"] * each), spans)
    return builder.finish()


def batches_of(blocks, batch_size, epochs):
    order = torch.cat([blocks.shuffled(0, epoch) for epoch in range(epochs)])
    return order[: len(order) // batch_size * batch_size].view(-1, batch_size)


def largest_share(blocks, batches, machines, micro_steps=1):
    """Of the images, the share that lies in the blocks of the machine that needs most."""
    by_machine = batches.view(len(batches), micro_steps, machines, -1).unbind(2)
    sizes = blocks.starts.diff()
    return max(sizes[blocks.containing(items.flatten()).unique()].sum() / sizes.sum() for items in by_machine).item()


def class_imbalance(index, batches):
    """The mean total variation distance between a batch's classes and the data's."""
    shares = torch.nn.functional.one_hot(index.labels[batches]).float().mean(1)
    return (shares - index.labels.bincount() / len(index)).abs().sum(1).mean().item() / 2
