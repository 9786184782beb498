"""Feeds the steps of a method that has fixed views: which examples they take, and batches with the cached outputs."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from untaught.core.base.clock import Clock
from untaught.core.contract.fixed_views import FixedViews, FrozenOutputs
from untaught.core.engine.engine import Engine
from untaught.core.engine.frozen_cache import FrozenCache, frozen_outputs
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.randomness import derive, permutation
from untaught.data_pipeline.base.threads import run_ahead
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.loading.job import Request
from untaught.data_pipeline.loading.loader import Loader, in_groups


class Placed(NamedTuple):
    """The examples of one micro-batch, and where they stand in the run."""

    positions: Tensor  # [b] counted from the run's first example
    request: Request


def bytes_of_one_draw(engine: Engine, loader: Loader, item: Tensor) -> int:
    """What the cache needs for the outputs of one image's views. `item` is [1]. It is a collective."""
    (outputs,) = frozen_outputs(engine, loader, [Request(item, derive(0, item))])
    return sum(x.nbytes for x in outputs.values())


class FixedSteps:
    """The fixed images of a run, with their cache."""

    def __init__(self, engine: Engine, plan: FixedViews, folder: RunFolder | None) -> None:
        first_order = engine.method.order(0)
        if first_order.ndim > 1 or not 0 < plan.images <= len(first_order) or plan.draws < 1:
            raise UserError(f"`fixed_views` needs single images as examples, and no more than there are: {plan}.")
        self.plan = plan
        self.cache = FrozenCache(engine, plan, first_order[: plan.images].clone(), folder)
        self._engine = engine
        self._takes_all = plan.images == len(first_order)

    def order(self, epoch: int) -> Tensor:
        """The index positions [images] of one pass over the fixed images."""
        if self._takes_all:
            return self._engine.method.order(epoch)
        return self.cache.items[permutation(self.plan.images, self._engine.config.seed, "fixed order", epoch)]

    def prepare(self, loader: Loader, clock: Clock) -> str | None:
        """Runs `Method.prepare`, and then fills the cache if steps will read it. Returns what the method did."""
        device = self._engine.world.device

        def read(name: str, images: int, draws: int) -> Tensor:
            rows = torch.arange(draws)[:, None] * self.plan.images + torch.arange(images)
            self.cache.fill(loader, int(rows.max()) + 1)
            return self.cache.read(rows.flatten(), [name])[name].to(device).float().unflatten(0, rows.shape)

        outputs = FrozenOutputs(self.cache.items.to(device), self.plan.draws, read)
        why_not_train = self._engine.prepare(clock, outputs)
        if not why_not_train and clock.index < self.plan.steps:
            self.cache.fill(loader)
        return why_not_train

    def load_steps(
        self, loader: Loader, examples: Callable[[], Iterable[Placed]]
    ) -> Generator[Sequence[Batch], None, None]:
        """Like `Loader.load_steps`. Each call of `examples` starts anew, since two threads read them."""
        micro_steps = self._engine.micro_steps
        device = self._engine.world.device
        with ExitStack() as stack:
            cached = stack.enter_context(closing(run_ahead(partial(self._read, loader), examples(), micro_steps)))
            loaded = None
            if self.plan.pixels:
                requests = (self.cache.request(self._rows(placed)) for placed in examples())
                loaded = stack.enter_context(closing(loader.load_steps(requests, micro_steps)))
            for step in in_groups(cached, micro_steps):
                yield _JoinedOnUse(step, next(loaded) if loaded else None, device)

    def _rows(self, placed: Placed) -> Tensor:
        items = placed.request.items
        passes = placed.positions // self.plan.images
        # Each image starts at another draw, or a short run would leave the later draws unused.
        draws = (passes + items) % self.plan.draws
        return self.cache.rows_of(items, draws)

    def _read(self, loader: Loader, placed: Placed) -> Batch:
        """A batch on the host, without pixels."""
        request = placed.request
        rows = self._rows(placed)
        return Batch(
            views=[],
            index=request.items,
            labels=loader.index.labels[request.items],
            boxes=torch.empty(len(rows), 0, 4),
            seeds=request.seeds,
            frozen=self.cache.read(rows),
        )


class _JoinedOnUse(Sequence[Batch]):
    """A step's micro-batches. Each goes to the device, and gets its pixels, only when it is indexed."""

    def __init__(self, cached: list[Batch], with_pixels: Sequence[Batch] | None, device: torch.device) -> None:
        self._cached = cached
        self._with_pixels = with_pixels
        self._device = device

    def __len__(self) -> int:
        return len(self._cached)

    def __getitem__(self, number: Any) -> Any:
        cached = self._cached[number].to(self._device)
        frozen = {name: x.float() if x.is_floating_point() else x for name, x in cached.frozen.items()}
        batch = cached if self._with_pixels is None else self._with_pixels[number]
        # The views are fixed, but masks and drop-path still differ from one pass to the next.
        return replace(batch, frozen=frozen, seeds=cached.seeds, _host_seeds=cached._host_seeds)
