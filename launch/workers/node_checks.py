"""Checks that a machine can do its part, before any worker starts on it.

Each check returns a few words on what it found, or raises.
"""

import os
import platform
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from untaught.core.assembly.config import Layout
from untaught.core.base.plugin_loading import receive_code, source_digest
from untaught.core.contract.registry import load_method
from untaught.core.hardware.machine import Hardware
from untaught.core.hardware.nvidia_cards import Card, why_dali_does_not_match
from untaught.core.self_checks.accelerated_paths import FOR_INFERENCE, check_accelerated_paths
from untaught.data_pipeline.base.accelerated import KERNELS, accelerated
from untaught.data_pipeline.base.errors import BadFile, UserError
from untaught.data_pipeline.base.settings import Settings
from untaught.data_pipeline.cutting.names import file_of
from untaught.data_pipeline.decoding.formats import EXTENSIONS
from untaught.data_pipeline.decoding.reader import open_picture
from untaught.data_pipeline.executors.decoding_check import check_decoding
from untaught.data_pipeline.executors.interface import default_executor
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.fetcher import Fetcher
from untaught.data_pipeline.sources.listing import version
from untaught.data_pipeline.sources.multilabel import index_of_files
from untaught.data_pipeline.storage.files import as_path, write_text
from untaught.data_pipeline.storage.lock import LOCK
from untaught.data_pipeline.storage.remote import is_remote
from untaught.launch.tracking.versions import installed_versions

_SAMPLED_FILES = 16
_WITHOUT_DALI = "not checked: DALI is not installed"


class Needs(Settings):
    """What every node must have."""

    run: str  # A folder that the launcher has locked, or made with `make_scratch_folder`.
    method: str | None = None
    method_source: str | None = None  # The digest that the method's code must have there.
    files: dict[str, str] = {}  # The user's code that is not installed, from `code_to_ship`.
    data: list[str] = []  # Some of the data's files. One that can be read is enough.
    libraries: list[str] = []
    thorough: bool = False  # Whether to compare DALI's pixels and the fused kernels with their plain forms too.


@dataclass(frozen=True)
class NodeReport:
    """What a node has, and the outcome of each check by its title."""

    name: str
    hardware: Hardware
    versions: dict[str, str]
    passed: dict[str, str]
    failed: dict[str, str]
    taken_gpus: list[str]  # The UUIDs of those that the run would take.


def inspect_node(needs: Needs, name: str | None = None, gpus: Sequence[int] = (0,)) -> NodeReport:
    """Checks this machine. `gpus` are the numbers of those that the run would take, if it is on GPUs."""
    receive_code(needs.files)
    hardware = Hardware.detect(gpus)
    passed = {}
    failed = {}
    for title, check in _checks_for(needs, hardware, gpus[0]).items():
        try:
            passed[title] = check()
        except UserError as error:
            failed[title] = str(error)
        except Exception as error:  # Whatever went wrong is what the report is for.
            failed[title] = f"{type(error).__name__}: {error}"
    taken_gpus = [card.uuid for number, card in enumerate(hardware.cards) if number in gpus]
    return NodeReport(name or platform.node(), hardware, installed_versions(), passed, failed, taken_gpus)


def sample_locations(index: Index) -> list[str]:
    """Files from across the data, for `Needs.data`."""
    positions = torch.linspace(0, len(index) - 1, _SAMPLED_FILES, dtype=torch.float64).long()
    container_numbers = index.places_of(positions)[:, 0].tolist()
    locations = []
    for number, item_location in zip(container_numbers, index.locations(positions), strict=True):
        container = index.containers[number]
        if container.kind == "files":
            locations.append(item_location)
        elif container.kind != "dataset":  # A Python data set has no file.
            locations.append(container.location)
    return locations


def make_scratch_folder(parent: Path, purpose: str) -> Path:
    """A new hidden folder that nodes accept as `Needs.run`. The caller removes it."""
    folder = parent / f".{purpose}-{uuid.uuid4().hex}"
    write_text(folder / LOCK, "")
    return folder


def _checks_for(needs: Needs, hardware: Hardware, gpu: int) -> dict[str, Callable[[], str]]:
    checks: dict[str, Callable[[], str]] = {"run folder": partial(_run_folder, needs.run)}
    for library in needs.libraries:
        checks[library] = partial(_library, library)
    if needs.method:
        checks["method"] = partial(_method, needs.method, needs.method_source)
    if needs.data:
        checks["data"] = partial(_data, needs.data)
    if not needs.thorough:
        return checks

    device = torch.device("cpu")
    if hardware.gpus and not hardware.gpu_problem:
        device = torch.device("cuda", gpu)
        torch.cuda.set_device(device)
        checks["DALI's build"] = partial(_dali_build, hardware.cards[gpu])
    checks["DALI's pixels"] = partial(_pixels, device)
    checks["fused kernels"] = partial(_kernels, device)
    return checks


def _run_folder(run: str) -> str:
    folder = as_path(run)
    if not (folder / LOCK).exists():
        raise UserError(f"{run} is not the folder that the command sees. Put --out on shared storage or on s3://.")
    probe = folder / f".probe-{uuid.uuid4().hex}"
    probe.write_bytes(b"")
    probe.unlink()
    return "shared and writable"


def _library(name: str) -> str:
    package = name.partition(".")[0]
    # `find_spec` raises for a module whose package is missing.
    if not (find_spec(package) and find_spec(name)):
        raise UserError(f"{name} is not installed.")
    return "installed"


def _method(name: str, digest: str | None) -> str:
    if source_digest(load_method(name)) != digest:
        raise UserError(f"The method {name} has other source code here. Install the same version on every node.")
    return "installed"


def _data(locations: list[str]) -> str:
    if not any(map(_is_readable, locations)):
        raise UserError(f"Cannot read {locations[0]} here, nor other files of the data.")
    return "readable"


def _is_readable(location: str) -> bool:
    """An image must open. A shard or a table must exist, and be ours to read."""
    with suppress(OSError, BadFile):
        if location.lower().endswith(EXTENSIONS) or location != file_of(location):
            with closing(Fetcher(index_of_files([location]))) as fetcher:
                open_picture(fetcher.read(torch.tensor([0]))[0])
            return True
        if version(location):
            return is_remote(location) or os.access(location, os.R_OK)
    return False


def _dali_build(card: Card) -> str:
    problem = why_dali_does_not_match(card)
    if problem:
        raise UserError(problem)
    if default_executor() != "dali":
        return _WITHOUT_DALI
    return "matches PyTorch and the driver"


def _pixels(device: torch.device) -> str:
    if default_executor() != "dali":
        return _WITHOUT_DALI
    check_accelerated_paths(device, Layout(), "dali", FOR_INFERENCE)
    _require_no_faults()
    return f"within {check_decoding('dali', device):.2f} levels of PyTorch's"


def _kernels(device: torch.device) -> str:
    if device.type != "cuda":
        return "not checked: they need a GPU"
    check_accelerated_paths(device, Layout(), "torch", KERNELS)
    _require_no_faults()
    return f"{len(KERNELS)} agree with their plain forms"


def _require_no_faults() -> None:
    if accelerated.faults:
        raise UserError("; ".join(f"`{name}`: {cause}" for name, cause in accelerated.faults.items()))
