"""From crops to a `Batch`: every operation after the resize, on the calling thread and its stream."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.data_pipeline.base.devices import to_device
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.base.threads import ChunkedPool
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.loading.cropping import with_channels
from untaught.data_pipeline.loading.in_memory import InMemoryImages
from untaught.data_pipeline.loading.job import Job
from untaught.data_pipeline.views.operations import apply_operations
from untaught.data_pipeline.views.parameters import ViewParameters
from untaught.data_pipeline.views.view import SMALL_IMAGE_SIZE, View

_VALUES_IN_CACHE = 2**21  # that a CPU takes through all of a view's operations at a time


class Finisher:
    """The loader's last stage. `labels` are those of the whole data set, and `pool` is used on a CPU alone."""

    def __init__(
        self,
        labels: Tensor,
        normalisation: Normalisation,
        resident: InMemoryImages | None,
        device: torch.device,
        pool: ChunkedPool,
    ) -> None:
        self._labels = labels
        self._channels = normalisation.channels
        self._resident = resident
        self._device = device
        self._pool = pool
        statistics = to_device(torch.tensor([normalisation.mean, normalisation.std]), device)
        self._mean, self._std = statistics[..., None, None]  # each [channels, 1, 1]

    def finish(self, job: Job, crops: list[Tensor]) -> Batch:
        """Augments and normalises what `Cropper.crop` gave.

        It never waits for a GPU, and leaves the crops as they are. A second call on a GPU gives the same pixels.
        """
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            views = self._finish_views(self._with_images_in_memory(job, crops), job.drawn)

        items = job.items.view_as(job.request.items)  # [b] or [b, k]
        if items.ndim > 1:
            views = [view.unflatten(0, items.shape) for view in views]
        pixel_boxes = torch.stack([drawn.box for drawn in job.drawn], 1)  # [n, draws, 4]
        boxes = pixel_boxes / job.sizes.repeat(1, 2)[:, None]
        batch = Batch(
            views=views,
            index=items,
            labels=self._labels[items],
            boxes=boxes.unflatten(0, items.shape),
            seeds=job.request.seeds,
            asked=job.request.items,
        )
        return batch.to(self._device)

    def _with_images_in_memory(self, job: Job, crops: list[Tensor]) -> list[Tensor]:
        """Crops the images that are in memory, and merges them with the others in the order of the slots."""
        if self._resident is None or not job.in_memory.any():
            return crops
        views = [drawn.view for drawn in job.drawn]
        boxes = [drawn.box[job.in_memory] for drawn in job.drawn]
        from_memory = self._resident.crop(job.items[job.in_memory], views, boxes, self._device)
        from_memory = [with_channels(view, self._channels) for view in from_memory]
        if not crops:
            return from_memory

        joined_slots = job.in_memory.argsort(stable=True)  # Those that are not in memory come first.
        order = to_device(joined_slots.argsort(), self._device)
        return [torch.cat(parts)[order] for parts in zip(crops, from_memory, strict=True)]

    def _finish_views(self, crops: list[Tensor], draws: list[ViewParameters]) -> list[Tensor]:
        """Small views that are alike are finished as one, since calling an operator costs more than their pixels."""
        views: list[Tensor] = []
        for numbers in draws_to_join([drawn.view for drawn in draws]):
            if len(numbers) == 1:
                views.append(self._finish_view(crops[numbers[0]], draws[numbers[0]]))
                continue
            joined_crops = torch.cat([crops[number] for number in numbers])
            joined_draws = ViewParameters.joined([draws[number] for number in numbers])
            # With `chunk`, a method that changed one view in place would invalidate the others for autograd.
            views += self._finish_view(joined_crops, joined_draws).unsafe_chunk(len(numbers))
        return views

    def _finish_view(self, crops: Tensor, drawn: ViewParameters) -> Tensor:
        """On a CPU, threads take chunks of images that fit the processor's cache through all operations."""
        chunk_size = max(_VALUES_IN_CACHE // crops[0].numel(), 1)
        may_change_shape = drawn.view.then or drawn.view.grid
        if not crops.is_cpu or len(crops) <= chunk_size or may_change_shape:
            return _channels_last(self._augment_and_normalise(crops, drawn))

        images = torch.empty(crops.shape, memory_format=torch.channels_last)

        def finish_chunks(starts: Sequence[int]) -> list[Tensor]:
            chunks = [slice(start, start + chunk_size) for start in starts]
            return [images[chunk].copy_(self._augment_and_normalise(crops[chunk], drawn[chunk])) for chunk in chunks]

        self._pool.map(finish_chunks, range(0, len(crops), chunk_size))
        return images

    def _augment_and_normalise(self, crops: Tensor, drawn: ViewParameters) -> Tensor:
        view = drawn.view
        images = apply_operations(crops, drawn)
        leading_shape = images.shape[:-3]  # [n], or with a grid [n, grid²]
        images = images.flatten(0, -4)

        if view.then:
            with _repeatable_randomness(drawn.seeds, images.device):
                images = view.then(images)

        if view.standardise:
            images = F.layer_norm(images, images.shape[1:], eps=1e-4)
        elif view.normalise and view.then:
            images = (images - self._mean).div_(self._std)  # The user's result may not be ours to overwrite.
        elif view.normalise:
            images.sub_(self._mean).div_(self._std)

        if view.grid:
            return _channels_last(images).unflatten(0, leading_shape)
        return images


def draws_to_join(draws: Sequence[View]) -> list[list[int]]:
    """The numbers of all draws, in groups of neighbours whose views are small and differ in their names alone."""

    def kind(number: int) -> object:
        view = draws[number]
        # A user's own operation may treat its batch as a whole.
        stays_alone = view.pixels > SMALL_IMAGE_SIZE or view.then
        return number if stays_alone else vars(view) | {"name": ""}

    return [list(numbers) for _, numbers in groupby(range(len(draws)), kind)]


@contextmanager
def _repeatable_randomness(seeds: Tensor, device: torch.device) -> Iterator[None]:
    """Seeds every global generator that a user's operation may draw from, and restores them afterwards.

    A GPU finishes a micro-batch again for its replay, which must see what the first pass saw. A CPU finishes it once.
    """
    if device.type == "cpu":
        yield
        return
    seed = int(derive(seeds[0], "then")) % 2**32
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([device.index]):
            torch.default_generator.manual_seed(seed)
            torch.cuda.default_generators[device.index].manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _channels_last(images: Tensor) -> Tensor:
    """Convolutions follow their input's layout, and this one is the faster on CPUs and on tensor cores."""
    if images.ndim != 4:
        return images
    return images.contiguous(memory_format=torch.channels_last)
