"""One optimizer step, on any layout.

The host never waits for the GPU within a step. Whether the gradient was finite is a flag that stays on the device,
and every change of state is computed and then rolled back with `torch.where` if the flag is false.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from untaught.core.assembly.builders import seeded
from untaught.core.base.clock import Clock
from untaught.core.base.world import World, no_exchange
from untaught.core.contract.fixed_views import FrozenOutputs
from untaught.core.contract.method import Loss, Method
from untaught.core.contract.scan import Embed, Scan
from untaught.core.contract.step import Step
from untaught.core.engine.compiling import CompiledBlocks
from untaught.core.engine.config import EngineConfig
from untaught.core.engine.forward import ForwardPasses, Outputs
from untaught.core.engine.model_preparation import prepare_model
from untaught.core.hardware.precision import LossScale
from untaught.core.optim.flat import FlatOptimizer
from untaught.core.optim.segments import SegmentTable
from untaught.core.parts.memory_banks import RowStore
from untaught.core.records.layout_in_use import agree_on_faults
from untaught.core.records.metrics import prefix_reserved_names
from untaught.core.sharding.data_parallel import DataParallel
from untaught.core.sharding.single_process import Replicated
from untaught.core.sharding.zero import STAGES
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.loading.loader import Loader


class Engine:
    """Trains a method one step at a time. It joins the method's forward passes, an optimizer and a sharding.

    Building it rewrites the method in place, as `prepare_model` describes, and moves it to the world's device.
    """

    def __init__(
        self, method: Method, config: EngineConfig, world: World, sharding: type[Replicated] | None = None
    ) -> None:
        """`sharding` replaces the one that the config and the world call for."""
        self.method = method
        self.config = config
        self.world = world
        self._model = prepare_model(method, config, world)
        self.passes = ForwardPasses(self._model, config, world)
        self.micro_steps = self.passes.micro_steps
        rules = [*method.rules(), *config.unfreeze.rules(method)]
        self.optimizer = FlatOptimizer(SegmentTable(method, config.optimizer, rules))
        self.loss_scale = LossScale(world) if config.precision == "fp16" else None
        sharding = sharding or _choose_sharding(config, world)
        self.sharding = sharding(method, self.optimizer, world, config.offload_optimizer, config.precision)
        self._memory_banks = [module for module in method.modules() if isinstance(module, RowStore)]

    @property
    def finite(self) -> Tensor:
        """Whether the last step's gradient was finite, and so the step was taken. All workers have the same flag."""
        return self.optimizer.finite.to(self.world.device)

    def train_step(self, batches: Sequence[Batch], clock: Clock) -> dict[str, Tensor]:
        """Trains on this worker's micro-batches. Returns the step's metrics, which are still on the device."""
        compiled = self._model.compiled
        if compiled and not compiled.checked:
            self._check_compiled(compiled, batches[0], clock)
        metrics = self._attempt_step(batches, clock)
        while self.loss_scale and self.loss_scale.wants_retry(self.finite):
            metrics = self._attempt_step(batches, clock)
        return metrics

    def _attempt_step(self, batches: Sequence[Batch], clock: Clock) -> dict[str, Tensor]:
        stopwatch = self.passes.stopwatch
        self.sharding.begin()
        losses = self.accumulate_gradients(batches, clock)
        with stopwatch.timing("optimizer"):
            self.optimizer.prepare(clock, self.loss_scale.factor if self.loss_scale else None)
            self.sharding.step()
        with torch.no_grad(), stopwatch.timing("state"):
            self._update_state(losses, clock, self.finite)
            metrics = _average([{"loss": loss.value, **prefix_reserved_names(loss.metrics)} for loss in losses])
            if self.loss_scale:
                metrics["loss_scale"] = self.loss_scale.scale
                self.loss_scale.update(self.finite)
        metrics["grad_norm"] = self.optimizer.grad_norm.to(self.world.device)
        return metrics

    # The parts of a step on their own, for checks and monitors.

    def embed(self, batch: Batch, micro_step: int, clock: Clock) -> Outputs:
        """The method's `embed` on one micro-batch, as a step would run it."""
        return self.passes.embed(batch, micro_step, clock)

    def score(self, outputs: Outputs, clock: Clock) -> Loss:
        """The method's `loss` on what `embed` returned, as a step would run it."""
        return self.passes.score(outputs, clock)

    def step(self, clock: Clock) -> Step:
        """The `Step` object that the method would receive at this time. To train, call `train_step`."""
        return self.passes.step(clock)

    def infer(self, embed: Embed, batch: Batch) -> Tensor:
        """`embed(batch)` in evaluation mode. ZeRO-3 gathers the weights for it, so every worker must call it."""
        return self.sharding.call(lambda: self.passes.infer(embed, batch))

    @torch.no_grad()
    def frozen(self, batch: Batch) -> Outputs:
        """The method's `frozen` on one micro-batch. As with `infer`, every worker must call it."""
        with self.passes.evaluating():
            return self.sharding.call(lambda: self.method.frozen(batch))

    # Gradients.

    def accumulate_gradients(self, batches: Sequence[Batch], clock: Clock) -> list[Loss]:
        """Runs the step's forward and backward passes. Returns one loss for each micro-batch, or one for them all.

        A micro-batch is indexed only when it is used, since on a GPU indexing is what makes its pixels.
        """
        if self._caches_gradients:
            return [self._backward_with_gradient_cache(batches, clock)]
        return [self._backward_directly(batches[micro_step], micro_step, clock) for micro_step in range(len(batches))]

    @property
    def _caches_gradients(self) -> bool:
        """Whether the loss needs more examples at once than one micro-batch holds."""
        return self.micro_steps > 1 and not self.method.separable

    def _backward_directly(self, batch: Batch, micro_step: int, clock: Clock) -> Loss:
        def compute_loss() -> Loss:
            return self.score(self.embed(batch, micro_step, clock), clock)

        last = micro_step == self.micro_steps - 1
        return self._differentiate(compute_loss, weight=1 / self.micro_steps, last=last)

    def _backward_with_gradient_cache(self, batches: Sequence[Batch], clock: Clock) -> Loss:
        """Gradient caching, which gives the whole batch's gradient in the memory of one micro-batch."""
        micro_steps = range(len(batches))
        teacher_outputs: deque[Any] = deque()

        def embed(micro_step: int) -> Outputs:
            return self.embed(batches[micro_step], micro_step, clock)

        # 1. Embed every micro-batch without a graph.
        with torch.no_grad(), self.passes.caching_teachers(teacher_outputs, replaying=False):
            parts = [self.sharding.call(partial(embed, micro_step)) for micro_step in micro_steps]
        outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        # 2. Take the loss on all of them, and its gradient with respect to the embeddings.
        leaves = {name: x.requires_grad_() for name, x in outputs.items() if x.is_floating_point()}
        loss = self._differentiate(lambda: self.score(outputs, clock), weight=1.0, last=False)
        gradients = {name: x.grad.chunk(len(batches)) for name, x in leaves.items() if x.grad is not None}

        # 3. Embed each micro-batch again with a graph. By the chain rule, the dot product of its embeddings with
        # their cached gradient has the same gradient as the loss.
        def surrogate_loss(micro_step: int) -> Tensor:
            replayed = embed(micro_step)
            products = [(replayed[name] * gradient[micro_step]).sum() for name, gradient in gradients.items()]
            return torch.stack(products).sum()

        with self.passes.caching_teachers(teacher_outputs, replaying=True):
            for micro_step in micro_steps:
                last = micro_step == micro_steps[-1]
                self._backward(self.sharding.call(partial(surrogate_loss, micro_step)), last)
        return loss

    def _differentiate(self, compute_loss: Callable[[], Loss], weight: float, last: bool) -> Loss:
        """Back-propagates `weight` times the loss, and returns the loss as the method gave it."""
        losses = []

        # DeepSpeed hooks its backward pass onto the result of `call`, which must therefore be a plain tensor.
        def weighted_value() -> Tensor:
            loss = compute_loss()
            losses.append(loss)
            factor = weight * self.loss_scale.factor if self.loss_scale else weight
            return loss.value * factor

        self._backward(self.sharding.call(weighted_value), last)
        return losses[0]

    def _backward(self, value: Tensor, last: bool) -> None:
        # A checkpointed block runs again here, and BatchNorm must not count its examples twice.
        recomputing = self._model.norm.unrecorded() if self.config.activation_checkpointing else nullcontext()
        with self.passes.stopwatch.timing("backward"), recomputing:
            self.sharding.backward(value, last)

    def _check_compiled(self, compiled: CompiledBlocks, batch: Batch, clock: Clock) -> None:
        """Makes each kind of forward pass that a step will, on this worker alone, and keeps nothing of them."""
        teacher_outputs: deque[Any] = deque()

        def embed(with_graph: bool, replaying: bool) -> None:
            with torch.set_grad_enabled(with_graph), self.passes.caching_teachers(teacher_outputs, replaying):
                self.embed(batch, 0, clock)

        with no_exchange(), self._model.norm.unrecorded(), compiled.checking(self.world.device):
            if self._caches_gradients:
                embed(with_graph=False, replaying=False)
                embed(with_graph=True, replaying=True)
            else:
                embed(with_graph=True, replaying=False)
        agree_on_faults(self.world)

    # State other than the weights.

    def _update_state(self, losses: Sequence[Loss], clock: Clock, finite: Tensor) -> None:
        """Moves BatchNorm's running statistics, the teachers and the method's buffers, if `finite`."""
        self._model.norm.commit(finite)
        for teacher in self._model.teachers:
            teacher.follow(clock, finite, self.sharding.local)
        overrides_update = type(self.method).update is not Method.update
        if overrides_update:
            self._run_update(self._global_statistics(losses), clock, finite)

    def _global_statistics(self, losses: Sequence[Loss]) -> dict[str, Tensor]:
        """Combines what the losses have left for `update`, over micro-batches and workers."""
        own_means = _average([loss.means for loss in losses])
        statistics = {name: self.world.mean(x) for name, x in own_means.items()}
        for name in losses[0].rows:
            own = torch.cat([loss.rows[name] for loss in losses])  # [this worker's examples, ...]
            statistics[name] = self.world.gather(own, self.micro_steps)  # [batch_size, ...]
        return statistics

    def _run_update(self, statistics: dict[str, Tensor], clock: Clock, finite: Tensor) -> None:
        """`update` always runs, and `torch.where` rolls the buffers back after a skipped step, to avoid a GPU sync."""
        before = {name: buffer.clone() for name, buffer in self._plain_buffers()}
        self.method.update(statistics, self.step(clock))
        for name, buffer in self._plain_buffers():
            torch.where(finite, buffer, before[name], out=buffer)
        for bank in self._memory_banks:
            bank.settle(finite)

    def _plain_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """The buffers that are rolled back from a copy. BatchNorm layers and memory banks roll back their own."""
        in_banks = {bank.rows for bank in self._memory_banks}
        for name, buffer in self._model.norm.other_buffers(self.method):
            if buffer not in in_banks:
                yield name, buffer

    # Between steps.

    @torch.no_grad()
    def refresh(self, clock: Clock, loader: Loader, new_scan: Callable[..., Scan] = Scan) -> None:
        """Runs `Method.refresh`, which may scan the data set, read whole parameters and reset layers."""
        seed = int(derive(self.config.seed, "refresh", clock.index))
        scan = new_scan(
            loader, self.world, self.config.examples_per_worker, self.method.data.image_size, seed, self.infer
        )
        step = self.passes.step(clock, _reset=self.reset_module, _read=self.read_parameter)
        with seeded(seed, device=self.world.device):
            self.method.refresh(step, scan)

    @torch.no_grad()
    def prepare(self, clock: Clock, outputs: FrozenOutputs) -> str | None:
        """Runs `Method.prepare`. It draws the same random numbers at whichever step the run starts."""
        with seeded(self.config.seed, "prepare", device=self.world.device):
            return self.method.prepare(self.step(replace(clock, index=0)), outputs)

    def read_parameter(self, parameter: nn.Parameter) -> Tensor:
        """A whole copy of a parameter, however it is sharded. Every worker must call it."""
        with self.sharding.editing([parameter]):
            return parameter.detach().clone()

    def reset_module(self, module: nn.Module) -> None:
        """Initialises a module's layers again, and clears their optimizer state. Every worker must call it."""
        with self.sharding.editing(list(module.parameters())):
            for layer in module.modules():
                reset_parameters = getattr(layer, "reset_parameters", None)
                if reset_parameters:
                    reset_parameters()
        self.optimizer.forget(self.optimizer.table.covered_by(module))


def _choose_sharding(config: EngineConfig, world: World) -> type[Replicated]:
    if config.zero:
        return STAGES[config.zero]
    return DataParallel if world.size > 1 else Replicated


def _average(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The mean of each named tensor over the micro-batches."""
    return {name: torch.stack([part[name].detach() for part in parts]).mean(0) for name in parts[0]}
