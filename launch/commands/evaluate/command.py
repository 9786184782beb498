"""One `evaluate` command, from its settings to a recorded result."""

from typing import Any

from untaught.data_pipeline.base.errors import UserError
from untaught.launch.base.display import new_console
from untaught.launch.commands.evaluate.encoders import Encoders
from untaught.launch.commands.evaluate.records import record
from untaught.launch.commands.evaluate.registry import load_protocol
from untaught.launch.commands.evaluate.results import comparison_of, result_of
from untaught.launch.commands.evaluate.settings import Evaluation, Result
from untaught.launch.inference.runner import Runner
from untaught.launch.launchers.interface import Launcher


def run_evaluation(launcher: Launcher, asked: dict[str, Any], quiet: bool) -> Result:
    """Scores the encoders by the protocol that `asked` names, and records the result with each one's run."""
    each_settings = [Evaluation.parse({**asked, "encoder": name}) for name in _encoder_names(asked)]
    settings = each_settings[0]  # The others differ only in their encoder.
    protocol = load_protocol(settings.protocol)
    if settings.out and len(each_settings) > 1:
        raise UserError("--out keeps one trained network. Give one encoder with it, or several without it.")

    console = new_console(quiet)
    encoders = Encoders([Runner(own, launcher, console) for own in each_settings])
    outcome = protocol(settings, encoders)
    shared: Result = {"protocol": settings.protocol}
    if encoders.bad_files:
        shared["bad_files"] = encoders.bad_files
    if encoders.chosen_on_images:
        shared["chosen_on_images"] = encoders.chosen_on_images

    comparison = comparison_of(outcome, encoders.names) if len(encoders.runners) > 1 else {}
    results = [shared | result_of(outcome, scored) for scored in outcome.scored]
    for own, runner, result in zip(each_settings, encoders.runners, results, strict=True):
        record(own, runner, [result | comparison])
    return shared | outcome.about | comparison if comparison else results[0]


def _encoder_names(asked: dict[str, Any]) -> list[Any]:
    given = asked.get("encoder")
    if not isinstance(given, list | tuple):
        return [given]
    if not given:
        raise UserError("The list of encoders is empty. Give a run, an encoder's file or a timm model's name.")
    return [str(name) for name in given]
