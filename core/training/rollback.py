"""Undoes training, on any layout, so that a trial needs no model of its own."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from untaught.core.engine.engine import Engine


@contextmanager
def rolled_back(engine: Engine) -> Iterator[None]:
    """After the block, the weights, the buffers and the optimizer's state are as before. It is a collective."""
    optimizer = engine.optimizer
    with_moments = bool(optimizer.steps.any())  # Before the first step they are zeros, which need no copy.
    saved = [tensor.to("cpu", copy=True) for tensor in _state(engine, with_moments)]
    loss_scale = copy.deepcopy(engine.loss_scale)
    yield
    with torch.no_grad(), engine.sharding.editing([]):  # ZeRO-3 drops the weights that it has fetched ahead.
        optimizer.forget(torch.ones(len(optimizer.table), dtype=torch.bool))
        for tensor, values in zip(_state(engine, with_moments), saved, strict=True):
            tensor.copy_(values)
    engine.loss_scale = loss_scale


def _state(engine: Engine, with_moments: bool) -> list[Tensor]:
    """This worker's part of every tensor that a step or a refresh may change."""
    optimizer = engine.optimizer
    tensors = [engine.sharding.local(parameter) for parameter in engine.method.parameters()]
    tensors += engine.method.buffers()
    if engine.sharding.splits_optimizer:  # Otherwise the parameters are views of the flat buffer.
        tensors.append(optimizer.flat)
    if with_moments:
        tensors += [optimizer.steps, *optimizer.moments.values()]
    return [tensor.detach() for tensor in tensors]
