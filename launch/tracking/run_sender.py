"""Copies one run folder's settings, metrics and encoder to MLflow, and goes on from whatever has arrived before."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from untaught.core.formats.run_folder import MetricsTail, RunFolder
from untaught.launch.tracking.store import Store, legal_key
from untaught.launch.tracking.versions import installed_versions

_VALUES_PER_REQUEST = 1000  # MLflow's limit.
_LAST_STEP = "last_step"  # The tag that says up to which step the metrics have arrived.


class RunSender:
    """The link between a run folder and its MLflow run. After any error, a new one takes over where this one was."""

    def __init__(self, store: Store, folder: RunFolder, changeable: list[str]) -> None:
        """Sends the settings. The `changeable` ones become tags, since MLflow refuses to change a parameter."""
        self._store = store
        self._folder = folder
        config = folder.read_config() or {}
        run = store.run_of(folder, config["experiment"])
        self.run_id = run.info.run_id
        store.client.update_run(self.run_id, status="RUNNING")
        self._send_settings(config, changeable, sent_params=run.data.params)
        self._metrics = MetricsTail(folder, after_step=int(run.data.tags.get(_LAST_STEP, 0)))
        self._unsent: deque[dict[str, Any]] = deque()

    def send_some_metrics(self) -> int:
        """Sends one request's worth, and then how far it got. Returns the number of records that still wait.

        An interruption between the two repeats that request, and MLflow keeps identical values once.
        """
        if not self._unsent:
            self._unsent.extend(self._metrics.read())
        metrics: list[Any] = []
        while self._unsent:
            if metrics and len(metrics) + len(self._unsent[0]) > _VALUES_PER_REQUEST:
                break
            metrics += self._as_metrics(self._unsent.popleft())
        if metrics:
            self._store.client.log_batch(self.run_id, metrics)
            self._store.client.set_tag(self.run_id, _LAST_STEP, metrics[-1].step)
        return len(self._unsent)

    def finish(self, status: str) -> None:
        """Uploads the config, the encoder and `val.json`, and ends the MLflow run with this status of MLflow's."""
        for file in (self._folder.config, self._folder.encoder, self._folder.val_outcome):
            if file.exists():
                self._store.upload(self.run_id, file)
        if self._folder.val_outcome.exists():
            self._send_choice(json.loads(self._folder.val_outcome.read_bytes()))
        self._store.client.set_terminated(self.run_id, status)

    def _send_choice(self, outcome: dict[str, Any]) -> None:
        """The curves end at the last step, which need not be the encoder that was uploaded."""
        if "kept" in outcome:
            self._store.client.set_tag(self.run_id, "kept", outcome["kept"]["description"])
            self._store.client.log_metric(self.run_id, f"val_{outcome['score']}_kept", outcome["kept"]["score"])

    def _send_settings(self, config: dict[str, Any], changeable: list[str], sent_params: Mapping[str, str]) -> None:
        fixed = {key: value for key, value in config.items() if key not in changeable}
        tags = {key: value for key, value in config.items() if key in changeable}
        tags["version"] = installed_versions()
        tags["folder"] = self._folder.path
        entities = self._store.mlflow.entities
        # A run of an earlier release lacks the later settings, and may have sent others in another form.
        params = [entities.Param(key, value) for key, value in _flatten(fixed) if key not in sent_params]
        run_tags = [entities.RunTag(key, value) for key, value in _flatten(tags)]
        self._store.client.log_batch(self.run_id, params=params, tags=run_tags)

    def _as_metrics(self, record: dict[str, Any]) -> list[Any]:
        milliseconds = int(record["time"] * 1000)
        return [
            self._store.mlflow.entities.Metric(legal_key(key), value, milliseconds, record["step"])
            for key, value in record.items()
            if key not in ("step", "time") and isinstance(value, int | float)
        ]


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Nested settings as pairs such as ("optimizer.lr", "0.3")."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield legal_key(prefix + key), str(value)
