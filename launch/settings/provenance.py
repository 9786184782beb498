"""Tells the user what a new run takes of weights that another library saved, and what it leaves."""

import torch
from rich.console import Console

from untaught.core.assembly.config import RunConfig
from untaught.core.assembly.encoder import load_encoder
from untaught.core.backbones.backbone import Backbones
from untaught.core.backbones.foreign.weights import ForeignWeights


def show_provenance(config: RunConfig, console: Console) -> None:
    """One paragraph for `--init` and one for `--teacher`. Nothing is said of a timm name or a run, which fit whole."""
    start = ForeignWeights.open(config.init) if config.init else None
    if start:
        with torch.device("meta"):
            backbone = Backbones(config.backbone, config.image_size, config.channels)()
        console.print(start.provenance(backbone.model, config.backbone.name))

    settings = config.method.model_dump()
    teacher = settings.get("teacher")
    if teacher and isinstance(teacher, str) and ForeignWeights.open(teacher):
        console.print(load_encoder(teacher, backbone=settings.get("teacher_backbone")).provenance)
