"""What one `compare` command takes, and which of those go together."""

from typing import Any

from pydantic import Field, PositiveInt

from untaught.core.assembly.config import Duration
from untaught.data_pipeline.base.errors import UserError
from untaught.launch.guards.labelled_data import Labelling
from untaught.launch.settings.settings_by_verb import refuse_unused

# Of the settings for the trials, those that scoring an encoder uses too.
FOR_SCORING = {
    *("workers", "address", "cpus_per_worker", "gpu_type", "device", "timeout", "precision", "loader", "gpu_decoding"),
    *("seed", "limit", "image_size", "max_bad_share", "tracking", "experiment"),
}
_FOR_ONE_LABELLED_SET = ("label", "group", "task", "shots", "draws", "folds")
_FOR_TRIALS = ("methods", "sweep", "seeds", "time", "baselines")
_WITHOUT_TRIALS = "compare without DATA to train on"


class Comparison(Labelling):
    """The settings of `compare` itself, as against those that it passes on to every trial."""

    methods: list[str] = Field([], min_length=1)  # Without any, there is the default method.
    encoders: list[str] = []  # These are scored, and not trained.
    seeds: int = Field(1, ge=1, le=100)
    sweep: dict[str, list[Any]] = {}
    time: Duration | None = None  # Of training, for each trial.
    baselines: bool = True

    train: str | list[str] | None = None
    test: str | list[str] | None = None
    labelled: str | list[str] | None = None  # `--data`, which is split in the place of those two.
    shots: PositiveInt | None = None
    draws: PositiveInt | None = None
    folds: PositiveInt | None = None


def check_settings(comparison: Comparison, shared: dict[str, Any]) -> None:
    """Raises for what is missing, and for what would have no effect. `shared` holds settings for every trial."""
    _check_labelled_sets(comparison)
    if shared.get("data"):
        has_length = shared.get("epochs") or shared.get("max_steps") or shared.get("time")
        if bool(comparison.time) == bool(has_length):
            raise UserError("Give every trial one budget: --epochs, --max-steps or --time.")
        return

    if not comparison.encoders:
        raise UserError(
            "Give DATA, the images to train on, or existing --encoders to score. --data is only for scoring."
        )
    for key in _FOR_TRIALS:
        if getattr(comparison, key) != Comparison.model_fields[key].default:
            option = "no-baselines" if key == "baselines" else key
            raise UserError(f"{_WITHOUT_TRIALS} has no use for --{option}. Give DATA, or only --encoders.")
    uses = {_WITHOUT_TRIALS: {*FOR_SCORING, "method.name", "backbone.name"}, "the trials on DATA": set(shared)}
    refuse_unused(_WITHOUT_TRIALS, shared, uses)


def _check_labelled_sets(comparison: Comparison) -> None:
    if comparison.labelled:
        if comparison.train or comparison.test:
            raise UserError("--data is split to take the place of --train and --test. Give it, or those two.")
        return
    if not (comparison.train and comparison.test):
        raise UserError("Give labelled images to score on: --data (labelled= in Python), or --train and --test.")
    for key in _FOR_ONE_LABELLED_SET:
        if getattr(comparison, key) is not None:
            raise UserError(f"compare has no use for --{key} with --train and --test. It needs --data.")
