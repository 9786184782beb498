"""Each verb's result as text, which its command prints unless it is given --json.

The longer formats live beside the code that makes the result. They are imported late, since that code needs PyTorch.
"""

import shlex
from itertools import groupby
from typing import Any

from untaught.launch.verbs.encoders import SearchResult
from untaught.launch.verbs.exporting import ExportResult
from untaught.launch.verbs.models import FitResult, PredictResult
from untaught.launch.verbs.results import (
    CurateResult,
    EmbedResult,
    InstalledMethod,
    NewMethodResult,
    PackResult,
    PreviewResult,
    ReportResult,
)


def of_compare(result: dict[str, Any]) -> str:
    """A Markdown table of the trials."""
    from untaught.launch.commands.compare.command import format_table

    return format_table(result["rows"])


def of_plan(result: dict[str, Any]) -> str:
    """A line each for the model, layout, memory, traffic and disk."""
    from untaught.launch.commands.plan import format_plan

    return format_plan(result)


def of_doctor(result: dict[str, Any]) -> str:
    """Every node, and then the problems."""
    from untaught.launch.commands.doctor import format_diagnosis

    return format_diagnosis(result)


def of_fit(result: FitResult) -> str:
    """The model's scores, and its folder."""
    from untaught.launch.commands.fit.summary import format_fit

    return format_fit(result)


def of_predict(result: PredictResult) -> str:
    """One line, which also says if files were left out."""
    line = f"{result['images']:,} predictions in {result['out']}"
    if result["bad_files"]:
        line += f"; {result['bad_files']:,} bad files left out"
    if maps := result.get("maps"):
        line += f"\nThe map is {maps[0]}" if len(maps) == 1 else f"\n{len(maps):,} maps were drawn, such as {maps[0]}"
    return line


def of_embed(result: EmbedResult) -> str:
    """The shape of the features, and their file."""
    return f"{result['images']:,} × {result['width']} in {result['out']}"


def of_search(result: SearchResult) -> str:
    """Each match's similarity and path, under its query if there are several; and then the page."""
    lines = []
    for query in result["queries"]:
        if len(result["queries"]) > 1:
            lines.append(f"Like {query['like']}:")
        lines += [f"{match['similarity']:.3f}  {match['path']}" for match in query["matches"]]
    if result["out"]:
        lines.append(f"The pictures are in {result['out']}")
    return "\n".join(lines)


def of_export(result: ExportResult) -> str:
    """Python code that loads the export."""
    return f"# Its outputs agree to {result['difference']:.0e}.\n{result['usage']}"


def of_written_file(result: ReportResult | PreviewResult) -> str:
    """The path alone, so that a shell can pass it on."""
    return result["out"]


def of_inspect(result: dict[str, Any]) -> str:
    """The counts, with the first few classes, duplicates and bad files."""
    from untaught.launch.commands.inspect import format_inspection

    return format_inspection(result)


def of_curate(result: CurateResult) -> str:
    """What is kept, what is left out, and where to look."""
    lines = [
        f"{result['images']:,} images are kept in {result['out']}, and {result['outliers']:,} of them are outliers"
    ]
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in result["reasons"].items() if count)
    if reasons:
        lines.append(f"Left out, in {result['left_out']}: {reasons}")
    return "\n".join([*lines, f"The pictures are in {result['page']}"])


def of_pack(result: PackResult) -> str:
    """One line, which also says if files were left out."""
    line = f"{result['images']:,} images in {result['shards']:,} shards in {result['out']}"
    if result["bad_files"]:
        line += f"; {len(result['bad_files']):,} bad files left out, see bad-files.jsonl"
    return line


def of_methods(methods: list[InstalledMethod]) -> str:
    """The methods by family. Those that fail to load come last."""
    width = max(len(method["name"]) for method in methods)
    ordered = sorted(methods, key=lambda method: (not method["family"], method["family"] or ""))
    lines = []
    for family, members in groupby(ordered, key=lambda method: method["family"]):
        lines.append(family or "broken")
        for method in members:
            package = "" if method["package"] == "untaught" else f"[{method['package']}] "
            about = method.get("error") or method["summary"]
            lines.append(f"  {method['name']:{width}}  {package}{about}")
    return "\n".join(lines)


def of_new_method(result: NewMethodResult) -> str:
    """What to do next."""
    lines = [
        f"Edit {result['source']}, then:",
        f"  pip install -e {shlex.quote(result['folder'])}",
        f"  untaught check-method {result['name']}",
    ]
    return "\n".join(lines)


def of_check_method(reports: list[dict[str, Any]]) -> str:
    """Each method, with the outcome of every check."""
    from untaught.launch.commands.check_method.command import format_checks

    return format_checks(reports)
