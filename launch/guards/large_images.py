"""A slide or a scene that is shrunk whole to a view's size shows the network nothing of what it holds."""

import statistics
from contextlib import closing, suppress

from untaught.data_pipeline.base.errors import BadFile
from untaught.data_pipeline.cutting.names import are_pieces
from untaught.data_pipeline.decoding.reader import open_picture
from untaught.data_pipeline.index.index import Index, spread_positions
from untaught.data_pipeline.sources.fetcher import Fetcher
from untaught.launch.base.display import new_console

_IMAGES_CHECKED = 5
_FAR_LARGER = 8  # times a view's side
_SMALLEST_SIDE = 1024  # Below this, an image is surely one picture, however small the views are.


def mention_large_images(index: Index, image_size: int) -> None:
    """Names `--tile` if the images are far larger than the views, and could be cut."""
    if any(container.kind != "files" for container in index.containers):
        return
    sample = spread_positions(len(index), _IMAGES_CHECKED)
    sample = sample[~are_pieces(index.paths.take(sample.numpy()))]
    sides = []
    with closing(Fetcher(index)) as fetcher:
        for position in sample[:, None]:  # One at a time, since each may be very large.
            with suppress(BadFile):
                picture = open_picture(fetcher.read(position)[0])
                sides.append(min(picture.height, picture.width))
    side = statistics.median_high(sides or [0])
    if side < max(_FAR_LARGER * image_size, _SMALLEST_SIDE):
        return
    new_console().print(
        f"warning: The images are about {side:,} px across, and each is shrunk {side // image_size} times to be seen "
        f"whole at {image_size} px. If they are slides or scenes, whose detail matters, give --tile {image_size}."
    )
