"""One `search` command: the images that are nearest to each query, among images or their saved features.

Shapes: Q queries, B items in a batch, K matches, D numbers in a feature.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from posixpath import normpath
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from untaught.core.assembly.config import Precision
from untaught.core.formats.output_files import claim_file, writing_result
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.index import Index, valid_text
from untaught.data_pipeline.labels.columns import read_columns
from untaught.data_pipeline.sources.vectors import read_vectors
from untaught.data_pipeline.storage.files import as_path
from untaught.launch.base.display import find_images, new_console
from untaught.launch.commands.search.page import draw_page
from untaught.launch.commands.search.saved_images import SavedImages
from untaught.launch.guards.output_location import keep_out_of_data
from untaught.launch.inference.runner import Inference, Runner
from untaught.launch.launchers.interface import Launcher

_MOST_QUERIES = 1000
_MOST_PICTURES = 5000  # on a page
_VECTORS_AT_ONCE = 2**14
_IMAGES_CHECKED = 5
_LEAST_AGREEMENT = 0.995  # The cosine of one image's features from one encoder, in any precision and on any device.

Batches = Iterable[tuple[Tensor, Tensor]]  # positions in the index [B], and features [B, D]


class Search(Inference):
    """The settings of `search`."""

    data: str | list[str]
    like: str | list[str]
    top: int = Field(20, ge=1, le=10_000)
    precision: Precision = "fp32"  # as in `embed`


def run_search(launcher: Launcher, asked: dict[str, Any], quiet: bool) -> dict[str, Any]:
    """Streams the data past the queries, so that memory does not grow with the data."""
    settings = Search.parse(asked)
    runner = Runner(settings, launcher, new_console(quiet))
    queries = find_images(settings.like, new_console(quiet=True), with_labels=False)
    index = find_images(settings.data, runner.console, with_labels=False).sample(settings.limit, settings.seed)
    _check_request(settings, queries, index)

    query_positions, query_features = _embed_here(runner, queries)
    queries = queries.select(query_positions)
    query_paths = queries.locations(torch.arange(len(queries)))
    saved = None
    if index.holds_vectors and not runner.encoder.takes_vectors:
        saved = SavedImages(index, read_columns(settings.data, index))
        _require_same_encoder(index, saved, query_features.shape[1], runner)
    batches = _saved_features(index) if saved else runner.stream(index)
    # One more than is asked for, since a query may find itself.
    similarities, nearest = _nearest(query_features, batches, settings.top + 1)

    results = []
    shown = []
    for query_path, own_similarities, own_positions in zip(query_paths, similarities, nearest, strict=True):
        paths = saved.paths(own_positions) if saved else index.locations(own_positions)
        kept = [place for place, path in enumerate(paths) if normpath(path) != normpath(query_path)][: settings.top]
        matches = [{"path": valid_text(paths[place]), "similarity": float(own_similarities[place])} for place in kept]
        results.append({"like": valid_text(query_path), "matches": matches})
        shown.append(own_positions[kept].tolist())

    if settings.out:
        found = [[saved.image(at) if saved else index.select(torch.tensor([at])) for at in row] for row in shown]
        page = draw_page(results, queries, found, runner.encoder.normalisation)
        with writing_result(as_path(settings.out)) as partial:
            partial.write_text(page, "utf-8")
    out = str(as_path(settings.out)) if settings.out else None
    return {"queries": results, "images": len(index), "out": out}


def _check_request(settings: Search, queries: Index, index: Index) -> None:
    if len(queries) > _MOST_QUERIES:
        raise UserError(f"--like holds {len(queries):,} images. Give at most {_MOST_QUERIES:,} queries.")
    if not settings.out:
        return
    file = as_path(settings.out)
    if file.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {settings.out} must end in .html. For a list of the matches, give --json.")
    pictures = len(queries) * min(settings.top, len(index))
    if pictures > _MOST_PICTURES:
        raise UserError(f"A page holds {_MOST_PICTURES:,} pictures, not {pictures:,}. Give fewer queries or --top.")
    keep_out_of_data(file, settings.data, index)
    claim_file(file)


def _embed_here(runner: Runner, index: Index) -> tuple[Tensor, Tensor]:
    """Like `Runner.features`, for a few images that are not worth starting workers for."""
    positions, features = zip(*runner.stream(index, here=True), strict=True)
    return torch.cat(positions), torch.cat(features)


def _saved_features(index: Index) -> Iterator[tuple[Tensor, Tensor]]:
    for positions in torch.arange(len(index)).split(_VECTORS_AT_ONCE):
        yield positions, read_vectors(index, positions)


def _require_same_encoder(index: Index, saved: SavedImages, width: int, runner: Runner) -> None:
    """Features from another encoder would give matches that mean nothing, so a few are computed again."""
    positions = torch.linspace(0, len(index) - 1, min(_IMAGES_CHECKED, len(index)), dtype=torch.float64).long()
    stored = read_vectors(index, positions)
    advice = "Give the encoder and the --image-size that `embed` was given, or embed the images again."
    if stored.shape[1] != width:
        raise UserError(f"The saved features have {stored.shape[1]} numbers, and this encoder gives {width}. {advice}")
    agreements = []
    for position, features in zip(positions.tolist(), stored, strict=True):
        image = saved.image(position)
        if image is not None:
            with suppress(UserError):  # This file can no longer be read, and the others may.
                agreements.append(float(F.cosine_similarity(_embed_here(runner, image)[1], features[None])))
    if not agreements:
        new_console().print("The images of these features are not here, so their encoder cannot be checked.")
    elif torch.tensor(agreements).median() < _LEAST_AGREEMENT:
        raise UserError(f"This encoder does not give the saved features for their images. {advice}")


def _nearest(queries: Tensor, batches: Batches, count: int) -> tuple[Tensor, Tensor]:
    """The cosines and the positions [Q, K] of each query's nearest items, best first."""
    queries = F.normalize(queries)
    best = torch.empty(len(queries), 0)
    best_positions = torch.empty(len(queries), 0, dtype=torch.long)
    for positions, features in batches:
        cosines = torch.cat([best, queries @ F.normalize(features).T], 1)
        candidates = torch.cat([best_positions, positions.expand(len(queries), -1)], 1)
        best, places = cosines.topk(min(count, cosines.shape[1]))
        best_positions = candidates.gather(1, places)
    return best, best_positions
