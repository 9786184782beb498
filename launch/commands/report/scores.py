"""The parts of a report that show scores: the run's evaluations, and how `--val` ended against its start.

Records of earlier releases have no intervals, no scores for each class and no image size, so all of those are optional.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from untaught.core.evaluation.intervals import format_score
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.storage.json_lines import Record, read_json_lines
from untaught.launch.base.charts import heat_map
from untaught.launch.commands.thumbnails import data_url

_NOT_SCORES = ("time", "lr", "held_out", "label_fraction")
_MOST_CLASSES_IN_A_TABLE = 30  # A larger confusion matrix is a picture.


class Shown(NamedTuple):
    """A score as text, and its places on a scale from 0 to 100 for drawing it."""

    text: str
    point: float
    low: float
    high: float


def evaluation_sections(folder: RunFolder) -> list[dict[str, Any]]:
    """The template's values for each of the run's evaluations, in the order in which they were made."""
    return [_evaluation(record) for record in read_json_lines(folder.evaluations)]


def read_validation_outcome(folder: RunFolder) -> Record | None:
    """The scores of `--val` at the start and the end, and their difference. Only a finished run has them."""
    file = folder.val_outcome
    return json.loads(file.read_bytes()) if file.exists() else None


def validation_section(outcome: Record) -> dict[str, Any]:
    """The template's values for that outcome."""
    rows = [("The last step", outcome, "end")]
    kept = outcome.get("kept", {})
    was_chosen = kept.get("best_of", 1) > 1
    if was_chosen and kept["kind"] != "start":
        rows.append(("The kept encoder", kept, "score"))
    reach = _reach([scores for _, scores, _ in rows])
    return {
        "score": outcome["score"],
        "start": _text(outcome, "start"),
        "kept": kept if was_chosen else None,
        "rows": [
            {"name": name, "score": _text(row, key), "difference": _difference(row, reach), "verdict": row["verdict"]}
            for name, row, key in rows
        ],
    }


def _evaluation(record: Record) -> dict[str, Any]:
    encoders = record.get("encoders") or [record]
    score_names = list(dict.fromkeys(name for scores in encoders for name in scores if _is_score(name, scores)))
    setup = record.get("setup") or {key: record[key] for key in ("test", "train") if record.get(key)}
    return {
        "name": record.get("name") or record["protocol"],
        "step": record.get("step"),
        "label_fraction": record.get("label_fraction", 1),
        "setup": setup,
        "chosen_on_images": record.get("chosen_on_images"),
        "score_names": score_names,
        "encoders": [_encoder(scores, score_names, setup) for scores in encoders],
        "differences": _differences(record.get("differences") or []),
    }


def _is_score(name: str, scores: Record) -> bool:
    return isinstance(scores[name], float) and name not in _NOT_SCORES


def _encoder(scores: Record, score_names: list[str], setup: Record) -> dict[str, Any]:
    return {
        "name": scores.get("encoder", ""),
        "image_size": scores.get("image_size") or setup.get("image_size"),
        "scores": [_text(scores, name) for name in score_names],
        "per_class": [_of_class(of_class) for of_class in scores.get("per_class") or []],
        "confusion": _confusion(scores["confusion"]) if scores.get("confusion") else None,
    }


def _text(scores: Record, name: str) -> str:
    """Empty for a score that is not defined."""
    if scores.get(name) is None:
        return ""
    return format_score(scores[name], scores.get(f"{name}_interval"))


def _of_class(scores: Record) -> dict[str, Any]:
    recall = scores["recall"] or 0
    low, high = scores["recall_interval"] or (recall, recall)
    precision = scores["precision"]
    return {
        "name": scores["class"],
        "images": scores["images"],
        "recall": Shown(_text(scores, "recall"), recall, low, high),
        "precision": "" if precision is None else f"{precision:.0f}",
    }


def _confusion(confusion: Record) -> dict[str, Any]:
    """Each true class's predictions in per cent. The counts would mislead where each image was tested many times."""
    counts = np.array(confusion["counts"])  # [true class, predicted class]
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    if len(shares) > _MOST_CLASSES_IN_A_TABLE:
        return {"picture": data_url(heat_map(shares), "png")}
    return {"classes": confusion["classes"], "shares": shares.tolist()}


def _differences(differences: Sequence[Record]) -> list[dict[str, Any]]:
    """The differences in one score share a scale."""
    shown = []
    for difference in differences:
        reach = _reach([other for other in differences if other["score"] == difference["score"]])
        shown.append({**difference, "difference": _difference(difference, reach)})
    return shown


def _reach(differences: Sequence[Record]) -> float:
    """How far from 0 a scale must go to hold all these differences with their intervals."""
    ends = [abs(end or 0) for each in differences for end in (each["difference"], *(each["interval"] or ()))]
    return max(ends) or 1


def _difference(difference: Record, reach: float) -> Shown | None:
    """On a scale that has 0 in its middle."""
    value = difference["difference"]
    if value is None:
        return None
    interval = difference["interval"]
    places = [50 + 50 * end / reach for end in (value, *(interval or (value, value)))]
    return Shown(format_score(value, interval, signed=True), *places)
