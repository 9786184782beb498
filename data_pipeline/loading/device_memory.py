"""What the loader holds on a GPU at its peak, for the plan of a run's memory. All amounts are bytes."""

from collections.abc import Sequence

from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.executors.gpu_cropping import CROPPING_THREADS, GPU_BYTES_AT_ONCE
from untaught.data_pipeline.loading.finishing import draws_to_join
from untaught.data_pipeline.views.view import View, each_draw

_FLOAT = 4
_TEMPORARY_COPIES = 5  # of the views that are finished at once, as floats, while the plain blur runs
# Each thread holds the decoded images, the boxes that are cut from them, and the buffers of decoding and resizing.
_DECODING = max(CROPPING_THREADS.values()) * 5 * GPU_BYTES_AT_ONCE


def device_bytes(
    views: Sequence[View], normalisation: Normalisation, items: int, examples_per_step: int, micro_batch: int
) -> int:
    """The peak of `Loader.load_steps` on one worker, whose examples have `items` images each."""
    float_pixel = _FLOAT * normalisation.channels
    crops_are_uint8 = normalisation.channels == 3 and not normalisation.black  # Grey and deep crops are floats.
    crop_pixel = 3 if crops_are_uint8 else float_pixel

    # For one image.
    crops = crop_pixel * sum(view.count * view.pixels**2 for view in views)
    finished = float_pixel * sum(view.count * view.area for view in views)
    draws = each_draw(views)
    sizes = [float_pixel * max(view.area, view.pixels**2) for view in draws]
    most_at_once = max(sum(sizes[number] for number in joined) for joined in draws_to_join(draws))

    # The crops of this step and of the next wait, with one micro-batch more and the parts of two that are being joined.
    waiting = crops * (2 * examples_per_step + 3 * micro_batch)
    # The previous micro-batch may still be in use while one is finished.
    finishing = (2 * finished + _TEMPORARY_COPIES * most_at_once) * micro_batch
    return items * (waiting + finishing) + _DECODING
