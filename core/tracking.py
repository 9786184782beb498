"""Copies a run folder's settings, metrics and encoder to MLflow. The only module that imports it.

It runs as a process beside the training, so MLflow's speed, failures and noise never touch a worker.
The launcher writes the run's last status to its standard input and closes it.
"""

import json
import os
import platform
import re
import select
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from importlib.metadata import distributions
from typing import Any

from filelock import FileLock

from untaught.core.run_folder import MetricsTail, RunFolder
from untaught.core.storage import local_copy, write_text
from untaught.data_pipeline.cache import home

_POLL_SECONDS = 2
_VERSIONED = {"untaught", "torch", "torchvision", "timm", "triton", "deepspeed", "ray", "mlflow"}


def _local_uri() -> str:
    return f"sqlite:///{home() / 'mlflow.db'}"


def how_to_open() -> str:
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return _without_credentials(uri)
    return f"MLFLOW_DISABLE_TELEMETRY=true mlflow ui --backend-store-uri {shlex.quote(_local_uri())}"


def _without_credentials(text: str) -> str:
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://\S*@", "://", text))


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield _legal(prefix + key), str(value)


def _legal(key: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", key)[:250]


def versions() -> dict[str, str]:
    installed = ((d.name or "", d) for d in distributions())
    wanted = {name: d.version for name, d in installed if name in _VERSIONED or name.startswith("nvidia-dali")}
    return {"python": platform.python_version(), **wanted}


class Tracker:
    def __init__(self, folder: RunFolder, changeable: list[str]) -> None:
        """`changeable` settings become tags, because MLflow refuses a changed parameter on resuming."""
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the next poll is the retry
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
        import mlflow

        self._mlflow, self._folder = mlflow, folder
        config = folder.read_config() or {}
        uri = os.environ.get("MLFLOW_TRACKING_URI") or _local_uri()
        home().mkdir(parents=True, exist_ok=True)
        # Two first runs would both create the database's tables.
        with FileLock(home() / ".lock") if uri.startswith("sqlite:") else nullcontext():
            self._client = mlflow.MlflowClient(uri)
            self._run = self._saved_run() or self._new_run(config["experiment"], uri)
        self._id = self._run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        tags = {key: config.pop(key) for key in changeable} | {"version": versions(), "folder": folder.path}
        self._client.log_batch(
            self._id,
            params=[mlflow.entities.Param(*item) for item in _flatten(config)],
            tags=[mlflow.entities.RunTag(*item) for item in _flatten(tags)],
        )
        self._tail = MetricsTail(folder, after_step=int(self._run.data.tags.get("last_step", 0)))

    def _saved_run(self) -> Any:
        if not self._folder.tracking.exists():
            return None
        try:
            run = self._client.get_run(json.loads(self._folder.tracking.read_bytes())["run_id"])
        except self._mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":  # the run was logged to another store
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _new_run(self, name: str, uri: str) -> Any:
        # With a database and no server, MLflow would put artifacts in the working directory.
        artifacts = (home() / "artifacts").as_uri() if uri.startswith("sqlite:") else None
        experiment = self._client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name, artifacts)
        run = self._client.create_run(experiment_id, run_name=self._folder.path.name)
        write_text(self._folder.tracking, json.dumps({"run_id": run.info.run_id}))
        return run

    def send_metrics(self) -> None:
        rows = self._tail.read()
        metrics = [
            self._mlflow.entities.Metric(_legal(key), value, int(row["time"] * 1000), row["step"])
            for row in rows
            for key, value in row.items()
            if key not in ("step", "time") and value is not None
        ]
        if rows:
            self._client.log_batch(self._id, metrics)
            self._client.set_tag(self._id, "last_step", rows[-1]["step"])

    def finish(self, status: str) -> None:
        for file in (self._folder.config, self._folder.encoder):
            if file.exists():
                with local_copy(file) as local:
                    self._client.log_artifact(self._id, str(local))
        self._client.set_terminated(self._id, status)


def follow(folder: RunFolder, changeable: list[str]) -> int:
    tracker, status = None, None
    while True:
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            status = sys.stdin.read().strip() or "KILLED"
        elif not (tracker or MetricsTail(folder).read()):
            continue  # importing MLflow takes seconds of a core that the first step needs
        try:
            tracker = tracker or Tracker(folder, changeable)
            tracker.send_metrics()
            if status:
                tracker.finish(status)
                return 0
        except Exception as error:  # whatever it was, a new tracker picks up after the last step that arrived
            print(_without_credentials(f"{type(error).__name__}: {error}"), flush=True)
            tracker = None
            if status:
                return 1


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals every process; this one leaves last
        signal.signal(number, signal.SIG_IGN)
    sys.exit(follow(RunFolder.at(sys.argv[1]), sys.argv[2:]))
