"""The one training loop. `training/trainer.py` adds a run folder to it, and the linear probes use it bare."""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from untaught.core.assembly.fast_schedule import shrunk
from untaught.core.base.clock import Clock
from untaught.core.base.world import World
from untaught.core.contract.method import Method
from untaught.core.engine.config import EngineConfig
from untaught.core.engine.engine import Engine
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.index.stream import Stream
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.loading.job import Request

_FIRST_ITEMS = 1024  # that are remembered of the first epoch's order


class StepLoader(Protocol):
    """What the loop needs of a loader. A method with `refresh`, and `--fast`, need a whole `Loader`."""

    def load_steps(self, requests: Iterable[Request], micro_steps: int) -> Generator[Sequence[Batch], None, None]:
        """One micro-batch for each request, in groups of `micro_steps`."""


class Loop:
    """Feeds an engine with the batches of each step, in the method's order, and keeps the clock."""

    def __init__(
        self, method: Method, config: EngineConfig, world: World, loader: StepLoader, first_step: int = 0
    ) -> None:
        self.method = method
        self.world = world
        self.loader: Any = loader
        self._seed = config.seed
        order = method.order(0)  # [examples] or [examples, items], of index positions
        self.clock = config.clock(len(order), first_step)
        self.items_per_example = order[0].numel()
        self.first_items = order.flatten()[:_FIRST_ITEMS].clone()  # for monitors, since `order` can be costly
        self.engine = Engine(method, config, world)
        self.seconds_waited = 0.0  # for data, in all steps so far
        self.refreshes = True  # False leaves out the method's `refresh`, so that steps can be timed alone.

    def steps(self) -> Generator[dict[str, Tensor], None, None]:
        """Trains, and yields each step's metrics once `clock` has moved past that step. Close it when done."""
        with closing(self.batches()) as steps:
            asked_at = time.perf_counter()
            for batches in steps:
                self.seconds_waited += time.perf_counter() - asked_at
                metrics = self.engine.train_step(batches, self.clock)
                self.clock = self.clock_at(self.clock.index + 1)
                yield metrics
                asked_at = time.perf_counter()

    def batches(self) -> Generator[Sequence[Batch], None, None]:
        """Yields this worker's micro-batches for each step, and runs the method's `refresh` where it is due.

        Loading runs ahead of training, but never past a refresh or a change of the views' size.
        """
        step = self.clock.index
        while step < self.clock.total:
            if self._refresh_due(step):
                self._refresh(step)
            loader = self._loader_at(step)
            with closing(loader.load_steps(self._requests(step), self.engine.micro_steps)) as loaded:
                for batches in loaded:
                    step += 1
                    yield batches

    def clock_at(self, step: int) -> Clock:
        """The run's clock as it stands after `step` steps."""
        return replace(self.clock, index=step)

    def _refresh_due(self, step: int) -> bool:
        return self.refreshes and self.method.refresh_due(self.clock_at(step))

    def _refresh(self, step: int) -> None:
        began_at = time.perf_counter()
        self.engine.refresh(self.clock_at(step), self.loader)
        # `steps` counts all the time between two steps as a wait for data, but this was the method's own work.
        self.seconds_waited -= time.perf_counter() - began_at

    def _size_share(self, step: int) -> float:
        return self.engine.passes.effort(self.clock_at(step)).size

    def _loader_at(self, step: int) -> StepLoader:
        """The loader, with the smaller views that `--fast` asks for at this step."""
        share = self._size_share(step)
        if share < 1:
            return replace(self.loader, views=shrunk(self.loader.views, share, self.method))
        return self.loader

    def _requests(self, start: int) -> Iterator[Request]:
        """This worker's part of every micro-step, from step `start` to the next refresh or change of size."""
        stream = Stream(self.method.order, self.clock.epoch_size)
        batch_size = self.clock.batch_size
        for step in range(start, self.clock.total):
            if step > start and (self._refresh_due(step) or self._size_share(step) != self._size_share(start)):
                return
            first_example = step * batch_size  # counted from the start of the run
            examples = stream.take(first_example, batch_size)
            # The global batch is cut into micro-steps, and each micro-step across the workers.
            places = torch.arange(batch_size).view(self.engine.micro_steps, self.world.size, -1)
            for own_places in places[:, self.world.rank]:  # [micro_batch]
                seeds = derive(self._seed, "position", first_example + own_places)
                yield Request(examples[own_places], seeds)
