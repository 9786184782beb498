"""The optimizer's settings and its schedules."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from untaught.core.base.clock import Clock
from untaught.core.optim.algorithms import ALGORITHMS, OptimizerName
from untaught.data_pipeline.base.settings import Settings

BASE_BATCH = 256  # the batch size for which `Optimizer.lr` is stated
Share = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]

# One optimizer's rate and decay mean nothing to another. These replace the recipe's when the user chooses another.
USUAL_SETTINGS: dict[str, dict[str, Any]] = {
    name: {
        "lr": algorithm.usual_lr,
        "lr_scaling": algorithm.usual_lr_scaling,
        "final_lr": 0.0,
        "weight_decay": algorithm.usual_weight_decay,
        "final_weight_decay": None,
        "lr_in_momentum": False,
        "vector_lr_scale": 1.0,
    }
    for name, algorithm in ALGORITHMS.items()
}


# The optimizer of the built-in recipes for `--fast`, as it suits a run of up to a few thousand steps.
FAST_MUON: dict[str, Any] = USUAL_SETTINGS["muon"] | {
    "name": "muon",
    "lr": 8e-3,
    "vector_lr_scale": 4.0,
    "weight_decay": 0.4,
    "schedule": "linear",
    "hold": 0.5,
    "newton_schulz_steps": 3,
    "betas": (0.9, 0.99),
    "decay_vectors": False,
}


class Optimizer(Settings):
    """Which optimizer a run uses, with its schedules. A method's `Recipe` holds one, and a `Rule` makes exceptions.

    Users change any of these with `--set optimizer.NAME=VALUE`.
    """

    name: OptimizerName
    """The algorithm. SGD and LARS add the weight decay to the gradient, and the others decouple it."""
    lr: NonNegativeFloat
    """The peak learning rate at a global batch of 256."""
    lr_scaling: Literal["linear", "sqrt", "none"] = "linear"
    """How the peak grows with the batch size."""
    warmup_epochs: NonNegativeFloat = 10.0
    """The length of the linear rise to the peak. It shrinks in proportion in a run shorter than the recipe's."""
    schedule: Literal["cosine", "linear", "constant", "steps"] = "cosine"
    """What the learning rate does after the warm-up."""
    hold: Decay = 0.0
    """With the schedule "linear": the share of the steps after the warm-up for which the rate stays at its peak."""
    drops: tuple[Share, ...] = (0.6, 0.8)
    """With the schedule "steps": the shares of the run at which the rate drops."""
    drop_factor: Share = 0.1
    """With the schedule "steps": what each drop multiplies the rate by."""
    final_lr: NonNegativeFloat = 0.0
    """With "cosine" and "linear": the rate at the end. It does not grow with the batch size, or exceed the peak."""
    vector_lr_scale: PositiveFloat = 1.0
    """Multiplies the rate of one-dimensional parameters, such as biases and norms' scales."""

    weight_decay: NonNegativeFloat = 0.0
    """The weight decay, or its first value if there is a `final_weight_decay`."""
    final_weight_decay: NonNegativeFloat | None = None
    """The weight decay at the end, which is reached on a cosine. By default the decay is constant."""
    decay_vectors: bool = False
    """Whether one-dimensional parameters, such as biases and norms' scales, decay and get a trust ratio."""

    clip_norm: NonNegativeFloat = 0.0
    """The largest norm that the gradient may have; a larger gradient is scaled down to it. 0 is off."""
    clip_each_tensor: bool = False
    """Applies `clip_norm` to each tensor on its own, as DINO does, instead of to all together."""

    momentum: Decay = 0.9
    """SGD, LARS and Muon: the share of the velocity that each step keeps."""
    nesterov: bool = False
    """SGD and LARS: whether the momentum is Nesterov's. Muon's always is."""
    trust: PositiveFloat = 0.001
    """LARS: the coefficient of its trust ratio, trust · |w| / |g + decay · w|."""
    lr_in_momentum: bool = False
    """SGD and LARS: applies the learning rate before the momentum instead of after it, as SimCLR's LARS does."""
    larc: bool = False
    """LARS and LAMB: the trust ratio divides by |g| + decay · |w| instead, as in SwAV."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW, LAMB and Muon's AdamW: the decay rates of the running means of the gradient and of its square."""
    eps: PositiveFloat = 1e-8
    """AdamW, LAMB, AdaGrad and Muon's AdamW: added to the denominator."""
    newton_schulz_steps: PositiveInt = 5
    """Muon: the iterations that orthogonalise a matrix's update. Each takes three matrix products."""

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of what it keeps for each weight."""
        return ALGORITHMS[self.name].moments

    def peak_lr(self, batch_size: int) -> float:
        """The learning rate at the end of the warm-up, for this global batch size."""
        ratio = batch_size / BASE_BATCH
        if self.lr_scaling == "linear":
            return self.lr * ratio
        if self.lr_scaling == "sqrt":
            return self.lr * math.sqrt(ratio)
        return self.lr

    def lr_at(self, clock: Clock) -> float:
        """The learning rate of this step, before any `Rule`."""
        peak = self.peak_lr(clock.batch_size)
        warmup_steps = clock.steps(self.warmup_epochs)
        if clock.index < warmup_steps:
            return peak * (clock.index + 1) / warmup_steps
        if self.schedule == "steps":
            drops_so_far = sum(clock.progress >= share for share in self.drops)
            return peak * self.drop_factor**drops_so_far
        if self.schedule == "cosine":
            return clock.cosine(peak, min(self.final_lr, peak), warmup_steps)
        if self.schedule == "linear":
            share_left = (clock.total - clock.index) / max(clock.total - warmup_steps, 1)
            final = min(self.final_lr, peak)
            return final + (peak - final) * min(share_left / (1 - self.hold), 1)
        return peak

    def weight_decay_at(self, clock: Clock) -> float:
        """The weight decay of this step, before any `Rule`."""
        final = self.weight_decay if self.final_weight_decay is None else self.final_weight_decay
        return clock.cosine(self.weight_decay, final)
