"""A new run's settings where the user gave none: from the method's recipe, the data and `--init`.

The defaults are built in layers, each a nested mapping that is laid over those before it. `_for_images` and
`_for_vectors` list the layers in order. What the user asked for helps to choose them, but is not part of them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from timm.models.resnet import ResNet

from untaught.core.assembly.config import RunConfig
from untaught.core.backbones.architectures import examine, is_plain_vit, passed_instance
from untaught.core.backbones.backbone import ANY_SIZE, Backbones, BackboneSettings
from untaught.core.backbones.pretrained import Pretrained
from untaught.core.backbones.timm_additions import QUICK, VECTOR_NETWORK
from untaught.core.base.trust import names_own_code
from untaught.core.contract.method import Method, Recipe, Setup
from untaught.core.contract.registry import load_method
from untaught.core.evaluation.finetune import Transfer
from untaught.core.formats.encoder_file import NO_WEIGHTS, canonical_source, timm_name
from untaught.core.optim.settings import USUAL_SETTINGS
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.settings import deep_merge
from untaught.data_pipeline.executors.interface import default_executor
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.sources.vectors import measure_vectors
from untaught.data_pipeline.storage.cache import size_in_bytes
from untaught.data_pipeline.survey.statistics import Survey, survey
from untaught.data_pipeline.views.view import SMALL_IMAGE_SIZE
from untaught.launch.settings.fast_sizes import QUICK_SHAPE, Budget
from untaught.launch.settings.overrides import normalise
from untaught.launch.settings.training_data import FindData

Layer = dict[str, Any]

_PRETRAINED_LR_SCALE = 0.1  # The recipes' rates are for random weights, and would wipe out good ones.
_PRETRAINED_DROP_PATH = 0.1  # The most that published recipes for continuing DINOv2 use.
_HEADS_FIRST = {"after": 0.1, "ramp": 0.1}  # The gradients that come through a random head are noise.
_LARGEST_PRETRAINED_SIZE = 224  # DINOv2 ends its training at 518 px, which costs seven times as much.
_SMALLEST_IMAGE_SIZE = 16
_COLOUR_AUGMENTATIONS = ("saturation", "hue", "greyscale", "one_channel")


@dataclass(frozen=True)
class _NewRun:
    """What is known of a run before its defaults are chosen."""

    asked: Mapping[str, Any]  # Only this says whether the user gave a setting.
    draft: RunConfig  # `asked` over the paper's recipe. Values are read from here, where they have been validated.
    method: type[Method]
    pretrained: Layer
    index: Index


@dataclass(frozen=True)
class _Architecture:
    """What the defaults need to know of the backbone."""

    is_vit: bool
    is_resnet: bool
    vit_width: int = 0
    patch_size: int = 1


def default_method(init: str | None) -> str:
    """The method of a new run that names none, and has this `--init`."""
    return "simclr" if init in (None, NO_WEIGHTS) else "adapt"


def new_run_defaults(asked: Mapping[str, Any], find_data: FindData) -> tuple[Layer, Index]:
    """Every default of a new run, and its data. `asked` is normalised."""
    name = asked.get("method", {}).get("name", default_method(asked.get("init")))
    method = load_method(name)
    paper = _paper_recipe(name, method.recipe) | {"init": _default_init(name, method.recipe, asked)}
    # The user's normalisation may be partial, so it cannot be validated until the images have been measured.
    draft = RunConfig.parse(deep_merge(paper, asked) | {"normalisation": {}})
    _require_square_input(draft.backbone)

    run = _NewRun(asked, draft, method, _pretrained_settings(draft, asked), find_data(draft))
    add_layers = _for_vectors if run.index.holds_vectors else _for_images
    return add_layers(paper, run), run.index


def _for_images(paper: Layer, run: _NewRun) -> Layer:
    recipe = run.method.recipe
    sample = survey(run.index, run.draft.cache_size, run.draft.channels if "channels" in run.asked else None)
    image_size = _image_size(run, sample)
    small_images = image_size <= SMALL_IMAGE_SIZE

    # 1. The paper's recipe, or its variant for small images.
    defaults = paper
    if small_images:
        defaults = deep_merge(defaults, _small_image_recipe(recipe))

    # 2. What the weights of --init were trained with.
    defaults = deep_merge(defaults, run.pretrained)

    # 3. What the data needs.
    defaults = deep_merge(
        defaults, _pixel_settings(run, sample), {"shuffle": shuffle_for(run.index, run.draft.cache_size)}
    )

    # 4. The network of --fast, and then the recipe's variant for a ViT or a ResNet.
    fast = _fast_recipe(run)
    if fast:
        fast = _sized_to_the_run(fast, run, defaults, image_size)
        defaults = deep_merge(defaults, {key: fast.pop(key) for key in ("backbone", "batch_size")})
    architecture = _examine_backbone(run, defaults, image_size)
    if architecture.is_vit:
        defaults = deep_merge(defaults, normalise(recipe.vit))
    if architecture.is_resnet and image_size > recipe.small_stem_up_to and not run.pretrained:
        defaults = deep_merge(defaults, {"backbone": {"small_stem": False}})

    # 5. The paper's rules for this batch and backbone. The recipes for small images were tuned without them.
    batch_size = fitting_batch_size(defaults["batch_size"], len(run.index), fixed_workers(run.draft))
    if not small_images:
        batch_in_use = run.draft.batch_size if "batch_size" in run.asked else batch_size
        setup = Setup(batch_in_use, architecture.vit_width, architecture.is_resnet)
        if recipe.large:
            defaults = deep_merge(defaults, normalise(recipe.large(setup)))
        defaults = deep_merge(defaults, _momentum_for_batch(run.method, defaults, batch_in_use))

    # 6. The rest of the recipe for --fast, and then the usual settings of an optimizer other than the recipe's.
    defaults = deep_merge(defaults, fast)
    defaults = deep_merge(defaults, other_optimizer_settings(defaults, run.asked))

    # 7. Gentler training for pretrained weights.
    defaults = deep_merge(defaults, _for_pretrained_weights(run, defaults))

    # 8. The views and sizes that fit the data.
    if defaults["channels"] != 3:
        defaults = deep_merge(defaults, {"views": dict.fromkeys(_COLOUR_AUGMENTATIONS, 0)})
    if "image_size" not in run.asked:
        image_size = _round_up(image_size, architecture.patch_size)
    return deep_merge(defaults, {"image_size": image_size, "batch_size": batch_size})


def _for_vectors(paper: Layer, run: _NewRun) -> Layer:
    # 1. The paper's recipe, what the data needs, and the recipe's variant for feature vectors.
    defaults = deep_merge(paper, _vector_settings(run.index), normalise(run.method.recipe.vectors))

    # 2. What the weights of --init were trained with.
    defaults = deep_merge(defaults, run.pretrained)

    # 3. The usual settings of an optimizer other than the recipe's.
    defaults = deep_merge(defaults, other_optimizer_settings(defaults, run.asked))

    # 4. Gentler training for pretrained weights.
    defaults = deep_merge(defaults, _for_pretrained_weights(run, defaults))

    # 5. The batch that fits the data.
    batch_size = fitting_batch_size(defaults["batch_size"], len(run.index), run.draft.workers)
    return deep_merge(defaults, {"batch_size": batch_size})


def _paper_recipe(name: str, recipe: Recipe) -> Layer:
    return {
        "method": {"name": name},
        "backbone": {"name": recipe.backbone, "authors_pooling": True},
        "optimizer": recipe.optimizer.model_dump(),
        "batch_size": recipe.batch_size,
        "image_size": recipe.image_size,
        "epochs": recipe.epochs,
        "recipe_epochs": recipe.epochs,
        "loader": default_executor(),
    }


def _default_init(name: str, recipe: Recipe, asked: Mapping[str, Any]) -> str | None:
    """The weights that a method starts from without `--init`: its recipe's, or those of the user's backbone."""
    if not recipe.init or "init" in asked:
        return None
    backbone = asked.get("backbone", {}).get("name")
    if backbone is None:
        return canonical_source(recipe.init)
    if passed_instance(backbone) is not None:
        return None  # An instance brings its own weights.
    examine(backbone)  # A mistyped name has a message of its own.
    try:
        return timm_name(backbone)
    except UserError:
        raise UserError(
            f"{name} starts from pretrained weights, and timm has none for --backbone {backbone}. "
            f"Give them with --init, or start from random weights with --init {NO_WEIGHTS}."
        ) from None


def _small_image_recipe(recipe: Recipe) -> Layer:
    variant = deep_merge({"backbone": {"small_stem": True}}, normalise(recipe.small))
    # A run is as long as the one that its recipe's warm-ups are stated for.
    length = {"epochs": variant.get("recipe_epochs", recipe.epochs), "max_steps": None}
    return deep_merge(variant, length)


def _fast_recipe(run: _NewRun) -> Layer:
    """It is for random weights, and for a new choice: a run's config.yaml has made all of its own."""
    has_weights = run.draft.init or passed_instance(run.draft.backbone.name) is not None
    if not run.draft.fast or has_weights or "format_version" in run.asked:
        return {}
    recipe = normalise(run.method.recipe.fast)
    if not run.method.any_count:  # It may have inherited the recipe from a method that takes more views.
        recipe.get("fast", {}).pop("draws", None)
    # A rate that names no optimizer is meant for the paper's, and could be a hundred times too high for another.
    asked = run.asked.get("optimizer")
    if asked and asked.get("name") != recipe.get("optimizer", {}).get("name"):
        recipe.pop("optimizer", None)
    return recipe


