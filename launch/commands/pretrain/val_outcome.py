"""Tells the user how a finished run compares with its start on `--val`, and which encoder it has kept."""

import json
from typing import Any

from rich.console import Console

from untaught.core.formats.run_folder import RunFolder
from untaught.core.training.validation import ValLabels
from untaught.launch.base.display import new_console

_TITLES = {"top1": "kNN accuracy in per cent", "mae": "kNN mean absolute error"}
_CONCLUSIONS = {
    "better": "The encoder is better than its start.",
    "worse": "The encoder is worse than its start.",
    "can't tell": "These labels can't tell whether the encoder is better or worse than its start.",
}


def report_outcome(folder: RunFolder, console: Console) -> dict[str, Any] | None:
    """Prints what `settle_val` has found, even in a quiet run if it is bad news, and returns it as in `val.json`."""
    if not folder.val_start.exists():
        console.print("An earlier release began this run without scoring --val, so there is no start to compare with.")
        return None
    if not folder.val_outcome.exists():
        new_console().print(
            "The run cannot be compared with its start: the features of --val are not finite, "
            "or too few of its images could be read."
        )
        return None

    outcome = json.loads(folder.val_outcome.read_bytes())
    labels = ValLabels.load(folder)
    kept = outcome.get("kept")
    lines = [_describe_scores(outcome, labels)]
    if kept and kept["best_of"] > 1:
        lines += _describe_choice(kept, folder)
    else:
        lines.append(_CONCLUSIONS[outcome["verdict"]])
        if outcome["verdict"] == "worse":
            lines.append(f"The start is in {folder.start_encoder}")
    is_bad_news = outcome["verdict"] == "worse" or (kept and kept["kind"] == "start")
    (new_console() if is_bad_news else console).print("\n".join(lines))
    return outcome


def _describe_scores(outcome: dict[str, Any], labels: ValLabels) -> str:
    from untaught.core.evaluation.intervals import format_score  # SciPy is too slow to import for every run.

    start = format_score(outcome["start"], outcome["start_interval"])
    end = format_score(outcome["end"], outcome["end_interval"])
    difference = format_score(outcome["difference"], outcome["interval"], signed=True)
    labelled = len(labels.positions)
    scored = outcome.get("images", labelled)  # Earlier releases did not count them.
    where = "--val" if scored == labelled else f"{scored:,} of the {labelled:,} images of --val"
    if labels.groups is None:
        basis = "take the images as independent; if some share a patient, slide or scene, give --group"
    else:
        basis = f"rest on {outcome.get('groups', len(set(labels.groups))):,} groups"
    return (
        f"On {where}, the {_TITLES[outcome['score']]} went from {start} at the start to {end} at the last step, "
        f"a difference of {difference}. These 95% intervals {basis}."
    )


def _describe_choice(kept: dict[str, Any], folder: RunFolder) -> list[str]:
    from untaught.core.evaluation.intervals import format_score

    choice = f"The run keeps {kept['description']}, the best of {kept['best_of']} encoders on --val."
    if kept["kind"] == "start":
        lines = [f"{choice} Training has not improved on it."]
    else:
        score = format_score(kept["score"], kept["score_interval"])
        difference = format_score(kept["difference"], kept["interval"], signed=True)
        lines = [
            f"{choice} It scores {score}, a difference of {difference} from the start. {_CONCLUSIONS[kept['verdict']]}",
            "That score is optimistic, since these labels made the choice, and its intervals are wider to allow for "
            "that. For a fair score, evaluate on other images.",
        ]
    if kept["kind"] != "last":
        lines.append(f"The last step is in {folder.last_encoder}")
    return lines
