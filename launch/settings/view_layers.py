"""The layers of settings that make a run's views of its method's: the recipe's, the domain's, and the user's."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from untaught.core.assembly.config import RunConfig
from untaught.data_pipeline.base.settings import deep_merge
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.views.domains import DomainName, suited_to
from untaught.data_pipeline.views.view import Override, View
from untaught.launch.settings.defaults import Layer, new_run_defaults


def default_layers(
    config: RunConfig, defaults: Layer, asked: Mapping[str, Any], index: Index, earlier: RunConfig | None
) -> list[Override]:
    """The layers beneath the user's `views`. `earlier` is the run that this one resumes, or starts `--from`."""
    if earlier is None:
        return [defaults.get("views", {}), partial(suited_to, config.domain)]
    if earlier.domain == config.domain:
        return [earlier.views]  # The domain is in these, beneath what the user set then.

    # The earlier domain has overwritten some of the recipe's settings, so they are chosen again.
    as_new_run = deep_merge(defaults, asked) | {"init": None, "image_size": earlier.image_size}
    recipe, _ = new_run_defaults(as_new_run, lambda _: index)
    return [recipe.get("views", {}), partial(_in_other_domain, earlier, config.domain)]


def _in_other_domain(earlier: RunConfig, domain: DomainName, view: View) -> View:
    """Where the earlier run's view is not what its recipe and its domain make, the user chose it, and it stays."""
    usual = suited_to(earlier.domain, view).model_dump(mode="json")
    chosen = {key: value for key, value in earlier.views.get(view.name, {}).items() if value != usual[key]}
    return suited_to(domain, view).but(**chosen)
