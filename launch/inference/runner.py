"""An encoder's outputs for a data set, from this process or from workers anywhere.

Shapes: N is the number of readable items, B of those in a batch, and D of features.
"""

import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from rich.console import Console
from torch import Tensor

from untaught.core.assembly.config import LAYOUT, Layout, Precision
from untaught.core.assembly.encoder import Encoder, load_encoder
from untaught.core.base.plugin_loading import canonical_name, code_to_ship
from untaught.core.evaluation.features import levels_for, stream_outputs
from untaught.core.formats.encoder_file import canonical_source, find_encoder
from untaught.core.formats.run_folder import RunFolder
from untaught.core.hardware.machine import Hardware, tuned_process
from untaught.core.self_checks.accelerated_paths import FOR_INFERENCE, check_accelerated_paths
from untaught.data_pipeline.base.accelerated import DECODING, accelerated
from untaught.data_pipeline.base.bad_file_limit import most_bad_files
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.settings import Settings
from untaught.data_pipeline.executors.interface import ExecutorName, default_executor
from untaught.data_pipeline.index.files import save_index
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.python_datasets import datasets_to_ship
from untaught.data_pipeline.storage.files import as_path, atomically, remove_folder
from untaught.data_pipeline.survey.units import UnitsCheck
from untaught.launch.base.display import counting, new_console
from untaught.launch.launchers.interface import Launcher, allowed_counts
from untaught.launch.workers.assignment import Assignment, EmbeddingJob
from untaught.launch.workers.embedding_share import read_share, read_share_problems
from untaught.launch.workers.node_checks import Needs, make_scratch_folder, sample_locations

BadFiles = dict[int, str]  # Why each unreadable image is so, by its position in the index.


class Inference(Settings):
    """The settings of every command that runs an encoder."""

    encoder: str
    layout: Layout = Layout()
    method: dict[str, Any] = {}
    backbone: dict[str, str] = {}
    image_size: int | None = Field(None, ge=8, le=8192)
    # The levels of high-bit-depth images, in the place of the encoder's own.
    normalisation: dict[Literal["black", "white"], float | list[float]] = {}
    precision: Precision = "auto"
    loader: ExecutorName = Field(default_factory=default_executor)
    limit: PositiveInt | None = None
    seed: NonNegativeInt = 0
    out: str | None = None
    max_bad_share: float = Field(0.1, ge=0, le=1)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Users give `workers` and the layout's other settings beside the rest, and not as a group."""
        layout = Layout.parse({key: value for key, value in values.items() if key in LAYOUT}, prefix)
        others = {key: value for key, value in values.items() if key not in LAYOUT}
        return super().parse({"layout": layout, **others}, prefix)

    @property
    def code(self) -> dict[str, Any]:
        """The `method` and `backbone` arguments of `load_encoder`: the code that the user trusts to build it."""
        names = {"method": self.method.get("name"), "backbone": self.backbone.get("name")}
        return {key: canonical_name(name) if name else None for key, name in names.items()}


