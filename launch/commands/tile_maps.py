"""The maps of `predict --map`: each tiled image, beside a copy in which every tile has the colour of its answer."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from untaught.core.formats.output_files import claim_file, refuse_file, writing_result
from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.cutting.names import Piece, split_fragment
from untaught.data_pipeline.cutting.opening import open_source
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.decoding.reader import errors_as_bad_file
from untaught.data_pipeline.index.index import Index, valid_text
from untaught.data_pipeline.labels.piece_columns import before_packing
from untaught.data_pipeline.sources.discovery import Sources
from untaught.launch.guards.output_location import keep_out_of_data

_OVERVIEW_SIDE = 1000  # pixels
_OPACITY = 0.6
_CLASSES_IN_LEGEND = 20
_LONGEST_NAME = 150


class TileMaps:
    """Making one checks where the maps go. `files` has each map's, by the name of the plane that it shows."""

    def __init__(self, out: Path, data: Sources, index: Index, classes: Sequence[str]) -> None:
        self._index = index
        self._classes = classes
        self._answers = np.full(len(index), np.nan)  # class numbers or values
        self._tiles: dict[str, list[int]] = defaultdict(list)
        for position, location in enumerate(index.locations(torch.arange(len(index)))):
            file, fragment = split_fragment(before_packing(location))
            piece = Piece.parse(fragment)
            if piece.w and piece.h:
                self._tiles[file + piece.plane.fragment].append(position)
        self.files = dict(zip(self._tiles, _map_files(out, list(self._tiles)), strict=True))
        for map_file in self.files.values():
            keep_out_of_data(map_file, data)
            claim_file(map_file)

    def add(self, positions: Tensor, answers: Tensor) -> None:
        """Takes the class numbers or the values of these items."""
        self._answers[positions.numpy()] = answers.numpy()

    def draw(self) -> None:
        """Writes every map. They all have the same colours."""
        for plane, positions in self._tiles.items():
            answered = [position for position in positions if not np.isnan(self._answers[position])]
            with writing_result(self.files[plane]) as partial, partial.open("wb") as stream:
                self._figure(plane, answered).savefig(stream, format="png", dpi=120, bbox_inches="tight")

    def _figure(self, plane: str, positions: list[int]) -> Figure:
        pieces = [Piece.parse(split_fragment(self._index.name(position))[1]) for position in positions]
        boxes = np.array([(piece.x or 0, piece.y or 0, piece.w, piece.h) for piece in pieces]).reshape(-1, 4)
        corners = boxes[:, None, :2] + boxes[:, None, 2:] * np.array([(0, 0), (1, 0), (1, 1), (0, 1)])  # [tiles, 4, 2]
        picture, height, width = _overview(plane, *corners.max((0, 1), initial=1)[::-1])

        figure = Figure(figsize=(14, min(6 * height / width, 9) + 0.8), layout="constrained")
        figure.suptitle(valid_text(plane.rpartition("/")[2]), parse_math=False)
        plain, coloured = figure.subplots(1, 2)
        plain.imshow(picture, extent=(0, width, height, 0))
        coloured.imshow(picture.mean(2), extent=(0, width, height, 0), cmap="gray", vmin=0, vmax=1)
        answers = self._answers[positions]
        if self._classes:
            colours = self._add_legend(figure, answers.astype(np.int64))
        else:
            scale = ScalarMappable(Normalize(np.nanmin(self._answers), np.nanmax(self._answers)), "viridis")
            figure.colorbar(scale, ax=coloured, shrink=0.6)
            colours = scale.to_rgba(answers)
        coloured.add_collection(PolyCollection(list(corners), facecolors=colours, alpha=_OPACITY, antialiaseds=False))
        return figure

    def _add_legend(self, figure: Figure, numbers: np.ndarray) -> np.ndarray:
        """Names the most frequent classes with their shares of the tiles, and returns each tile's colour."""
        count = len(self._classes)
        palette = colormaps["tab10" if count <= 10 else "tab20"] if count <= 20 else colormaps["turbo"].resampled(count)
        sizes = np.bincount(numbers, minlength=count)
        shown = [number for number in np.argsort(-sizes, kind="stable")[:_CLASSES_IN_LEGEND] if sizes[number]]
        # matplotlib reads text between dollar signs as a formula, and hides a label that starts with an underscore.
        labels = [
            f"{sizes[number] / len(numbers):.0%}  {self._classes[number]}".replace("$", r"\$") for number in shown
        ]
        patches = [Patch(color=palette(number), alpha=_OPACITY) for number in shown]
        figure.legend(patches, labels, loc="outside right center", frameon=False)
        return np.asarray(palette(numbers))


def _map_files(out: Path, planes: list[str]) -> list[Path]:
    if not planes:
        raise UserError("--map draws the answers for tiles, and the data has none. Give large images and --tile.")
    if out.suffix.lower() == ".png":
        if len(planes) > 1:
            raise UserError(f"There are {len(planes):,} tiled images, and --map {out} is one picture. Give a folder.")
        return [out]
    refuse_file(out)
    names = [re.sub(r"[^\w.-]+", "_", valid_text(plane.rpartition("/")[2]))[-_LONGEST_NAME:] for plane in planes]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{number}_{name}" for number, name in enumerate(names)]
    return [out / f"{name}.png" for name in names]


def _overview(plane: str, height: int, width: int) -> tuple[np.ndarray, int, int]:
    """RGB from 0 to 1, and the plane's size. Tiles from a pack have no image behind them, and keep the given size."""
    file, fragment = split_fragment(plane)
    try:
        source = open_source(file)
        assert source is not None
        with errors_as_bad_file():
            stride = max(max(source.height, source.width) // _OVERVIEW_SIDE, 1)
            ((pixels, height, width),) = source.overviews([Piece.parse(fragment)], stride)
    except (BadFile, OSError):
        return np.ones((1, 1, 3)), height, width
    scaled = Normalisation().scale(pixels).clip(0, 1)
    return scaled if scaled.shape[2] == 3 else scaled.mean(2, keepdims=True).repeat(3, 2), height, width
