"""The settings that a run folder holds, and how a command differs from them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from untaught.core.assembly.config import LAYOUT, OPERATIONAL, RunConfig
from untaught.core.formats.encoder_file import names_a_published_model
from untaught.core.formats.run_folder import RunFolder
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.sources.discovery import listed
from untaught.data_pipeline.views.view import View, resolve_views
from untaught.launch.settings.freezing import as_defaults, freeze, source_digests, with_views
from untaught.launch.settings.overrides import NAMED
from untaught.launch.settings.upgrades import upgraded


def read_saved_config(folder: RunFolder) -> RunConfig | None:
    """The config of the run in `folder` without its layout, or None where the folder is free for a new run.

    The config of an earlier release is upgraded. Any other setting that did not exist yet gets its default.
    The method's own settings get theirs from `freeze`, since reading a folder must not import the code that it names.
    """
    saved = folder.read_config()
    if saved is None:
        return None
    config = RunConfig.parse({key: value for key, value in upgraded(saved).items() if key not in LAYOUT})
    return config.but(views={name: View.parse(view).model_dump(mode="json") for name, view in config.views.items()})


def split_origin(origin: str) -> tuple[RunFolder, int | None]:
    """The folder and the step of `RUN[@STEP]`."""
    match = re.fullmatch(r"(.+)@(\d+)", origin)
    if not match:
        return RunFolder.at(origin), None
    return RunFolder.at(match[1]), int(match[2])


def keep_earlier_choices(saved: RunConfig, asked: Mapping[str, Any]) -> dict[str, Any]:
    """`asked`, with the run's own choice wherever the command leaves one open, so that repeating it changes nothing."""
    asked = dict(asked)
    asked["data"] = cut_as_before(asked["data"], saved.data)
    if asked.get("val") and saved.val:
        asked["val"] = cut_as_before(asked["val"], saved.val)
    if asked.get("precision") == "auto":
        asked["precision"] = saved.precision
    if saved.time and asked.get("time") == saved.time and asked.get("max_steps") is None:
        asked["max_steps"] = saved.max_steps
    same_stock_model = saved.init and asked.get("init") == saved.init and names_a_published_model(saved.init)
    if same_stock_model and saved.method.name.startswith("evaluate:") and "encoder" in asked.get("method", {}):
        # The user gave only the name, and a later release may build that model with other arguments.
        asked["method"] = {**asked["method"], "encoder": saved.method.model_dump()["encoder"]}
    if asked.get("origin") and saved.origin:
        folder, step = split_origin(asked["origin"])
        saved_folder, saved_step = split_origin(saved.origin)
        if folder == saved_folder and step in (None, saved_step):
            asked["origin"] = saved.origin
    return asked


def cut_as_before(given: str | list[str], saved: str | list[str]) -> str | list[str]:
    """The run's own sources, if the command gives the same ones and only leaves out `--tile` and its like."""
    uncut = [re.sub(r"(@\w+=[^@/]*)+$", "", source) for source in listed(saved)]
    return saved if listed(given) == uncut else given


def requested_changes(saved: RunConfig, asked: Mapping[str, Any]) -> list[str]:
    """A line for each setting that this command would change and a run must keep. No model is built."""
    asked = keep_earlier_choices(saved, asked)
    defaults = as_defaults(saved)

    # The other settings belong to this data and this code. With any other, they would only give confusing errors.
    names = {key: {"name": asked[key]["name"]} for key in NAMED if "name" in asked.get(key, {})}
    changes = list(_differences(defaults, {"data": asked["data"], **names}))
    if not changes:
        changes = list(_differences(defaults, source_digests(saved)))
    if changes:
        return changes

    config = freeze(defaults, asked)
    saved_views = [View.parse({**view, "name": name}) for name, view in saved.views.items()]
    views = resolve_views(saved_views, config.image_size, asked.get("views", {}))
    return changed_settings(saved, with_views(config, views))


def changed_settings(saved: RunConfig, config: RunConfig) -> list[str]:
    """A line for each setting that a run must keep, and in which `config` differs from the saved one."""
    before = freeze(as_defaults(saved), {}).but(views=saved.views).model_dump(mode="json")
    now = config.model_dump(mode="json", exclude={*LAYOUT, *OPERATIONAL})
    if config.length_is_open:
        del now["max_steps"]  # The user has not asked for it.
        if saved.length_is_open:  # Nothing has come of the saved time, which may have been too short.
            del now["time"]
    return list(_differences(before, now))


def refuse_changes(folder: RunFolder, changes: list[str]) -> None:
    """Raises if there are any, and shows them."""
    if changes:
        lines = "\n".join(changes)
        raise UserError(
            f"{folder.path} holds a run with other settings:\n{lines}\n"
            f"Repeat its settings to resume it. To go on with these, use --from {folder.path} and another --out."
        )


def _differences(saved: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Only the keys of `now` are compared."""
    for key, value in now.items():
        saved_group = saved.get(key, {})
        if isinstance(value, Mapping) and isinstance(saved_group, Mapping):
            yield from _differences(saved_group, value, f"{prefix}{key}.")
        elif value != saved.get(key):
            yield f"  {prefix}{key}: {saved.get(key)} there, {value} now"
