"""The verbs of untaught, and everything that starts and supervises their work.

`import untaught` offers the same names. None of these imports loads PyTorch.
"""

from untaught.data_pipeline.base.errors import UserError
from untaught.launch.base.errors import CheckFailed, RunStopped, WorkerError
from untaught.launch.verbs.comparison import compare
from untaught.launch.verbs.data import curate, inspect, pack, preview
from untaught.launch.verbs.encoders import embed, search
from untaught.launch.verbs.evaluation import evaluate
from untaught.launch.verbs.exporting import export
from untaught.launch.verbs.models import fit, predict
from untaught.launch.verbs.own_methods import check_method, methods, new_method
from untaught.launch.verbs.results import Embeddings
from untaught.launch.verbs.runs import metrics, report
from untaught.launch.verbs.training import doctor, plan, pretrain

__all__ = [
    "CheckFailed",
    "Embeddings",
    "RunStopped",
    "UserError",
    "WorkerError",
    "check_method",
    "compare",
    "curate",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "fit",
    "inspect",
    "methods",
    "metrics",
    "new_method",
    "pack",
    "plan",
    "predict",
    "pretrain",
    "preview",
    "report",
    "search",
]
