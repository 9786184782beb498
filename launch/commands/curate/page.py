"""The page by which a user judges the limits: what was left out, and what only just stayed. It has no script."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment

from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.index.index import Index, spread_positions, valid_text
from untaught.launch.commands.curate.pool import Rows
from untaught.launch.commands.curate.settings import Curation
from untaught.launch.commands.curate.verdicts import Verdict, Verdicts
from untaught.launch.commands.search.saved_images import SavedImages
from untaught.launch.commands.thumbnails import thumbnail_of

_SIDE = 112  # pixels
_EXAMPLES = 12  # in each section
_OF_THE_SAMPLE = 60


def draw_page(
    rows: Rows, found: Verdicts, counts: dict[Verdict, int], settings: Curation, normalisation: Normalisation | None
) -> str:
    """Without a `normalisation`, the items are features, and their images are shown as far as they are still there."""

    def figure(row: int) -> dict[str, Any]:
        index, position = rows.item(row)
        image: Index | None = index.select(torch.tensor([position]))
        if index.holds_vectors:
            image = SavedImages(index, {}).image(position)
        picture = None if image is None else thumbnail_of(image, normalisation or Normalisation(), _SIDE)
        return {"path": valid_text(rows.location(row)), "picture": picture}

    def pairs(mask: np.ndarray, highest_first: bool) -> list[dict[str, Any]]:
        scores = found.copies.scores
        return [
            {"images": [figure(found.copies.closest[row]), figure(row)], "caption": f"{scores[row]:.2f}"}
            for row in _first(mask, -scores if highest_first else scores)
        ]

    def singles(chosen: list[int], captions: np.ndarray | None = None) -> list[dict[str, Any]]:
        return [
            {"images": [figure(row)], "caption": "" if captions is None else f"{captions[row]:.1f}"} for row in chosen
        ]

    verdicts = found.verdicts
    is_data = np.arange(len(verdicts)) >= rows.of_test
    stays = is_data & np.isin(verdicts, (Verdict.KEPT, Verdict.NOT_CHOSEN))
    limit = f"{settings.duplicates:g}"
    sections = {
        "The least alike of the duplicates": (
            f"The right image of each pair is left out. If they are not copies, give --duplicates less than {limit}.",
            pairs(verdicts == Verdict.DUPLICATE, highest_first=True),
        ),
        "The least alike of those that are too like a test image": (
            "The test image is on the left. The same limit holds.",
            pairs(verdicts == Verdict.TOO_LIKE_TEST, highest_first=True),
        ),
        "The most alike of those that count as distinct": (
            "If these are copies, give --duplicates more than their scores.",
            pairs(stays & np.isfinite(found.copies.scores), highest_first=False),
        ),
        "Blanks": (
            "They are left out, unless you give --set blanks=keep.",
            singles(_spread(verdicts == Verdict.BLANK, _EXAMPLES)),
        ),
        "The most unusual images": (
            f"Those above {settings.outliers:g} are flagged as outliers, and stay. --set outliers=N moves that limit.",
            singles(_first(stays, -found.remoteness), found.remoteness),
        ),
        "Some of the kept images": ("", singles(_spread(is_data & (verdicts == Verdict.KEPT), _OF_THE_SAMPLE))),
    }
    template = Path(__file__).with_name("curate.html").read_text("utf-8")
    totals = {verdict.reason: count for verdict, count in counts.items() if count}
    return Environment(autoescape=True).from_string(template).render(totals=totals, sections=sections, side=_SIDE)


def _first(mask: np.ndarray, keys: np.ndarray) -> list[int]:
    rows = np.flatnonzero(mask)
    return rows[keys[rows].argsort(kind="stable")[:_EXAMPLES]].tolist()


def _spread(mask: np.ndarray, count: int) -> list[int]:
    rows = np.flatnonzero(mask)
    return rows[spread_positions(len(rows), count).numpy()].tolist() if len(rows) else []
