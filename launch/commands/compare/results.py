"""A comparison's table: a record for each variant or encoder, with its scores and how they compare with the first's."""

import io
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from untaught.core.evaluation.intervals import Estimate, format_score
from untaught.data_pipeline.storage.files import write_text
from untaught.launch.base.charts import Panel, comparison_chart
from untaught.launch.commands.compare.estimates import difference_over_seeds, from_json, mean_over_seeds
from untaught.launch.commands.compare.scoring import PROBES, Result

Record = dict[str, Any]

_MAIN_SCORES = {"top1": "top-1", "mae": "MAE"}  # Of classes, and of values.
_COSTS = {"images_per_s": "Images/s", "memory_gb": "Memory, GB"}
_NO_WRAPPING = 10_000  # Characters in a line.


class Scored(NamedTuple):
    """The result of one trial, or of an existing encoder."""

    name: str  # In the table. The seeds of a variant share it.
    run: str
    result: Result


def summarise(all_scored: list[Scored], score: str) -> list[Record]:
    """A record for each name, in order. The first is the baseline, and `score` is the one that is compared."""
    by_name: dict[str, list[Scored]] = defaultdict(list)
    for scored in all_scored:
        by_name[scored.name].append(scored)
    finished = {name: [one.result for one in seeds if "error" not in one.result] for name, seeds in by_name.items()}
    baseline = all_scored[0].name

    records = []
    for name, seeds in by_name.items():
        results = finished[name]
        record: Record = {
            "name": name,
            "runs": [one.run for one in seeds],
            "errors": [one.result["error"] for one in seeds if "error" in one.result],
            "not_trained": [result["not_trained"] for result in results if "not_trained" in result],
            "image_size": results[0]["image_size"] if results else None,
            "score": score,
            "against": None if name == baseline else baseline,
        }
        # Files can fail for one encoder and not for another, and then their scores are not paired.
        images = {result["images"] for result in results + finished[baseline]}
        is_paired = record["against"] and len(images) == 1
        if len(images) > 1:
            record["errors"].append("Some images could not be read for every score, so these do not compare.")
        for probe in PROBES:
            record |= _main_score(probe, score, results, finished[baseline] if is_paired else [])
        for cost in _COSTS:
            values = [result[cost] for result in results if cost in result]
            record[cost] = statistics.fmean(values) if values else None
            record[f"{cost}_std"] = _deviation(values)
        record["scores"] = {probe: _all_scores(probe, results) for probe in PROBES}
        records.append(record)
    return records


def _estimates(results: list[Result], probe: str, score: str) -> list[Estimate]:
    return [from_json(result["estimates"][probe][score]) for result in results]


