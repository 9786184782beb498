"""Requests to batches, ahead of the training step."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.data_pipeline.batch import Batch
from untaught.data_pipeline.cache import DEFAULT_SIZE
from untaught.data_pipeline.cropping import Cropper, Job, Request
from untaught.data_pipeline.devices import to_device
from untaught.data_pipeline.executors import ExecutorName, new_executor
from untaught.data_pipeline.fetcher import Fetcher
from untaught.data_pipeline.index import Index
from untaught.data_pipeline.normalisation import Normalisation
from untaught.data_pipeline.operations import apply_operations
from untaught.data_pipeline.parameters import ViewParameters
from untaught.data_pipeline.randomness import derive
from untaught.data_pipeline.resident import ResidentImages
from untaught.data_pipeline.threads import ChunkedPool, run_ahead
from untaught.data_pipeline.views import View

_VALUES_IN_CACHE = 2**21  # that a CPU takes through all of a view's operations at a time


@dataclass(frozen=True)
class Loader:
    index: Index
    views: Sequence[View]
    normalisation: Normalisation
    executor: ExecutorName
    device: torch.device
    threads: int
    resident: ResidentImages | None = None
    cache_size: str = DEFAULT_SIZE
    report: Callable[[int, str], None] = lambda row, reason: None  # hears of each bad row, from any thread
    busy: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("read", "crop", "finish"), 0.0))  # seconds

    def load(self, requests: Iterable[Request], ahead: int = 1) -> Generator[Batch, None, None]:
        """One batch for each request. Its `index` differs from the request where a file is bad. Close it when done."""
        compute_threads = torch.get_num_threads()
        try:
            with (
                closing(_Stages(self)) as stages,
                closing(run_ahead(stages.read, stages.announced(requests), depth=ahead)) as read,
                closing(run_ahead(stages.crop, read, depth=ahead)) as cropped,
            ):
                if self.device.type == "cpu":
                    # The step fills every core, and a thread beside it stalls them all. Taking turns is faster.
                    yield from map(stages.finish, cropped)
                    return
                with closing(run_ahead(stages.finish, cropped, depth=ahead)) as finished:
                    for batch in finished:
                        others = (x for x in vars(batch).values() if isinstance(x, Tensor) and x.is_cuda)
                        for tensor in (*batch.views, *others):
                            tensor.record_stream(torch.cuda.current_stream(self.device))
                        yield batch
        finally:
            torch.set_num_threads(compute_threads)  # the loader's threads changed the default for new ones

    def load_in_order(self, rows: Tensor, batch_size: int, seed: int = 0) -> Generator[Batch, None, None]:
        return self.load(Request(part, derive(seed, part)) for part in rows.split(batch_size))


class _Stages:
    """One pass of a loader. Its stages may run in different threads; on a GPU each has a stream of its own."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        draws = [(view, draw) for view in loader.views for draw in range(view.count)]
        self.views = [view for view, _ in draws]
        self.pool, self.fetcher = ChunkedPool(loader.threads), Fetcher(loader.index, loader.cache_size)
        executor = new_executor(loader.executor, self.views, loader.device, self.pool)
        self.cropper = Cropper(
            self.fetcher,
            draws,
            loader.normalisation,
            executor,
            self.pool,
            loader.resident,
            loader.device,
            loader.report,
        )
        on_gpu = loader.device.type == "cuda"
        self.streams = {stage: torch.cuda.Stream(loader.device) for stage in ("crop", "finish") if on_gpu}
        statistics = torch.tensor([loader.normalisation.mean, loader.normalisation.std], device=loader.device)
        self.mean, self.std = statistics[..., None, None]

    def close(self) -> None:
        self.pool.close()
        self.fetcher.close()

    def announced(self, requests: Iterable[Request]) -> Iterator[Request]:
        """The same requests, each some way after its downloads have started."""
        waiting: deque[Request] = deque()
        resident, remote = self.loader.resident, False
        for request in requests:
            rows = request.rows.flatten()
            remote |= self.fetcher.read_ahead(rows[resident.sizes[rows, 0] == 0] if resident else rows)
            waiting.append(request)
            if not remote or len(waiting) > max(self.fetcher.reach // len(rows), 1):
                yield waiting.popleft()
        yield from waiting

    def read(self, request: Request) -> Job:
        with self._on("read"):
            return self.cropper.read(request)

    def crop(self, job: Job) -> tuple[Job, list[Tensor]]:
        with self._on("crop"):
            return job, self.cropper.crop(job)

    def finish(self, cropped: tuple[Job, list[Tensor]]) -> Batch:
        job, crops = cropped
        rows, seeds = job.rows.view_as(job.request.rows), job.request.seeds
        boxes = torch.stack([drawn.box for drawn in job.drawn], 1) / job.sizes.repeat(1, 2)[:, None]
        about = (rows, self.loader.index.labels[rows], boxes.unflatten(0, rows.shape), seeds, job.request.rows)
        with self._on("finish"), torch.autocast(self.loader.device.type, enabled=False):
            views = list(map(self._finish_view, self._with_resident(job, crops), job.drawn))
            if rows.ndim > 1:
                views = [view.unflatten(0, rows.shape) for view in views]
            return Batch(views, *about).to(self.loader.device)

    def _with_resident(self, job: Job, crops: list[Tensor]) -> list[Tensor]:
        if not (self.loader.resident and job.held.any()):
            return crops
        rows, boxes = job.rows[job.held], [drawn.box[job.held] for drawn in job.drawn]
        held = self.loader.resident.crop(rows, self.views, boxes, self.loader.device)
        held = list(map(self.cropper.with_channels, held))
        if not crops:
            return held
        order = to_device(job.held.argsort(stable=True).argsort(), self.loader.device)
        return [torch.cat(both)[order] for both in zip(crops, held, strict=True)]

    def _finish_view(self, crops: Tensor, drawn: ViewParameters) -> Tensor:
        count = max(_VALUES_IN_CACHE // crops[0].numel(), 1)
        if not crops.is_cpu or len(crops) <= count or drawn.view.then or drawn.view.grid:
            return _channels_last(self._finished(crops, drawn))
        images = torch.empty(crops.shape, memory_format=torch.channels_last)

        def finish_some(starts: Sequence[int]) -> list[Tensor]:
            parts = (slice(start, start + count) for start in starts)
            return [images[rows].copy_(self._finished(crops[rows], drawn[rows])) for rows in parts]

        self.pool.map(finish_some, range(0, len(crops), count))
        return images

    def _finished(self, crops: Tensor, drawn: ViewParameters) -> Tensor:
        view, images = drawn.view, apply_operations(crops, drawn)
        leading, images = images.shape[:-3], images.flatten(0, -4)
        if view.then:
            images = view.then(images)
        if view.standardise:
            images = F.layer_norm(images, images.shape[1:], eps=1e-4)
        elif view.normalise:
            images = (images - self.mean if view.then else images.sub_(self.mean)).div_(self.std)
        return _channels_last(images).unflatten(0, leading) if view.grid else images

    @contextmanager
    def _on(self, stage: str) -> Iterator[None]:
        """Ends by waiting, in this thread alone: DALI and nvJPEG reuse memory without regard to our streams."""
        start = time.perf_counter()
        if (stream := self.streams.get(stage)) is not None:
            torch.cuda.set_device(self.loader.device)  # a new thread starts on the first GPU
            with torch.cuda.stream(stream):
                yield
            stream.synchronize()
        else:
            yield
        self.loader.busy[stage] += time.perf_counter() - start


def _channels_last(images: Tensor) -> Tensor:
    """Convolutions follow their input's layout, and this one is the faster on CPUs and on tensor cores."""
    return images.contiguous(memory_format=torch.channels_last) if images.ndim == 4 else images
