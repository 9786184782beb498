"""The three stages of ZeRO, through DeepSpeed. This is the only module that imports it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from typing_extensions import override

from untaught.core.base.world import World
from untaught.core.hardware.machine import release_freed_memory
from untaught.core.layers.replace import repeated_blocks
from untaught.core.optim.segments import Piece
from untaught.core.sharding.bf16_communication import (
    RoundedGather,
    count_elements,
    is_matrix,
    sends_bf16,
    weight_matrices,
)
from untaught.core.sharding.single_process import Replicated

_SMALLEST_BUCKET = 2**12  # elements
_LARGEST_BUCKET = 2**25


def bucket_size(parameters: int) -> int:
    """How many elements are sent together: a power of two between a sixteenth and an eighth of the model.

    DeepSpeed's default is 2 GB, whatever the model.
    """
    next_power_of_two = 2 ** parameters.bit_length()
    return min(max(next_power_of_two // 16, _SMALLEST_BUCKET), _LARGEST_BUCKET)


def _import_deepspeed(world: World) -> Any:
    os.environ["DS_ACCELERATOR"] = world.device.type
    import deepspeed

    # Otherwise the first start on a CPU compiles a C++ extension, and fails without a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Its own handlers write to standard output, which belongs to the command's result.
    deepspeed.utils.logger.handlers.clear()
    deepspeed.utils.logger.propagate = True
    return deepspeed


class ZeroStage1(Replicated):
    """Each worker keeps the optimizer's state for one shard of the flat weights, and updates that shard alone."""

    stage = 1
    splits_optimizer = True
    _rounded_gather: RoundedGather | None = None

    @cached_property
    def _deepspeed(self) -> Any:
        return _import_deepspeed(self.world)

    @property
    def _sends_bf16(self) -> bool:
        return sends_bf16(self.precision, self.world.size)

    def _bind(self) -> None:
        self._choose_bucket_size()
        self.model.to(self.world.device)
        self._start_deepspeed()
        (flat,) = self._runner.optimizer.single_partition_of_fp32_groups
        self._bind_optimizer(flat, self._own_pieces())
        rounded_gather = RoundedGather(self.model, self.optimizer.table.parameters, self.world)
        if self._sends_bf16 and rounded_gather.saves_bytes:
            self._rounded_gather = rounded_gather
            rounded_gather.round()  # A resumed run then goes on as if it had never stopped.

    def _choose_bucket_size(self) -> None:
        """Call it first, since stage 3 empties the parameters that it counts."""
        self._bucket_size = bucket_size(count_elements(self.optimizer.table.parameters))

    def _start_deepspeed(self) -> None:
        self._runner, *_ = self._deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=self._config())

    def _config(self) -> dict[str, Any]:
        return {
            "train_micro_batch_size_per_gpu": 1,  # This only feeds DeepSpeed's own counters.
            "managed_gradient_accumulation": False,
            "gradient_clipping": 0.0,  # The default is 1, and our optimizer does its own clipping.
            "communication_data_type": "bf16" if self._sends_bf16 else "fp32",  # of gradients
            "timers": {"throughput": {"enabled": False}},  # This timer would wait for the GPU in every pass.
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {"stage": self.stage, **self._zero_options()},
        }

    def _zero_options(self) -> dict[str, Any]:
        return {
            # Our optimizer computes the norm itself, but offloading and stage 3 insist on DeepSpeed's too.
            "compute_grad_norm": self.offload or self.stage == 3,
            "reduce_bucket_size": self._bucket_size,
            "allgather_bucket_size": self._bucket_size,
            "offload_optimizer": {"device": "cpu" if self.offload else "none"},
        }

    def _own_pieces(self) -> list[Piece]:
        """Which part of each parameter lies in this worker's shard, from DeepSpeed's private map."""
        pieces = []
        for segment, parameter in enumerate(self.optimizer.table.parameters):
            mapping = parameter._hp_mapping  # type: ignore[attr-defined]
            if mapping is not None:
                in_shard = mapping.hp_fragment_address
                in_parameter = mapping.lp_fragment_address
                pieces.append(Piece(segment, at=in_shard.start, offset=in_parameter.start, length=in_shard.numel))
        return pieces

    @override
    def begin(self) -> None:
        pass  # DeepSpeed clears the gradients after its step.

    @override
    def backward(self, loss: Tensor, last: bool) -> None:
        self._runner.backward(loss, scale_wrt_gas=False)

    @override
    def step(self) -> None:
        rounded_gather = self._rounded_gather
        if rounded_gather is None:
            self._runner.step()
            return

        def gather(groups_flat: list[Tensor], **_: Any) -> None:
            rounded_gather.gather(groups_flat[0].data, self._deepspeed.comm.all_gather_into_tensor)

        # DeepSpeed's own gather has no setting for its number format.
        with patch.object(self._deepspeed.runtime.zero.stage_1_and_2, "all_gather_dp_groups", gather):
            self._runner.step()

    @override
    @contextmanager
    def editing(self, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
        if self._rounded_gather:
            self._runner.optimizer.update_lp_params()  # This gathers the master weights, in fp32.
        yield
        self._copy_to_optimizer(parameters)
        if self._rounded_gather:
            self._rounded_gather.round()

    def _copy_to_optimizer(self, parameters: Sequence[nn.Parameter]) -> None:
        """An edit would otherwise be lost, since the next step overwrites the weights from the optimizer's copy."""
        edited = set(parameters)
        for piece in self.optimizer.pieces:
            parameter = self.optimizer.table.parameters[piece.segment]
            if parameter in edited:
                values = parameter.data.view(-1)[piece.offset : piece.offset + piece.length]
                piece.of(self.optimizer.flat.data).copy_(values)


class ZeroStage2(ZeroStage1):
    """Each worker also keeps only its shard of the gradients."""

    stage = 2

    def _zero_options(self) -> dict[str, Any]:
        # Stage 1 refuses to overlap communication with the backward pass.
        overlaps = self.world.size > 1 and not self.offload
        return super()._zero_options() | {"overlap_comm": overlaps}

    @override
    def backward(self, loss: Tensor, last: bool) -> None:
        # DeepSpeed fails on a backward pass that reaches no parameter, as the loss under gradient caching may not.
        smallest_parameter = min(self.optimizer.table.parameters, key=Tensor.numel)
        super().backward(loss + 0 * smallest_parameter.sum(), last)


class ZeroStage3(ZeroStage1):
    """Each worker keeps a slice of every parameter, teachers included, and gathers a layer only to run it."""

    stage = 3

    @property
    def _has_double_backward(self) -> bool:
        return getattr(self.model, "double_backward", False)

    def _zero_options(self) -> dict[str, Any]:
        return super()._zero_options() | {
            "sub_group_size": 2**62,  # There is then one flat buffer, so that one all-reduce gives every norm.
            "stage3_param_persistence_threshold": 0,  # Otherwise a teacher's small tensors go stale in silence.
            "stage3_prefetch_bucket_size": self._bucket_size,
            "stage3_max_live_parameters": 2 * self._bucket_size,
            "stage3_max_reuse_distance": 0,
        }

    def _bind(self) -> None:
        self._choose_bucket_size()
        self._slice_model()
        self._plan_gathers()
        self._start_deepspeed()
        (flat,) = self._runner.optimizer.fp32_partitioned_groups_flat
        self._bind_optimizer(flat, self._own_pieces())

    def _slice_model(self) -> None:
        if self._has_double_backward:
            # Its inner backward pass would release weights that the outer one needs, so they stay for the whole pass.
            self._deepspeed.utils.set_z3_leaf_module(self.model, True)
        if self._sends_bf16:
            for matrix in weight_matrices(self.model):
                # DeepSpeed casts the slice before a gather, and casts the whole tensor back after it.
                matrix.comm_dtype = torch.bfloat16  # type: ignore[attr-defined]
        # This moves one parameter at a time from the host and slices it, so that no GPU holds the whole model.
        self._deepspeed.zero.Init(self.model, config_dict_or_path=self._config(), dtype=torch.float32)
        self.model.to(self.world.device)
        release_freed_memory()

    def _plan_gathers(self) -> None:
        """One gather for each block's matrices, and one for all the model's vectors, which stay for a whole pass.

        DeepSpeed's own ways do not serve. Its persistent parameters are gathered before the teacher moves, and its
        leaf modules reduce their gradients too early where their input needs none.
        """
        gather_with = self._deepspeed.zero.register_external_parameter
        for parameter in self.model.parameters():
            if not is_matrix(self.shape(parameter)):
                gather_with(self.model, parameter)
        for block in repeated_blocks(self.model):
            for parameter in block.parameters():
                gather_with(block, parameter)

    def _own_pieces(self) -> list[Piece]:
        """This worker's flat buffer holds its slice of each parameter, padded to the same length on every worker."""
        segments = {parameter: segment for segment, parameter in enumerate(self.optimizer.table.parameters)}
        (parameters,) = self._runner.optimizer.fp16_groups  # in the buffer's order, and in fp32 despite the name
        pieces = []
        position = 0
        for parameter in parameters:
            offset, length = self._own_slice(parameter)
            if length:
                pieces.append(Piece(segments[parameter], at=position, offset=offset, length=length))
            position += parameter.partition_numel()
        return pieces

    def _own_slice(self, parameter: Any) -> tuple[int, int]:
        """This worker's offset in the parameter, and the length of its slice without padding."""
        padded_length = parameter.partition_numel()
        offset = self.world.rank * padded_length
        elements_left = max(parameter.ds_numel - offset, 0)
        return offset, min(padded_length, elements_left)

    def _order_gathers_after_writes(self) -> None:
        """DeepSpeed gathers on a stream of its own, which does not wait for the stream that writes the slices.

        The optimizer, the teacher, an edit and a restore all write between passes, so one wait here covers them.
        """
        device = self.world.device
        written = [torch.cuda.current_stream(device).record_event()] if device.type == "cuda" else []
        coordinator = self._runner.optimizer.parameter_offload.get_param_coordinator()
        coordinator.wait_for_external_allgather_dependencies(written)

    @override
    def call(self, work: Callable[[], Any]) -> Any:
        self._order_gathers_after_writes()
        if not (self._has_double_backward and torch.is_grad_enabled()):
            return super().call(work)
        # DeepSpeed releases the weights when an input's gradient is ready, and this input's is the last to be.
        anchor = torch.zeros((), device=self.world.device, requires_grad=True)
        return self._runner(lambda anchor: work() + anchor, anchor)

    @override
    def local(self, tensor: Any) -> Tensor:
        return tensor.ds_tensor

    @override
    def shape(self, tensor: Any) -> tuple[int, ...]:
        return tuple(getattr(tensor, "ds_shape", tensor.shape))

    @override
    def own_share(self, tensor: Any) -> tuple[int, Tensor] | None:
        if not hasattr(tensor, "ds_tensor"):  # Buffers are not sliced.
            return super().own_share(tensor)
        offset, length = self._own_slice(tensor)
        if length == 0:
            return None
        return offset, tensor.ds_tensor[:length]

    @override
    @contextmanager
    def editing(self, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
        self._runner.empty_partition_cache()  # Some parameters may have been fetched ahead, and be on their way.
        with self._deepspeed.zero.GatheredParameters(parameters, modifier_rank=0):
            yield
            self._copy_to_optimizer(parameters)


STAGES = {sharding.stage: sharding for sharding in (ZeroStage1, ZeroStage2, ZeroStage3)}
