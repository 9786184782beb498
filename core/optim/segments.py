"""The segment table, which has one segment for each trainable tensor however the tensors are flattened and sharded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from timm.optim import param_groups_layer_decay
from torch import Tensor, nn

from untaught.core.base.clock import Clock
from untaught.core.optim.matrices import hidden_matrices
from untaught.core.optim.settings import Optimizer

Target = nn.Module | nn.Parameter | Sequence[nn.Module | nn.Parameter]


@dataclass(frozen=True)
class Rule:
    """A method's exception to the `Optimizer` settings for some parameters, much like a parameter group.

    Rules may overlap, and their factors then multiply. This one freezes a layer for the first epoch:

        Rule(self.prototypes, active=lambda clock: clock.epoch >= 1)
    """

    target: Target
    """The parameters that it applies to: a module, a parameter, or a sequence of either."""
    lr_scale: float | Callable[[Clock], float] = 1.0
    """Multiplies their learning rate. A function is asked at each step."""
    weight_decay_scale: float = 1.0
    """Multiplies their weight decay, so 0 exempts them."""
    constant_lr: bool = False
    """Keeps their learning rate at its peak, without warm-up or decay."""
    active: Callable[[Clock], bool] | None = None
    """Asked at each step. While it is false, neither these weights nor their optimizer state move."""
    clip_alone: bool = False
    """With `Optimizer.clip_norm`: clips their gradients by their own joint norm, apart from all others."""
    momentum: bool = True
    """False switches off the momentum of SGD, LARS and Muon for them."""


def layer_decay(model: nn.Module, factor: float) -> list[Rule]:
    """Rules by which each layer of a timm model learns at `factor` times the rate of the one after it."""
    if factor == 1:
        return []
    groups = param_groups_layer_decay(model, layer_decay=factor)
    return [Rule(group["params"], lr_scale=group["lr_scale"]) for group in groups]


class Piece(NamedTuple):
    """The part of one tensor that lies in this worker's flat buffer."""

    segment: int  # the tensor's number in the table
    at: int  # where the piece starts in the flat buffer
    offset: int  # where it starts in the flattened tensor
    length: int

    def of(self, flat: Tensor) -> Tensor:
        """A view of this piece in the weights, the gradients or a moment, which are all laid out alike."""
        return flat[self.at : self.at + self.length]


class SegmentTable:
    """What the settings and the rules mean for each trainable tensor. Its tensors are on the host.

    Attributes:
        names: Each segment's name in the model.
        parameters: Each segment's parameter.
        regularised: [segments] whether it gets weight decay and a trust ratio.
        clip_groups: [segments] numbers. Segments with the same number are clipped by their joint norm.
        matrices: The segments that Muon would orthogonalise, with their rows and columns.
    """

    def __init__(self, model: nn.Module, settings: Optimizer, rules: Sequence[Rule] = ()) -> None:
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.settings = settings
        self.names = list(trainable)
        self.parameters = list(trainable.values())
        self._is_vector = torch.tensor([parameter.ndim <= 1 for parameter in self.parameters], dtype=torch.bool)
        self.regularised = ~self._is_vector | settings.decay_vectors
        self._rules = [(rule, self.covered_by(rule.target)) for rule in rules]
        self.clip_groups = self._number_clip_groups()
        shapes = hidden_matrices(model)
        self.matrices = {segment: shapes[p] for segment, p in enumerate(self.parameters) if p in shapes}

    def __len__(self) -> int:
        return len(self.names)

    def covered_by(self, target: Target) -> Tensor:
        """[segments] whether each belongs to the target."""
        parts = [target] if isinstance(target, nn.Module | Tensor) else target
        covered: set[Tensor] = set()
        for part in parts:
            if isinstance(part, nn.Module):
                covered.update(part.parameters())
            else:
                covered.add(part)
        return torch.tensor([parameter in covered for parameter in self.parameters])

    def rates(self, clock: Clock) -> Tensor:
        """[4, segments] for this step: the learning rate, the weight decay, 1 where active, and the momentum."""
        settings = self.settings
        lr = torch.full((len(self),), settings.lr_at(clock))
        lr_scale = torch.where(self._is_vector, settings.vector_lr_scale, 1.0)
        active = torch.ones(len(self))
        decay = self.regularised * settings.weight_decay_at(clock)
        momentum = torch.full((len(self),), settings.momentum)
        for rule, covered in self._rules:
            lr_scale[covered] *= rule.lr_scale(clock) if callable(rule.lr_scale) else rule.lr_scale
            decay[covered] *= rule.weight_decay_scale
            if not rule.momentum:
                momentum[covered] = 0
            if rule.constant_lr:
                lr[covered] = settings.peak_lr(clock.batch_size)
            if rule.active is not None and not rule.active(clock):
                active[covered] = 0
        return torch.stack([lr * lr_scale, decay, active, momentum])

    def _number_clip_groups(self) -> Tensor:
        count = len(self)
        groups = torch.arange(count) if self.settings.clip_each_tensor else torch.zeros(count, dtype=torch.long)
        for unused_number, (rule, covered) in enumerate(self._rules, start=count):
            if rule.clip_alone:
                groups[covered] = unused_number
        return groups
