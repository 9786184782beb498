"""BatchNorm over groups that may span workers: from native kernels that the CPU has too, and as a formula to compile.

An input is [rows, channels, ...], and x̂ = (x − mean) / √(var + eps). Each function returns its result together with
`statistics` [2, channels]: the means over the groups of their mean and of their unbiased variance.
Where groups are shared, the forward and the backward pass each hold a collective, so every worker must run them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from untaught.core.layers.norm_groups import Grouping


def synced_batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, grouping: Grouping, eps: float
) -> tuple[Tensor, Tensor]:
    """Normalises each group of `x` with native kernels."""
    values = grouping.values_per_group(x)
    *parts, statistics = _SyncedBatchNorm.apply(grouping, eps, values, weight, bias, *grouping.split(x))
    return grouping.join(parts), statistics


def batch_norm_by_formula(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, grouping: Grouping, eps: float
) -> tuple[Tensor, Tensor]:
    """The same from element-wise operators and sums alone, which a compiler fuses with the layers around them."""
    channels = x.shape[1]
    examples = len(grouping.own)
    values = grouping.values_per_group(x)
    spatial_ones = [1] * (x.ndim - 2)
    x32 = x.float()

    # The sums of x and x², from rows to examples to groups.
    squares = x32 * x32
    by_row = torch.stack([_sum_over_positions(x32), _sum_over_positions(squares)], 1)  # [rows, 2, channels]
    by_example = by_row.double().view(-1, examples, 2, channels).sum(0)  # [examples, 2, channels]
    is_member = torch.arange(grouping.count, device=x.device)[:, None] == grouping.own_on_device
    is_member = is_member[..., None, None]  # [groups, examples, 1, 1]
    by_group = (is_member * by_example).sum(1)  # [groups, 2, channels]
    mean, var = _mean_and_variance(grouping.sharers.sum(by_group), values, torch.float32)  # each [groups, channels]

    scale = (var + eps).rsqrt()
    if weight is not None:
        scale = scale * weight

    # Back from groups to rows. This is a sum and not an index, whose gradient would be added up in no fixed order.
    of_example = (is_member * torch.stack([mean, scale], 1)[:, None]).sum(0)  # [examples, 2, channels]
    of_row = of_example.repeat(len(x) // examples, 1, 1)
    row_mean, row_scale = of_row.view(*of_row.shape, *spatial_ones).unbind(1)

    y = (x32 - row_mean) * row_scale
    if bias is not None:
        y = y + bias.view(-1, *spatial_ones)
    return y.to(x.dtype), _mean_statistics(mean, var, values)


def native_statistics_are_rough(x: Tensor) -> bool:
    """The CPU's kernel adds a whole channel up in fp32, which is off by 1e-4 and varies with the thread count."""
    return x.is_cpu and x.dtype == torch.float32


