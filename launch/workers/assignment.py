"""What a launcher tells its workers to do. It is plain data, so that it can travel to other machines as JSON."""

from typing import Literal

from pydantic import Field

from untaught.core.assembly.config import Layout
from untaught.core.formats.run_folder import RunFolder
from untaught.core.planning.auto_layout import Fit
from untaught.data_pipeline.base.settings import Settings
from untaught.data_pipeline.decoding.normalisation import Normalisation
from untaught.data_pipeline.executors.interface import ExecutorName


class TrainingJob(Settings):
    """Train the run whose settings and index are in the folder."""

    kind: Literal["training"] = "training"
    step: int | None  # The step of the checkpoint to start from.
    parameters: int  # How many the model has, frozen ones included.
    needed_bytes: int  # The estimate of a worker's memory in the assignment's layout.
    fits: list[Fit]  # The layouts that a GPU tries for one step, the best first.
    deadline: float | None = None  # The `time.time()` by which a run whose length is open is to have saved its end.


class EmbeddingJob(Settings):
    """Run an encoder over the images of the folder's index, and leave the features in the folder."""

    kind: Literal["embedding"] = "embedding"
    encoder: str
    method: str | None  # This and `backbone` name the code that the user trusts to build the encoder.
    backbone: str | None
    image_size: int
    normalisation: Normalisation
    loader: ExecutorName
    precision: str
    sketches: bool = False  # Whether the features get the further columns that `curate` needs.


class AllReduceJob(Settings):
    """Time an all-reduce among the workers, for `doctor`."""

    kind: Literal["all-reduce"] = "all-reduce"


class Assignment(Settings):
    """A job, the workers that share it, and what they need from the process that asked for it."""

    job: TrainingJob | EmbeddingJob | AllReduceJob = Field(discriminator="kind")
    run: str  # A folder that every worker reaches. It gets their logs and results.
    layout: Layout
    files: dict[str, str] = {}  # The user's code that is not installed, from `code_to_ship`.
    datasets: dict[str, str] = {}  # The user's Python data sets, from `datasets_to_ship`.

    @property
    def folder(self) -> RunFolder:
        """`run`, opened."""
        return RunFolder.at(self.run)

    @property
    def first_step(self) -> int:
        """How many steps have been trained before the workers start."""
        if isinstance(self.job, TrainingJob):
            return self.job.step or 0
        return 0
