"""Runs a run's monitors, at a pace that costs it about one per cent, and passes on their verdicts."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from untaught.core.assembly.config import RunConfig
from untaught.core.base.plugin_loading import MONITORS
from untaught.core.contract.monitor import Monitor, Observation, Verdict, WatchedRun
from untaught.core.engine.loop import Loop
from untaught.core.formats.encoder_file import read_description, read_weights
from untaught.core.formats.run_folder import MetricsTail, RunFolder
from untaught.core.training.candidates import BLEND_SHARES, Candidate, save_candidates, wearing_blend
from untaught.core.training.monitor_budget import look_interval, scored_images, val_interval
from untaught.core.training.monitor_inputs import MonitorInputs
from untaught.core.training.validation import StartingEncoder, ValFeatures, ValLabels, make_start_the_best
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.index.files import load_index
from untaught.data_pipeline.index.index import sample_positions

_BUILT_IN = ("health", "validation")


class MonitorRunner:
    """Measures the model at intervals, and shows that and each record of metrics to the monitors.

    The monitors live on the first worker. `look`, `verdict` and `measure_candidates` are collectives: a worker that
    skips one deadlocks.
    """

    def __init__(self, loop: Loop, config: RunConfig, folder: RunFolder, start: StartingEncoder | None) -> None:
        """The first worker gives a `start` if the run has `--val` and is yet to take a step. It is a collective."""
        val_index = load_index(folder.val_index.open("rb")) if config.val else None
        self._loop = loop
        self._folder = folder
        self._inputs = MonitorInputs(loop, config)
        self._val_index = val_index
        self._val_labels = ValLabels.load(folder) if config.val else None
        self._val_positions = self._positions_to_score()
        self._val_every = config.val_every or val_interval(loop, len(self._val_positions))
        self._newest_val: ValFeatures | None = None
        self._best_val: ValFeatures | None = None  # kept, to spare the end another pass over --val
        self._measured: dict[int, dict[str, Any]] = {}  # fields of an `Observation`, under the step of the last look
        self._warnings: list[str] = []
        self._warned_of_unreadable_val = False
        self._stop_reason: str | None = None
        self._is_best = False
        self.features_are_finite = True  # at the last look; all workers have the same value

        if self._val_labels and self._val_labels.chooses:
            _require_kept_start(folder)
        self._names = _monitor_names(config)
        if val_index is not None and any(loop.world.any(start is not None)):
            self._keep_start(start)
        self._monitors: dict[str, Monitor] = {}
        if loop.world.rank == 0:
            for name in self._names:
                run = self._describe_run(config, folder)  # Each monitor gets its own copy.
                with self._switching_off_on_error(name):
                    self._monitors[name] = MONITORS.load(name)(run)

    def look_due(self) -> bool:
        """Whether to call `look` after the step that has just been taken."""
        if not self._names:  # The end of --val is still measured, to be compared with the start.
            return self._val_index is not None and self._is_last()
        return self._is_multiple_or_last(look_interval(self._loop)) or self._val_due()

    @torch.no_grad()
    def look(self) -> None:
        """Measures the model, and keeps the results for this step's `observe`."""
        features = self._inputs.sample_features()
        self.features_are_finite = bool(features.isfinite().all())
        measured = {
            "features": features,
            "embeddings": self._inputs.embeddings(),
            "entropies": self._inputs.entropies(),
            **self._measure_val(),
        }
        self._measured = {self._loop.clock.index: measured}

    def observe(self, record: dict[str, Any]) -> None:
        """Adds the monitors' metrics and warnings to a record that is about to be written."""
        measured = self._measured.pop(record["step"], {})
        for name, monitor in list(self._monitors.items()):
            # Monitors get copies, so that none can change the run or what the next one sees.
            observation = Observation(record["step"], MappingProxyType(dict(record)), **copy.deepcopy(measured))
            with self._switching_off_on_error(name):
                verdict = monitor.observe(observation)
                if verdict:
                    self._apply(verdict, record, has_features=bool(measured))
        if self._warnings:
            record["warning"] = "\n".join(self._warnings)
            self._warnings = []

    def warn(self, warning: str) -> None:
        """Adds a warning to the next record."""
        self._warnings.append(warning)

    def verdict(self) -> tuple[str | None, bool]:
        """Tells every worker the monitors' reason to stop, if any, and whether this encoder is the best so far."""
        stop_reason, is_best = self._loop.world.collect((self._stop_reason, self._is_best))[0]
        self._is_best = False
        if is_best:
            self._best_val = self._newest_val
        return stop_reason, is_best

    def candidates_due(self) -> bool:
        """Whether to call `measure_candidates` now, before the run's last checkpoint."""
        return self._val_labels is not None and self._val_labels.chooses and self._is_last()

    @torch.no_grad()
    def measure_candidates(self, last_is_best: bool) -> None:
        """Saves the features of --val under the best earlier step, and under blends of the best step with the start.

        Call it once every checkpoint that has been begun is committed.
        """
        assert self._val_labels
        folder = self._folder
        world = self._loop.world
        last = self._loop.clock.total
        earlier = world.collect(self._best_earlier_step() if world.rank == 0 and not last_is_best else None)[0]
        measured = {}
        shares = list(BLEND_SHARES) if self._val_labels.trained_start else []
        if earlier and self._best_val and self._best_val.step == earlier:
            measured[Candidate(earlier)] = self._best_val
        elif earlier:  # It was scored before the run resumed.
            shares.append(1.0)

        if shares:
            start = read_weights(folder.start_encoder)
            trained = read_weights(folder.best_encoder) if earlier else None
            for share in shares:
                with wearing_blend(self._loop.engine, start, trained, share):
                    measured[Candidate(earlier or last, share)] = self._embed_val()
        if world.rank == 0:
            save_candidates(folder, measured)

    def close(self) -> None:
        """Tells each monitor that the run has ended."""
        for name, monitor in list(self._monitors.items()):
            with self._switching_off_on_error(name):
                monitor.close()

    def _positions_to_score(self) -> torch.Tensor:
        """The same images of --val every time. A short run takes a seeded sample of a large set."""
        if self._val_index is None or self._val_labels is None:
            return torch.arange(0)
        available = len(self._val_index)
        count = scored_images(self._loop, self._val_labels, available, self._loop.clock.total)
        return sample_positions(available, count, seed=0)

    def _embed_val(self) -> ValFeatures:
        assert self._val_index is not None
        return self._inputs.val_features(self._val_index, self._val_positions)

    def _best_earlier_step(self) -> int | None:
        """The step of `best.safetensors`, unless that is the start or the last."""
        if not self._folder.best_encoder.exists():
            return None
        step = (read_description(self._folder.best_encoder) or {})["step"]
        return step if ValFeatures.load(self._folder.val_start).step < step < self._loop.clock.total else None

    @torch.no_grad()
    def _keep_start(self, start: StartingEncoder | None) -> None:
        """The start gets no record of metrics, since those who read the records expect a loss in each."""
        measured = self._embed_val()
        if start is None:
            return
        start.save(self._folder, measured.step)
        if "validation" in self._names:
            make_start_the_best(self._folder)
        if self._is_last():  # The run has no steps.
            measured.save(self._folder.val_end)
        measured.save(self._folder.val_start)  # This comes last, since it shows that the start has been kept.

    def _describe_run(self, config: RunConfig, folder: RunFolder) -> WatchedRun:
        labels = self._val_labels
        clock = self._loop.clock
        method = self._loop.method
        return WatchedRun(
            folder=folder.path,
            config=config.as_saved(),
            total_steps=clock.total,
            warmup_steps=clock.steps(config.optimizer.warmup_epochs),
            history=MetricsTail(folder).read(),
            collapse_advice=method.collapse_advice,
            uniform_advice=method.uniform_advice,
            one_prototype_advice=method.one_prototype_advice,
            starts_alike=_class_token_starts_blind(self._inputs.encoder) and not config.init,
            val_start=labels.observe_saved(folder.val_start) if labels else None,
            val_since=labels.since if labels else 0,
        )

    def _is_last(self) -> bool:
        return self._loop.clock.index == self._loop.clock.total

    def _is_multiple_or_last(self, interval: int) -> bool:
        return self._loop.clock.index % interval == 0 or self._is_last()

    def _val_due(self) -> bool:
        return self._val_index is not None and self._is_multiple_or_last(self._val_every)

    def _measure_val(self) -> dict[str, Any]:
        """The fields of an `Observation` that describe --val. Only the first worker has them."""
        if self._val_labels is None or not self._val_due():
            return {}
        measured = self._newest_val = self._embed_val()
        if self._loop.world.rank != 0:
            return {}
        if self._is_last():
            measured.save(self._folder.val_end)
        unreadable = len(self._val_positions) - len(measured.features)
        if unreadable and not self._warned_of_unreadable_val:
            self._warnings.append(f"{unreadable:,} images of --val cannot be read, and are left out.")
            self._warned_of_unreadable_val = True
        return self._val_labels.observed_with(measured)

    def _apply(self, verdict: Verdict, record: dict[str, Any], has_features: bool) -> None:
        new_metrics = {name: float(value) for name, value in verdict.metrics.items() if name not in record}
        for name, value in new_metrics.items():
            record[name] = value if math.isfinite(value) else None  # JSON has no NaN.
        if verdict.warning:
            self._warnings.append(verdict.warning)
        self._stop_reason = self._stop_reason or verdict.stop
        if verdict.best and has_features:
            self._is_best = True

    @contextmanager
    def _switching_off_on_error(self, name: str) -> Iterator[None]:
        """A fault in a monitor must not end the run that it watches. It becomes a warning in the next record."""
        try:
            yield
        except Exception as error:
            self._monitors.pop(name, None)
            self._warnings.append(f"The monitor {name} failed, and is switched off: {type(error).__name__}: {error}")


def _require_kept_start(folder: RunFolder) -> None:
    """Otherwise a resumed run would miss the file only after its last step."""
    if folder.val_start.exists() and not folder.start_encoder.exists():
        raise UserError(
            f"{folder.start_encoder} is gone, and this run needs it to choose its encoder by --val. Put it back, "
            f"or go on with --from {folder.path} and another --out."
        )


def _monitor_names(config: RunConfig) -> list[str]:
    """Those that the user has listed, or else all. The built-in ones then lead, so that others see their metrics."""
    if config.monitors is not None:
        return config.monitors
    return sorted(MONITORS.names(), key=lambda name: name not in _BUILT_IN)


def _class_token_starts_blind(encoder: nn.Module) -> bool:
    """A class token sees the image only through residual branches, which LayerScale's `gamma` starts near zero."""
    names = [name.rpartition(".")[2] for name, _ in encoder.named_parameters()]
    return "cls_token" in names and any(name.startswith("gamma") for name in names)
