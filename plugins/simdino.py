"""SimDINO.

b is the number of this worker's examples, n that of the global batch, and V that of all crops. d is the projection's
width, which the paper calls p.
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from untaught.core import Backbones, Batch, Data, Loss, Method, Recipe, Step
from untaught.plugins.dino import DINO, NetworkSettings, moving_average, multi_crop, new_projector, project_crops


class SimDINO(Method):
    """SimDINO (Wu et al., 2025): DINO with a coding rate in the place of its prototypes, centre and temperatures.

    With the unit projections s of the student and t of the teacher, and Z = (s + t) / 2 for a batch of global crops:

        loss = -mean cos(s, t) - γ · ½ logdet(I + d / (nε) · ZᵀZ),  where γ = (d + n) / (dn)

    The cosines are between different crops, and the coding rate is the mean over the two global crops.
    """

    class Config(NetworkSettings):
        """DINO's networks, and the coding rate's one setting."""

        eps: PositiveFloat = 0.05  # ε, the squared error within which the projections are coded

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone(drop_path=config.drop_path)
        self.projector = new_projector(self.backbone.width, config)
        self.teacher = moving_average(nn.Sequential(self.backbone, self.projector), config)
        self.views = multi_crop(self.backbone, data, local_crops=8, local_area=0.4)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """As in DINO."""
        return project_crops(self.backbone, self.projector, self.teacher, batch)

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        """The cosine draws an image's crops together, and the coding rate spreads the images apart."""
        s = F.normalize(out["s"], dim=-1)  # [b, V, d]
        t = F.normalize(out["t"], dim=-1)  # [b, 2, d]
        cosines = (t @ s.mT).mean(0)  # [2, V]
        cosine = (cosines.sum() - cosines.diagonal().sum()) / (cosines.numel() - 2)

        n, d = step.batch_size, s.shape[-1]
        Z = (s[:, :2] + t).transpose(0, 1) / 2  # [2, b, d]
        matrix = torch.eye(d, device=Z.device) + d / (n * self.config.eps) * step.sum(Z.mT @ Z)  # [2, d, d]
        # ½ logdet is the sum of the logs of the Cholesky factor's diagonal. `cholesky` itself would wait for the GPU.
        rate = torch.linalg.cholesky_ex(matrix).L.diagonal(dim1=1, dim2=2).log().sum(1).mean()
        gamma = (d + n) / (d * n)
        return Loss(-cosine - gamma * rate, metrics={"cosine": cosine, "coding_rate": rate})

    def encoder(self) -> nn.Module:
        """The teacher's backbone."""
        return self.teacher.network.get_submodule("0")

    family = "teacher and student"
    embedding = "t"
    collapse_advice = "Lower method.eps, which strengthens the coding rate, or lower --lr."
    recipe = Recipe(
        epochs=100,
        backbone="vit_small_patch16_224",
        optimizer=DINO.recipe.optimizer,
        momentum_batch=DINO.recipe.momentum_batch,
        small=DINO.recipe.small | {"method": {"hidden": 512, "dim": 32, "momentum": 0.9, "head_norm": True}},
    )
