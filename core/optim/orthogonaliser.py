"""Orthogonalises Muon's updates in a flat buffer, each on one worker only.

Every matrix has an owner, which collects its pieces, orthogonalises it and sends the result to all that hold a piece.
The matrices go in rounds, so that the memory for this does not grow with the model.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from untaught.core.base.world import World
from untaught.core.optim.matrices import Shape, multiplications, orthogonalise
from untaught.core.optim.segments import Piece

ROUND_ELEMENTS = 2**24  # about how many a worker owns in one round
_COMPUTE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def exchanged_dtype(precision: str) -> torch.dtype:
    """The number format in which updates travel. In fp16 they would underflow before they are normalised."""
    return torch.bfloat16 if precision == "bf16" else torch.float32


class Orthogonaliser:
    """Computes in the run's precision, and on the workers' device even if the optimizer is offloaded."""

    def __init__(self, pieces: Sequence[Piece], world: World, sharded: bool, precision: str) -> None:
        """This worker's buffer holds `pieces`. Unless it is `sharded`, every other worker's holds the same."""
        self._pieces = {piece.segment: piece for piece in pieces}
        self._world = world
        self._sharded = sharded and world.size > 1
        self._precision = precision
        self._shapes: Mapping[int, Shape] = {}
        self._rounds: list[_Round] = []

    def __call__(self, updates: Tensor, shapes: Mapping[int, Shape], steps: int) -> None:
        """Overwrites the segments that `shapes` lists. It is a collective, and `shapes` is the same on all workers."""
        if shapes != self._shapes:
            self._shapes = shapes
            kind = _ShardedRound if self._sharded else _Round
            self._rounds = [
                kind(owned, shapes, self._pieces, self._world, self._precision)
                for owned in share_out(shapes, self._world.size)
            ]
        for one_round in self._rounds:
            one_round.run(updates, steps)


def share_out(shapes: Mapping[int, Shape], workers: int) -> Iterator[list[list[int]]]:
    """For each round, the segments that each worker owns. Those of one shape are next to each other."""
    costliest_first = sorted(shapes, key=lambda segment: (multiplications(shapes[segment]), shapes[segment]))[::-1]
    while costliest_first:
        owned: list[list[int]] = [[] for _ in range(workers)]
        work = [0] * workers
        elements = [0] * workers
        while costliest_first:
            idlest = work.index(min(work))
            if elements[idlest] >= ROUND_ELEMENTS:
                break
            segment = costliest_first.pop(0)
            rows, columns = shapes[segment]
            owned[idlest].append(segment)
            work[idlest] += multiplications(shapes[segment])
            elements[idlest] += rows * columns
        yield owned


class _Round:
    """One round where every worker holds every update whole, so that only the results travel."""

    def __init__(
        self,
        owned: Sequence[Sequence[int]],
        shapes: Mapping[int, Shape],
        pieces: Mapping[int, Piece],
        world: World,
        precision: str,
    ) -> None:
        self._world = world
        self._compute_dtype = _COMPUTE_DTYPES[precision]
        self._dtype = exchanged_dtype(precision)
        self._own_shapes = [shapes[segment] for segment in owned[world.rank]]
        # What this worker holds of each owner's matrices, which may be nothing.
        self._held = [[pieces.get(segment, Piece(segment, 0, 0, 0)) for segment in segments] for segments in owned]
        self._held_elements = [sum(piece.length for piece in held) for held in self._held]
        self._agree()

    def _agree(self) -> None:
        """Learns whatever this worker must know of the others."""

    def run(self, updates: Tensor, steps: int) -> None:
        """Overwrites this round's segments of the flat `updates`."""
        targets = [piece.of(updates) for held in self._held for piece in held]
        own_results = self._orthogonalise(self._collect(updates), steps)
        results = self._distribute(own_results).to(updates.device)
        torch._foreach_copy_(targets, results.split([len(target) for target in targets]))

    def _collect(self, updates: Tensor) -> Tensor:
        """This worker's own matrices, end to end."""
        return self._join([piece.of(updates) for piece in self._held[self._world.rank]])

    def _orthogonalise(self, own: Tensor, steps: int) -> Tensor:
        """Works in place, on the matrices of each shape as one batch."""
        start = 0
        for (rows, columns), alike in groupby(self._own_shapes):
            end = start + len(list(alike)) * rows * columns
            batch = own[start:end].view(-1, rows, columns)
            batch.copy_(orthogonalise(batch, steps, self._compute_dtype))
            start = end
        return own

    def _distribute(self, own: Tensor) -> Tensor:
        """From this worker's own results to what it holds of everyone's."""
        workers = self._world.size
        copies = own.expand(workers, -1).flatten()
        return self._world.exchange(copies, [len(own)] * workers, self._held_elements)

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        if not parts:  # There may be more workers than matrices.
            return torch.empty(0, dtype=self._dtype, device=self._world.device)
        return torch.cat(list(parts)).to(self._world.device, self._dtype)


class _ShardedRound(_Round):
    """One round under ZeRO. At every stage, a tensor's pieces lie on the workers in the order of their ranks."""

    def _agree(self) -> None:
        workers = self._world.size
        held_lengths = torch.tensor([piece.length for held in self._held for piece in held])
        counts = [len(held) for held in self._held]
        lengths = self._world.exchange(held_lengths, counts, [len(self._own_shapes)] * workers)
        self._lengths = lengths.view(workers, len(self._own_shapes))  # of each worker's piece of each own matrix
        self._own_elements = self._lengths.sum(1).tolist()

    def _collect(self, updates: Tensor) -> Tensor:
        outgoing = self._join([piece.of(updates) for held in self._held for piece in held])
        by_worker = self._world.exchange(outgoing, self._held_elements, self._own_elements)
        return self._transposed(by_worker, self._lengths)

    def _distribute(self, own: Tensor) -> Tensor:
        by_worker = self._transposed(own, self._lengths.T)
        return self._world.exchange(by_worker, self._own_elements, self._held_elements)

    def _transposed(self, flat: Tensor, lengths: Tensor) -> Tensor:
        """`flat` has a table of pieces of these `lengths` row by row, and the result has it column by column."""
        rows, columns = lengths.shape
        parts = flat.split(lengths.flatten().tolist())
        return self._join([parts[row * columns + column] for column in range(columns) for row in range(rows)])
