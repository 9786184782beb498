"""Saves checkpoints and encoders while training goes on."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from untaught.core.assembly.config import RunConfig
from untaught.core.assembly.encoder import describe_encoder
from untaught.core.contract.method import Method
from untaught.core.engine.checkpoint_state import checkpoint_names, own_pieces
from untaught.core.engine.engine import Engine
from untaught.core.formats.checkpoint import Checkpoint, FileChecksums, TensorPiece, commit, join_parts, write_pieces
from untaught.core.formats.encoder_file import save_encoder
from untaught.core.formats.run_folder import RunFolder
from untaught.core.hardware.machine import free_memory

_WORKERS_PER_MACHINE = 8  # This is the usual most. Each of them may take a snapshot at the same moment.
_SNAPSHOT_HEADROOM = 4  # times a snapshot's size, since the encoder and the page cache need room too


class Saver:
    """Saves in two phases, on a thread: each worker writes its pieces, and then the first worker commits them.

    `start`, `finish` and `wait` are collectives, so a worker that skips one deadlocks the others. Call `finish` once
    no worker is `busy`. Calling it earlier is correct too, but waits.
    """

    def __init__(
        self, folder: RunFolder, engine: Engine, total: int, saved_step: int | None, before_commit: Callable[[], None]
    ) -> None:
        """`total` is the run's length in steps, and `saved_step` the step of its newest checkpoint, if it has one."""
        assert isinstance(engine.config, RunConfig), "Only a whole run has a folder to save to."
        self._folder = folder
        self._engine = engine
        self._config = engine.config
        self._world = engine.world
        self._total = total
        self._before_commit = before_commit
        self._encoder_sources = _encoder_sources(engine.method)
        self._encoder_description = describe_encoder(engine.method, self._config)
        self._thread = ThreadPoolExecutor(1, "untaught-saver")
        self._writing: Future[FileChecksums] | None = None
        self._committing: Future[None] | None = None
        # These describe the newest checkpoint, whether it is finished or not.
        self._step = saved_step
        self._keeps_encoder = False
        self._is_best = False

    @property
    def busy(self) -> bool:
        """Whether this worker is still writing its pieces."""
        return self._writing is not None and not self._writing.done()

    def start(self, step: int, best: bool = False) -> None:
        """Begins to save the engine's state, unless `step` is saved already. `best` also keeps it as the best encoder.

        If memory allows, it takes a snapshot and returns at once. Otherwise it waits until the state is written.
        """
        if step == self._step:
            return
        self.finish()
        self._keeps_encoder = self._encoder_due(step)
        self._step = step
        self._is_best = best

        pieces = list(own_pieces(self._engine))
        in_background = self._snapshot_fits(pieces)
        if in_background:
            pieces = [_copy_to_host(piece) for piece in pieces]
        device = self._world.device
        copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        self._writing = self._thread.submit(self._write, step, pieces, copied)
        (any_must_wait,) = self._world.any(not in_background)
        if any_must_wait:
            self.wait()

    def finish(self) -> None:
        """Has the first worker begin to commit what all have written. An error in the background surfaces here."""
        if self._committing and (self._committing.done() or self._writing):
            previous_commit = self._committing
            self._committing = None
            previous_commit.result()
        if self._writing is None or self._step is None:
            return
        writing = self._writing
        self._writing = None
        checksums = self._world.collect(writing.result())
        if self._world.rank == 0:
            self._committing = self._thread.submit(
                self._commit, self._step, checksums, self._keeps_encoder, self._is_best
            )

    def wait(self) -> None:
        """Finishes the checkpoint. On the first worker, it returns only once that is committed."""
        self.finish()
        if self._committing:
            self._committing.result()

    def close(self) -> None:
        """Ends the thread, once its work is done."""
        self._thread.shutdown()

    def _encoder_due(self, step: int) -> bool:
        """The run is cut into `keep_encoders` equal parts. The first checkpoint after each cut keeps its encoder."""
        parts = self._config.keep_encoders
        if not 0 < step < self._total:
            return False
        previous_step = self._step or 0
        return step * parts // self._total > previous_step * parts // self._total

    def _snapshot_fits(self, pieces: Sequence[TensorPiece]) -> bool:
        size = sum(piece.values.nbytes for piece in pieces)
        workers_here = min(self._world.size, _WORKERS_PER_MACHINE)
        return _SNAPSHOT_HEADROOM * size * workers_here < free_memory(workers_here)

    def _write(self, step: int, pieces: Sequence[TensorPiece], copied: torch.cuda.Event | None) -> FileChecksums:
        if copied:
            copied.synchronize()
        return write_pieces(self._folder, step, self._world.rank, pieces)

    def _commit(self, step: int, checksums: Sequence[FileChecksums], keeps_encoder: bool, is_best: bool) -> None:
        folder = self._folder
        checkpoint = join_parts(folder, step, checksums)
        weights = self._read_encoder(checkpoint)
        description = {**self._encoder_description, "step": checkpoint.step}
        save_encoder(folder.encoder, weights, description)
        if keeps_encoder:
            save_encoder(folder.kept_encoders / f"{checkpoint.path.name}.safetensors", weights, description)
        if is_best:
            save_encoder(folder.best_encoder, weights, description)
        if self._config.val and step == self._total:  # A better encoder may take its place as the run's own.
            save_encoder(folder.last_encoder, weights, description)
        self._before_commit()
        commit(checkpoint, self._config.keep_checkpoints)

    def _read_encoder(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """The encoder's `state_dict`, read from the pieces so that no layout needs code of its own to gather it."""
        sources = self._encoder_sources
        names = {key: source for key, source in sources.items() if isinstance(source, str)}
        saved = dict(zip(names, checkpoint.read_all(list(names.values())), strict=True))
        return {key: saved[key] if isinstance(source, str) else source for key, source in sources.items()}


def _encoder_sources(method: Method) -> dict[str, str | Tensor]:
    """For each key of the encoder's `state_dict`: its name in a checkpoint, or the tensor if `encoder()` made it."""
    names = checkpoint_names(method)
    tensors = method.encoder().state_dict(keep_vars=True)
    return {key: names[tensor] if tensor in names else tensor.detach().cpu() for key, tensor in tensors.items()}


def _copy_to_host(piece: TensorPiece) -> TensorPiece:
    """From a GPU, this queues a copy into pinned memory ahead of the next step's writes, and does not wait for it."""
    return piece._replace(values=piece.values.to("cpu", non_blocking=True, copy=True))
