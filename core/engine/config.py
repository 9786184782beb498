"""The settings that the engine reads: a run's whole config, or the few that training without a run needs."""

from dataclasses import dataclass
from typing import ClassVar

from untaught.core.assembly.config import RunConfig
from untaught.core.assembly.unfreezing import Unfreeze
from untaught.core.base.clock import Clock
from untaught.core.optim.settings import Optimizer


@dataclass(frozen=True)
class MinimalConfig:
    """Trains a small model on one process, in fp32 and in whole batches. It names no data, method or backbone."""

    optimizer: Optimizer  # Its durations count in epochs, but shrink in proportion if training is shorter than one.
    batch_size: int
    steps: int
    seed: int

    # The other settings that the engine reads are all switched off.
    precision: ClassVar[str] = "fp32"
    zero: ClassVar[int] = 0
    offload_optimizer: ClassVar[bool] = False
    activation_checkpointing: ClassVar[bool] = False
    compile: ClassVar[bool] = False
    norm_batch: ClassVar[None] = None
    fast: ClassVar[None] = None
    frozen_cache: ClassVar[str] = "0MB"
    unfreeze: ClassVar[Unfreeze] = Unfreeze()

    @property
    def examples_per_worker(self) -> int:
        """The size of a micro-batch, which here is the whole batch."""
        return self.batch_size

    def clock(self, epoch_size: int, index: int = 0) -> Clock:
        """The clock after `index` steps."""
        return Clock(index=index, total=self.steps, batch_size=self.batch_size, epoch_size=epoch_size, recipe_epochs=1)


EngineConfig = RunConfig | MinimalConfig


def count_micro_steps(config: EngineConfig, workers: int) -> int:
    """How many micro-batches each worker takes in one optimizer step."""
    return config.batch_size // (workers * config.examples_per_worker)
