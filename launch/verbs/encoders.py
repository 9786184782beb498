"""The verbs that put a trained encoder to use."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict, cast, overload

from untaught.launch.verbs import options
from untaught.launch.verbs.declaration import Asked, Option, verb, with_settings
from untaught.launch.verbs.options import ALSO_A_DATASET, MACHINES, PRECISIONS, DataSource
from untaught.launch.verbs.results import Embeddings, EmbedResult

if TYPE_CHECKING:
    from PIL.Image import Image


# The two overloads tell type checkers that the kind of result depends on `out`.
@overload
def embed(
    encoder: options.Encoder,
    data: options.Data,
    *,
    out: None = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    image_size: options.EncoderImageSize = None,
    workers: options.Workers = None,
    address: options.Address = None,
    precision: str | None = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> Embeddings: ...


@overload
def embed(
    encoder: options.Encoder,
    data: options.Data,
    *,
    out: str | Path,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    image_size: options.EncoderImageSize = None,
    workers: options.Workers = None,
    address: options.Address = None,
    precision: str | None = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> EmbedResult: ...


@verb
@with_settings
def embed(
    asked: Asked,
    /,
    encoder: options.Encoder,
    data: options.Data,
    *,
    out: Annotated[
        str | Path | None,
        Option(
            "A .parquet file with path, the data's other columns and embedding; or a .npy file with a table beside it.",
            "FILE",
            in_python="Without it, the features are returned.",
            required_in_shell=True,
        ),
    ] = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    image_size: options.EncoderImageSize = None,
    workers: options.Workers = None,
    address: options.Address = None,
    precision: Annotated[
        str | None, Option("The default is fp32, so that features do not depend on the machine.", PRECISIONS, MACHINES)
    ] = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> Embeddings | EmbedResult:
    """Compute the features of images.

    Images that cannot be read are left out, with a warning.

    Returns:
        Without `out`, the named tuple `(features, table)`. `features` is a float32 array with a row for each image.
        `table` is a DataFrame with the same rows, with `path`, any `label`, and a manifest's other columns.
        With `out`, a dict with the file as `out`, the number of `images` and the features' `width`.
    """
    from untaught.launch.commands.embed import embed_in_memory, embed_to_file
    from untaught.launch.launchers.dispatch import with_launcher

    if "out" in asked:
        return cast(EmbedResult, with_launcher(asked, partial(embed_to_file, quiet=quiet)))
    features, table = with_launcher(asked, partial(embed_in_memory, quiet=quiet))
    return Embeddings(features, table)


class Match(TypedDict):
    """An image that `search` found."""

    path: str
    similarity: float  # the cosine of its features and the query's


class QueryResult(TypedDict):
    """What one query found, the most similar first."""

    like: str
    matches: list[Match]


class SearchResult(TypedDict):
    """Each query's matches, and the page that shows them."""

    queries: list[QueryResult]
    images: int  # how many were searched
    out: str | None


@verb
@with_settings
def search(
    asked: Asked,
    /,
    encoder: options.Encoder,
    data: Annotated[
        "DataSource",
        Option(
            "The images to search, or their features as `embed` saved them.",
            "DATA",
            in_python=ALSO_A_DATASET,
            repeatable=True,
        ),
    ],
    *,
    like: Annotated[
        "DataSource | Image | Sequence[Image]",
        Option(
            "An image to find the likes of, or a folder of such queries.",
            "IMAGE",
            in_python="It may also be a Pillow image, or a list of them.",
            repeatable=True,
        ),
    ],
    top: Annotated[int | None, Option("How many images to find for each query. The default is 20.", "N")] = None,
    out: Annotated[str | Path | None, Option("Also write a page that shows the pictures.", "FILE.html")] = None,
    limit: options.Limit = None,
    tile: options.Tile = None,
    tile_scale: options.TileScale = None,
    frame_interval: options.FrameInterval = None,
    image_size: options.EncoderImageSize = None,
    workers: options.Workers = None,
    address: options.Address = None,
    method: options.EncoderMethod = None,
    backbone: options.EncoderBackbone = None,
    set: options.Set = None,
    quiet: options.Quiet = False,
) -> SearchResult:
    """Find the images that are most like a given one.

    Similarity is the cosine of the features. A query that is among the images does not find itself.

    Returns:
        A dict whose `queries` each have `matches`, with a `path` and a `similarity`.
    """
    from untaught.launch.commands.search.command import run_search
    from untaught.launch.launchers.dispatch import with_launcher

    return cast(SearchResult, with_launcher(asked, partial(run_search, quiet=quiet)))