class _SyncedBatchNorm(torch.autograd.Function):
    """Takes this worker's part of each of its groups, and returns those parts normalised, and then the statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        grouping: Grouping,
        eps: float,
        values: int,
        weight: Tensor | None,
        bias: Tensor | None,
        *parts: Tensor,
    ) -> tuple[Tensor, ...]:
        channels = parts[0].shape[1]
        dtype = torch.promote_types(parts[0].dtype, torch.float32)
        sums = parts[0].new_zeros(grouping.count, 2, channels, dtype=torch.float64)
        for part, group in zip(parts, grouping.own_groups, strict=True):
            sums[group] = _value_sums(part)
        mean, var = _mean_and_variance(grouping.sharers.sum_of_few(sums), values, dtype)  # each [groups, channels]
        statistics = _mean_statistics(mean, var, values)

        ctx.grouping = grouping
        ctx.eps = eps
        ctx.values = values
        ctx.save_for_backward(torch.ones_like(mean[0]) if weight is None else weight, mean, var, *parts)
        ctx.mark_non_differentiable(statistics)

        normalised = [
            F.batch_norm(part, mean[group], var[group], weight, bias, eps=eps)
            for part, group in zip(parts, grouping.own_groups, strict=True)
        ]
        return *normalised, statistics

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        """∂x = weight / σ · (grad − E[grad · x̂] · x̂ − E[grad]), where E is the mean over a group on all workers."""
        weight, mean, var, *parts = ctx.saved_tensors
        *grads, _ = output_grads  # The last is that of the statistics.
        grouping = ctx.grouping
        own_parts = list(zip(parts, grads, grouping.own_groups, strict=True))

        sums = mean.new_zeros(grouping.count, 2, mean.shape[1], dtype=torch.float64)
        for part, grad, group in own_parts:
            sums[group] = _gradient_sums(grad, part, mean[group], var[group], ctx.eps)
        scale = weight * (var + ctx.eps).rsqrt()  # [groups, channels]
        negated_means = (grouping.sharers.sum_of_few(sums) / -ctx.values).to(scale.dtype)
        slope, shift = (negated_means * scale[:, None]).unbind(1)

        part_grads = []
        for part, grad, group in own_parts:
            # What flows back through the statistics is slope · x̂ + shift, which BatchNorm's own kernel computes.
            through_statistics = F.batch_norm(part, mean[group], var[group], slope[group], shift[group], eps=ctx.eps)
            part_grads.append(_add_scaled(through_statistics, grad, scale[group]))

        # These are this worker's sums alone, since the engine adds up the workers' gradients.
        weight_grad, bias_grad = sums.sum(0).to(scale.dtype)
        weight_needs_grad, bias_needs_grad = ctx.needs_input_grad[3:5]
        return (
            None,
            None,
            None,
            weight_grad if weight_needs_grad else None,
            bias_grad if bias_needs_grad else None,
            *part_grads,
        )


def _mean_and_variance(sums: Tensor, values: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From the sums of x and x² [groups, 2, channels]. They are float64, since E[x²] − E[x]² cancels many digits."""
    mean, mean_square = (sums / values).unbind(1)
    return mean.to(dtype), (mean_square - mean**2).clamp(min=0).to(dtype)


def _mean_statistics(mean: Tensor, var: Tensor, values: int) -> Tensor:
    return torch.stack([mean.mean(0), var.mean(0) * values / max(values - 1, 1)])


def _add_scaled(x: Tensor, other: Tensor, scale: Tensor) -> Tensor:
    """`x += other * scale`, with one scale for each channel."""
    if x.is_cpu and x.dtype != scale.dtype:
        # With mixed types, a CPU's `addcmul` first converts whole tensors. BatchNorm's kernel scales without that.
        return x.add_(F.batch_norm(other, torch.zeros_like(scale), torch.ones_like(scale), scale, eps=1e-12))
    spatial_ones = [1] * (x.ndim - 2)
    return x.addcmul_(other, scale.view(-1, *spatial_ones))


def _value_sums(x: Tensor) -> Tensor:
    """[2, channels] in float64: the sums of x and of x²."""
    if native_statistics_are_rough(x):
        return torch.stack([_exact_sum(x), _exact_sum(x * x)])
    channels = x.shape[1]
    # The kernel answers in the type of the running statistics that it is given, and otherwise in bf16.
    unused_mean, unused_var = x.new_zeros(2, channels, dtype=torch.promote_types(x.dtype, torch.float32))
    mean, var = torch.batch_norm_update_stats(x, unused_mean, unused_var, 0.0)
    mean = mean.double()
    var = var.double()
    return torch.stack([mean, var + mean**2]) * (x.numel() // channels)


def _gradient_sums(grad: Tensor, x: Tensor, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    """[2, channels]: the sums of grad · x̂ and of grad."""
    inverse_std = (var + eps).rsqrt()
    if native_statistics_are_rough(x):
        grad_sum = _exact_sum(grad)
        product_sum = (_exact_sum(grad * x) - mean * grad_sum) * inverse_std
        return torch.stack([product_sum, grad_sum])
    # They are the gradients of the weight and the bias of a layer in evaluation mode.
    _, product_sum, grad_sum = torch.ops.aten.native_batch_norm_backward(
        grad,
        x,
        weight=torch.ones_like(mean),
        running_mean=mean,
        running_var=var,
        save_mean=mean,
        save_invstd=inverse_std,
        train=False,
        eps=eps,
        output_mask=[False, True, True],
    )
    return torch.stack([product_sum, grad_sum])


def _exact_sum(x: Tensor) -> Tensor:
    """[channels]. Rows are added in float64, so that any split of them among workers gives the same fp32 result."""
    return _sum_over_positions(x).sum(0, dtype=torch.float64)


def _sum_over_positions(x: Tensor) -> Tensor:
    """[rows, channels]."""
    if x.ndim == 2:
        return x
    return x.sum(tuple(range(2, x.ndim)))