class Runner:
    """Runs one encoder over any number of data sets.

    `bad_files` counts the images that it has left out, and `unreadable` has the reason for each, by its location.
    """

    def __init__(self, settings: Inference, launcher: Launcher, console: Console) -> None:
        self.settings = settings
        self.launcher = launcher
        self.console = console
        self.bad_files = 0
        self.unreadable: dict[str, str] = {}
        self._units = UnitsCheck(settings.normalisation)
        self._has_checked_paths = False
        self._has_reported_cpu_decoding = False

    @cached_property
    def encoder(self) -> Encoder:
        """Loaded on first use, for the image size that was asked for."""
        encoder = load_encoder(self.settings.encoder, **self.settings.code)
        if encoder.provenance:
            self.console.print(encoder.provenance)
        size = self.settings.image_size
        if size:
            encoder.view = encoder.view.but(size=size)
            encoder.image_size = size
        return encoder

    @cached_property
    def device(self) -> torch.device:
        """The device of this process, which need not be the workers'."""
        hardware = Hardware.detect()
        wanted = self.settings.layout.device
        if self.settings.layout.address:  # Then the setting is about the workers, and this process takes what it has.
            wanted = "cpu" if hardware.gpu_problem else "auto"
        kind, _ = hardware.choose(wanted, "fp32")
        return torch.device("cuda", 0) if kind == "cuda" else torch.device(kind)

    def features(self, index: Index) -> tuple[Tensor, Tensor]:
        """The positions of the items that could be read [N], and their features [N, D].

        They are on the CPU, since they may not fit a GPU.
        """
        # The tensors are filled in place, since joining the batches at the end would need twice the memory.
        positions = torch.empty(len(index), dtype=torch.long)
        features = None
        filled = 0
        for batch_positions, batch_features in self.stream(index):
            if features is None:
                features = torch.empty(len(index), batch_features.shape[1])
            end = filled + len(batch_positions)
            positions[filled:end] = batch_positions
            features[filled:end] = batch_features
            filled = end
        assert features is not None
        return positions[:filled], features[:filled]

    def stream(self, index: Index, here: bool = False, sketches: bool = False) -> Iterator[tuple[Tensor, Any]]:
        """Batches in order: the items' positions in the index [B], and the network's outputs for them.

        Bad files are left out, and reported at the end. `here` keeps the work in this process, whatever the settings.
        `sketches` is as in `stream_outputs`.
        """
        self.encoder.normalisation = levels_for(self.encoder, index, self.settings.normalisation, self._units)
        layout = self.settings.layout
        wants_workers = layout.workers > 1 or layout.most_workers or layout.address
        bad_files: BadFiles = {}
        if wants_workers and not here:
            batches = self._stream_on_workers(index, bad_files, sketches)
        else:
            batches = self._stream_here(index, bad_files, sketches)
        with counting(self.console, "Embedding", len(index)) as advance:
            for positions, outputs in batches:
                self._require_finite(outputs)
                advance(len(positions))
                yield positions, outputs
        if bad_files:
            self._report_bad_files(index, bad_files)

    def _stream_here(self, index: Index, bad_files: BadFiles, sketches: bool) -> Iterator[tuple[Tensor, Any]]:
        loader = self.settings.loader
        precision = self._precision(Hardware.detect(), self.device.type)
        if not self._has_checked_paths and not index.holds_vectors:
            check_accelerated_paths(self.device, self.settings.layout, loader, FOR_INFERENCE)
            self._has_checked_paths = True
        positions = torch.arange(len(index))
        with tuned_process(self.device, precision):
            batches = stream_outputs(
                self.encoder, index, positions, loader, self.device, precision, bad_files.__setitem__, sketches
            )
            for batch in batches:
                self._report_cpu_decoding(accelerated.faults)
                yield batch

    def _stream_on_workers(self, index: Index, bad_files: BadFiles, sketches: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """The workers embed everything into files first, and the batches then come from those."""
        with self._shared_folder() as folder:
            workers = self._run_workers(index, folder, sketches)
            for rank in range(workers):
                problems = read_share_problems(folder, rank)
                bad_files.update(problems.bad_files)
                self._report_cpu_decoding(problems.faults)
                yield from read_share(folder, rank)

    def _run_workers(self, index: Index, folder: RunFolder, sketches: bool) -> int:
        """Returns how many there were."""
        settings = self.settings
        never_stop = threading.Event()
        needs = Needs(run=str(folder.path), data=sample_locations(index))
        offer = self.launcher.survey(settings.layout, allowed_counts(settings.layout), needs, never_stop)
        offer.require_every_node()
        layout = offer.place(settings.layout)

        with atomically(folder.index) as partial:
            save_index(index, partial)
        job = EmbeddingJob(
            encoder=canonical_source(settings.encoder),
            **settings.code,
            image_size=self.encoder.image_size,
            normalisation=self.encoder.normalisation,
            loader=settings.loader,
            precision=self._precision(offer.hardware, layout.device),
            sketches=sketches,
        )
        assignment = Assignment(
            job=job,
            run=str(folder.path),
            layout=layout,
            files=code_to_ship([name for name in settings.code.values() if name]),
            datasets=datasets_to_ship(container.location for container in index.containers),
        )
        self.launcher.run(assignment, [layout.workers], never_stop)
        return layout.workers

    @contextmanager
    def _shared_folder(self) -> Iterator[RunFolder]:
        """A scratch folder that every worker reaches.

        If they may be on other machines, it is beside the result or the encoder, which they must reach anyway.
        """
        neighbour = None
        if self.settings.layout.address or not self.launcher.restarts:
            neighbour = as_path(self.settings.out) if self.settings.out else find_encoder(self.settings.encoder)
        with ExitStack() as stack:
            if neighbour:
                parent = neighbour.parent
            else:
                parent = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="untaught-")))
            folder = make_scratch_folder(parent, "embedding")
            stack.callback(remove_folder, folder)
            yield RunFolder(folder)

    def _precision(self, hardware: Hardware, device: str) -> str:
        """Never fp16 unasked: weights that were trained in bf16 or fp32 can overflow it."""
        _, precision = hardware.choose(device, self.settings.precision)
        if precision == "fp16" and self.settings.precision == "auto":
            return "fp32"
        return precision

    def _require_finite(self, outputs: Any) -> None:
        if not isinstance(outputs, Tensor) or outputs.isfinite().all():
            return
        message = f"{self.settings.encoder} gives features that are not finite."
        if self.settings.precision == "fp16":
            message += " They may overflow fp16: try --precision fp32."
        raise UserError(message)

    def _report_bad_files(self, index: Index, bad_files: BadFiles) -> None:
        """Raises if there are too many."""
        position, reason = min(bad_files.items())
        (location,) = index.locations(torch.tensor([position]))
        message = f"{len(bad_files):,} images cannot be read, such as {location}: {reason}."
        share = self.settings.max_bad_share
        if len(bad_files) > most_bad_files(share, len(index)) or len(bad_files) == len(index):
            raise UserError(f"{message} That is more than the max_bad_share of {share:g} allows.")
        new_console().print(f"{message} They are left out; `untaught inspect` lists them.")
        self.bad_files += len(bad_files)
        positions = sorted(bad_files)
        locations = index.locations(torch.tensor(positions))
        self.unreadable |= {location: bad_files[each] for location, each in zip(locations, positions, strict=True)}

    def _report_cpu_decoding(self, faults: Mapping[str, str]) -> None:
        if DECODING in faults and not self._has_reported_cpu_decoding:
            new_console().print(
                f"The CPU decodes the images, which is slower, since the GPU cannot: {faults[DECODING]}."
            )
            self._has_reported_cpu_decoding = True
