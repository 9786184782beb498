"""The interface of a sharding, and its simplest case: one process that holds every weight.

`data_parallel.py` and `zero.py` override it for several workers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from untaught.core.base.world import World
from untaught.core.optim.flat import FlatOptimizer
from untaught.core.optim.segments import Piece

Result = TypeVar("Result")
_ALIGNMENT = 64  # elements; cuBLAS and cuDNN keep their fastest kernels for aligned weights


class Replicated:
    """Every worker holds every weight, as a view of one flat buffer.

    In each step the engine calls `begin`, then `call` and `backward` for each pass, and then `step`.
    """

    splits_optimizer = False  # whether each worker holds only a share of the optimizer's state

    def __init__(
        self, model: nn.Module, optimizer: FlatOptimizer, world: World, offload: bool = False, precision: str = "fp32"
    ) -> None:
        """Moves the model to the device, and binds the optimizer to the weights that this worker updates."""
        self.model = model
        self.optimizer = optimizer
        self.world = world
        self.offload = offload
        self.precision = precision
        self._runner: Any = model  # what `call` calls: the model, or DeepSpeed's engine around it
        self._bind()

    def _bind(self) -> None:
        self.model.to(self.world.device)
        parameters = self.optimizer.table.parameters
        pieces, length = _aligned_pieces(parameters)
        flat = parameters[0].new_zeros(length)
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.data = piece.of(flat).view_as(parameter).copy_(parameter.data)
        flat.grad = torch.zeros_like(flat)
        self._gradients = [piece.of(flat.grad).view_as(parameters[piece.segment]) for piece in pieces]
        self._bind_optimizer(flat, pieces)

    def _bind_optimizer(self, flat: Tensor, pieces: Sequence[Piece]) -> None:
        self.optimizer.bind(flat, pieces, self.world, self.splits_optimizer, self.precision)

    def begin(self) -> None:
        """Clears the gradients, and points each parameter's `grad` into the flat gradient."""
        assert self.optimizer.flat.grad is not None
        self.optimizer.flat.grad.zero_()
        for parameter, gradient in zip(self.optimizer.table.parameters, self._gradients, strict=True):
            parameter.grad = gradient

    def call(self, work: Callable[[], Result]) -> Result:
        """Runs `work` inside the model's `forward`, where its parameters are at hand."""
        return self._runner(work)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Adds to the gradients. `last` says that no other backward pass follows in this step."""
        loss.backward()

    def step(self) -> None:
        """Averages the gradients over workers, and updates the weights."""
        self.optimizer.step()

    def local(self, tensor: Tensor) -> Tensor:
        """The part of a parameter that this worker holds."""
        return tensor

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape of the whole tensor, even where this worker holds a part."""
        return tuple(tensor.shape)

    def own_share(self, tensor: Tensor) -> tuple[int, Tensor] | None:
        """The offset and elements of a frozen parameter or a buffer that this worker saves, if any."""
        if self.world.rank != 0:
            return None
        return 0, tensor.detach().flatten()

    @contextmanager
    def editing(self, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
        """Within it, these parameters are whole. An edit lasts if every worker makes the same one."""
        yield


def _aligned_pieces(parameters: Sequence[nn.Parameter]) -> tuple[list[Piece], int]:
    """Lays whole parameters end to end, each at an aligned position. Also returns the length that they take."""
    pieces = []
    position = 0
    for segment, parameter in enumerate(parameters):
        pieces.append(Piece(segment, at=position, offset=0, length=parameter.numel()))
        position += math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT
    return pieces, position
