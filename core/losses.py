"""Losses that several methods share. b is this worker's examples, B the global batch, d a width."""

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core.step import Step
from untaught.core.tiles import similarity_logsumexp


def info_nce(
    queries: Tensor, keys: Tensor, positive: Tensor, temperature: float, exclude: Tensor | None = None
) -> Tensor:
    """The mean cross-entropy of picking key `positive[i]` for query i, among all keys but `exclude[i]`."""
    queries = queries / temperature
    return (similarity_logsumexp(queries, keys, exclude) - (queries * keys[positive]).sum(1)).mean()


def soft_cross_entropy(queries: Tensor, keys: Tensor, targets: Tensor) -> Tensor:
    """H(p, softmax(queries @ keys.T)) for each query [..., d], given `targets` = p @ keys, as from `soft_assign`.

    It is linear in p, so nothing as wide as the keys are many is needed.
    """
    return similarity_logsumexp(queries, keys) - (queries * targets).sum(-1)


def cross_view_entropy(queries: Tensor, keys: Tensor, targets: Tensor) -> Tensor:
    """`soft_cross_entropy` of views [b, V, d] against those of the first G, [b, G, d]: its mean over other views."""
    pairs = (similarity_logsumexp(queries, keys)[:, None] - targets @ queries.mT).mean(0)  # [G, V]
    return (pairs.sum() - pairs.diagonal().sum()) / (pairs.numel() - len(pairs))


def cross_products(x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """For C = XᵀY over the global batch, from this worker's rows [b, d]: its diagonal, and Σ C² off the diagonal."""
    diagonal = step.sum((x * y).sum(0))
    if step.batch_size < x.shape[1]:  # ‖XᵀY‖² = Σ XXᵀ ⊙ YYᵀ, and those are the smaller matrices
        gram = x @ step.gather(x).T
        squares = step.sum((gram * (gram if y is x else y @ step.gather(y).T)).sum())
    else:
        squares = step.sum(x.T @ y).square().sum()
    return diagonal, squares - diagonal.square().sum()


def koleo(x: Tensor) -> Tensor:
    """The mean of -log(distance to the nearest other unit vector) within each set [..., n, d]."""
    x = F.normalize(x, dim=-1)
    with torch.no_grad():
        nearest = (x @ x.mT - 3 * torch.eye(x.shape[-2], device=x.device)).argmax(-1, keepdim=True)
    return -((x - x.take_along_dim(nearest, -2)).norm(dim=-1) + 1e-8).log().mean()