def _sized_to_the_run(fast: Layer, run: _NewRun, defaults: Layer, image_size: int) -> Layer:
    """The fast recipe, with the backbone, the batch and the rate that suit the run's length."""
    unasked = {key: defaults[key] for key in ("epochs", "batch_size") if key not in run.asked}
    budget = Budget(run.draft.but(**unasked), len(run.index), image_size)

    asked = run.asked.get("backbone", {})
    backbone = fast.get("backbone", {})
    is_for_another = asked.keys() - set(QUICK_SHAPE) if asked else budget.affords(defaults["backbone"])
    if is_for_another:
        backbone = {}
    if (backbone | asked).get("name") == QUICK:
        backbone = budget.quick_network() | {"small_stem": False} | backbone
    if "optimizer" not in fast:  # The paper's optimizer keeps the batch that it was tuned for.
        return {"batch_size": defaults["batch_size"]} | fast | {"backbone": backbone}

    in_use = deep_merge(defaults["backbone"], backbone, asked)
    batch_size = run.draft.batch_size if "batch_size" in run.asked else budget.batch_size(in_use)
    optimizer = fast["optimizer"] | budget.calmed(fast["optimizer"], in_use, min(batch_size, len(run.index)))
    return fast | {"backbone": backbone, "batch_size": batch_size, "optimizer": optimizer}


