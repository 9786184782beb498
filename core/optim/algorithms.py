"""What the rest of the project knows of each optimizer. `flat.py` has their updates."""

from typing import Literal, NamedTuple

OptimizerName = Literal["lars", "adamw", "sgd", "lamb", "adagrad", "muon"]


class Algorithm(NamedTuple):
    """One optimizer's state, its own settings, and the values with which it usually works."""

    moments: tuple[str, ...]  # the names of what it keeps for each weight; checkpoints store them under these
    own_settings: tuple[str, ...]  # those of `Optimizer` that it reads and some other optimizer does not
    usual_lr: float
    usual_lr_scaling: str
    usual_weight_decay: float


ALGORITHMS: dict[OptimizerName, Algorithm] = {
    "lars": Algorithm(
        moments=("velocity",),
        own_settings=("momentum", "nesterov", "lr_in_momentum", "trust", "larc"),
        usual_lr=0.3,
        usual_lr_scaling="linear",
        usual_weight_decay=1e-6,
    ),
    "sgd": Algorithm(
        moments=("velocity",),
        own_settings=("momentum", "nesterov", "lr_in_momentum"),
        usual_lr=0.03,
        usual_lr_scaling="linear",
        usual_weight_decay=1e-4,
    ),
    "adamw": Algorithm(
        moments=("mean", "square"),
        own_settings=("betas", "eps"),
        usual_lr=1e-3,
        usual_lr_scaling="sqrt",
        usual_weight_decay=0.05,
    ),
    "lamb": Algorithm(
        moments=("mean", "square"),
        own_settings=("betas", "eps", "larc"),
        usual_lr=2e-3,
        usual_lr_scaling="sqrt",
        usual_weight_decay=0.02,
    ),
    "adagrad": Algorithm(
        moments=("mean", "square"),
        own_settings=("eps",),
        usual_lr=0.05,
        usual_lr_scaling="none",
        usual_weight_decay=0.0,
    ),
    "muon": Algorithm(
        moments=("mean", "square"),  # A matrix keeps its momentum in the first, and leaves the second at zero.
        own_settings=("momentum", "newton_schulz_steps", "betas", "eps"),
        usual_lr=3e-3,
        usual_lr_scaling="sqrt",
        usual_weight_decay=0.1,
    ),
}


def _optimizers_by_setting() -> dict[str, list[str]]:
    users: dict[str, list[str]] = {}
    for name, algorithm in ALGORITHMS.items():
        for setting in algorithm.own_settings:
            users.setdefault(setting, []).append(name)
    return users


# For each setting that only some optimizers read, their names. A run refuses such a setting with any other.
OPTIMIZERS_THAT_USE = _optimizers_by_setting()
