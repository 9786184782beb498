"""`--detach`: submits a `pretrain` command as a Ray job, which outlives this machine.

Anyone who can see a job sees its settings and its variables, so no secret may be among them.
"""

import json
import os
import shlex
from typing import Any
from urllib.parse import urlsplit

from untaught.core.assembly.config import Layout, RunConfig
from untaught.core.base.trust import names_own_code
from untaught.core.formats.encoder_file import NO_WEIGHTS, names_a_published_model
from untaught.data_pipeline.base.errors import UserError, did_you_mean
from untaught.data_pipeline.sources.discovery import listed
from untaught.data_pipeline.storage.remote import is_remote, refuse_credentials
from untaught.launch.base.display import new_console
from untaught.launch.launchers.dispatch import require
from untaught.launch.launchers.ray_launcher import ask_ray
from untaught.launch.workers.user_code import code_names_in

DETACHED = "UNTAUGHT_JOB"  # The variable that holds the job's settings, so that none passes through a shell.
_ENTRYPOINT = "python -P -u -m untaught.launch.ray_job"
_SECONDS_TO_STOP = 600  # For the last checkpoint. Ray's default is 3.


def submit(out: str, asked: dict[str, Any], quiet: bool) -> dict[str, Any]:
    """Submits the job, shows how to follow and stop it, and returns the run folder and the job's id."""
    address = str(asked.get("address"))
    _check_job(address, out, asked)

    variables = {
        DETACHED: json.dumps({"out": out, "asked": {**asked, "address": "auto"}}),
        "RAY_JOB_STOP_WAIT_TIME_S": str(_SECONDS_TO_STOP),
    }
    if "MLFLOW_EXPERIMENT_NAME" in os.environ:
        variables["MLFLOW_EXPERIMENT_NAME"] = os.environ["MLFLOW_EXPERIMENT_NAME"]
    server = _mlflow_server_without_login()
    if server:
        variables["MLFLOW_TRACKING_URI"] = server
        tracking = f"It logs to MLflow at {server}."
    else:
        tracking = (
            "It logs to the cluster's own MLFLOW_TRACKING_URI. If there is none, send it to MLflow when it has "
            "finished, by repeating the command without --address and --detach."
        )

    job = ask_ray("submit", Layout(address=address), _ENTRYPOINT, variables)
    target = shlex.join(["--address", address, job])
    new_console(quiet).print(
        f"Submitted {job}. {tracking}\nFollow it:  ray job logs --follow {target}\nStop it:    ray job stop {target}"
    )
    return {"run": out, "job": job}


def _check_job(address: str, out: str, asked: dict[str, Any]) -> None:
    """Raises for the mistakes that can be found without the cluster's files."""
    if not address.startswith(("http://", "https://")):
        raise UserError("--detach needs the address of Ray's dashboard, as in --address http://127.0.0.1:8265.")
    unknown = [key for key in asked if key not in RunConfig.model_fields]
    if unknown:
        raise UserError(f"Unknown setting {unknown[0]}.{did_you_mean(unknown[0], RunConfig.model_fields)}")
    require("ray", "Install ray[default].")
    refuse_credentials(address)
    for location in _locations(out, asked):
        if is_remote(location):
            refuse_credentials(location)
        elif not os.path.isabs(location):
            raise UserError(f"With --detach, {location} is opened on the cluster. Give it as an absolute path there.")


def _locations(out: str, asked: dict[str, Any]) -> list[str]:
    """Every file and folder that the job is told to open."""
    locations = [out]
    for key in ("data", "val", "origin", "pairs", "rankings"):
        locations += listed(asked.get(key) or [])
    locations += filter(names_own_code, code_names_in(asked))
    for weights in (asked.get("init"), asked.get("method", {}).get("teacher")):
        if weights and weights != NO_WEIGHTS and not names_a_published_model(str(weights)):
            locations.append(str(weights))
    return locations


def _mlflow_server_without_login() -> str | None:
    """The address of the user's MLflow server, if the job can use it without a secret."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    parts = urlsplit(uri)
    if parts.scheme not in ("http", "https"):
        return None
    # `parts.password` would miss a password that has an unescaped slash.
    if "@" in uri or parts.query:
        return None
    if "MLFLOW_TRACKING_TOKEN" in os.environ or "MLFLOW_TRACKING_USERNAME" in os.environ:
        return None
    return uri