def _pretrained_settings(draft: RunConfig, asked: Mapping[str, Any]) -> Layer:
    """`--init` brings its own architecture, image size and normalisation, in the place of the recipe's."""
    if not draft.init:
        return {}
    chosen = asked.get("backbone", {}).get("name")
    settings = deep_merge({"backbone": {"small_stem": False}}, Pretrained(draft.init).defaults(chosen))
    backbone = settings["backbone"]["name"]
    if names_own_code(backbone) and not chosen:
        raise UserError(
            f"--init {draft.init} is built by code in {backbone}. If you trust it, name it with --backbone."
        )

    # A network that takes any size is built for the weights' own, and so keeps all of their positions.
    # A run's config.yaml lists `img_size` itself if that run had one.
    if "format_version" in asked or not examine(chosen or backbone).arguments & ANY_SIZE.keys():
        settings["backbone"].pop("img_size", None)
    return settings


def _pixel_settings(run: _NewRun, sample: Survey) -> Layer:
    """The channels and their statistics. Weights from `--init` keep their own wherever the images allow it."""
    pretrained = run.pretrained.get("normalisation")
    pretrained_channels = len(pretrained["mean"]) if pretrained else None

    channels = None  # As many as the images have.
    if "channels" in run.asked:
        channels = run.draft.channels
    elif pretrained_channels == 3 and sample.channels == 1:
        channels = 3
    normalisation = sample.normalisation(channels, run.asked.get("normalisation")).model_dump()

    channels = len(normalisation["mean"])
    if pretrained and pretrained_channels == channels:
        normalisation |= {key: value for key, value in pretrained.items() if value is not None}
    return {"channels": channels, "normalisation": normalisation}


def _vector_settings(index: Index) -> Layer:
    normalisation = measure_vectors(index)
    return {
        "backbone": {"name": VECTOR_NETWORK},
        "image_size": 8,  # Vectors have no size, and this is the smallest that a config takes.
        "loader": "torch",
        "channels": normalisation.channels,
        "normalisation": normalisation.model_dump(),
    }


def _momentum_for_batch(method: type[Method], defaults: Layer, batch_size: int) -> Layer:
    """The teacher's momentum at this batch size, if the recipe says which batch size its own is for."""
    field = method.Config.model_fields.get("momentum")
    if not (field and method.recipe.momentum_batch):
        return {}
    momentum = defaults["method"].get("momentum", field.default)
    return scaled_momentum(momentum, batch_size / method.recipe.momentum_batch)


