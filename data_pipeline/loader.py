"""Requests to batches, ahead of the training step."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.data_pipeline.batch import Batch
from untaught.data_pipeline.executors import ExecutorName, carefully, new_executor
from untaught.data_pipeline.index import Index
from untaught.data_pipeline.operations import apply_operations
from untaught.data_pipeline.parameters import ViewParameters, draw_parameters
from untaught.data_pipeline.randomness import derive
from untaught.data_pipeline.reader import Picture, decode_with_pillow, read_picture
from untaught.data_pipeline.resident import ResidentImages
from untaught.data_pipeline.settings import Settings
from untaught.data_pipeline.threads import ChunkedPool, run_ahead
from untaught.data_pipeline.views import Positive, View

PIXELS_AT_ONCE = 2**27  # that are decoded together; a batch of camera photographs has twenty times as many


class Normalisation(Settings):
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)


class Request(NamedTuple):
    rows: Tensor  # [b] or [b, k] rows of the index
    seeds: Tensor  # [b]


@dataclass(frozen=True)
class Loader:
    index: Index
    views: Sequence[View]
    normalisation: Normalisation
    executor: ExecutorName
    device: torch.device
    threads: int
    resident: ResidentImages | None = None

    def load(self, requests: Iterable[Request], ahead: int = 1) -> Generator[Batch, None, None]:
        """One batch for each request. Close it when done."""
        compute_threads = torch.get_num_threads()
        try:
            with (
                closing(_Stages(self)) as stages,
                closing(run_ahead(stages.read, requests, depth=ahead)) as read,
                closing(run_ahead(stages.crop, read, depth=ahead)) as cropped,
            ):
                if self.device.type == "cpu":
                    # The step fills every core, and a thread beside it stalls them all. Taking turns is faster.
                    yield from map(stages.finish, cropped)
                    return
                with closing(run_ahead(stages.finish, cropped, depth=ahead)) as finished:
                    for batch in finished:
                        for tensor in (*batch.views, batch.index, batch.labels, batch.boxes, batch.seeds):
                            tensor.record_stream(torch.cuda.current_stream(self.device))
                        yield batch
        finally:
            torch.set_num_threads(compute_threads)  # the loader's threads changed the default for new ones

    def load_in_order(self, rows: Tensor, batch_size: int, seed: int = 0) -> Generator[Batch, None, None]:
        return self.load(Request(part, derive(seed, part)) for part in rows.split(batch_size))


class _Job(NamedTuple):
    request: Request
    sizes: Tensor  # [n, 2]
    drawn: list[ViewParameters]  # for each draw of each view
    held: Tensor  # [n] whether the image is resident
    pictures: list[Picture]  # the others


class _Stages:
    """One pass of a loader. Its stages may run in different threads; on a GPU each has a stream of its own."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.draws = [(view, draw) for view in loader.views for draw in range(view.count)]
        self.views = [view for view, _ in self.draws]
        self.pool = ChunkedPool(loader.threads)
        self.executor = new_executor(loader.executor, self.views, loader.device, self.pool)
        on_gpu = loader.device.type == "cuda"
        self.crop_stream, self.finish_stream = (torch.cuda.Stream(loader.device) if on_gpu else None for _ in range(2))
        statistics = torch.tensor([loader.normalisation.mean, loader.normalisation.std], device=loader.device)
        self.mean, self.std = statistics[..., None, None]

    def close(self) -> None:
        self.pool.close()

    def read(self, request: Request) -> _Job:
        rows, resident = request.rows.flatten(), self.loader.resident
        sizes = resident.sizes[rows] if resident else torch.zeros(len(rows), 2, dtype=torch.long)
        unread = sizes[:, 0] == 0
        pictures = self.pool.map(lambda files: list(map(read_picture, files)), self.loader.index.files(rows[unread]))
        sizes[unread] = _sizes(pictures)
        side = resident.side if resident else 0
        held = sizes.amax(1) <= side
        if resident and (small := decode_with_pillow([p for p in pictures if max(p.height, p.width) <= side])):
            new = unread & held
            sizes[new] = _sizes(small)
            resident.keep(rows[new], sizes[new], carefully(partial(self.executor.decode, side=side), small))
        large = [p for p in pictures if max(p.height, p.width) > side]
        return _Job(request, sizes, self._draw(request, sizes), held, large)

    def _draw(self, request: Request, sizes: Tensor) -> list[ViewParameters]:
        seeds = derive(request.seeds[:, None], "item", torch.arange(request.rows[0].numel())).flatten()
        return [draw_parameters(view, sizes, derive(seeds, view.name, draw)) for view, draw in self.draws]

    def crop(self, job: _Job) -> tuple[_Job, list[Tensor]]:
        places, parts = (~job.held).nonzero()[:, 0], []
        counts = (job.sizes[places].prod(1).cumsum(0) // PIXELS_AT_ONCE).unique_consecutive(return_counts=True)[1]
        for end, count in zip(counts.cumsum(0).tolist(), counts.tolist(), strict=True):
            pictures, own = (
                self.pool.map(decode_with_pillow, job.pictures[end - count : end]),
                places[end - count : end],
            )
            if not (upright := _sizes(pictures)).equal(job.sizes[own]):
                job.sizes[own] = upright
                job = job._replace(drawn=self._draw(job.request, job.sizes))
            boxes = [drawn.box[own] for drawn in job.drawn]
            with self._on(self.crop_stream):
                parts.append(carefully(partial(self.executor.crop, boxes=boxes), pictures))
        with self._on(self.crop_stream):
            crops = [torch.cat(view) if len(view) > 1 else view[0] for view in zip(*parts, strict=True)]
        return job._replace(pictures=[]), crops

    def finish(self, cropped: tuple[_Job, list[Tensor]]) -> Batch:
        job, crops = cropped
        rows, seeds = job.request
        boxes = torch.stack([drawn.box for drawn in job.drawn], 1) / job.sizes.repeat(1, 2)[:, None]
        about = (rows, self.loader.index.labels[rows], boxes.unflatten(0, rows.shape), seeds)
        with self._on(self.finish_stream), torch.autocast(self.loader.device.type, enabled=False):
            views = list(map(self._finish_view, self._with_resident(job, crops), job.drawn))
            if rows.ndim > 1:
                views = [view.unflatten(0, rows.shape) for view in views]
            return Batch(views, *about).to(self.loader.device)

    def _with_resident(self, job: _Job, crops: list[Tensor]) -> list[Tensor]:
        if not (self.loader.resident and job.held.any()):
            return crops
        rows, boxes = job.request.rows.flatten()[job.held], [drawn.box[job.held] for drawn in job.drawn]
        held = self.loader.resident.crop(rows, self.views, boxes, self.loader.device)
        if not crops:
            return held
        order = job.held.argsort(stable=True).argsort().to(self.loader.device, non_blocking=True)
        return [torch.cat(both)[order] for both in zip(crops, held, strict=True)]

    def _finish_view(self, crops: Tensor, drawn: ViewParameters) -> Tensor:
        view, images = drawn.view, apply_operations(crops, drawn)
        leading, images = images.shape[:-3], images.flatten(0, -4)
        if view.then:
            images = view.then(images)
        if view.standardise:
            images = F.layer_norm(images, images.shape[1:], eps=1e-4)
        elif view.normalise:
            images = (images - self.mean).div_(self.std)
        # Convolutions follow their input's layout, and this one is the faster on CPUs and on tensor cores.
        images = images.contiguous(memory_format=torch.channels_last) if images.ndim == 4 else images
        return images.unflatten(0, leading) if view.grid else images

    @contextmanager
    def _on(self, stream: torch.cuda.Stream | None) -> Iterator[None]:
        """Ends by waiting, in this thread alone: DALI and nvJPEG reuse memory without regard to our streams."""
        if stream is None:
            yield
            return
        torch.cuda.set_device(self.loader.device)  # a new thread starts on the first GPU
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()


def _sizes(pictures: Sequence[Picture]) -> Tensor:
    return torch.tensor([(picture.height, picture.width) for picture in pictures], dtype=torch.long).view(-1, 2)
