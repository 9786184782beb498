"""DINO, and the parts of it that EsViT, iBOT, DINOv2, DINOv3 and SimDINO are composed from.

b is the number of examples, V that of all crops, d the projection's width, and K the number of prototypes. As in the
paper, s and t are the student's and the teacher's logits, and C is the centre.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from timm.models.vision_transformer import init_weights_vit_timm
from torch import Tensor, nn

from untaught.core import (
    ASYMMETRIC,
    FAST_MUON,
    Backbone,
    Backbones,
    Batch,
    Data,
    Logits,
    Loss,
    Method,
    Optimizer,
    Prototypes,
    Recipe,
    Rule,
    Settings,
    Setup,
    Softmax,
    Step,
    Teacher,
    View,
    by_example,
    by_view,
    join_by_size,
    mlp,
)


class NetworkSettings(Settings):
    """Those of the student and its moving average, up to the projection."""

    hidden: PositiveInt = 2048
    dim: PositiveInt = 256
    head_norm: bool = False  # BatchNorm in the projector, without which a short run barely starts
    drop_path: float = Field(0.1, ge=0, lt=1)
    momentum: float = Field(0.996, ge=0, le=1)  # the teacher's, which rises to 1


def teacher_distribution(t: Logits, C: Tensor, config: "DINO.Config", step: Step) -> Softmax:
    """P_t. Centring keeps one prototype from taking every image, and sharpening keeps P_t from becoming uniform."""
    tau_t = step.ramp(config.first_teacher_temperature, config.teacher_temperature, config.temperature_warmup_epochs)
    if config.centring == "sinkhorn":
        return (t / tau_t).balanced(step).softmax()
    return ((t - C) / tau_t).softmax()


@dataclass(frozen=True)
class DINOLoss:
    """DINO's equation 3, as a mean over the pairs of different crops. The method owns the layers named here."""

    prototypes: Prototypes
    teacher_prototypes: Teacher
    config: "DINO.Config"

    def __call__(self, out: dict[str, Tensor], C: Tensor, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the mean of the teacher's logits, towards which `update` moves the centre."""
        s = Logits.of(out["s"], self.prototypes())  # [b, V, K]
        t = Logits.of(out["t"], self.teacher_prototypes())  # [b, 2, K]
        p_t = teacher_distribution(t, C, self.config, step)  # softmax((t - C) / τt)
        log_p_s = (s / self.config.student_temperature).log_softmax()
        return log_p_s.cross_view_entropy(p_t), {"centre": t.mean()}

    def targets(self, projections: Tensor, C: Tensor, step: Step) -> Tensor:
        """P_t [n, K] for a few of the teacher's projections [n, d]."""
        t = Logits.of(projections, self.teacher_prototypes())
        return teacher_distribution(t, C, self.config, step).dense()


class DINO(Method):
    """DINO (Caron et al., 2021): every crop predicts the centred, sharpened output of a teacher on the global crops.

    For each global crop that the teacher sees, and each other crop that the student sees:

        loss = -Σ softmax((t - C) / τt) · log_softmax(s / τs)

    After each step, C ← m·C + (1 - m)·mean(t), and the teacher moves towards the student.
    """

    class Config(NetworkSettings):
        """The defaults are those of the reference's ViT-S run."""

        prototypes: PositiveInt = 65536  # K
        learn_gain: bool = False  # whether the length of each prototype is learned
        centring: Literal["average", "sinkhorn"] = "average"
        centre_momentum: float = Field(0.9, ge=0, le=1)  # m
        student_temperature: PositiveFloat = 0.1  # τs
        teacher_temperature: PositiveFloat = 0.04  # τt after its warm-up
        first_teacher_temperature: PositiveFloat = 0.04  # τt at the first step
        temperature_warmup_epochs: NonNegativeFloat = 30
        frozen_prototype_epochs: NonNegativeFloat = 1

    projector: nn.Module
    teacher: Teacher
    centre: Tensor

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone(drop_path=config.drop_path)
        self.dino_loss = add_head_and_teacher(self, config)
        self.views = multi_crop(self.backbone, data, local_crops=8, local_area=0.4)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """The student projects all crops, [b, V, d], and the teacher the two global ones, [b, 2, d]."""
        return project_crops(self.backbone, self.projector, self.teacher, batch)

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        """H(softmax((t - C) / τt), softmax(s / τs)), as `DINOLoss` above spells out."""
        dino, means = self.dino_loss(out, self.centre, step)
        return Loss(dino, means=means)

    def update(self, stats: dict[str, Tensor], step: Step) -> None:
        """Equation 4: C ← m·C + (1 - m)·mean(t)."""
        self.centre.lerp_(stats["centre"], 1 - self.config.centre_momentum)

    def assignments(self, embeddings: Tensor, step: Step) -> Tensor:
        """P_t, whose entropies the monitors watch."""
        return self.dino_loss.targets(embeddings, self.centre, step)

    def rules(self) -> list[Rule]:
        """The prototypes do not train at first."""
        return [freeze_prototypes_at_first(self)]

    def encoder(self) -> nn.Module:
        """The teacher's backbone, which the paper finds better than the student's."""
        return self.teacher.network.get_submodule("0")

    family = "teacher and student"
    separable = True
    embedding = "t"
    collapse_advice = "Raise method.momentum, freeze the prototypes for longer, or lower --lr."

    @staticmethod
    def _on_a_resnet(setup: Setup) -> dict[str, Any]:
        """The reference's own settings for ResNet-50."""
        if not setup.resnet:
            return {}
        return {
            "backbone": {"zero_init_last": False},
            "optimizer": {"name": "sgd", "lr": 0.03, "weight_decay": 1e-4, "final_weight_decay": None},
            "views": {"global1": {"crop": (0.14, 1)}, "global2": {"crop": (0.14, 1)}, "local": {"crop": (0.05, 0.14)}},
        }

    recipe = Recipe(
        epochs=100,
        backbone="vit_small_patch16_224",
        optimizer=Optimizer(
            name="adamw",
            lr=5e-4,
            final_lr=1e-6,
            weight_decay=0.04,
            final_weight_decay=0.4,
            clip_norm=3,
            clip_each_tensor=True,
        ),
        momentum_batch=512,
        large=_on_a_resnet,
        small={
            "backbone": "vit_tiny_patch16_224",
            "batch_size": 128,
            "optimizer": {"lr": 6e-3},
            "method": {
                "prototypes": 256,
                "hidden": 512,
                "dim": 32,
                "momentum": 0.9,
                "head_norm": True,
                "centring": "sinkhorn",
            },
            "views": {"blur": 0, "local": {"count": 0, "crop": (0.15, 0.4)}},
        },
        fast={"optimizer": FAST_MUON},
    )


def add_head_and_teacher(method: Method, config: DINO.Config) -> DINOLoss:
    """Gives a method that has a `backbone` the rest of DINO's networks and state, and returns the loss on them.

    They become members of the method itself, because checkpoints know them by these names.
    """
    projector, prototypes = _head_layers(method.backbone.width, config)
    method.projector = projector
    method.prototypes = prototypes
    method.teacher = moving_average(nn.Sequential(method.backbone, projector), config)
    teacher_prototypes = moving_average(prototypes, config)
    method.teacher_prototypes = teacher_prototypes
    method.register_buffer("centre", torch.zeros(config.prototypes))  # C

    if config.centring == "sinkhorn":  # which balances the whole batch
        method.separable = False
    # These are the two kinds of collapse in section 5.3.
    method.uniform_advice = _uniform_advice(config)
    method.one_prototype_advice = _one_prototype_advice(config)
    return DINOLoss(prototypes, teacher_prototypes, config)


class TokenHead(nn.Module):
    """A second head like DINO's own, with its moving average, for the methods that also distil patches or regions."""

    def __init__(self, width: int, config: DINO.Config) -> None:
        super().__init__()
        self.projector, self.prototypes = _head_layers(width, config)
        self.teacher = moving_average(self.projector, config)
        self.teacher_prototypes = moving_average(self.prototypes, config)


def _head_layers(width: int, config: DINO.Config) -> tuple[nn.Sequential, Prototypes]:
    """The two halves of the paper's head: the MLP, which runs in `embed`, and the wide last layer, used in `loss`."""
    return new_projector(width, config), Prototypes(config.prototypes, config.dim, config.learn_gain)


def new_projector(width: int, config: NetworkSettings) -> nn.Sequential:
    """The MLP of the paper's head."""
    projector = mlp(width, config.hidden, config.hidden, config.dim, norm=config.head_norm, activation=nn.GELU)
    return projector.apply(init_weights_vit_timm)


def moving_average(student: nn.Module, config: NetworkSettings) -> Teacher:
    """A teacher whose momentum rises to 1 on a cosine."""
    return Teacher(student, config.momentum, final_momentum=1.0)


def project_crops(backbone: Backbone, projector: nn.Module, teacher: Teacher, batch: Batch) -> dict[str, Tensor]:
    """The student's projections of all crops, `s` [b, V, d], and the teacher's of the global ones, `t` [b, 2, d]."""
    features = [backbone(crops) for crops in join_by_size(batch.views)]
    s = projector(torch.cat(features))
    t = teacher(torch.cat(batch.views[:2]))
    return {"s": by_example(s, len(batch)), "t": by_example(t, len(batch))}


def project_tokens(projector: nn.Module, tokens: Tensor) -> Tensor:
    """From [n, tokens, width] to [n, tokens, d]. BatchNorm needs the tokens in the order that `by_view` gives."""
    return by_example(projector(by_view(tokens)), len(tokens))


def freeze_prototypes_at_first(method: Method) -> Rule:
    """Keeps all the method's prototypes as they are for `frozen_prototype_epochs`, which makes the start stable."""
    layers = [module for module in method.modules() if isinstance(module, Prototypes)]
    epochs = method.config.frozen_prototype_epochs
    return Rule(layers, active=lambda clock: clock.index >= clock.steps(epochs))


def multi_crop(backbone: Backbone, data: Data, local_crops: int, local_area: float) -> tuple[View, ...]:
    """Two global crops of more than `local_area` of the image, and local ones of less, at 96 px for every 224."""
    first, second = ASYMMETRIC
    local_size = backbone.fit(data.image_size * 96 / 224)
    return (
        first.but(name="global1", crop=(local_area, 1)),
        second.but(name="global2", crop=(local_area, 1)),
        first.but(name="local", count=local_crops, size=local_size, crop=(0.05, local_area), blur=0.5),
    )


def _uniform_advice(config: DINO.Config) -> str:
    softest = max(config.first_teacher_temperature, config.teacher_temperature)
    if softest > 0.75 * config.student_temperature:
        return (
            "The teacher is too soft: lower method.teacher_temperature and method.first_teacher_temperature to "
            f"about {0.4 * config.student_temperature:.2g}."
        )
    if config.momentum < 0.9:
        return "The teacher follows too closely: raise method.momentum to 0.9 or more."
    advice = "Lower method.teacher_temperature or --lr."
    if not config.head_norm:
        advice += " A short run may need method.head_norm=true to start at all."
    return advice


def _one_prototype_advice(config: DINO.Config) -> str:
    advice = "Raise method.teacher_temperature or method.momentum, or lower --lr"
    if config.centring == "sinkhorn":
        return f"{advice}."
    if config.centre_momentum > 0.9:
        return "The centre lags: lower method.centre_momentum to 0.9, or set method.centring=sinkhorn."
    return f"{advice}, or set method.centring=sinkhorn."
