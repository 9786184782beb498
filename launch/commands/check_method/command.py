"""One `check-method` command: every check of `checks.py`, on generated images and a tiny backbone."""

import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from untaught.core.backbones.backbone import NeedsViT
from untaught.core.backbones.timm_additions import TINY
from untaught.core.base.plugin_loading import canonical_name
from untaught.core.base.world import World
from untaught.core.contract.registry import load_method
from untaught.core.formats.encoder_file import NO_WEIGHTS
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.sources.discovery import open_index
from untaught.data_pipeline.sources.synthetic import generate_images
from untaught.launch.base.errors import CheckFailed
from untaught.launch.commands.check_method.checks import ALONE, BATCH_SIZE, STEPS, Trace, caching, trace, two_workers
from untaught.launch.commands.check_method.tracing import Case, ResolvedCase, build_trainer, on_workers
from untaught.launch.settings.overrides import merge

TINY_VIT = {"name": "vit_tiny_patch16_224", "embed_dim": 24, "depth": 2, "num_heads": 2, "patch_size": 4}
OK = "ok"
NOT_RUN = "not run: DeepSpeed is not installed"

_SMALL_RUN = {
    "backbone": TINY,
    "batch_size": BATCH_SIZE,
    "max_steps": STEPS,
    "precision": "fp32",
    "device": "cpu",
    "loader": "torch",
    "tracking": "none",
    "keep_encoders": 0,
}
_TWO_WORKERS = {"workers": 2, "zero": 3}  # The stage that asks the most of a method.
_IMAGES = 40  # Not a multiple of the batch, so that one batch spans two epochs.
_IMAGE_SIZE = (16, 16)
_GROUP_SIZE = 4  # Images that are relevant to each other, in generated rankings.


def run_checks(names: Sequence[str], asked: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a report for each method, or raises `CheckFailed` with the reports unless all pass."""
    with tempfile.TemporaryDirectory(prefix="untaught-") as folder:
        scratch = Path(folder)
        images = generate_images(scratch / "images", _IMAGES, _IMAGE_SIZE)
        asked = merge({"data": str(images)}, asked)
        runs = [_resolve_small_run(name, asked, scratch) for name in names]
        # All the methods share one pair of workers, which take seconds to start.
        if find_spec("deepspeed"):
            traces = on_workers(trace, [merge(run.case, _TWO_WORKERS) for run in runs])
        else:
            traces = [None] * len(runs)

        reports = []
        for name, run, trace_on_two in zip(names, runs, traces, strict=True):
            outcomes = _check(run, trace_on_two)
            passed = all(outcome in (OK, NOT_RUN) for outcome in outcomes.values())
            reports.append({"method": name, "ok": passed, "checks": outcomes})
    if not all(report["ok"] for report in reports):
        raise CheckFailed(format_checks(reports), reports)
    return reports


def format_checks(reports: Sequence[dict[str, Any]]) -> str:
    """The reports of `run_checks`, as the command line shows them."""
    lines = []
    for report in reports:
        lines.append(f"{report['method']}: {'passed' if report['ok'] else 'FAILED'}")
        lines += [f"  {title:16} {outcome}" for title, outcome in report["checks"].items()]
    return "\n".join(lines)


def small_run(name: str, asked: dict[str, Any], scratch: Path) -> Case:
    """The settings of a tiny run of this method. A teacher or rankings that it needs are made in `scratch`."""
    return _resolve_small_run(name, asked, scratch).case


def write_rankings(case: Case, file: Path) -> str:
    """Writes graded lists for the case's data, which also serve as a graph. Returns the file's name.

    The images form groups of four. Each lists the next two or three of its group, with falling relevance.
    """
    names = open_index(case["data"]).sample(case.get("limit"), case.get("seed", 0)).names()
    lines = ["query,item,relevance"]
    for group_start in range(0, len(names) - _GROUP_SIZE + 1, _GROUP_SIZE):
        group = names[group_start : group_start + _GROUP_SIZE]
        for place, query in enumerate(group):
            length = 3 if place % 2 else 2
            for distance in range(1, length + 1):
                item = group[(place + distance) % _GROUP_SIZE]
                lines.append(f"{query},{item},{3 - distance}")
    file.write_text("\n".join(lines) + "\n")
    return str(file)


def _resolve_small_run(name: str, asked: dict[str, Any], scratch: Path) -> ResolvedCase:
    method = load_method(name)
    case = merge(_SMALL_RUN, {"method": canonical_name(name)}, asked)
    if method.recipe.init and "init" not in case:
        case = merge(case, {"init": NO_WEIGHTS})
    if "teacher" in method.Config.model_fields and "teacher" not in case["method"]:
        teacher = scratch / "teacher"
        build_trainer(merge(_SMALL_RUN, {"data": case["data"], "max_steps": 0}), World(), teacher).run()
        case = merge(case, {"method.teacher": str(teacher)})
    if method.learns_from_relations and "pairs" not in case and "rankings" not in case:
        case = merge(case, {"rankings": write_rankings(case, scratch / "rankings.csv")})
    try:
        return ResolvedCase.of(case)
    except NeedsViT:
        if "backbone" in asked:
            raise
    return ResolvedCase.of(merge(case, {"backbone": TINY_VIT}))


def _check(run: ResolvedCase, trace_on_two: Trace | RuntimeError | None) -> dict[str, str]:
    """The outcome of each check, by its title."""
    outcomes = {title: _outcome(check, run) for title, check in ALONE.items()}
    try:
        reference = trace(run, World())
    except Exception as error:  # Then there is nothing to compare the other layouts with.
        return outcomes | dict.fromkeys(("micro-batches", "two workers"), _describe_error(error))
    outcomes["micro-batches"] = _outcome(caching, run, reference)
    outcomes["two workers"] = NOT_RUN if trace_on_two is None else _outcome(two_workers, trace_on_two, reference)
    return outcomes


def _outcome(check: Callable[..., str | None], *arguments: Any) -> str:
    try:
        return check(*arguments) or OK
    except Exception as error:  # Whatever the method raised is what its author needs to see.
        return _describe_error(error)


def _describe_error(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    return f"It raised {type(error).__name__}: {error}"
