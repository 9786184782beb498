"""A method's forward passes: their precision, their randomness and what they may see."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from untaught.core.assembly.builders import seeded
from untaught.core.assembly.fast_schedule import Effort
from untaught.core.base.clock import Clock
from untaught.core.base.world import World
from untaught.core.contract.method import Loss
from untaught.core.contract.scan import Embed
from untaught.core.contract.step import Step
from untaught.core.engine.config import EngineConfig, count_micro_steps
from untaught.core.engine.model_preparation import PreparedModel
from untaught.core.engine.stopwatch import Stopwatch
from untaught.core.hardware.precision import autocast
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.loading.batch import Batch

Outputs = dict[str, Tensor]  # what `Method.embed` returns: named tensors of shape [examples, ...]


class ForwardPasses:
    """Calls a method's `embed` and `loss` as training does. It has no optimizer, so a dry run can use it too."""

    def __init__(self, model: PreparedModel, config: EngineConfig, world: World) -> None:
        self._model = model
        self._method = model.method
        self._config = config
        self._world = world
        self.micro_steps = count_micro_steps(config, world.size)
        self.stopwatch = Stopwatch(world.device)
        self.last_embeddings: Tensor | None = None  # [examples, dim] of the first view, as the last loss saw them

    def effort(self, clock: Clock) -> Effort:
        """The shares of the views' size and of their tokens that `--fast` keeps at this step."""
        if self._config.fast and self._method.any_size:
            return self._config.fast.at(clock)
        return Effort()

    def embed(self, batch: Batch, micro_step: int, clock: Clock) -> Outputs:
        """Runs `Method.embed` under autocast. The same arguments give the same random draws, so it can be replayed."""
        world = self._world
        self._model.noise.begin(batch._seeds(host=True), self.effort(clock).tokens)
        dropout = seeded(self._config.seed, "dropout", clock.index, micro_step, world.rank, device=world.device)
        # The fused attention kernels have no second derivative.
        attention = sdpa_kernel(SDPBackend.MATH) if self._method.double_backward else nullcontext()
        with self.stopwatch.timing("forward"), dropout, attention, self._autocast():
            outputs = self._method.embed(batch, self.step(clock, _sees_others=False))
        _check_one_row_per_example(outputs, len(batch))
        return {name: _at_least_fp32(output) for name, output in outputs.items()}

    def score(self, outputs: Outputs, clock: Clock) -> Loss:
        """Runs `Method.loss` without autocast. Unless the loss is separable, it sees the other workers."""
        self._keep_embeddings(outputs)
        separable = self._method.separable
        batch_norm_span = nullcontext() if separable else self._model.norm.whole_batch()
        with self.stopwatch.timing("loss"), batch_norm_span:
            loss = self._method.loss(dict(outputs), self.step(clock, _sees_others=not separable))
        return loss if isinstance(loss, Loss) else Loss(loss)

    def infer(self, embed: Embed, batch: Batch) -> Tensor:
        """Calls `embed(batch)` within `evaluating`. The result is at least fp32."""
        with self.evaluating():
            return _at_least_fp32(embed(batch))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within it the model is in evaluation mode, uncompiled and under autocast."""
        was_training = {module: module.training for module in self._method.modules()}
        self._method.eval()
        eager = torch.compiler.set_stance("force_eager") if self._config.compile else nullcontext()
        with self._autocast(), eager:
            yield
        for module, training in was_training.items():
            module.training = training

    @contextmanager
    def caching_teachers(self, outputs: deque[Any], replaying: bool) -> Iterator[None]:
        """Within it, teachers append what they compute to `outputs`, or when `replaying` take it from there.

        A replay also leaves BatchNorm's running statistics alone, since the first pass has counted its examples.
        """
        for teacher in self._model.teachers:
            teacher.outputs = outputs
            teacher.replaying = replaying
        with self._model.norm.unrecorded() if replaying else nullcontext():
            yield
        for teacher in self._model.teachers:
            teacher.outputs = None

    def step(self, clock: Clock, **abilities: Any) -> Step:
        """The `Step` that a method's members receive. `abilities` are its private fields that differ among them."""
        return Step(
            **asdict(clock),
            _seed=self._config.seed,
            _world=self._world,
            _norm=self._model.norm,
            _micro_steps=self.micro_steps,
            **abilities,
        )

    def _keep_embeddings(self, outputs: Outputs) -> None:
        """Monitors look at them for a collapse."""
        embeddings = outputs.get(self._method.embedding)  # [examples, ..., dim]
        if embeddings is not None and embeddings.ndim > 1:
            by_view = embeddings.detach().reshape(len(embeddings), -1, embeddings.shape[-1])
            self.last_embeddings = by_view[:, 0]

    def _autocast(self) -> AbstractContextManager[Any]:
        return autocast(self._world.device, self._config.precision)


def _check_one_row_per_example(outputs: Outputs, examples: int) -> None:
    for name, output in outputs.items():
        if output.shape[:1] != (examples,):
            raise UserError(
                f"embed must return one row per example, but {name!r} has shape {tuple(output.shape)} for "
                f"{examples} examples. Stack several views along dimension 1."
            )


def _at_least_fp32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x
