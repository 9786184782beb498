"""From a config to the objects that it describes: the method and its loader."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from untaught.core.assembly.config import RunConfig
from untaught.core.backbones.architectures import passed_instance
from untaught.core.backbones.backbone import Backbones
from untaught.core.backbones.pretrained import copy_weights, factory_built
from untaught.core.contract.method import Data, Method
from untaught.core.contract.registry import load_method
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.randomness import Key, derive
from untaught.data_pipeline.index.block_shuffle import Blocks
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.loading.in_memory import InMemoryImages
from untaught.data_pipeline.loading.loader import Loader
from untaught.data_pipeline.views.view import resolve_views


@contextmanager
def seeded(seed: int, *keys: Key, device: torch.device | None = None) -> Iterator[None]:
    """Seeds PyTorch's global generators, of the CPU and of `device`, and restores their state afterwards."""
    gpus = [device.index] if device and device.type == "cuda" else []
    with torch.device("cpu"):  # A dry run's default device is meta, where tensors have no values.
        derived_seed = int(derive(seed, *keys))
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(derived_seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(derived_seed)
        yield


def describe_data(config: RunConfig, index: Index) -> Data:
    """What the method is told of its data set."""
    return Data(
        size=len(index),
        image_size=config.image_size,
        seed=config.seed,
        channels=config.channels,
        classes=index.classes,
        labels=index.labels,
        batch_size=config.batch_size,
        normalisation=config.normalisation,
        blocks=_blocks(config, index),
        locations=index.locations,
        relations=index.relations,
    )


def _blocks(config: RunConfig, index: Index) -> Blocks | None:
    if config.shuffle == "full":
        return None
    blocks = Blocks.of(index)
    return blocks.in_shares(index, config.batch_size) if config.shuffle == "shares" else blocks


def build_method(config: RunConfig, data: Data, init: bool = False) -> Method:
    """Builds the method on the default device, with the same weights on every worker.

    With `init`, it also loads the weights of `--init`. A run that resumes has no need of them.
    """
    method_class = load_method(config.method.name)
    settings = method_class.Config.parse(config.method.model_extra or {}, prefix="method.")
    instance = passed_instance(config.backbone.name)
    pretrained = bool(config.init) or instance is not None
    backbones = Backbones(config.backbone, config.image_size, data.channels, pretrained)

    with seeded(config.seed, "weights"), torch.no_grad():
        try:
            method = method_class(settings, backbones, data)
        except (AssertionError, ValueError) as error:  # Layers raise these for widths that do not fit each other.
            raise UserError(f"{config.method.name} cannot be built with these settings: {error}") from error
        method.views = resolve_views(method.views, config.image_size, config.views)
        if instance is not None:
            _restore_weights(instance, method)
        if init and config.init:
            method.initialise(config.init)
    config.unfreeze.freeze_early_blocks(method)
    return method


def _restore_weights(instance: torch.nn.Module, method: Method) -> None:
    """The weights of the user's instance are the start, even where the method's `__init__` has drawn new ones."""
    weights = {name: tensor for name, tensor in instance.state_dict().items() if not torch.nn.parameter.is_lazy(tensor)}
    for backbone in factory_built(method):
        copy_weights(weights, backbone.model)


def build_loader(config: RunConfig, index: Index, method: Method, device: torch.device) -> Loader:
    """The loader of the method's views. It keeps a small set of grey or colour images decoded in memory."""
    resident = None
    if config.channels in (1, 3) and not index.holds_vectors:
        resident = InMemoryImages.if_small(len(index), config.image_size)
    return Loader(
        index=index,
        views=method.views,
        normalisation=config.normalisation,
        executor=config.loader,
        device=device,
        threads=config.loader_threads or 1,
        resident=resident,
        cache_size=config.cache_size,
    )
