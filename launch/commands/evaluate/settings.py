"""What one `evaluate` command takes, and what it returns."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from untaught.data_pipeline.labels.targets import Task
from untaught.data_pipeline.views.domains import DomainName
from untaught.launch.guards.labelled_data import Labelling
from untaught.launch.inference.runner import Inference

Result = dict[str, Any]  # Scores with their intervals, and the counts that they rest on, ready for JSON.


class Evaluation(Inference):
    """The settings of all protocols, for one encoder. Where one is None, the protocol has its own default."""

    protocol: str
    """A name in `registry.PROTOCOLS`."""

    train: str | list[str] | None = None
    """The labelled data to learn from, or for retrieval the gallery."""

    test: str | list[str] | None = None
    """The held-out data to score."""

    data: str | list[str] | None = None
    """One labelled set to split, in the place of `train` and `test`."""

    label: str | None = None
    """The column to predict."""

    group: str | None = None
    """A column, or a regular expression for the file names, whose values each stay on one side of a split."""

    task: Task | None = None
    """Whether numbers are classes or values."""

    shots: PositiveInt | None = None
    """The labels of each class that one draw learns from."""

    draws: PositiveInt | None = None
    """How often the shots are drawn."""

    folds: int | None = Field(None, ge=2)
    """The folds that `data` is split into."""

    k: PositiveInt | None = None
    """The number of neighbours that vote, or for retrieval one more rank to report."""

    temperature: PositiveFloat = 0.07
    """A neighbour's vote weighs exp(cosine / temperature)."""

    label_fraction: float = Field(1.0, gt=0, le=1)
    """The seeded share of each class of `train` that is used."""

    epochs: PositiveFloat | None = None
    """The length of a probe's or a network's training."""

    max_steps: PositiveInt | None = None
    """The length of a network's training in steps, in the place of `epochs`."""

    batch_size: PositiveInt | None = None
    """The batch of a network's training."""

    optimizer: dict[str, Any] = {}
    """Changes to the optimizer of a network's training."""

    views: dict[str, Any] = {}
    """Changes to the augmentations of a network's training."""

    domain: DomainName = "photo"
    """The kind of images, which those augmentations are suited to."""

    pairs: str | None = None
    """For retrieval, a table of the similar and dissimilar pairs in `test`."""

    rankings: str | None = None
    """For retrieval, a table of the queries and items in `test` with graded relevance."""

    tracking: Literal["mlflow", "none"] | None = None
    """Whether the result goes to MLflow. None follows the encoder's run."""

    experiment: str = "untaught"
    """The MLflow experiment for an encoder that has no run of its own."""

    @property
    def labelling(self) -> Labelling:
        """How the targets and groups are read."""
        return Labelling(label=self.label, group=self.group, task=self.task)

    @property
    def method_settings(self) -> dict[str, Any]:
        """The settings of a protocol's own method. `method.name` is not one: it names the code of the encoder."""
        return {key: value for key, value in self.method.items() if key != "name"}
