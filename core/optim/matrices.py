"""Which weights Muon treats as matrices, and what it does to their updates."""

import torch
from torch import Tensor, nn

Shape = tuple[int, int]  # rows and columns

# Keller Jordan's quintic. It lifts small singular values fast, and leaves them near 1 without converging.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-7
_ADAM_RMS = 0.2  # about the root mean square of AdamW's updates, as in "Muon is Scalable for LLM Training"
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_FEWEST_INPUTS = 4  # A filter over fewer channels reads pixels, or is depthwise.


def hidden_matrices(model: nn.Module) -> dict[Tensor, Shape]:
    """The weights of the linear layers and convolutions after the first, each with its shape as a matrix.

    Call it before the model is sharded, while they have their shapes.
    """
    layers = [module for module in model.modules() if isinstance(module, _LAYERS)]
    # Reading `layer.weight` would run a parametrization, which may have state.
    weights = [p for layer in layers[1:] for name, p in layer.named_parameters(recurse=False) if name == "weight"]
    return {w: (len(w), w.shape[1:].numel()) for w in weights if len(w) > 1 and w.shape[1] >= _FEWEST_INPUTS}


def orthogonalise(matrices: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Makes the singular values of each of [n, rows, columns] about equal, by Newton-Schulz steps in `dtype`.

    The results have the size of AdamW's updates, so that one learning rate and weight decay serve both.
    """
    _, rows, columns = matrices.shape
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x = (matrices / norms.clamp_(min=_SMALLEST_NORM)).to(dtype)
    is_tall = rows > columns
    for _ in range(steps):
        gram = x.mT @ x if is_tall else x @ x.mT  # the smaller of the two
        polynomial = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        left, right = (x, polynomial) if is_tall else (polynomial, x)
        x = torch.baddbmm(x, left, right, beta=_A)
    return x.to(matrices.dtype).mul_(_ADAM_RMS * max(rows, columns) ** 0.5)


def multiplications(shape: Shape) -> int:
    """What one Newton-Schulz step costs."""
    short, long = sorted(shape)
    return short**2 * (2 * long + short)
