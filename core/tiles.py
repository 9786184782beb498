"""Functions of a similarity matrix `queries @ keys.T` that never hold it whole. Queries are [n, d], keys [k, d]."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# Similarities held at once: within a CPU's cache, and enough to keep a GPU busy.
_TILE_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}
_FEWEST_TILE_ROWS = 64


def tiles(queries: Tensor, keys: Tensor, bias: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, with `bias` [k] added. The caller may overwrite each tile."""
    height = max(_TILE_ELEMENTS["cpu" if queries.is_cpu else "cuda"] // len(keys), _FEWEST_TILE_ROWS)
    for start in range(0, len(queries), len(queries) + 1 if queries.is_meta else height):
        rows = slice(start, None if queries.is_meta else start + height)
        yield rows, queries[rows] @ keys.T if bias is None else torch.addmm(bias, queries[rows], keys.T)


@torch.no_grad()
def most_similar(queries: Tensor, keys: Tensor, bias: Tensor | None = None) -> Tensor:
    """`(queries @ keys.T + bias).argmax(1)`."""
    best = queries.new_empty(len(queries), dtype=torch.long)
    for rows, logits in tiles(queries, keys, bias):
        best[rows] = logits.max(1).indices
    return best


def similarity_logsumexp(queries: Tensor, keys: Tensor, exclude: Tensor | None = None) -> Tensor:
    """`(queries @ keys.T).logsumexp(-1)`, without key `exclude[i]` for query i. Queries may be [..., d]."""
    return _LogSumExp.apply(queries.flatten(0, -2), keys, exclude).view(queries.shape[:-1])


def soft_assign(queries: Tensor, keys: Tensor, bias: Tensor, values: Tensor) -> Tensor:
    """`(queries @ keys.T + bias).softmax(-1) @ values`, with a gradient for `values` alone. Queries may be [..., d]."""
    result = _SoftAssign.apply(queries.detach().flatten(0, -2), keys.detach(), bias.detach(), values)
    return result.view(*queries.shape[:-1], values.shape[1])


def _without(logits: Tensor, exclude: Tensor | None, rows: slice) -> Tensor:
    return logits if exclude is None else logits.scatter_(1, exclude[rows, None], -torch.inf)


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, exclude: Tensor | None) -> Tensor:
        result = queries.new_empty(len(queries))
        for rows, logits in tiles(queries, keys):
            result[rows] = _without(logits, exclude, rows).logsumexp(1)
        ctx.save_for_backward(queries, keys, exclude, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        queries, keys, exclude, result = ctx.saved_tensors
        query_grad = torch.empty_like(queries)
        key_grad = torch.zeros_like(keys) if ctx.needs_input_grad[1] else None
        for rows, logits in tiles(queries, keys):
            softmax = _without(logits, exclude, rows).sub_(result[rows, None]).exp_()
            query_grad[rows] = grad[rows, None] * (softmax @ keys)
            if key_grad is not None:
                key_grad.addmm_(softmax.T, grad[rows, None] * queries[rows])
        return query_grad, key_grad, None


class _SoftAssign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, bias: Tensor, values: Tensor) -> Tensor:
        result = values.new_empty(len(queries), values.shape[1])
        for rows, logits in tiles(queries, keys, bias):
            result[rows] = logits.softmax(1) @ values
        ctx.save_for_backward(queries, keys, bias)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, Tensor]:
        queries, keys, bias = ctx.saved_tensors
        value_grad = grad.new_zeros(len(keys), grad.shape[1])
        for rows, logits in tiles(queries, keys, bias):
            value_grad.addmm_(logits.softmax(1).T, grad[rows])
        return None, None, None, value_grad
