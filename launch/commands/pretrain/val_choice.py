"""Settles a finished run with `--val`: compares its end with its start, and makes the best encoder the run's own.

It reads only what the workers have saved, and writes `val.json` last. So a command that is killed here is simply
repeated, and removing that file has the run judged again, as after a change of labels.
"""

import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from untaught.core.formats.encoder_file import read_description, read_weights, save_encoder
from untaught.core.formats.run_folder import MetricsTail, RunFolder
from untaught.core.training.candidates import Candidate, blend, load_candidates
from untaught.core.training.validation import ValFeatures, ValLabels
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.storage.files import write_text
from untaught.launch.guards.learnt_images import describe_choosers

if TYPE_CHECKING:
    from untaught.core.evaluation.intervals import Estimate
    from untaught.core.evaluation.within_set import ValScores


def settle_val(folder: RunFolder) -> None:
    """Call it with the folder's lock, once the last checkpoint is saved. It does nothing to a settled run."""
    if folder.val_outcome.exists() or not (folder.val_start.exists() and folder.val_end.exists()):
        return
    labels = ValLabels.load(folder)
    first = ValFeatures.load(folder.val_start)
    final = ValFeatures.load(folder.val_end)
    start = Candidate(first.step, share=0.0)
    last = Candidate(final.step)
    chooses = labels.chooses and last.step > start.step

    # Of equally good candidates the earliest here is kept, so the start stays unless something beats it.
    measured = {start: first, last: final} | (load_candidates(folder.val_candidates) if chooses else {})
    # An image may have been readable at only some of the times.
    positions = functools.reduce(np.intersect1d, [each.positions.numpy() for each in measured.values()])
    scores = _score(measured, labels, torch.from_numpy(positions))
    if start not in scores or last not in scores:
        return

    outcome = {
        "score": scores[start].name,
        "images": scores[start].main.examples,
        "groups": scores[start].main.groups,
        "start": scores[start].main.value,
        "start_interval": scores[start].main.interval,
        **_against_start("end", scores[last].main, scores[start].main),
    }
    if chooses:
        tries = _count_tries(folder, list(measured))
        kept = _choose(scores, last, labels.trained_start, tries)
        # From random weights the last step is the default, which owes nothing to the labels.
        was_chosen = labels.trained_start or kept != last
        _keep(folder, kept, last, [labels.hashes[position] for position in positions] if was_chosen else [])
        estimate = replace(scores[kept].main, best_of=tries if was_chosen else 1)
        outcome["kept"] = {
            **_describe(kept, last),
            "best_of": tries + 1 if was_chosen else 1,
            **_against_start("score", estimate, scores[start].main),
        }
        outcome["candidates"] = [
            {**_describe(candidate, last), "score": score.main.value, "vote_share": score.vote_share}
            for candidate, score in scores.items()
        ]
    write_text(folder.val_outcome, json.dumps(outcome))


def _score(
    measured: dict[Candidate, ValFeatures], labels: ValLabels, positions: torch.Tensor
) -> dict[Candidate, "ValScores"]:
    """On the images at these positions. A candidate whose features are not finite is left out."""
    from untaught.core.evaluation.within_set import score_val  # It takes a second, which runs without --val are spared.

    scores = {}
    for candidate, features in measured.items():
        seen = labels.observe(features)
        assert seen.val_positions is not None
        score = score_val(seen, torch.isin(seen.val_positions, positions))
        if score:
            scores[candidate] = score
    return scores


def _count_tries(folder: RunFolder, candidates: list[Candidate]) -> int:
    """How many encoders had a chance to beat the start. The best step stands for all the steps that were scored."""
    records = MetricsTail(folder).read()
    scored = {Candidate(record["step"]) for record in records if record.keys() & {"val_top1", "val_mae"}}
    return len(scored.union(candidates)) - 1


def _choose(scores: dict[Candidate, "ValScores"], last: Candidate, trained_start: bool, tries: int) -> Candidate:
    best = max(scores, key=lambda candidate: scores[candidate].merit)
    if trained_start:
        return best
    # From random weights later steps are nearly always better, so a small lead of an earlier one is likely luck.
    is_clearly_better = replace(scores[best].main, best_of=tries).verdict(scores[last].main) == "better"
    return best if is_clearly_better else last


def _keep(folder: RunFolder, kept: Candidate, last: Candidate, chosen_on: list[int]) -> None:
    """Writes the run's `encoder.safetensors`. `chosen_on` has the hashes of the images that made the choice."""
    if kept.share == 0:
        source = folder.start_encoder
    else:
        source = folder.last_encoder if kept.step == last.step else folder.best_encoder
    weights = read_weights(_existing(source))
    about = (read_description(source) or {}) | describe_choosers(chosen_on)
    if 0 < kept.share < 1:
        start = read_weights(_existing(folder.start_encoder))
        weights = {name: blend(start[name], trained, kept.share) for name, trained in weights.items()}
        about["blend_share"] = kept.share
    save_encoder(folder.encoder, weights, about)


def _existing(file: Path) -> Path:
    if not file.exists():
        raise UserError(f"The encoder that is best on --val is made from {file}, which is gone. Put it back.")
    return file


def _describe(candidate: Candidate, last: Candidate) -> dict[str, Any]:
    step = f"the last step ({candidate.step})" if candidate.step == last.step else f"step {candidate.step}"
    if candidate.share == 0:
        kind, words = "start", "the start"
    elif candidate.share == 1:
        kind, words = "last" if candidate == last else "checkpoint", step
    else:
        kind, words = "blend", f"a blend that is {1 - candidate.share:.0%} the start and {candidate.share:.0%} {step}"
    return {"kind": kind, "description": words, **candidate._asdict()}


def _against_start(name: str, score: "Estimate", start: "Estimate") -> dict[str, Any]:
    difference = score - start
    return {
        name: score.value,
        f"{name}_interval": score.interval,
        "difference": difference.value,
        "interval": difference.interval,
        "verdict": score.verdict(start),
    }
