"""Runs an encoder over a data set, and checks that the two suit each other."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from untaught.core.assembly.encoder import WHOLE, Encoder
from untaught.core.curation.sketches import with_sketches
from untaught.core.evaluation.fused_convnet import fuse_convnet
from untaught.core.hardware.precision import autocast
from untaught.core.kernels.cpu_layers import reroute_for_cpu
from untaught.core.records.out_of_memory import is_out_of_memory
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.threads import run_ahead
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.executors.interface import ExecutorName
from untaught.data_pipeline.index.class_names import class_key
from untaught.data_pipeline.index.index import NO_LABEL, Index
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.loading.loader import Loader
from untaught.data_pipeline.survey.statistics import survey
from untaught.data_pipeline.survey.units import UnitsCheck

_PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**24}  # A CPU is fastest when the activations stay in its cache.
_SMALLEST_BATCH = 4
_LARGEST_BATCH = 1024
_MOST_THREADS_FOR_GPU = 16  # More would only take turns at the interpreter's lock.
_FEWEST_PIXELS_TO_FUSE = 2**22  # In a smaller data set, fusing and checking take longer than they save.
_IMAGES_TO_CHECK = 4
_MOST_FUSING_ERROR = {"fp32": 1e-4, "bf16": 0.04}  # Of a feature vector's length. The second is a cosine of 0.9992.


def levels_for(encoder: Encoder, index: Index, given: Mapping[Any, Any], units: UnitsCheck) -> Normalisation:
    """The encoder's normalisation, with any black and white levels that the user has `given`.

    The data never changes it. It is only checked, and data of another kind or in other units is refused.
    """
    if encoder.takes_vectors != index.holds_vectors:
        raise UserError(
            f"This encoder takes {_kind(encoder.takes_vectors)}, and the data is {_kind(index.holds_vectors)}."
        )
    if index.holds_vectors:
        if given:
            raise UserError("normalisation.black and .white are for images, and the data is feature vectors.")
        return encoder.normalisation
    levels = Normalisation.parse({**encoder.normalisation.model_dump(), **given}, "normalisation.")
    units.require_fit(survey(index, channels=encoder.channels), levels)
    return levels


def _kind(vectors: bool) -> str:
    return "feature vectors" if vectors else "images"


@torch.no_grad()
def stream_outputs(
    encoder: Encoder,
    index: Index,
    rows: Tensor,
    executor: ExecutorName,
    device: torch.device,
    precision: str,
    report: Callable[[int, str], None],
    sketches: bool = False,
) -> Iterator[tuple[Tensor, Any]]:
    """Yields, a batch at a time, index positions and the network's outputs for their images.

    `rows` are the index positions to go through. An image that cannot be read is left out, and `report` gets its
    position and the reason. An output that is one tensor comes in fp32, on the CPU. Whenever the GPU runs out of
    memory, the batch size is halved. On a CPU, a ConvNet is fused for all but a small data set. With `sketches`, the
    network sees the whole of each image, and the features have the further columns of `with_sketches`.
    """
    threads = torch.get_num_threads()
    if device.type != "cpu":
        threads = min(threads, _MOST_THREADS_FOR_GPU)
    view = encoder.view.but(normalise=True)
    if sketches:  # Two images that differ only at their edges are no copies.
        view = WHOLE.but(size=view.size, interpolation=view.interpolation, normalise=True)
    loader = Loader(index, [view], encoder.normalisation, executor, device, threads, report=report)
    fused = None
    if device.type == "cpu":
        reroute_for_cpu(encoder.to(device))
        if not index.holds_vectors and len(index) * view.pixels**2 >= _FEWEST_PIXELS_TO_FUSE:
            fused = _fused_if_faithful(encoder, loader, precision)

    remaining = rows
    batch_size = min(_usual_batch_size(encoder, device), len(remaining))
    while len(remaining):
        try:
            encoder.to(device)
            with (
                _on_one_core() if fused else nullcontext(),
                closing(loader.load_in_order(remaining, batch_size)) as batches,
                closing(_each_outputs(encoder, fused, batches, precision, threads, sketches)) as results,
            ):
                for positions in remaining.split(batch_size):
                    readable, outputs = next(results)
                    remaining = remaining[len(positions) :]
                    if readable.any():
                        yield positions[readable], outputs
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise UserError(
                    "The GPU runs out of memory on a single image. Stop other programs on it, or give a smaller "
                    "--image-size, or --set device=cpu."
                ) from None
            batch_size //= 2
        # Not within `except`, where the error still holds the failed batch's tensors.
        if len(remaining):
            torch.cuda.empty_cache()


def _usual_batch_size(encoder: Encoder, device: torch.device) -> int:
    fitting = _PIXELS_PER_BATCH[device.type] // encoder.image_size**2
    return min(max(fitting, _SMALLEST_BATCH), _LARGEST_BATCH)


@contextmanager
def _on_one_core() -> Iterator[None]:
    """Beside threads that fill every core, an operation that is split over cores mostly waits for its other parts."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_on_one_core()  # The weights are then packed for one thread, as they will be used.
