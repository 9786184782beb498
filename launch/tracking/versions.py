"""The versions of the libraries that matter to a run. MLflow records them, and a run's nodes must agree on them."""

import platform
import sys
from importlib.metadata import distributions
from pathlib import Path

_LIBRARIES = ("untaught", "torch", "torchvision", "timm", "triton", "deepspeed", "ray", "mlflow")
_DALI_RECORDS = "nvidia_dali*.dist-info"  # Its package's name ends with the version of CUDA.


def installed_versions() -> dict[str, str]:
    """By package name, with Python's own under "python". Nothing is imported to find them."""
    # Reading every installed package's record would delay each command by a tenth of a second.
    dali = [record.name.partition("-")[0] for folder in sys.path for record in Path(folder).glob(_DALI_RECORDS)]
    versions = {"python": platform.python_version()}
    for name in (*_LIBRARIES, *dali):
        for package in distributions(name=name):
            versions[package.name] = package.version
    return versions
