"""One trial of a comparison: it trains and is scored in a process of its own."""

import json
import signal
import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from untaught.core.base.plugin_loading import receive_code
from untaught.core.formats.checkpoint import saved_steps
from untaught.core.formats.run_folder import MetricsTail, RunFolder
from untaught.data_pipeline.sources.discovery import listed
from untaught.data_pipeline.sources.python_datasets import datasets_to_ship, receive_datasets
from untaught.data_pipeline.storage.files import write_text
from untaught.launch.base.display import new_console
from untaught.launch.base.errors import EXIT_STATUS
from untaught.launch.base.processes import call_in_child
from untaught.launch.commands.compare.benchmark import Benchmark
from untaught.launch.commands.compare.scoring import Result, as_failure, saved_result, score_encoder, scoring_settings
from untaught.launch.commands.pretrain.supervisor import Pretraining
from untaught.launch.launchers.dispatch import with_launcher
from untaught.launch.launchers.interface import Launcher
from untaught.launch.settings.overrides import merge
from untaught.launch.settings.saved_run import read_saved_config
from untaught.launch.workers.user_code import user_code_in

_RESULT = "result.json"


@dataclass(frozen=True)
class Trial:
    """One seed of one variant."""

    variant: str  # Its name in the table of results.
    folder: Path
    asked: dict[str, Any]
    learns_labels: bool  # Those of its training data.


def run_trial(trial: Trial, benchmark: Benchmark, scored: dict[str, Any], cpus: int | None) -> Result:
    """Returns the trial's scores and costs, or its `error`.

    It runs in a new process, so that no trial inherits another's memory or warm caches. `scored` describes the
    labelled sets and the time budget. A saved result is used again if it was made with the same.
    """
    saved = saved_result(trial.folder / _RESULT, scored)
    if saved:
        return saved

    asked = {**trial.asked, "cpus_per_worker": cpus}
    files = user_code_in(asked)
    datasets = datasets_to_ship(listed(asked["data"]) + benchmark.sources)
    arguments = (str(trial.folder), asked, benchmark, scored, files, datasets)
    try:
        # SIGTERM lets a trial save a checkpoint if this command is killed.
        return call_in_child(_in_child, *arguments, name="It", orphan_signal=signal.SIGTERM)
    except tuple(EXIT_STATUS) as error:
        return as_failure(error)


def _in_child(
    out: str,
    asked: dict[str, Any],
    benchmark: Benchmark,
    scored: dict[str, Any],
    files: dict[str, str],
    datasets: dict[str, str],
) -> Result:
    receive_code(files)
    receive_datasets(datasets)
    return with_launcher(asked, partial(_train_and_score, folder=RunFolder.at(out), benchmark=benchmark, scored=scored))


def _train_and_score(
    launcher: Launcher, asked: dict[str, Any], folder: RunFolder, benchmark: Benchmark, scored: dict[str, Any]
) -> Result:
    # A trial with a checkpoint keeps its length, and the untrained baseline has its own.
    if scored["time"] and "max_steps" not in asked and not saved_steps(folder):
        saved = read_saved_config(folder)
        steps = saved.max_steps if saved and not saved.time else None  # Up to 0.4.0, only the chosen steps were saved.
        asked = merge(asked, {"max_steps": steps} if steps else {"time": scored["time"]})
    # Start-up does not count towards the time, or the first trial would pay for the caches that the others find warm.
    Pretraining(folder, merge(asked), launcher, quiet=True, time_from=None).run()
    settings = scoring_settings(str(folder.path), asked, benchmark)
    scores = score_encoder(settings, benchmark, launcher, new_console(quiet=True), record_in_run=True)
    result = {**scores, **_costs(folder), "scored": scored}
    write_text(folder.path / _RESULT, json.dumps(result))
    return result


def _costs(folder: RunFolder) -> Result:
    steps = MetricsTail(folder).read()
    if not steps:
        return {"steps": 0}
    # Every run records its first step. One whose method has found nothing to learn jumps to its last, and says why.
    if steps[0]["step"] > 1 and "warning" in steps[0] and len(steps) == 1:
        return {"steps": 0, "not_trained": steps[0]["warning"]}
    warm_steps = steps[1:] or steps
    return {
        "images_per_s": statistics.median(step["images_per_s"] for step in warm_steps),
        "memory_gb": max(step["memory_gb"] for step in steps),
        "steps": steps[-1]["step"],
    }
