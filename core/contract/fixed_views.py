"""How a method has the engine do its frozen work once: for a fixed set of views, whose outputs are then cached."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class FixedViews:
    """What `Method.fixed_views` returns. The whole run then trains on these images alone.

    Attributes:
        images: How many. They are the first of `Method.order(0)`.
        draws: The sets of views of each image. Every pass over the images takes the next, and then the first again.
        steps: How many of the run's first steps take these views. Later steps get fresh views, and no `batch.frozen`.
        pixels: Whether `embed` needs `batch.views` beside `batch.frozen`. If not, no image is loaded in these steps.
    """

    images: int
    draws: int
    steps: int
    pixels: bool = True

    @property
    def views(self) -> int:
        """The draws of all the images together, which is what the cache holds."""
        return self.images * self.draws


@dataclass(frozen=True)
class FrozenOutputs:
    """The argument with which `Method.prepare` reads the outputs of `Method.frozen`. The engine builds it.

    Attributes:
        items: [images] the index positions of the fixed images, on the training device.
        draws: The number of draws of each.
        read: `read(name, images, draws)` is that output [draws, images, ...] for the first images and draws, in fp32
            and on the training device. It computes what is not cached yet, so every worker must make the same calls.
    """

    items: Tensor
    draws: int
    read: Callable[[str, int, int], Tensor]
