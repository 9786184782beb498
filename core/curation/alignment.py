"""How far two sketches are from being one picture, once they are zoomed and shifted onto each other.

Shapes: P pairs, S a sketch's side.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core.curation.sketches import SIDE

_COARSE_SIDE = 6
_LEAST_COARSE_CORRELATION = 0.3  # Pairs below this are not worth aligning.
_STAGES = ((10, 3), (15, 2), (SIDE, 2))  # The side at which the sketches are compared, and the steps taken there.
_MOST_MOVE = 0.3  # in each parameter, where the sketch runs from -1 to 1
_DAMPING = 1e-3
_DETAIL_BLUR = 7  # Smooth shading is alike in many images, so what a box of this side keeps is taken out.


def outlines(sketches: Tensor) -> Tensor:
    """Unit vectors [P, 36] of the coarse layout, which survives compression, resizing and a small crop."""
    return _unit(_resized(sketches[:, None].float(), _COARSE_SIDE).flatten(1))


def mismatch(first: Tensor, second: Tensor) -> Tensor:
    """[P] One less the correlation of their detail: near 0 for copies, and near 1 for unrelated images [P, S, S]."""
    result = torch.ones(len(first))
    promising = (outlines(first) * outlines(second)).sum(1) > _LEAST_COARSE_CORRELATION
    if promising.any():
        result[promising] = _aligned_mismatch(first[promising, None].float(), second[promising, None].float())
    return result


def _aligned_mismatch(first: Tensor, second: Tensor) -> Tensor:
    warp = torch.zeros(len(first), 4)  # the zoom and the shift, across and down
    for side, steps in _STAGES:
        fixed, moving = _resized(first, side), _resized(second, side)
        for _ in range(steps):
            warp = (warp + _gauss_newton_step(fixed, moving, warp)).clamp(-_MOST_MOVE, _MOST_MOVE)
    moved, is_inside = _warped(second, warp)
    return 1 - (_unit(_detail(first) * is_inside) * _unit(_detail(moved) * is_inside)).sum(1)


def _gauss_newton_step(fixed: Tensor, moving: Tensor, warp: Tensor) -> Tensor:
    """A step of Lucas and Kanade's method, on the overlap, with both images' brightness and contrast made equal."""
    side = fixed.shape[-1]
    moved, is_inside = _warped(moving, warp)
    fixed, moved = _standardised(fixed, is_inside), _standardised(moved, is_inside)
    down, across = torch.gradient((fixed + moved)[:, 0] / 2, spacing=2 / side, dim=(1, 2))
    axis = _axis(side)
    jacobian = torch.stack([across * axis, down * axis[:, None], across, down], 1) * is_inside  # [P, 4, side, side]
    jacobian = jacobian.flatten(2)
    hessian = jacobian @ jacobian.mT + _DAMPING * torch.eye(4)
    return torch.linalg.solve(hessian, jacobian @ (fixed - moved).flatten(1)[..., None])[..., 0]


@cache
def _axis(side: int) -> Tensor:
    """The centres of the pixels, from about -1 to 1."""
    return (2 * torch.arange(side) + 1) / side - 1


def _warped(images: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """The images [P, 1, side, side], and a mask of where they have pixels. Each axis is one matrix product."""
    side = images.shape[-1]
    sources = (1 + warp[:, :2, None]) * _axis(side) + warp[:, 2:, None]  # [P, 2, side]
    in_pixels = ((sources + 1) * side / 2 - 0.5).clamp(0, side - 1)
    across, down = (1 - (in_pixels[..., None] - torch.arange(side)).abs()).clamp(min=0).unbind(1)
    inside_across, inside_down = (sources.abs() < 1).unbind(1)
    return (down @ images[:, 0] @ across.mT)[:, None], (inside_down[:, :, None] & inside_across[:, None])[:, None]


def _standardised(images: Tensor, is_inside: Tensor) -> Tensor:
    centred = images - (images * is_inside).sum((2, 3), keepdim=True) / is_inside.sum((2, 3), keepdim=True)
    return centred / (centred * is_inside).norm(dim=(2, 3), keepdim=True).clamp(min=1e-6)


def _resized(images: Tensor, side: int) -> Tensor:
    matrix = _resizing_matrix(side)
    return images if side == SIDE else matrix @ images @ matrix.T


@cache
def _resizing_matrix(side: int) -> Tensor:
    return F.interpolate(torch.eye(SIDE)[None, None], (side, SIDE), mode="bilinear", antialias=True)[0, 0]


def _detail(images: Tensor) -> Tensor:
    near = ((torch.arange(SIDE)[:, None] - torch.arange(SIDE)).abs() <= _DETAIL_BLUR // 2).float()
    blur = near / near.sum(1, keepdim=True)
    return images - blur @ images @ blur.T


def _unit(values: Tensor) -> Tensor:
    values = values.flatten(1)
    return F.normalize(values - values.mean(1, keepdim=True))
