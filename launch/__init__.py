"""The verbs of untaught, for Python. The command line has the same ones, with the same options."""

from untaught.data_pipeline.errors import UserError
from untaught.launch.errors import CheckFailed, RunStopped, WorkerError
from untaught.launch.verbs import (
    check_method,
    doctor,
    evaluate,
    inspect,
    methods,
    new_method,
    pack,
    plan,
    pretrain,
    preview,
)

__all__ = [
    "CheckFailed", "RunStopped", "UserError", "WorkerError", "check_method", "doctor", "evaluate", "inspect",
    "methods", "new_method", "pack", "plan", "pretrain", "preview",
]  # fmt: skip
