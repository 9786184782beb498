"""What one `fit` command takes."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import PositiveFloat, PositiveInt
from typing_extensions import override

from untaught.core.assembly.config import Precision
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.views.domains import DomainName
from untaught.launch.guards.labelled_data import Labelling
from untaught.launch.inference.runner import Inference
from untaught.launch.settings.settings_by_verb import FITTING_A_HEAD, unused_settings


class Fitting(Inference, Labelling):
    """The settings of `fit`. Those of a network's training mean what they do in `evaluate finetune`."""

    data: str | list[str]
    out: str
    folds: int | None = None
    precision: Precision = "fp32"  # The head should meet the same features on any machine.

    finetune: bool = False
    epochs: PositiveFloat | None = None
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    optimizer: dict[str, Any] = {}
    views: dict[str, Any] = {}
    domain: DomainName = "photo"

    @classmethod
    @override
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        settings = super().parse(values, prefix)
        unused = unused_settings(values, FITTING_A_HEAD)
        if unused and not settings.finetune:
            raise UserError(f"A linear head has no use for {unused[0]}, which needs --finetune.")
        return settings
