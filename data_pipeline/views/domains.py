"""What kind of images a run has, and which changes to such an image leave its meaning alone.

A domain adjusts each of a method's views. It never changes a crop, and three rules keep it from breaking a method:

- A view that the method does not flip is not turned. Its method may rely on `Batch.boxes`, or on its being repeatable.
- A view without colour jitter gets no new change of colour. Its method may have to predict the pixels.
- A grid keeps its colour changes and each patch's own flip, without which the patches give their places away.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from untaught.data_pipeline.views.view import View

DomainName = Literal["photo", "overhead", "microscope", "histology", "xray"]


@dataclass(frozen=True)
class _Domain:
    any_way_up: bool  # If not, even left and right differ, as in a chest.
    colour_limits: Mapping[str, float]  # The most that a view keeps of each of these settings.
    with_jitter: Mapping[str, float] = field(default_factory=dict)  # Settings for the views that have colour jitter.


# Black corners and inverted levels occur in none of these images.
_NEVER = {"rotation": 0, "solarise": 0}
# Colour tells a crop from a lake, and one dye from another. Only what lighting and exposure do to it may vary.
_COLOUR_KEPT = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0, "greyscale": 0, "one_channel": 0}

_DOMAINS = {
    "overhead": _Domain(True, _COLOUR_KEPT | {"hue": 0.02}),  # Haze and the sun's height shift the hue a little.
    "microscope": _Domain(True, _COLOUR_KEPT),
    # Slides are bright, so more brightness would wash pale tissue out.
    "histology": _Domain(True, _COLOUR_KEPT | {"brightness": 0.2, "contrast": 0.2}, with_jitter={"stain": 0.2}),
    "xray": _Domain(False, _COLOUR_KEPT | {"saturation": 0}, with_jitter={"gamma": 0.4}),
}


def suited_to(name: DomainName, view: View) -> View:
    """The view for images of this domain. Methods state their views for photographs."""
    if name == "photo":
        return view
    domain = _DOMAINS[name]
    changes: dict[str, Any] = dict(_NEVER)
    if domain.any_way_up and view.flip:
        changes |= {"quarter_turns": True, "flip": 0.5}  # Together they give each of the eight orientations alike.
    if not domain.any_way_up and not (view.grid and view.each_patch):
        changes |= {"quarter_turns": False, "flip": 0, "vertical_flip": 0}
    if not view.grid:
        changes |= {key: min(getattr(view, key), most) for key, most in domain.colour_limits.items()}
    if view.jitter:
        changes |= {key: getattr(view, key) or value for key, value in domain.with_jitter.items()}
    return view.but(**changes)
