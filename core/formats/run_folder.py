"""The files of a run. Workers and the command that started them talk through these alone."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from untaught.core.base.yaml_text import format_yaml, parse_yaml
from untaught.core.formats.output_files import list_contents, refuse_file
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.storage.files import as_path, naming_read_errors, read_bytes, remove_folder, write_text
from untaught.data_pipeline.storage.json_lines import write_json_lines

if TYPE_CHECKING:  # The tracker reads run folders without importing PyTorch.
    from untaught.data_pipeline.index.index import Index

FORMAT_VERSION = 1


def check_format(version: Any, origin: Path) -> None:
    """Raises unless this release reads the format version that the file at `origin` states."""
    if version != FORMAT_VERSION:
        raise UserError(
            f"{origin} has format version {version}, and this untaught reads version {FORMAT_VERSION}. "
            "Upgrade untaught."
        )


def _entry(relative_path: str, description: str) -> Any:
    """A property of `RunFolder` that gives the path of one of its files or folders."""
    return property(lambda folder: folder.path / relative_path, doc=description)


@dataclass(frozen=True)
class RunFolder:
    """Names everything in a run's folder, which may be local or in a remote store."""

    path: Path

    config = _entry("config.yaml", "Every resolved setting, and the format version.")
    index = _entry("index.parquet", "The list of the training data's items.")
    relations = _entry("relations.safetensors", "The pairs or rankings between those items.")
    val_index = _entry("val.parquet", "The list of the items of --val.")
    val_labels = _entry("val-labels.json", "The targets and groups of those items.")
    val_start = _entry("val-start.safetensors", "Their features before the first step.")
    val_end = _entry("val-end.safetensors", "Their features after the last step.")
    val_candidates = _entry("val-candidates.safetensors", "Their features under the best step and the blends.")
    val_outcome = _entry("val.json", "How the end's score on them compares with the start's, and what was kept.")
    metrics = _entry("metrics.jsonl", "One record for each logged step.")
    bad_files = _entry("bad-files.jsonl", "One record for each image that could not be read.")
    evaluations = _entry("evaluations.jsonl", "One record for each evaluation of the run's encoder.")
    encoder = _entry("encoder.safetensors", "The newest encoder, or once a run with --val ends, the best.")
    kept_encoders = _entry("encoders", "The folder of earlier encoders.")
    best_encoder = _entry("encoders/best.safetensors", "The step that a monitor has found best.")
    start_encoder = _entry("encoders/start.safetensors", "With --val, the encoder before the first step.")
    last_encoder = _entry("encoders/last.safetensors", "With --val, the encoder after the last step.")
    checkpoints = _entry("checkpoints", "The folder that has a folder for each checkpoint.")
    frozen = _entry(".frozen-cache", "Until the run has finished, the cached outputs of its frozen networks.")
    frozen_summary = _entry(".frozen-cache/summary.json", "How many views that cache holds, in how many bytes.")
    tracking = _entry("mlflow.json", "Which MLflow run mirrors this one.")
    profile = _entry("profile.json", "The timings of --profile.")
    logs = _entry("logs", "The folder of each worker's full output.")
    trace = _entry("logs/trace.json", "One step's operators under --profile, as a Chrome trace.")
    in_use = _entry("logs/in-use.json", "The layout and accelerated paths that the workers really use.")
    frozen_speed = _entry("logs/frozen-speed.json", "How many fixed views a worker has computed in a second.")
    memory_limit = _entry("logs/memory-limit.json", "The leanest layout that has run out of memory.")
    stop_request = _entry(".stop", "While this exists, the workers are asked to save and stop.")

    @staticmethod
    def at(location: str | Path) -> "RunFolder":
        """The run folder at a local path or a URL."""
        return RunFolder(as_path(location))

    def read_config(self) -> dict[str, Any] | None:
        """The saved settings, or None where the folder is free for a new run. Raises if it holds anything else."""
        with naming_read_errors(self.path):
            refuse_file(self.path)
            saved = parse_yaml(self.config.read_bytes(), str(self.config)) if self.config.is_file() else None
            if isinstance(saved, dict) and "format_version" in saved:
                check_format(saved["format_version"], self.config)
                return saved
            contents = list_contents(self.path)
        if contents:
            raise UserError(f"{self.path} is not a run and not empty: it holds {contents}. Choose another --out.")
        return None

    def read_index(self) -> "Index":
        """The index of the training data, with the relations between its items if the run has any."""
        from untaught.data_pipeline.index.files import load_index
        from untaught.data_pipeline.sources.relations import Relations

        index = load_index(self.index.open("rb"))
        config = self.read_config() or {}
        if config.get("pairs") or config.get("rankings"):
            return replace(index, relations=Relations.load(self.relations.open("rb")))
        return index

    def write_config(self, values: dict[str, Any]) -> None:
        """Replaces the saved settings atomically."""
        write_text(self.config, format_yaml(values))

    def forget_frozen_outputs(self) -> None:
        """Removes their cache, if there is one. A run that needs it computes it again."""
        if self.frozen.exists():
            remove_folder(self.frozen)

    def forget_metrics_after(self, step: int) -> None:
        """Removes the records of later steps, which a run that resumes from `step` is about to take again."""
        records = [record for record in MetricsTail(self).read() if record["step"] <= step]
        write_json_lines(self.metrics, records)


class MetricsTail:
    """Follows `metrics.jsonl` as it grows. It survives a restart of the run, which cuts the file back."""

    def __init__(self, folder: RunFolder, after_step: int = 0) -> None:
        self._file = folder.metrics
        self._newest_step = after_step
        # Each read starts at the last line of the read before. If that line has changed, the file has been cut back.
        self._last_line = b""
        self._last_line_offset = 0

    def read(self) -> list[dict[str, Any]]:
        """The records of the steps after those that earlier calls have returned."""
        text = self._read_from(self._last_line_offset)
        if not text.startswith(self._last_line):
            self._last_line = b""
            self._last_line_offset = 0
            text = self._read_from(0)
        # A line without its newline is still being written.
        lines = [line for line in text.splitlines(keepends=True) if line.endswith(b"\n")]
        if lines:
            self._last_line = lines[-1]
            self._last_line_offset += sum(len(line) for line in lines[:-1])
        records = [json.loads(line) for line in lines]
        new_records = [record for record in records if record["step"] > self._newest_step]
        if new_records:
            self._newest_step = new_records[-1]["step"]
        return new_records

    def _read_from(self, offset: int) -> bytes:
        size = self._file.stat().st_size if self._file.exists() else 0
        if size <= offset:
            return b""
        return bytes(read_bytes(self._file, offset, size - offset))