def _deviation(values: list[float]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None


def _main_score(probe: str, score: str, results: list[Result], baseline: list[Result]) -> Record:
    suffixes = ("", "_std", "_interval", "_difference", "_difference_interval", "_verdict")
    figures: Record = dict.fromkeys(suffixes)
    seeds = _estimates(results, probe, score)
    if seeds:
        figures[""], figures["_interval"] = mean_over_seeds(seeds)
        figures["_std"] = _deviation([seed.value for seed in seeds])
    if seeds and baseline:
        difference, figures["_verdict"] = difference_over_seeds(seeds, _estimates(baseline, probe, score))
        figures["_difference"], figures["_difference_interval"] = difference
    return {probe + suffix: figure for suffix, figure in figures.items()}


def _all_scores(probe: str, results: list[Result]) -> Record:
    scores: Record = {}
    for name in results[0]["estimates"][probe] if results else ():
        scores[name], scores[f"{name}_interval"] = mean_over_seeds(_estimates(results, probe, name))
    return scores


def format_progress(result: Result, score: str) -> str:
    """One result on a line, for while the others are still to come."""
    if "error" in result:
        return result["error"]
    scores = [(title, mean_over_seeds(_estimates([result], probe, score))) for probe, title in PROBES.items()]
    line = ", ".join(f"{title} {_with_interval(*combined)}" for title, combined in scores)
    return f"{line} (not trained)" if "not_trained" in result else line


def write_results(records: list[Record], folder: Path) -> None:
    """Writes `results.json`, `results.md` and `results.png`."""
    write_text(folder / "results.json", json.dumps(records, indent=2))
    write_text(folder / "results.md", format_table(records) + "\n")
    names = [f"{_name(record)}, {_size(record)}".removesuffix(", ") for record in records]
    comparison_chart(names, _panels(records), folder / "results.png")


def _panels(records: list[Record]) -> list[Panel]:
    def column(key: str) -> list[Any]:
        return [record[key] for record in records]

    panels = []
    for probe in PROBES:
        values = column(probe)
        intervals = column(f"{probe}_interval")
        texts = list(map(_with_interval, values, intervals))
        panels.append(Panel(_title(probe, records), values, intervals, texts))
        if any(column(f"{probe}_verdict")):
            values = column(f"{probe}_difference")
            intervals = column(f"{probe}_difference_interval")
            texts = [_difference(record, probe) for record in records]
            panels.append(Panel("Difference", values, intervals, texts, verdicts=column(f"{probe}_verdict")))
    for cost, title in _COSTS.items():
        if any(column(cost)):
            panels.append(Panel(title, column(cost), None, [_cost(record, cost) for record in records]))
    return panels


def format_table(records: list[Record]) -> str:
    """The table in Markdown, and below it how to read it, and why any trial failed or was not trained."""
    columns = [("Name", [_name(record).replace("|", r"\|") for record in records])]
    columns.append(("Size", [_size(record) for record in records]))
    columns += [(panel.title, list(panel.texts)) for panel in _panels(records)]
    titles, cells = zip(*columns, strict=True)
    table = Table(*titles, box=box.MARKDOWN)
    for of_record in zip(*cells, strict=True):
        table.add_row(*of_record)
    text = io.StringIO()
    # Names are the user's own, so nothing in them may be read as rich's markup.
    plain = Console(file=text, width=_NO_WRAPPING, color_system=None, force_jupyter=False, markup=False, emoji=False)
    plain.print(table)

    paragraphs = [text.getvalue().strip(), _legend(records)]
    for record in records:
        paragraphs += [f"{record['name']} failed: {error}" for error in record["errors"]]
        paragraphs += [f"{record['name']} was not trained: {why}" for why in dict.fromkeys(record["not_trained"])]
    return "\n\n".join(paragraphs)


def _legend(records: list[Record]) -> str:
    sentences = ["In brackets is a 95% interval."]
    if len(records) > 1:
        sentences.append(f"Differences are from {records[0]['name']}, on the same images.")
    if any(record["images_per_s"] and len(record["runs"]) == 1 for record in records):
        sentences.append("With one seed, they leave out how much training varies: add --seeds 3.")
    return " ".join(sentences)


def _title(probe: str, records: list[Record]) -> str:
    return f"{PROBES[probe]} {_MAIN_SCORES[records[0]['score']]}"


def _name(record: Record) -> str:
    skipped, seeds = len(record["not_trained"]), len(record["runs"])
    if not skipped:
        return record["name"]
    return f"{record['name']} (not trained{'' if skipped == seeds else f' in {skipped} of {seeds} seeds'})"


def _size(record: Record) -> str:
    return f"{record['image_size']} px" if record["image_size"] else ""


def _with_interval(value: float | None, interval: list[float] | None, signed: bool = False) -> str:
    return "" if value is None else format_score(value, interval, signed)


def _difference(record: Record, probe: str) -> str:
    if not record[f"{probe}_verdict"]:
        return ""
    figures = _with_interval(record[f"{probe}_difference"], record[f"{probe}_difference_interval"], signed=True)
    return f"{figures} {record[f'{probe}_verdict']}"


def _cost(record: Record, key: str) -> str:
    style = ",.0f" if key == "images_per_s" else ".1f"
    mean_and_spread = [record[key], record[f"{key}_std"]]
    return " ± ".join(format(value, style) for value in mean_and_spread if value is not None)
