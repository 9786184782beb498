"""Saves checkpoints and encoders while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from untaught.core.checkpoint import Checkpoint, commit, join_parts, write_pieces
from untaught.core.encoder import describe_encoder
from untaught.core.encoder_file import save_encoder
from untaught.core.engine import Engine
from untaught.core.hardware import free_memory
from untaught.core.run_folder import RunFolder
from untaught.core.state import own_stretches, saved_tensors

_WORKERS_PER_MACHINE = 8  # at most, usually; each may take a snapshot at the same moment


class Saver:
    """Every worker makes the same calls: `start`, then `finish` once no worker is `busy`, or whenever it must."""

    def __init__(
        self, folder: RunFolder, engine: Engine, total: int, saved_step: int | None, before_commit: Callable[[], None]
    ) -> None:
        self._folder, self._engine, self._total, self._before_commit = folder, engine, total, before_commit
        self.step = saved_step  # of the newest checkpoint, finished or not
        self._thread = ThreadPoolExecutor(1, "untaught-saver")
        self._writing: Future[Any] | None = None
        self._committing: Future[None] | None = None
        self._keep_encoder = self._best = False
        names = {tensor: name for name, tensor in saved_tensors(engine.method).items()}
        tensors = engine.method.encoder().state_dict(keep_vars=True)
        # Each of the encoder's tensors: its name in a checkpoint, or itself if `encoder()` made it.
        self._sources = {key: names.get(tensor) or tensor.detach().cpu() for key, tensor in tensors.items()}
        self._about = describe_encoder(engine.method, engine.config)

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def start(self, step: int, best: bool = False) -> None:
        if step == self.step:
            return
        self.finish()
        world, count = self._engine.world, self._engine.config.keep_encoders
        self._keep_encoder = (
            0 < step < self._total and step * count // self._total > (self.step or 0) * count // self._total
        )
        self.step, self._best = step, best
        stretches = list(own_stretches(self._engine))
        size = sum(stretch.values.nbytes for stretch in stretches)
        # Its snapshot, the encoder and the page cache all need room.
        neighbours = min(world.size, _WORKERS_PER_MACHINE)
        in_background = 4 * size * neighbours < free_memory(neighbours)
        if in_background:
            stretches = [s._replace(values=s.values.to("cpu", copy=True)) for s in stretches]
        self._writing = self._thread.submit(write_pieces, self._folder, step, world.rank, stretches)
        if world.any(not in_background)[0]:
            self.wait()

    def finish(self) -> None:
        """Has the first worker commit what all have written. An error in the background surfaces here."""
        if self._committing and (self._committing.done() or self._writing):
            committing, self._committing = self._committing, None
            committing.result()
        if self._writing is None or self.step is None:
            return
        writing, self._writing = self._writing, None
        parts = self._engine.world.collect(writing.result())
        if self._engine.world.rank == 0:
            checkpoint = join_parts(self._folder, self.step, parts)
            self._committing = self._thread.submit(self._commit, checkpoint, self._keep_encoder, self._best)

    def wait(self) -> None:
        self.finish()
        if self._committing:
            self._committing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _commit(self, checkpoint: Checkpoint, keep_encoder: bool, best: bool) -> None:
        # From the pieces, so that no layout needs code of its own to gather the encoder.
        weights = {key: checkpoint.read(name) if isinstance(name, str) else name for key, name in self._sources.items()}
        about = {**self._about, "step": checkpoint.step}
        save_encoder(self._folder.encoder, weights, about)
        if keep_encoder:
            save_encoder(self._folder.kept_encoders / f"{checkpoint.path.name}.safetensors", weights, about)
        if best:
            save_encoder(self._folder.best_encoder, weights, about)
        self._before_commit()
        commit(checkpoint, self._engine.config.keep_checkpoints)