def scaled_momentum(momentum: Any, batch_ratio: float) -> Layer:
    """The layer with which a teacher averages over as many images at another batch size (Busbridge et al., 2023)."""
    if not isinstance(momentum, float):
        return {}
    return {"method": {"momentum": round(momentum**batch_ratio, 10)}}


def other_optimizer_settings(defaults: Layer, asked: Mapping[str, Any]) -> Layer:
    """The usual rate and decay of the optimizer that the user chose, if the defaults are for another one."""
    default_name = defaults["optimizer"]["name"]
    name = asked.get("optimizer", {}).get("name", default_name)
    if name == default_name:
        return {}
    return {"optimizer": USUAL_SETTINGS.get(name, {})}  # An unknown name is refused when the config is validated.


def _for_pretrained_weights(run: _NewRun, defaults: Layer) -> Layer:
    """A lower rate, heads that warm up first, a weight decay that does not rise, and little drop-path."""
    is_stated_for_them = run.method.recipe.init or issubclass(run.method, Transfer)
    if not run.draft.init or is_stated_for_them:
        return {}
    lr = _PRETRAINED_LR_SCALE * defaults["optimizer"]["lr"]
    # Three digits keep rounding noise out of config.yaml.
    layer: Layer = {"optimizer": {"lr": float(f"{lr:.3g}"), "final_weight_decay": None}, "unfreeze": _HEADS_FIRST}
    field = run.method.Config.model_fields.get("drop_path")
    drop_path = defaults["method"].get("drop_path", field.default) if field else None
    if isinstance(drop_path, float):
        layer["method"] = {"drop_path": min(drop_path, _PRETRAINED_DROP_PATH)}
    return layer


def _examine_backbone(run: _NewRun, defaults: Layer, image_size: int) -> _Architecture:
    settings = BackboneSettings.parse(deep_merge(defaults["backbone"], run.asked.get("backbone", {})), "backbone.")
    network_class, _ = examine(settings.name)
    if not is_plain_vit(network_class):
        return _Architecture(is_vit=False, is_resnet=issubclass(network_class, ResNet))
    if image_size <= SMALL_IMAGE_SIZE and "image_size" in run.asked:
        # No default depends on the width or the patches then, so the network need not be built.
        return _Architecture(is_vit=True, is_resnet=False)
    with torch.device("meta"):
        vit = Backbones(settings, image_size)()
    return _Architecture(is_vit=True, is_resnet=False, vit_width=vit.grid_width, patch_size=vit.patch_size)


def _require_square_input(backbone: BackboneSettings) -> None:
    size = (backbone.model_extra or {}).get("img_size")
    if isinstance(size, list | tuple) and any(side != size[0] for side in size):
        raise UserError(f"Bad setting backbone.img_size={size}: views are square. Give their side with --image-size.")


def _image_size(run: _NewRun, sample: Survey) -> int:
    """The user's size, or that of the pretrained weights, or the images' usual shorter side up to the recipe's size."""
    if "image_size" in run.asked:
        return run.draft.image_size
    if "image_size" in run.pretrained:
        return min(run.pretrained["image_size"], _LARGEST_PRETRAINED_SIZE)
    stride = 8 if sample.side <= SMALL_IMAGE_SIZE else 32  # The usual patches and strides divide these.
    size = max(_round_up(sample.side, stride), _SMALLEST_IMAGE_SIZE)
    return min(size, run.method.recipe.image_size)


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def shuffle_for(index: Index, cache_size: str) -> str:
    """The `shuffle` setting that this data's storage serves well."""
    # Decoded pieces may be read in any order for as long as the cache easily holds them all.
    return "shares" if index.in_blocks or 2 * index.decoded_bytes > size_in_bytes(cache_size) else "full"


def fixed_workers(config: RunConfig) -> int:
    """The number of workers that a default batch must divide among. With a range, the count follows the batch."""
    return 1 if config.most_workers else config.workers


def fitting_batch_size(usual: int, examples: int, workers: int) -> int:
    """The largest batch up to `usual` that the examples fill and the workers can share.

    It is a multiple of 8 where there is room, so that the default is the same for 1, 2, 4 and 8 workers.
    """
    size = min(usual, examples)
    if size >= 8:
        size -= size % 8
    size -= size % workers
    return max(size, workers)
