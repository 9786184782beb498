"""A forward pass on a few images, before any worker starts: it finds mistakes and measures memory.

It runs on PyTorch's meta device, where tensors have shapes and no values, so that even the largest model takes no
memory. Only a method that cannot run there is built for real, on the CPU.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.fx.experimental import _config as experimental

from untaught.core.assembly.builders import build_loader, build_method, describe_data, seeded
from untaught.core.assembly.config import RunConfig
from untaught.core.assembly.fast_schedule import Fast, shrunk
from untaught.core.base.clock import Clock
from untaught.core.base.world import World
from untaught.core.contract.fixed_views import FixedViews
from untaught.core.contract.method import Method
from untaught.core.engine.checkpoint_state import saved_tensors
from untaught.core.engine.forward import ForwardPasses, Outputs
from untaught.core.engine.model_preparation import has_batch_norm, prepare_model
from untaught.core.layers.activation_checkpointing import trainable_blocks
from untaught.core.planning.activations import ActivationRecorder, Activations
from untaught.core.planning.one_batch import load_first_examples, on_one_process
from untaught.data_pipeline.base.errors import UserError
from untaught.data_pipeline.base.randomness import derive
from untaught.data_pipeline.index.index import Index
from untaught.data_pipeline.loading.batch import Batch
from untaught.data_pipeline.views.view import Override, View, resolve_views

_EXAMPLES = 4
# PyTorch and timm raise these when a model does not suit the size of its input.
_SHAPE_ERRORS = (RuntimeError, AssertionError, ValueError, IndexError)
# PyTorch has no class of exception for an operator that cannot run on the meta device, so its wording must tell.
_META_WORDINGS = r"(?<![a-z])meta(?![a-z])|fake impl|unknown device type"


@dataclass(frozen=True)
class FrozenWork:
    """What a method caches for one fixed view, and how it chooses those views."""

    floats: int  # Their bytes depend on the precision.
    other_bytes: int
    fixed_views: Callable[[Clock, int], FixedViews | None]  # `Method.fixed_views`


@dataclass(frozen=True)
class DryRunResult:
    """What a dry run has learned about a method on its data. Layouts and memory are planned from this."""

    views: list[View]
    shortcuts: list[str]  # the settings of `fast` that change anything for this method and backbone
    epoch_size: int  # examples
    items: int  # in one example
    separable: bool
    shapes: dict[str, tuple[int, ...]]  # of the weights that a checkpoint holds
    trainable: int  # parameters
    frozen: int  # parameters
    encoder: int  # parameters
    buffers: int  # bytes
    has_batch_norm: bool
    double_backward: bool
    any_size: bool  # whether `--fast` could shrink its views
    has_blocks: bool  # that can be compiled or checkpointed
    activations: Activations
    outputs: int  # bytes that `embed` returns for one example
    frozen_work: FrozenWork | None


def perform_dry_run(config: RunConfig, index: Index, *view_overrides: Override, init: bool = True) -> DryRunResult:
    """Builds the run's method and takes its loss once. Raises a `UserError` for settings that it cannot run with.

    `view_overrides` are further layers of settings for the views. `init` also tries the weights of `--init`.
    """
    plain_config = on_one_process(config).but(loader="torch")

    def run_on(device: str) -> DryRunResult:
        return _DryRun(plain_config, index, view_overrides, init, torch.device(device)).run()

    try:
        with _assuming_masks_keep_all(True):
            return run_on("meta")
    except Exception as error:
        is_wrong_setting = isinstance(error, UserError) and error.__cause__ is None
        if is_wrong_setting:
            raise
        if not _is_meta_limitation(error) and not _has_shapes_from_masks(partial(run_on, "meta")):
            raise
    return run_on("cpu")


def _is_meta_limitation(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, says that an operator does not work on the meta device."""
    while error is not None:
        if isinstance(error, RuntimeError | TypeError) and re.search(_META_WORDINGS, str(error), re.IGNORECASE):
            return True
        error = error.__cause__
    return False


def _has_shapes_from_masks(run_on_meta: Callable[[], DryRunResult]) -> bool:
    """Whether the method takes `x[mask]` before it fails. The failure may then come from that shape being a guess."""
    try:
        with _assuming_masks_keep_all(False):
            run_on_meta()
    except Exception as error:
        return _is_meta_limitation(error)
    return False


@contextmanager
def _assuming_masks_keep_all(assumed: bool) -> Iterator[None]:
    """On the meta device, `x[mask]` has a shape only if PyTorch may assume that the whole mask is true."""
    with experimental.patch(meta_nonzero_assume_all_nonzero=assumed):  # type: ignore[attr-defined]
        yield


