"""Stain jitter (Tellez et al., 2018): a slide as another laboratory might have stained it.

A pixel's optical density, -ln(RGB), is the sum of each stain's amount times that stain's own density.
"""

import torch
from torch import Tensor

from untaught.data_pipeline.base.devices import to_device
from untaught.data_pipeline.base.errors import UserError

# The densities in red, green and blue that Ruifrok and Johnston (2001) measured.
_HAEMATOXYLIN = (0.65, 0.70, 0.29)
_EOSIN = (0.07, 0.99, 0.11)
_DARKEST = 1 / 255  # Black has no finite density.


def jitter_stains(images: Tensor, factors: Tensor, shifts: Tensor) -> Tensor:
    """Scales and then shifts the amounts of haematoxylin, eosin and the residual. It overwrites `images`.

    `images` are [n, 3, height, width] in [0, 1]. `factors` and `shifts` are [n, 3], on the host.
    """
    if images.shape[1] != 3:
        raise UserError(
            f"Stain jitter unmixes the dyes of RGB images, and this run has channels={images.shape[1]}. "
            "Use --domain microscope, or --set views.stain=0."
        )
    # Separating, scaling and mixing again make one matrix for each image.
    stains = _stain_densities()
    matrices = (stains.inverse() * factors[:, None]) @ stains  # [n, from, to]
    offsets = -shifts.double() @ stains  # [n, to]
    table = torch.cat([matrices, offsets[:, None]], 1).float()
    from_red, from_green, from_blue, offset = to_device(table, images.device)[..., None, None].unbind(1)

    # This is not written as a matrix product, which a GPU may round to TF32.
    red, green, blue = images.clamp_(min=_DARKEST).log_().split(1, 1)
    logarithms = (red * from_red).add_(offset).addcmul_(green, from_green).addcmul_(blue, from_blue)
    return logarithms.exp_().clamp_(max=1)


def _stain_densities() -> Tensor:
    """[3, 3]: a unit row for each stain. The residual is at right angles to the other two."""
    haematoxylin, eosin = torch.tensor([_HAEMATOXYLIN, _EOSIN], dtype=torch.float64)
    stains = torch.stack([haematoxylin, eosin, torch.linalg.cross(haematoxylin, eosin)])
    return stains / stains.norm(dim=1, keepdim=True)
