"""Losses that several methods share.

b is the number of this worker's examples, B that of the global batch, d a width, and k the number of keys.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core.contract.step import Step
from untaught.core.kernels.tiled_similarity import similarity_logsumexp, weighted_logsumexp


def info_nce(
    queries: Tensor, keys: Tensor, positive: Tensor, temperature: float, exclude: Tensor | None = None
) -> Tensor:
    """`F.cross_entropy(queries @ keys.T / temperature, positive)`, without ever holding the whole matrix.

    Queries are [n, d] and keys [k, d]. `positive` [n] is the number of each query's own key, and `exclude` [n] that of
    a key which is left out of its softmax, such as the query itself. With `positive` [n, p], the loss is the mean over
    each query's p own keys.
    """
    queries = queries / temperature
    weight = queries.new_full((), 1 / len(queries))
    mean_log_denominator = weighted_logsumexp(queries, keys, weight, exclude)
    positive_logits = (queries[:, None] * keys[positive[:, None] if positive.ndim == 1 else positive]).sum(-1)
    return mean_log_denominator - positive_logits.mean()


def soft_cross_entropy(queries: Tensor, keys: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """H(p, softmax(queries @ keys.T)) for each query [..., d], given `targets` = p @ keys, as from `soft_assign`.

        H = -Σ p·log_softmax(q @ keys.T) = logsumexp(q @ keys.T) - q·(p @ keys)

    So the k probabilities of p are never needed, only their d-wide product with the keys. With `weights` [...], the
    result is the weighted sum over the queries, which takes one pass less.
    """
    expected_logit = (queries * targets).sum(-1)
    if weights is None:
        return similarity_logsumexp(queries, keys) - expected_logit
    weights = weights.to(expected_logit.dtype)
    return weighted_logsumexp(queries, keys, weights) - (expected_logit * weights).sum()


def cross_view_entropy(queries: Tensor, keys: Tensor, targets: Tensor) -> Tensor:
    """The mean `soft_cross_entropy` over all pairs of a target and a query from different views of one example.

    `queries` [b, V, d] has all V views, and `targets` [b, G, d] has the first G, which are usually the global crops.
    """
    same_view = torch.eye(targets.shape[1], queries.shape[1], dtype=queries.dtype, device=queries.device)
    is_pair = 1 - same_view  # [G, V]
    pairs = is_pair.sum(0)  # [V]
    # The cross-entropy is linear in its target, so each view is scored once, against the mean of its targets.
    mean_targets = (is_pair / pairs.clamp(min=1)).T @ targets  # [b, V, d]
    weights = pairs / pairs.sum() / len(queries)
    return soft_cross_entropy(queries, keys, mean_targets, weights)


def cross_products(x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """For C = XᵀY over the global batch: the diagonal of C [d], and the sum of the squares of its other entries.

    `x` and `y` are this worker's examples, [b, d].
    """
    diagonal = step.sum((x * y).sum(0))
    if step.batch_size < x.shape[1]:
        # ‖XᵀY‖² = Σ XXᵀ ⊙ YYᵀ, and here these [B, B] Gram matrices are smaller than C.
        gram_x = x @ step.gather(x).T
        gram_y = gram_x if y is x else y @ step.gather(y).T
        all_squares = step.sum((gram_x * gram_y).sum())
    else:
        all_squares = step.sum(x.T @ y).square().sum()
    return diagonal, all_squares - diagonal.square().sum()


def koleo(x: Tensor) -> Tensor:
    """The Kozachenko-Leonenko regulariser of sets of vectors [..., n, d], which spreads them over the unit sphere.

    It is the mean of -log(the distance to the nearest other vector of the same set).
    """
    x = F.normalize(x, dim=-1)
    with torch.no_grad():
        # This puts each vector's cosine with itself at -2, below any other.
        cosines = x @ x.mT - 3 * torch.eye(x.shape[-2], device=x.device)
        nearest = cosines.argmax(-1, keepdim=True)
    distances = (x - x.take_along_dim(nearest, -2)).norm(dim=-1)
    return -(distances + 1e-8).log().mean()