class _DryRun:
    """One attempt at a dry run, on one device."""

    def __init__(
        self,
        config: RunConfig,
        index: Index,
        view_overrides: Sequence[Override],
        init: bool,
        device: torch.device,
    ) -> None:
        with device:
            method = build_method(config, describe_data(config, index), init)
        self._method = method
        self._holds_vectors = index.holds_vectors
        self._world = World(device=device)
        self._order = method.order(0)
        self._clock = config.clock(len(self._order))
        self._fast = config.fast
        # Memory must hold the full effort, and what checkpointing would save is calculated from a pass without it.
        self._config = config.but(fast=None, activation_checkpointing=False)

        method.views = resolve_views(method.views, config.image_size, *view_overrides)
        self._views = list(method.views)
        self._loader = build_loader(config, index, method, torch.device("cpu"))
        self._batch = self._load(self._views)

        self._blocks = trainable_blocks(method)
        if config.activation_checkpointing and not self._blocks:
            raise UserError("This model has no repeated blocks, so activation_checkpointing would do nothing.")
        self._few_examples = self._config.but(batch_size=_EXAMPLES)
        self._model = prepare_model(method, self._few_examples.but(fast=self._fast), self._world)

    def run(self) -> DryRunResult:
        """Makes the passes, and describes the method."""
        method = self._method
        passes = ForwardPasses(self._model, self._few_examples, self._world)
        recorder = ActivationRecorder(method, self._blocks, _EXAMPLES, fused_attention=not method.double_backward)
        try:
            shortcuts = self._try_fast(self._fast) if self._fast else []
            with torch.enable_grad(), recorder.recording():
                outputs = passes.embed(self._batch, 0, self._clock)
            if method.separable:
                passes.score(outputs, self._clock)
            else:
                self._score_whole_batch(outputs)
            frozen_work = self._try_frozen_work(passes)
        except _SHAPE_ERRORS as error:
            config = self._config
            sizes = ", ".join(f"{view.count} × {view.size} px" for view in self._views)
            raise UserError(
                f"{config.method.name} cannot run on {config.backbone.name} with views of {sizes}: {error}\n"
                "Check --backbone, --image-size and the views' sizes and counts."
            ) from error
        return self._describe(shortcuts, recorder.result, outputs, frozen_work)

    def _try_frozen_work(self, passes: ForwardPasses) -> FrozenWork | None:
        method = self._method
        if type(method).frozen is Method.frozen:
            return None
        with torch.no_grad(), passes.evaluating():
            outputs = [x[0] for x in method.frozen(self._batch).values()]
        floats = sum(x.numel() for x in outputs if x.is_floating_point())
        other_bytes = sum(x.nbytes for x in [*outputs, self._batch.intact[0]] if not x.is_floating_point())
        return FrozenWork(floats, other_bytes, method.fixed_views)

    def _load(self, views: Sequence[View]) -> Batch:
        seeds = derive(self._config.seed, torch.arange(_EXAMPLES))
        batch = load_first_examples(replace(self._loader, views=views), self._order, seeds)
        return batch.to(self._world.device)

    def _score_whole_batch(self, outputs: Outputs) -> None:
        """A loss that compares examples may need the run's real batch size."""
        config = self._config
        with torch.no_grad(), seeded(config.seed):
            whole_batch = {name: _repeat_with_noise(x, config.batch_size) for name, x in outputs.items()}
            model = prepare_model(self._method, config, self._world)  # BatchNorm's groups depend on the batch size.
            ForwardPasses(model, config, self._world).score(whole_batch, self._clock)

    def _try_fast(self, fast: Fast) -> list[str]:
        """Tries what `--fast` will do, so that none of it fails hours into a run. Names the parts that have effect."""
        shortcuts = []
        if self._try_smaller_views(fast):
            shortcuts.append("sizes")
        if self._try_fewer_tokens(fast):
            shortcuts.append("tokens")
        return shortcuts

    def _try_smaller_views(self, fast: Fast) -> bool:
        if not self._method.any_size or self._holds_vectors:
            return False
        any_smaller = False
        for share in set(fast.sizes):
            views = shrunk(self._views, share, fast, self._method)
            if views == self._views:
                continue
            any_smaller = True
            try:
                self._embed_with(fast, self._load(views))
            except _SHAPE_ERRORS as error:
                raise UserError(
                    f"--fast gives views of {views[0].size} px, which this method or backbone cannot take: {error}\n"
                    "Add --set fast.sizes=1, or in your own method set `any_size = False`."
                ) from error
        return any_smaller

    def _try_fewer_tokens(self, fast: Fast) -> bool:
        self._embed_with(Fast(tokens=(min(fast.tokens),)), self._batch)
        return bool(self._model.noise.token_drops)

    def _embed_with(self, fast: Fast, batch: Batch) -> None:
        passes = ForwardPasses(self._model, self._few_examples.but(fast=fast), self._world)
        passes.embed(batch, 0, self._clock)

    def _describe(
        self, shortcuts: list[str], activations: Activations, outputs: Outputs, frozen_work: FrozenWork | None
    ) -> DryRunResult:
        method = self._method
        all_views_are_tiles = all(view.grid for view in self._views)
        return DryRunResult(
            views=self._views,
            shortcuts=shortcuts,
            epoch_size=len(self._order),
            items=self._order[0].numel(),
            separable=method.separable,
            shapes={name: tuple(tensor.shape) for name, tensor in saved_tensors(method).items()},
            trainable=sum(p.numel() for p in method.parameters() if p.requires_grad),
            frozen=sum(p.numel() for p in method.parameters() if not p.requires_grad),
            encoder=sum(p.numel() for p in method.encoder().parameters()),
            buffers=sum(buffer.nbytes for buffer in method.buffers()),
            has_batch_norm=has_batch_norm(method),
            double_backward=method.double_backward,
            any_size=method.any_size and not self._holds_vectors and not all_views_are_tiles,
            has_blocks=bool(self._blocks),
            activations=activations,
            outputs=sum(x.nbytes for x in outputs.values()) // _EXAMPLES,
            frozen_work=frozen_work,
        )


def _repeat_with_noise(x: Tensor, examples: int) -> Tensor:
    """From [few, ...] to [examples, ...]. The copies differ a little, since a loss may invert their covariance."""
    repeated = x[torch.arange(examples) % len(x)]
    if not repeated.is_floating_point():
        return repeated
    return repeated * (1 + torch.rand_like(repeated) / 10)
