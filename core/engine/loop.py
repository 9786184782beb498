"""The one training loop. `training/trainer.py` adds a run folder to it, and the linear probes use it bare."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from untaught.core.assembly.fast_schedule import shrunk
from untaught.core.base.clock import Clock
from untaught.core.base.world import World
from untaught.core.contract.fixed_views import FixedViews
from untaught.core.contract.method import Method
from untaught.core.engine.config import EngineConfig
from untaught.core.engine.engine import Engine
from untaught.core.engine.fixed_steps import FixedSteps, Placed, bytes_of_one_draw
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.index.stream import Stream
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.loading.job import Request
from untaught.data_pipeline.storage.cache import size_in_bytes

_FIRST_ITEMS = 1024  # that are remembered of the first epoch's order


class StepLoader(Protocol):
    """What the loop needs of a loader. A method with `refresh` or `frozen`, and `--fast`, need a whole `Loader`."""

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
        self.fixed: FixedSteps | None = None  # after `prepare`, if the method has fixed views
        self._is_prepared = False
        self.refreshes = True  # False leaves out the method's `refresh`, so that steps can be timed alone.

    @cached_property
    def draw_bytes(self) -> int:
        """What the cache needs for one draw of one image, or 0 if the method has no `frozen`. It is a collective."""
        if type(self.method).frozen is Method.frozen:
            return 0
        return bytes_of_one_draw(self.engine, self.loader, self.first_items[:1])

    def fixed_views(self, clock: Clock) -> FixedViews | None:
        """The method's fixed views in a run that is as long as this clock's. The first call is a collective."""
        if not self.draw_bytes:
            return None
        room = size_in_bytes(self.engine.config.frozen_cache) // self.draw_bytes
        plan = self.method.fixed_views(clock, room)
        if plan and plan.images * plan.draws > room:
            raise UserError(f"frozen_cache has room for {room:,} views, and the method asks for more: {plan}.")
        return plan

    def prepare(
        self, folder: RunFolder | None = None, stop_requested: Callable[[], bool] = lambda: False
    ) -> str | None:
        """Does the frozen work, and keeps it in `folder` or else in memory. `steps` calls this if nobody has.

        If the method finds nothing to learn, the clock moves to the last step, and this returns the reason.
        """
        self._is_prepared = True
        plan = self.fixed_views(self.clock) if self.clock.index < self.clock.total else None
        if plan is None:
            return None
        self.fixed = FixedSteps(self.engine, plan, folder)
        self.fixed.cache.stop_requested = stop_requested
        self.fixed.cache.announce(self.draw_bytes)
        why_not_train = self.fixed.prepare(self.loader, self.clock)
        if why_not_train:
            self.fixed = None
            self.clock = self.clock_at(self.clock.total - 1)
        return why_not_train

    @contextmanager
    def trying(self, fixed: FixedSteps | None) -> Iterator[None]:
        """Within it, steps take these fixed views, or none, and nothing is prepared. It serves to time them."""
        self.fixed = fixed
        self._is_prepared = True
        yield
        self.fixed = None
        self._is_prepared = False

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

        Loading runs ahead of training, but never past a refresh or a change of the views.
        """
        if not self._is_prepared:
            self.prepare()
        step = self.clock.index
        while step < self.clock.total:
            if self._refresh_due(step):
                self._refresh(step)
            with closing(self._load_from(step)) as loaded:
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

    def is_fixed(self, step: int) -> bool:
        """Whether this step reads the cached outputs of fixed views."""
        return self.fixed is not None and step < self.fixed.plan.steps

    def _load_from(self, start: int) -> Generator[Sequence[Batch], None, None]:
        loader = self._loader_at(start)
        if self.fixed and self.is_fixed(start):
            return self.fixed.load_steps(loader, partial(self._examples, start))
        requests = (placed.request for placed in self._examples(start))
        return loader.load_steps(requests, self.engine.micro_steps)

    def _loader_at(self, step: int) -> Any:
        """The loader, with the smaller views that `--fast` asks for at this step."""
        share = self._size_share(step)
        fast = self.engine.config.fast
        if fast and share < 1:
            return replace(self.loader, views=shrunk(self.loader.views, share, fast, self.method))
        return self.loader

    def _examples(self, start: int) -> Iterator[Placed]:
        """This worker's part of every micro-step, from step `start` to the next refresh or change of the views."""
        stream = Stream(self.method.order, self.clock.epoch_size)
        if self.fixed:
            stream = Stream(self.fixed.order, self.fixed.plan.images)
        batch_size = self.clock.batch_size
        starts_fixed = self.is_fixed(start)
        for step in range(start, self.clock.total):
            views_change = self._size_share(step) != self._size_share(start) or self.is_fixed(step) != starts_fixed
            if step > start and (self._refresh_due(step) or views_change):
                return
            first_example = step * batch_size  # counted from the start of the run
            examples = stream.take(first_example, batch_size)
            # The global batch is cut into micro-steps, and each micro-step across the workers.
            places = torch.arange(batch_size).view(self.engine.micro_steps, self.world.size, -1)
            for own_places in places[:, self.world.rank]:  # [micro_batch]
                positions = first_example + own_places
                yield Placed(positions, Request(examples[own_places], derive(self._seed, "position", positions)))
