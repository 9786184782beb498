"""The table of evaluation protocols. A new one is a module in `protocols/` and a line here."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

from untaught.data_pipeline.base.errors import UserError
from untaught.launch.settings.overrides import CUTTING
from untaught.launch.settings.settings_by_verb import FINE_TUNING, SCORING


class Protocol(NamedTuple):
    """One line of the table."""

    function: str  # As `module:function`. Only the chosen one is imported, since some need heavy libraries.
    uses: set[str]  # The settings that it reads. Any other is refused.


_SPLITTING = {"data", "label", "group", "task", "shots", "draws", "folds", "label_fraction", *CUTTING}

PROTOCOLS = {
    "knn": Protocol("classification:knn", {*SCORING, "k", "temperature", *_SPLITTING}),
    "linear": Protocol("classification:linear", {*SCORING, "epochs", *_SPLITTING}),
    "finetune": Protocol("finetune:finetune", {*FINE_TUNING, "label_fraction", "group", "domain", *CUTTING}),
    "multilabel": Protocol("multilabel:multilabel", {*SCORING, "epochs"}),
    "detect": Protocol("detect:detect", FINE_TUNING),
    "segment": Protocol("segment:segment", FINE_TUNING),
    "retrieval": Protocol("retrieval:retrieval", {*SCORING, "k", "pairs", "rankings", *CUTTING}),
}


def protocol_uses() -> dict[str, set[str]]:
    """The settings of each `evaluate PROTOCOL`, as `settings_by_verb.USES` has them for the other verbs."""
    return {f"evaluate {name}": protocol.uses for name, protocol in PROTOCOLS.items()}


def refuse_data(name: str) -> None:
    """Raises if this protocol cannot split one labelled set itself."""
    if name not in PROTOCOLS or "data" in PROTOCOLS[name].uses:
        return
    ways = {
        "retrieval": "Give the images as --test, which is then searched within itself.",
        "finetune": "Give --train and --test, or use `untaught fit --finetune`.",
    }
    way = ways.get(name, "Give --train and --test.")
    raise UserError(f"evaluate {name} has no use for --data, which only knn and linear split. {way}")


def load_protocol(name: str) -> Callable[..., Any]:
    """The protocol's function, which takes an `Evaluation` and the `Encoders`, and returns an `Outcome`."""
    if name not in PROTOCOLS:
        *others, last = map(repr, PROTOCOLS)
        raise UserError(f"Bad setting protocol={name!r}: it should be {', '.join(others)} or {last}.")
    return resolve_name(f"{__package__}.protocols.{PROTOCOLS[name].function}")