def _fused_if_faithful(encoder: Encoder, loader: Loader, precision: str) -> nn.Module | None:
    """The fused network, if it gives the original's fp32 features for the index's first images.

    These are the same images on every worker, so all decide alike.
    """
    fused = fuse_convnet(encoder.network, precision, encoder.view.pixels)
    if fused is None:
        return None
    first = torch.arange(min(_IMAGES_TO_CHECK, len(loader.index)))
    quiet_loader = replace(loader, report=lambda position, reason: None)
    (batch,) = quiet_loader.load_in_order(first, len(first))
    _, expected = _outputs(encoder, encoder.network, "fp32", batch)
    if not isinstance(expected, Tensor):
        return None
    try:
        _, found = _outputs(encoder, fused, precision, batch)
    except (RuntimeError, TypeError, UserError):  # The original has just run, so the fault is the fused network's.
        return None
    errors = (found - expected).reshape(len(found), -1).norm(dim=1)
    lengths = expected.reshape(len(found), -1).norm(dim=1)
    return fused if (errors <= _MOST_FUSING_ERROR[precision] * lengths).all() else None


def _each_outputs(
    encoder: Encoder, fused: nn.Module | None, batches: Iterator[Batch], precision: str, threads: int, sketches: bool
) -> Generator[tuple[Tensor, Any], None, None]:
    """`_outputs` for each batch. A fused network takes one batch on each core, so that no core waits for another."""
    if fused is None:
        yield from map(partial(_outputs, encoder, encoder.network, precision, sketches=sketches), batches)
    else:
        yield from run_ahead(
            partial(_outputs, encoder, fused, precision, sketches=sketches), batches, threads + 1, threads
        )


@torch.no_grad()
def _outputs(
    encoder: Encoder, network: nn.Module, precision: str, batch: Batch, sketches: bool = False
) -> tuple[Tensor, Any]:
    """A mask [b] of the examples that could be read, and the outputs for those."""
    readable = batch.intact.cpu()
    if not readable.any():
        return readable, None
    (images,) = batch.views
    if not readable.all():
        images = images[readable]
    try:
        with autocast(images.device, precision):
            outputs = network(images)
    except (AssertionError, RuntimeError, ValueError) as error:  # Layers raise these for a size that they cannot take.
        if encoder.view.pixels == encoder.trained_size or is_out_of_memory(error):
            raise
        raise UserError(
            f"This encoder cannot take --image-size {encoder.view.pixels}: {str(error).rstrip('.')}. "
            f"Leave that out for its own size of {encoder.trained_size}; a ViT takes multiples of its patch size."
        ) from None
    if isinstance(outputs, Tensor):  # A detector gives a list.
        outputs = outputs.float().cpu()
    if sketches:
        levels = encoder.normalisation
        mean, std = (images.new_tensor(values)[:, None, None] for values in (levels.mean, levels.std))
        outputs = with_sketches(outputs, images * std + mean)
    return readable, outputs


def require_labels(index: Index) -> None:
    """Raises unless every image has a label."""
    unlabelled = (index.labels == NO_LABEL).nonzero()[:, 0]
    if len(unlabelled):
        raise UserError(
            f"{len(unlabelled):,} images have no label, such as {index.locations(unlabelled[:1])[0]}. "
            "Evaluation needs one folder per class, or a label column."
        )


def labels_by_name(index: Index, classes: tuple[str, ...]) -> Tensor:
    """The images' labels as positions in `classes`, so that a missing folder shifts nothing."""
    require_labels(index)
    label_of_class = {class_key(name): label for label, name in enumerate(classes)}
    unknown = [name for name in index.classes if class_key(name) not in label_of_class]
    if unknown:
        raise UserError(
            f"The test set has classes that the training set lacks: {', '.join(unknown[:5])}. "
            f"Classes are matched by name, and the training set's are like {', '.join(classes[:3])}."
        )
    new_labels = torch.tensor([label_of_class[class_key(name)] for name in index.classes])
    return new_labels[index.labels]
