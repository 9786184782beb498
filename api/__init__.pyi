# Type checkers read this list, and so does lazy_loader, which takes relative imports only.
# ruff: noqa: TID252

from . import core as core
from . import launch as launch
from .core import load_encoder as load_encoder
from .core import load_model as load_model
from .launch import CheckFailed as CheckFailed
from .launch import Embeddings as Embeddings
from .launch import RunStopped as RunStopped
from .launch import UserError as UserError
from .launch import WorkerError as WorkerError
from .launch import check_method as check_method
from .launch import compare as compare
from .launch import curate as curate
from .launch import doctor as doctor
from .launch import embed as embed
from .launch import evaluate as evaluate
from .launch import export as export
from .launch import fit as fit
from .launch import inspect as inspect
from .launch import methods as methods
from .launch import metrics as metrics
from .launch import new_method as new_method
from .launch import pack as pack
from .launch import plan as plan
from .launch import predict as predict
from .launch import pretrain as pretrain
from .launch import preview as preview
from .launch import report as report
from .launch import search as search
from .launch.base.version import __version__ as __version__
