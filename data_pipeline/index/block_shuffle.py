"""Blocks of neighbouring images that are fetched together, and a shuffle that needs only a few blocks at a time.

Shapes: N items, K blocks.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from untaught.data_pipeline.base.randomness import derive, permutation, uniform
from untaught.data_pipeline.index.index import ROW_BITS, Index

# The order follows from these and the data alone, so they are part of a run's format.
_WINDOW_SHARE = 0.05  # Of the data's bytes.
_MOST_WINDOW_BYTES = 2**32
_WINDOW_BLOCKS = (16, 1024)  # The fewest and the most.
_PREFERRED_WINDOW_BLOCKS = 256
_BLOCK_BYTES = (2**18, 2**22)  # The fewest and the most.
_IMAGES_PER_BLOCK = 16  # What makes a request worth its cost. Loose files beside shards are grouped by as many.
_WINDOW_BLOCKS_FOR_SHARES = 64  # The fewest, since a worker sees only its own part of the window.
_BLOCKS_PER_SHARE = 4  # in the window
_FEWEST_SHARES = 8


@dataclass(frozen=True)
class Blocks:
    """A partition of an index into consecutive blocks: ranges of tar shards, Parquet row groups, or pieces."""

    starts: Tensor  # [K + 1] The index position at which each block starts, and the end.
    window: int  # The number of blocks that are in use at a time.
    shares: int = 1  # A power of two: the parts of the data that each feed their own slots of a batch.
    batch_size: int | None = None  # None for an order without shares.

    @staticmethod
    def of(index: Index) -> "Blocks":
        """Cuts the index into blocks, and sizes the window."""
        positions = torch.arange(len(index))
        containers, offsets, lengths = index.places_of(positions).unbind(1)  # [N] each
        total_bytes = max(int(lengths.sum()), 1)
        window_bytes = min(_WINDOW_SHARE * total_bytes, _MOST_WINDOW_BYTES)

        # How far the offsets within one block reach, or 0 where the container has no offsets.
        span_of_kind = {"tar": _block_bytes(total_bytes, len(index), window_bytes), "parquet": 2**ROW_BITS}
        spans = torch.tensor([span_of_kind.get(container.kind, 0) for container in index.containers])[containers]
        block_in_container = torch.where(spans > 0, offsets // spans.clamp(min=1), positions // _IMAGES_PER_BLOCK)
        holds_pieces = (spans == 0) & (lengths > 0)  # Their offsets are their blocks' numbers.
        block_in_container = torch.where(holds_pieces, -offsets, block_in_container)
        is_boundary = (containers.diff() != 0) | (block_in_container.diff() != 0)  # [N - 1]
        boundaries = is_boundary.nonzero()[:, 0] + 1  # [K - 1]

        count = len(boundaries) + 1
        window = _clamp(round(count * window_bytes / total_bytes), _WINDOW_BLOCKS)
        starts = torch.cat([torch.tensor([0]), boundaries, torch.tensor([len(index)])])
        return Blocks(starts, min(window, count))

    def in_shares(self, index: Index, batch_size: int) -> "Blocks":
        """The same blocks, for an order in which each machine reads its own part of them."""
        count = len(self.starts) - 1
        block_bytes = int(index.places_of(torch.arange(len(index)))[:, 2].sum()) // count + 1
        window = max(self.window, min(_WINDOW_BLOCKS_FOR_SHARES, _MOST_WINDOW_BYTES // block_bytes, count))
        most_shares = min(max(window // _BLOCKS_PER_SHARE, min(window, _FEWEST_SHARES)), batch_size)
        shares = 2 ** (most_shares.bit_length() - 1)
        return replace(self, window=window - window % shares, shares=shares, batch_size=batch_size)

    def containing(self, positions: Tensor) -> Tensor:
        """The number of the block that holds each index position."""
        return torch.searchsorted(self.starts, positions.contiguous(), right=True) - 1

    def shuffled(self, seed: int, epoch: int) -> Tensor:
        """Every index position once. Blocks enter a sliding window in turn, and their items leave at random times.

        The data is cut into as many consecutive strata as the window has blocks, and the window always holds one
        block of each stratum. So shards that are sorted by class still give mixed batches.
        """
        entry, duration = self._times_in_window(seed, epoch)  # [K] each
        positions = torch.arange(int(self.starts[-1]))
        blocks = self.containing(positions)  # [N]
        times = entry[blocks] + duration[blocks] * uniform(derive(seed, "rows", epoch, positions))
        order = (times % 1).argsort(stable=True)
        return self._dealt_to_slots(order, blocks, epoch) if self.batch_size else order

    def _dealt_to_slots(self, order: Tensor, blocks: Tensor, epoch: int) -> Tensor:
        """Moves the items a little, so that each run of a batch's slots always takes the same share of the data.

        Workers take consecutive slots. So on any layout a machine needs only the shares of its own slots, as with
        the canonical nodes of MosaicML's Streaming.
        """
        assert self.batch_size
        items = len(order)
        slots = (epoch * items + torch.arange(items)) % self.batch_size  # The epochs are laid end to end.
        share_of_place = slots * self.shares // self.batch_size  # [N]

        # The strata are dealt in bit-reversed order, so that neighbouring shares together span the data evenly too.
        strata = blocks * self.window // (len(self.starts) - 1)  # [N]
        bits = self.shares.bit_length() - 1
        reversed_numbers = torch.tensor([int(f"{number:0{bits}b}"[::-1], 2) for number in range(self.shares)])
        by_share = reversed_numbers[strata % self.shares].argsort(stable=True)
        # Each share must have exactly as many items as places, so a few items go to the next share.
        sorted_shares, places_by_share = share_of_place.sort(stable=True)
        share_of_item = torch.empty_like(order)
        share_of_item[by_share] = sorted_shares

        dealt = torch.empty_like(order)
        dealt[places_by_share] = order[share_of_item[order].argsort(stable=True)]
        return dealt

    def _times_in_window(self, seed: int, epoch: int) -> tuple[Tensor, Tensor]:
        """When each block enters the window and how long it stays, where the epoch lasts from 0 to 1."""
        count = len(self.starts) - 1
        blocks = permutation(count, seed, "blocks", epoch)
        strata, by_stratum = (blocks * self.window // count).sort(stable=True)
        blocks = blocks[by_stratum]  # Grouped by stratum, and in random order within each.
        stratum_sizes = strata.bincount()[strata].double()
        turns = torch.arange(count) - torch.searchsorted(strata, strata)
        # Each stratum has a phase of its own, so that the window does not change all its blocks at once.
        phases = uniform(derive(seed, "phase", epoch), self.window).double()[strata]
        entry = torch.zeros(count, dtype=torch.float64)
        duration = torch.zeros(count, dtype=torch.float64)
        entry[blocks] = (turns + phases) / stratum_sizes
        duration[blocks] = 1 / stratum_sizes
        return entry, duration


def _block_bytes(total_bytes: int, images: int, window_bytes: float) -> int:
    """Many blocks in the window mix well, but a request for only a few images costs more than they do."""
    worth_a_request = _IMAGES_PER_BLOCK * total_bytes / images
    largest_that_mixes = window_bytes / _WINDOW_BLOCKS[0]
    preferred = window_bytes / _PREFERRED_WINDOW_BLOCKS
    return _clamp(int(max(preferred, min(worth_a_request, largest_that_mixes))), _BLOCK_BYTES)


def _clamp(value: int, limits: tuple[int, int]) -> int:
    least, most = limits
    return min(max(value, least), most)
