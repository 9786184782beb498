"""What the user asked for, from a config file, options and `--set`, as one nested mapping."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from untaught.core.base.yaml_text import parse_yaml
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.settings import deep_merge
from untaught.launch.settings.upgrades import upgraded

# The groups for which `method: simclr` is short for `method: {name: simclr}`.
NAMED = ("method", "backbone", "optimizer")

# The options that say how sources are cut. A verb moves them into the sources' names, so no run has such a setting.
CUTTING = ("tile", "tile_scale", "frame_interval")

# `--set` takes these as they are typed. YAML would read a folder called 2024-01-01 as a date.
_TEXT_SETTINGS = (
    "data",
    "experiment",
    "address",
    "origin",
    "workers",
    "init",
    "method.teacher",
    "pairs",
    "rankings",
    "val",
)
_TEXT_OR_NULL_SETTINGS = ("val_label", "val_group")  # YAML would read the pattern [a-z] as a list.
_LENGTH_SETTINGS = ("epochs", "max_steps", "time")
_RECIPE_FOLDER = Path(__file__).with_name("recipes")


def gather_overrides(options: Mapping[str, Any]) -> dict[str, Any]:
    """Merges a verb's options with the file that `config` names and the assignments in `set`.

    `set` wins over the options, and the options win over the file.
    """
    options = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
    file = options.pop("config", None)
    assignments = _assignments(options.pop("set", ()))
    from_file = _read_file(file) if file else {}
    asked = merge(from_file, options, *assignments)
    _refuse_other_domain(from_file, asked)

    workers = asked.get("workers")
    if isinstance(workers, str) and ":" in workers:
        asked["workers"], _, asked["most_workers"] = workers.partition(":")
    return asked


def _refuse_other_domain(from_file: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    """A run's config.yaml lists every setting of its views, and those win over a domain."""
    lists_all_views = "format_version" in from_file and from_file.get("views")
    domain = from_file.get("domain", "photo")
    if lists_all_views and asked.get("domain", domain) != domain:
        raise UserError(
            f"--domain {asked['domain']} would change nothing, since --config lists a run's views for the domain "
            f"{domain}. Delete `views` from a copy of that file."
        )


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges settings that are written as users write them. A later layer wins."""
    merged = deep_merge(*map(normalise, layers))
    if merged.get("time") is None:
        merged.pop("time", None)  # It has done its work, and not every verb that takes a length knows it.
    return merged


def normalise(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Writes out the shorthands that people use, so that `deep_merge` alone can lay the result over other settings.

    | Written           | Normalised                                   |
    |-------------------|----------------------------------------------|
    | `batch-size: 8`   | `batch_size: 8`                              |
    | `optimizer.lr: 1` | `optimizer: {lr: 1}`                         |
    | `method: byol`    | `method: {name: byol}`                       |
    | `fast: true`      | `fast: {}`                                   |
    | `epochs: 5`       | `epochs: 5`, `max_steps: null`, `time: null` |
    """
    entries = [_nest(key, _as_group(key, value)) for key, value in settings.items()]
    normalised = deep_merge(*entries)

    lengths = [key for key in _LENGTH_SETTINGS if normalised.get(key) is not None]
    # A run's config.yaml holds the steps that were chosen beside their time.
    is_timed_run = "format_version" in normalised and lengths == ["max_steps", "time"]
    if len(lengths) > 1 and not is_timed_run:
        first, second = (f"--{key.replace('_', '-')}" for key in lengths[:2])
        raise UserError(f"Give {first} or {second}, not both.")
    if lengths:
        # A length in one unit also replaces an earlier layer's length in the other.
        return dict.fromkeys(_LENGTH_SETTINGS) | normalised
    return normalised


def _as_group(key: str, value: Any) -> Any:
    """Turns a single value that stands for a group of settings into that group."""
    if key in NAMED and isinstance(value, str):
        return {"name": value}
    if key == "fast" and value is True:
        return {}  # An empty group keeps any schedule that an earlier layer gave.
    return value


def _nest(key: Any, value: Any) -> dict[str, Any]:
    """One entry as a nested mapping, with no dots or dashes left in its keys."""
    name, dot, rest = str(key).partition(".")
    if dot:
        value = _nest(rest, value)
    elif isinstance(value, Mapping):
        value = deep_merge(*(_nest(inner_key, inner) for inner_key, inner in value.items()))
    return {name.strip().replace("-", "_"): value}


def _assignments(given: str | Iterable[str] | Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each assignment of `--set` as a layer of its own, so that a later one wins."""
    if isinstance(given, Mapping):
        return [{key: value} for key, value in given.items()]
    texts = [given] if isinstance(given, str) else given
    return [_parse_assignment(text) for text in texts]


def _parse_assignment(text: str) -> dict[str, Any]:
    key, _, value = (part.strip() for part in text.partition("="))
    if not (key and value):
        raise UserError(f"--set {text} needs a setting and a value, as in --set method.temperature=0.2.")
    if key in _TEXT_SETTINGS or (key in _TEXT_OR_NULL_SETTINGS and value != "null"):
        return {key: value}
    return {key: parse_yaml(value, f"--set {text}")}


def _read_file(file: str) -> Mapping[str, Any]:
    """`file` is a path, or the name of one of the recipes that come with the package."""
    recipes = {path.stem: path for path in _RECIPE_FOLDER.glob("*.yaml")}
    path = recipes.get(file, Path(file).expanduser())
    try:
        text = path.read_bytes()
    except OSError as error:
        names = ", ".join(sorted(recipes))
        raise UserError(f"Cannot read --config {file}: {error.strerror}. Recipes: {names}.") from None

    values = parse_yaml(text, file)
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise UserError(f"{file} must hold settings as `name: value` lines, like a run's config.yaml.")
    return upgraded(normalise(values)) if "format_version" in values else values
