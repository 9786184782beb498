"""What each ZeRO stage holds and sends, in bytes for one worker."""

import math

from untaught.core.assembly.config import RunConfig
from untaught.core.engine.config import count_micro_steps
from untaught.core.optim.orthogonaliser import ROUND_ELEMENTS, exchanged_dtype
from untaught.core.planning.dry_run import DryRunResult
from untaught.core.sharding.bf16_communication import BF16_BYTES, FP32_BYTES, sends_bf16, worth_rounding
from untaught.core.sharding.zero import bucket_size

_NEWTON_SCHULZ_COPIES = 5  # of a matrix: itself, the old and the new iterate, and two products no larger than it


def state_memory(config: RunConfig, dry_run: DryRunResult) -> int:
    """Weights, gradients and optimizer state on the device, at their peak: during the optimizer's step."""
    return round(FP32_BYTES * _state_elements(config, dry_run)) + dry_run.buffers + _muon_memory(config, dry_run)


def _muon_memory(config: RunConfig, dry_run: DryRunResult) -> int:
    """What one round of orthogonalising takes. As an estimate, every trainable weight counts as part of a matrix."""
    if config.optimizer.name != "muon":
        return 0
    largest = max((math.prod(shape) for name, shape in dry_run.shapes.items() if name.endswith("weight")), default=0)
    owned = min(min(dry_run.trainable // config.workers, ROUND_ELEMENTS) + largest, dry_run.trainable)
    # At stage 0 a worker sends a copy of its results to each worker, and receives everyone's.
    exchanged = 0 if config.zero else (1 + 2 * config.workers) * owned
    return exchanged_dtype(config.precision).itemsize * max(_NEWTON_SCHULZ_COPIES * owned, exchanged)


def _state_elements(config: RunConfig, dry_run: DryRunResult) -> float:
    """The size of that state, counted in fp32 elements."""
    trainable = dry_run.trainable
    frozen = dry_run.frozen
    copies = 2 + len(config.optimizer.moments)  # a weight, its gradient and each of its moments
    if not config.zero:
        return trainable * copies + frozen

    shard = trainable / config.workers
    is_offloaded = config.offload_optimizer and config.device == "cuda"
    optimizer = 0 if is_offloaded else shard * copies
    if config.zero == 1:
        # The gradients are whole too, and the optimizer has counted only its own shard of them.
        with_whole_gradients = trainable + optimizer - shard
        return trainable + frozen + max(optimizer, with_whole_gradients)
    if config.zero == 2:
        # The buffer for a gather in bf16 comes once the shard of the gradients is gone.
        gather_buffer = trainable * BF16_BYTES / FP32_BYTES if _gathers_in_bf16(config, dry_run) else 0
        return trainable + frozen + optimizer + max(gather_buffer - shard, 0)
    # The model's own slices lie beside the optimizer's. Even with offloading, they and their gradients stay.
    trainable_slices = max(optimizer + shard, 2 * shard)
    return frozen / config.workers + trainable_slices + bucket_size(trainable)


def traffic(config: RunConfig, dry_run: DryRunResult) -> int:
    """What a worker sends in one step over a ring, if each pass runs the model once."""
    # A loss that compares examples gathers their embeddings, and all-reduces the gradients of those.
    embeddings = 0 if dry_run.separable else 3 * dry_run.outputs * config.batch_size
    total = _weight_traffic(config, dry_run) + _muon_traffic(config, dry_run) + embeddings
    return round(total * (config.workers - 1) / config.workers)


def _muon_traffic(config: RunConfig, dry_run: DryRunResult) -> float:
    """Stage 0 gathers the results. Under ZeRO a shard's updates go to their owners, and as much goes back."""
    if config.optimizer.name != "muon":
        return 0
    updates = exchanged_dtype(config.precision).itemsize * dry_run.trainable
    return 2 * updates / config.workers if config.zero else updates


def _weight_traffic(config: RunConfig, dry_run: DryRunResult) -> int:
    """A gather or a reduce-scatter sends each element once, and an all-reduce sends it twice."""
    trainable = dry_run.trainable
    if not config.zero:
        return 2 * FP32_BYTES * trainable  # one all-reduce of the gradients

    micro_steps = count_micro_steps(config, config.workers)
    element_bytes = BF16_BYTES if sends_bf16(config.precision, config.workers) else FP32_BYTES
    if config.zero == 3:
        # Weights are gathered for each forward and each backward pass, and gradients scattered after the latter.
        replays = not dry_run.separable and micro_steps > 1
        forward_passes = 2 * micro_steps if replays else micro_steps
        return element_bytes * ((forward_passes + 2 * micro_steps) * trainable + micro_steps * dry_run.frozen)

    # Stage 1 all-reduces the gradients once, and stage 2 after every backward pass. Both then gather the new weights.
    all_reduces = 1 if config.zero == 1 else micro_steps
    gradients = all_reduces * 2 * element_bytes * trainable
    if _gathers_in_bf16(config, dry_run):
        return gradients + BF16_BYTES * trainable + 2 * FP32_BYTES * dry_run.frozen
    return gradients + FP32_BYTES * trainable


def _gathers_in_bf16(config: RunConfig, dry_run: DryRunResult) -> bool:
    """Whether stages 1 and 2 use `RoundedGather`.

    As an estimate, this takes every frozen weight for a teacher's, whose student travels exactly, and ignores vectors.
    """
    return sends_bf16(config.precision, config.workers) and worth_rounding(dry_run.frozen, dry_run.trainable)
