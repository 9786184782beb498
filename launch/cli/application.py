"""The list of commands. Each one's options and help come from its verb."""

import os
import sys
from collections.abc import Collection
from contextlib import ExitStack
from typing import Annotated

import typer

from untaught.launch.base.command_start import starting_command
from untaught.launch.cli import summaries
from untaught.launch.cli.command import Command, GroupWithPlainHelp, add_command
from untaught.launch.cli.score_summary import of_evaluate
from untaught.launch.verbs.comparison import compare
from untaught.launch.verbs.data import curate, inspect, pack, preview
from untaught.launch.verbs.declaration import command_name
from untaught.launch.verbs.encoders import embed, search
from untaught.launch.verbs.evaluation import evaluate
from untaught.launch.verbs.exporting import export
from untaught.launch.verbs.models import fit, predict
from untaught.launch.verbs.own_methods import check_method, methods, new_method
from untaught.launch.verbs.runs import report
from untaught.launch.verbs.training import doctor, plan, pretrain

# By their heading in --help.
COMMANDS = {
    "Train an encoder": [
        Command(pretrain, summarise=None, first_worker_prints=True),
        Command(
            compare,
            summaries.of_compare,
            failed=lambda result: any(trial["errors"] for trial in result["rows"]),
            epilog="The exit status is 1 if a trial failed.",
        ),
        Command(plan, summaries.of_plan),
        Command(
            doctor,
            summaries.of_doctor,
            failed=lambda result: not result["ok"],
            epilog="The exit status is 1 if there is a problem.",
        ),
    ],
    "Use an encoder": [
        Command(evaluate, of_evaluate, first_worker_prints=True),
        Command(fit, summaries.of_fit, first_worker_prints=True),
        Command(predict, summaries.of_predict, first_worker_prints=True),
        Command(embed, summaries.of_embed, first_worker_prints=True),
        Command(search, summaries.of_search, first_worker_prints=True),
        Command(export, summaries.of_export),
        Command(report, summaries.of_written_file),
    ],
    "Prepare images": [
        Command(inspect, summaries.of_inspect, uses_models=False),
        Command(preview, summaries.of_written_file),
        Command(curate, summaries.of_curate, first_worker_prints=True),
        Command(pack, summaries.of_pack, uses_models=False),
    ],
    "Choose or write a method": [
        Command(methods, summaries.of_methods),
        Command(new_method, summaries.of_new_method, uses_models=False),
        Command(
            check_method,
            summaries.of_check_method,
            failed=lambda reports: not all(report["ok"] for report in reports),
            epilog="The exit status is 1 if a check failed.",
        ),
    ],
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from untaught.launch.base.version import __version__

        print(f"untaught {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Show the version and exit.", metavar="", callback=_print_version)


def _untaught(version: Annotated[bool, _VERSION] = False) -> None:
    """Train a vision encoder on unlabelled images.

    Start with: untaught pretrain FOLDER --out runs/first
    """


def build_app(arguments: Collection[str]) -> typer.Typer:
    """The command line, ready for these arguments.

    Only a command that they name gets its options, since building all of them would slow every start.
    """
    app = typer.Typer(
        cls=GroupWithPlainHelp,
        callback=_untaught,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for panel, commands in COMMANDS.items():
        for command in commands:
            add_command(app, command, panel, with_options=command_name(command.verb) in arguments)
    return app


def main() -> None:
    """The script `untaught`."""
    arguments = sys.argv[1:]
    with starting_command(), ExitStack() as stack:
        if _is_likely_tracked(arguments):
            from untaught.launch.tracking.head_start import starting_mlflow_early

            stack.enter_context(starting_mlflow_early())
        app = build_app(arguments)
        app()


def _is_likely_tracked(arguments: list[str]) -> bool:
    """A guess, since reading the settings needs PyTorch. A wrong one only costs time."""
    is_first_worker = all(os.environ.get(rank, "0") == "0" for rank in ("RANK", "SLURM_PROCID"))
    is_untracked = any(word == "--help" or word.endswith("tracking=none") for word in arguments)
    return arguments[:1] in (["pretrain"], ["evaluate"]) and is_first_worker and not is_untracked
