"""The optimizers on a flat buffer, with clipping and the finite check, exact across shards.

An update computes a few numbers for each segment here, and then leaves the passes over the weights to `Kernels`.
In formulas, w is one tensor's weights and g its gradient.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from untaught.core.base.clock import Clock
from untaught.core.base.world import World
from untaught.core.optim.algorithms import OptimizerName
from untaught.core.optim.kernel_interface import Kernels, best_kernels
from untaught.core.optim.orthogonaliser import Orthogonaliser
from untaught.core.optim.segments import Piece, SegmentTable
from untaught.data_pipeline.base.devices import to_device


class _Inputs(NamedTuple):
    """What an update works from. All but `grads` are [segments]."""

    grads: Tensor  # the flat buffer, unclipped; the update may overwrite it
    products: tuple[Tensor, ...]  # g·g, g·w and w·w, also unclipped
    clip: Tensor  # the factor that clips the gradient
    active: Tensor  # 0 where nothing may change, which is everywhere after a non-finite gradient
    lr: Tensor
    decay: Tensor
    momentum: Tensor


class FlatOptimizer(torch.optim.Optimizer):
    """Call `bind` once the weights are flat, and `prepare` before each `step`. Nothing here waits for a GPU.

    Attributes:
        flat: This worker's shard of the weights. `flat.grad` holds its gradients.
        pieces: Which parts of which tensors lie where in `flat`.
        moments: The optimizer's state by name, each laid out as `flat` is.
        steps: [segments] how many updates each has had.
        grad_norm: The last step's gradient norm over all shards, before clipping.
        finite: Whether that norm was finite. If it was not, the step changed nothing.
    """

    def __init__(self, table: SegmentTable) -> None:
        super().__init__(table.parameters, {})
        self.table = table
        self.settings = table.settings

    def bind(self, flat: Tensor, pieces: Sequence[Piece], world: World, sharded: bool, precision: str) -> None:
        """Allocates the state for `flat`, which holds these `pieces` of the weights.

        If it is `sharded`, the other workers hold the rest, and otherwise they hold copies. `precision` is the run's.
        """
        device = flat.device
        self.flat = flat
        self.pieces = pieces
        self._sharers = world if sharded else World(device=world.device)
        self.kernels: Kernels = best_kernels(pieces, len(self.table), device)
        self.moments = {name: torch.zeros_like(flat, requires_grad=False) for name in self.settings.moments}
        self.steps = torch.zeros(len(self.table), dtype=torch.long, device=device)
        self._regularised = self.table.regularised.to(device)
        clip_groups = self.table.clip_groups.to(device)
        self._clipped_together = clip_groups[:, None] == clip_groups  # [segments, segments]
        self._is_matrix = torch.tensor([n in self.table.matrices for n in range(len(self.table))]).to(device)
        self._orthogonalise = Orthogonaliser(pieces, world, sharded, precision)

    def prepare(self, clock: Clock, loss_scale: Tensor | None = None) -> None:
        """Looks up the schedules for the next `step`, which will divide the gradients by fp16's `loss_scale`."""
        self._loss_scale = loss_scale
        self._rates_on_host = self.table.rates(clock)
        self._rates = to_device(self._rates_on_host, self.flat.device)
        # These values remain if DeepSpeed sees a non-finite gradient first, and so never calls `step`.
        self.finite = self.flat.new_zeros((), dtype=torch.bool)
        self.grad_norm = self.flat.new_full((), torch.nan)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Updates this worker's shard. It holds collectives, so every worker must call it."""
        grads = self.flat.grad
        assert grads is not None
        if self._loss_scale is not None:
            grads.div_(self._loss_scale.to(grads.device))
        lr, decay, active, momentum = self._rates

        products = self._products(grads)
        squared_norms = torch.where(active > 0, products[0], 0)
        self.grad_norm = squared_norms.sum().sqrt()
        self.finite = self.grad_norm.isfinite()
        # A non-finite step makes every segment inactive. An `if` here would wait for the GPU.
        active = active * self.finite
        self.steps += active.long()

        inputs = _Inputs(grads, products, self._clip_factors(squared_norms), active, lr, decay, momentum)
        update = _UPDATES[self.settings.name]
        update(self, inputs)

    def forget(self, segments: Tensor) -> None:
        """Clears the state of the segments that are true in this mask."""
        self.steps[segments.to(self.steps.device)] = 0
        for piece in self.pieces:
            if segments[piece.segment]:
                for moment in self.moments.values():
                    piece.of(moment).zero_()

    def _sgd(self, inputs: _Inputs) -> None:
        self._descend_with_momentum(inputs, scale=torch.ones_like(inputs.lr))

    def _lars(self, inputs: _Inputs) -> None:
        """SGD in which each tensor's update is scaled by its trust ratio."""
        trust_ratio = self._trust_ratio(inputs.products, inputs.clip, inputs.decay, self.settings.trust)
        self._descend_with_momentum(inputs, scale=trust_ratio)

    def _adamw(self, inputs: _Inputs) -> None:
        direction = self._adam_direction(inputs, self.settings.betas, self._bias_corrections())
        self._descend(inputs, direction, inputs.lr)

    def _lamb(self, inputs: _Inputs) -> None:
        """AdamW in which each tensor's rate is scaled by its trust ratio."""
        direction = self._adam_direction(inputs, self.settings.betas, self._bias_corrections())
        trust_ratio = self._trust_ratio(self._products(direction), 1, inputs.decay)
        self._descend(inputs, direction, inputs.lr * trust_ratio)

    def _adagrad(self, inputs: _Inputs) -> None:
        """AdamW without a running mean, and with the sum of the squared gradients in the place of their average."""
        no_correction = torch.ones_like(inputs.lr)
        direction = self._adam_direction(inputs, betas=(0.0, 1.0), corrections=[no_correction, no_correction])
        self._descend(inputs, direction, inputs.lr)

    def _muon(self, inputs: _Inputs) -> None:
        """Hidden matrices follow their orthogonalised Nesterov momentum, and all other tensors follow AdamW."""
        others = inputs._replace(active=inputs.active * ~self._is_matrix)
        direction = self._adam_direction(others, self.settings.betas, self._bias_corrections())
        table = torch.stack([inputs.active * self._is_matrix, inputs.clip, inputs.momentum], 1)
        self.kernels.look_ahead(direction, self.moments["mean"], table)

        # The host knows what the rules hold still, but not whether the step is finite. If it is not, `_descend`
        # ignores what comes of this.
        _, _, moves, _ = self._rates_on_host.tolist()
        shapes = {segment: shape for segment, shape in self.table.matrices.items() if moves[segment]}
        self._orthogonalise(direction, shapes, self.settings.newton_schulz_steps)
        self._descend(inputs, direction, inputs.lr)

    def _descend_with_momentum(self, inputs: _Inputs, scale: Tensor) -> None:
        """v = momentum · v + scale · (clip · g + decay · w), and then w −= lr · v."""
        lr = inputs.lr
        if self.settings.lr_in_momentum:
            scale = scale * lr
            lr = torch.ones_like(lr)
        table = torch.stack([inputs.active, scale * inputs.clip, scale * inputs.decay, lr, inputs.momentum], 1)
        self.kernels.momentum(self.flat, inputs.grads, self.moments["velocity"], table, self.settings.nesterov)

    def _adam_direction(self, inputs: _Inputs, betas: tuple[float, float], corrections: Sequence[Tensor]) -> Tensor:
        """Moves the moments, and returns m̂ / (√v̂ + eps) in the memory of the gradients."""
        table = torch.stack([inputs.active, inputs.clip, *corrections], 1)
        self.kernels.adam(inputs.grads, self.moments["mean"], self.moments["square"], table, betas, self.settings.eps)
        return inputs.grads

    def _bias_corrections(self) -> list[Tensor]:
        """1 − beta^t for both of Adam's moments, where t is each segment's own number of updates."""
        return [(1 - beta ** self.steps.double()).float() for beta in self.settings.betas]

    def _descend(self, inputs: _Inputs, direction: Tensor, lr: Tensor) -> None:
        """w −= lr · (direction + decay · w)."""
        table = torch.stack([inputs.active, lr, inputs.decay], 1)
        self.kernels.descend(self.flat, direction, table)

    def _clip_factors(self, squared_norms: Tensor) -> Tensor:
        if not self.settings.clip_norm:
            return torch.ones_like(squared_norms)
        group_norms = (self._clipped_together * squared_norms).sum(1).sqrt()
        return (self.settings.clip_norm / (group_norms + 1e-6)).clamp(max=1)

    def _products(self, x: Tensor) -> tuple[Tensor, ...]:
        """x·x, x·w and w·w of whole tensors, each [segments]. Shards cut across tensors, so this is an all-reduce."""
        partial_sums = self.kernels.products(x, self.flat)
        # An offloaded optimizer is on the host, and the collectives are still on the GPU.
        totals = self._sharers.sum(partial_sums.to(self._sharers.device))
        return totals.to(partial_sums.device).unbind(1)

    def _trust_ratio(self, products: Sequence[Tensor], scale: Tensor | int, decay: Tensor, trust: float = 1) -> Tensor:
        """trust · |w| / |scale · x + decay · w|, from the `_products` of x. It is 1 where either norm is 0."""
        x_x, x_w, w_w = products
        if self.settings.larc:
            # With |x| · |w| for x·w, the square below becomes (scale · |x| + decay · |w|)².
            x_w = (x_x * w_w).sqrt()
        squared_update = scale**2 * x_x + 2 * scale * decay * x_w + decay**2 * w_w
        applies = self._regularised & (w_w > 0) & (squared_update > 0)
        return torch.where(applies, trust * (w_w / squared_update).sqrt(), 1)


_UPDATES: dict[OptimizerName, Callable[[FlatOptimizer, _Inputs], None]] = {
    "lars": FlatOptimizer._lars,
    "sgd": FlatOptimizer._sgd,
    "adamw": FlatOptimizer._adamw,
    "lamb": FlatOptimizer._lamb,
    "adagrad": FlatOptimizer._adagrad,
    "muon": FlatOptimizer._muon,
}
