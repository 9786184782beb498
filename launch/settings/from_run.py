"""`--from RUN[@STEP]`: a new run that starts from another's settings and checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from untaught.core.assembly.config import RunConfig
from untaught.core.contract.registry import load_method
from untaught.core.engine.checkpoint_state import check_shapes_match
from untaught.core.formats.checkpoint import Checkpoint, adopt, first_intact, saved_steps
from untaught.core.formats.run_folder import RunFolder
from untaught.core.planning.dry_run import DryRunResult
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.settings import deep_merge
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.storage.files import naming_read_errors
from untaught.data_pipeline.views.view import SMALL_IMAGE_SIZE
from untaught.launch.base.display import new_console
from untaught.launch.settings.defaults import Layer, other_optimizer_settings, scaled_momentum, shuffle_for
from untaught.launch.settings.freezing import as_defaults
from untaught.launch.settings.saved_run import read_saved_config, split_origin
from untaught.launch.settings.training_data import FindData


@dataclass(frozen=True)
class Origin:
    """The run that `--from` names, at one of its checkpoints."""

    folder: RunFolder
    config: RunConfig
    checkpoint: Checkpoint

    @property
    def name(self) -> str:
        """`RUN@STEP`, which means this checkpoint even after the run has saved newer ones."""
        return f"{self.folder.path}@{self.checkpoint.step}"

    def first_step(self, batch_size: int) -> int:
        """Where a new run starts: after as many examples as this one has seen, rounded up to a whole step."""
        examples = self.checkpoint.step * self.config.batch_size
        return math.ceil(examples / batch_size)


def open_origin(name: str) -> Origin:
    """Opens `RUN@STEP`, or the newest intact checkpoint of `RUN`."""
    folder, step = split_origin(name)
    with naming_read_errors(folder.path):
        steps = saved_steps(folder)  # The newest comes first.
    if not steps:
        raise UserError(f"--from {folder.path}: that is not a run with a checkpoint.")
    if step is not None and step not in steps:
        raise UserError(f"--from {name}: that run has checkpoints at steps {', '.join(map(str, sorted(steps)))}.")

    checkpoint = first_intact(folder, steps if step is None else [step], warn=new_console().print)
    config = read_saved_config(folder)
    assert checkpoint and config  # With steps in the folder, both functions raise rather than return None.
    return Origin(folder, config, checkpoint)


def inherited_defaults(origin: Origin, asked: Mapping[str, Any], find_data: FindData) -> tuple[Layer, Index]:
    """Every default of a run that starts from `origin`, in layers, and its data as that is now."""
    # 1. The old run's settings. Of a time, it has only the steps that were chosen.
    defaults = as_defaults(origin.config) | {"time": None}

    # 2. The usual settings of an optimizer other than the old run's.
    defaults = deep_merge(defaults, other_optimizer_settings(defaults, asked))

    # 3. What follows the batch size: the span of BatchNorm is chosen again, and the teacher keeps its pace.
    if "batch_size" in asked:
        defaults = deep_merge(defaults, {"norm_batch": None})
    draft = RunConfig.parse(deep_merge(defaults, asked))
    if load_method(draft.method.name).recipe.momentum_batch and draft.image_size > SMALL_IMAGE_SIZE:
        batch_ratio = draft.batch_size / origin.config.batch_size
        defaults = deep_merge(defaults, scaled_momentum(defaults["method"].get("momentum"), batch_ratio))

    # 4. What other data needs.
    index = find_data(draft)
    if draft.data != origin.config.data:
        defaults = deep_merge(defaults, {"shuffle": shuffle_for(index, draft.cache_size)})
    return defaults, index


def check_origin(origin: Origin, config: RunConfig, dry_run: DryRunResult) -> None:
    """Raises unless the checkpoint fits the new run's model, and leaves that run some steps to take."""
    check_shapes_match(dry_run.shapes, origin.checkpoint)
    step = origin.first_step(config.batch_size)
    total = config.clock(dry_run.epoch_size).total
    if step >= total and not config.length_is_open:
        raise UserError(
            f"--from starts at step {step}, and this run ends at step {total}. "
            "--epochs and --max-steps count from the start of the old run, so raise one, or give --time."
        )


def copy_origin(config: RunConfig, folder: RunFolder) -> None:
    """Makes the checkpoint that `config.origin` names the first one of the run in `folder`."""
    assert config.origin
    origin = open_origin(config.origin)
    old = origin.config.optimizer
    new = config.optimizer
    # With `lr_in_momentum`, LARS keeps a velocity in other units.
    same_state = old.name == new.name and old.lr_in_momentum == new.lr_in_momentum
    same_state &= origin.config.unfreeze.blocks == config.unfreeze.blocks  # Frozen weights have no state.
    adopt(origin.checkpoint, folder, origin.first_step(config.batch_size), with_optimizer=same_state)
