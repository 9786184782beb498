"""Gives a loaded `Encoder` a place on disk, since settings and workers know an encoder only by its path.

The path always stands for the weights that the encoder has in memory now, which may not be those that it was loaded
with.
"""

import copy
import hashlib
import json
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from untaught.core.assembly.encoder import Encoder, load_encoder
from untaught.core.base.code_digest import digest_tensors
from untaught.core.formats.encoder_file import run_of
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.storage.files import remove_folder
from untaught.data_pipeline.storage.remote import is_remote

COPIES = ".encoders"  # Hidden, since it is there before the folder is a run.
# A key of a copy's description: where its weights come from, since that run may have learnt labels.
SOURCE_RUN = "labelled_run"
_FILE_NAME = "encoder.safetensors"


def unchanged_source(encoder: Encoder) -> str | None:
    """The run, file or timm name that the encoder was loaded from, if loading that now would give the same."""
    if encoder.source is None:
        return None
    try:
        saved = load_encoder(encoder.source, **encoder.code)
    except UserError:  # The source has been deleted or replaced since.
        return None
    if _digest(saved) != _digest(encoder):
        return None
    run = _run_around(encoder)
    if run and str(run.encoder) == encoder.source:
        return str(run.path)
    return encoder.source


def run_of_loaded(encoder: Encoder) -> str:
    """For a verb that is about a whole run, with its metrics and its newest encoder."""
    run = _run_around(encoder)
    if run is None or unchanged_source(encoder) != str(run.path):
        raise UserError(
            "This is about a run with its newest encoder, and this encoder has other weights. Pass the run's folder."
        )
    return str(run.path)


def checkpoint_of_loaded(encoder: Encoder) -> str:
    """As RUN@STEP, for `from_`, which needs the method's heads and the optimizer's state too."""
    run = _run_around(encoder) if unchanged_source(encoder) else None
    if run is None:
        raise UserError(
            "from_= goes on from a run's checkpoint, and this encoder is not as a run holds it. To start from the "
            "weights that it has now, pass it as init=."
        )
    if "blend_share" in encoder.about:
        raise UserError(
            "from_= goes on from a run's checkpoint, and this encoder is a blend, which has none. Pass it as init=, "
            "or pass the run's folder to go on from its last step."
        )
    return f"{run.path}@{encoder.about['step']}"


@contextmanager
def temporary_file(encoder: Encoder) -> Iterator[str]:
    """A copy that lasts for the block."""
    with tempfile.TemporaryDirectory(prefix="untaught-") as folder:
        file = Path(folder, _FILE_NAME)
        _naming_its_run(encoder).save(file)
        yield str(file)


@contextmanager
def kept_in(out: Path, encoder: Encoder, runs: Callable[[], list[RunFolder]]) -> Iterator[str]:
    """A copy within `out`, which stays if one of the `runs` there has it in its settings at the end of the block.

    Its path holds a digest of the encoder. So the run resumes when it is given the same weights or none, and it
    refuses other weights as it refuses any changed setting.
    """
    digest = _digest(encoder)
    folder = out / COPIES / digest
    file = folder / _FILE_NAME
    if file.exists():
        yield str(file)
        return
    made_out = not out.exists()
    try:
        _save_beside_others(_naming_its_run(encoder), file)
        yield str(file)
    finally:
        if not any(digest in run.config.read_text() for run in runs()):
            with suppress(OSError):  # Another task of torchrun or srun may have removed it.
                remove_folder(folder)
                if not is_remote(out):
                    folder.parent.rmdir()
                    if made_out:
                        out.rmdir()


def _naming_its_run(encoder: Encoder) -> Encoder:
    """Changed weights have still learnt their run's labels, and a copy's path no longer leads to that run."""
    if _run_around(encoder) is None:
        return encoder
    named = copy.copy(encoder)
    named.about = {SOURCE_RUN: encoder.source, **encoder.about}
    return named


def _save_beside_others(encoder: Encoder, file: Path) -> None:
    """Under torchrun or srun every task writes this file at once, so on a disk each needs its own name at first."""
    if is_remote(file):
        encoder.save(file)
        return
    own = file.with_name(uuid.uuid4().hex)
    encoder.save(own)
    own.replace(file)


def _digest(encoder: Encoder) -> str:
    """Of the weights, the network's description and the preprocessing."""
    description = json.dumps([encoder.about, encoder.describe_preprocessing().as_stored()])
    weights = digest_tensors(encoder.network.state_dict())
    return hashlib.sha256(f"{description} {weights}".encode()).hexdigest()[:16]


def _run_around(encoder: Encoder) -> RunFolder | None:
    return run_of(encoder.source) if encoder.source else None
