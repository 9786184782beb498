"""A ConvNet rewritten for inference on a CPU: a convolution, its BatchNorm and its ReLU become one oneDNN call.

The network is traced, so it need not be timm's. The original is never changed.
In shapes, n is the batch, and `in` and `out` are a convolution's channels.
"""

import copy
import logging
from collections.abc import Callable
from itertools import chain, product
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_MOST_IMAGE_CHANNELS = 4  # A convolution with no more inputs than these is taken to be the stem.
_LARGEST_IMAGE_FOR_EXACT_STEM = 128
_MOST_WEIGHTS_TO_BALANCE = 2**18  # Larger layers come late, where balanced rounding takes long and gains nothing.
_MOST_POSITIONS_AS_MATRIX = 4  # In so small a map, a convolution's kernel would mostly multiply padding.
_RELUS = (F.relu, torch.relu)

_log = logging.getLogger(__name__)

_Kernel = Callable[[Tensor], Tensor]


def fuse_convnet(network: nn.Module, precision: str, image_size: int) -> nn.Module | None:
    """The fused network, which several threads may call at once. Call it under the autocast of `precision`.

    It is None for a network that has no BatchNorm to fold, or that cannot be traced. Tracing can miss what Python does
    beside the tensor operations, so compare the two networks' outputs before relying on this one.
    """
    layers = list(network.modules())
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
    must_run_as_it_is = any(layer.training or layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
    if must_run_as_it_is or not (has_batch_norm and _has_kernels(precision)):
        return None
    try:
        traced = fx.symbolic_trace(_with_plain_layers(network))
    except Exception as error:  # A forward that branches on its input may raise anything at a symbolic one.
        _log.debug("The network cannot be traced, and runs as it is: %s", error)
        return None

    graph = traced.graph
    for node in list(graph.nodes):
        layer = _layer_of(traced, node)
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            # Small images have few positions over which the stem's rounding could average out, and a cheap stem.
            stays_exact = layer.in_channels <= _MOST_IMAGE_CHANNELS and image_size <= _LARGEST_IMAGE_FOR_EXACT_STEM
            _fuse_from(traced, node, torch.float32 if stays_exact else _DTYPES[precision])
    for node in graph.nodes:
        if _is_stem_pool(traced, node):
            node.op, node.target = "call_function", _pool_non_negative
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced.eval()


def _has_kernels(precision: str) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    return precision == "fp32" or (precision == "bf16" and torch.cpu._is_avx512_bf16_supported())


def _with_plain_layers(network: nn.Module) -> nn.Module:
    """A copy that shares the weights, in which timm's BatchNorm with an activation is two layers."""
    shared: dict[int, Any] = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    root = nn.Sequential(copy.deepcopy(network, shared))
    layer: Any
    for parent in list(root.modules()):
        for name, layer in parent.named_children():
            if type(layer) is BatchNormAct2d:
                norm = nn.BatchNorm2d(layer.num_features, layer.eps)
                for tensor in ("weight", "bias", "running_mean", "running_var"):
                    setattr(norm, tensor, getattr(layer, tensor))
                setattr(parent, name, nn.Sequential(norm, layer.drop, layer.act).eval())
    return root


def _layer_of(traced: fx.GraphModule, node: fx.Node | None) -> Any:
    return traced.get_submodule(str(node.target)) if node and node.op == "call_module" else None


def _only_user(traced: fx.GraphModule, node: fx.Node) -> fx.Node | None:
    """The one operation that takes the node's value, past any `Identity`."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    return _only_user(traced, user) if type(_layer_of(traced, user)) is nn.Identity else user


def _fuse_from(traced: fx.GraphModule, start: fx.Node, dtype: torch.dtype) -> None:
    """Replaces the convolution at `start`, with the BatchNorm and then the ReLU that may follow it."""
    if len(start.args) != 1:
        return
    convolution = _layer_of(traced, start)
    weight, bias = convolution.weight, convolution.bias
    last = start

    user = _only_user(traced, last)
    norm = _layer_of(traced, user)
    if user and type(norm) is nn.BatchNorm2d and norm.running_mean is not None and norm.running_var is not None:
        weight, bias = fuse_conv_bn_weights(
            weight, bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        last = user
        user = _only_user(traced, last)
    relu = user is not None and (user.target in _RELUS or type(_layer_of(traced, user)) is nn.ReLU)
    if user and relu:
        last = user

    name = f"fused_{start.name}"
    traced.add_submodule(name, _FusedConvolution(convolution, weight, bias, relu, dtype))
    replaced = [*_chain(start, last), last]
    with traced.graph.inserting_before(start):
        last.replace_all_uses_with(traced.graph.call_module(name, start.args))
    for node in reversed(replaced):
        traced.graph.erase_node(node)


def _chain(node: fx.Node, end: fx.Node) -> list[fx.Node]:
    """The nodes from `node` up to `end`, without that. Each has one user."""
    return [] if node is end else [node, *_chain(next(iter(node.users)), end)]


def _is_stem_pool(traced: fx.GraphModule, node: fx.Node) -> bool:
    """Whether it is a ResNet's maximum over 3 × 3 with a stride of 2, of what a fused ReLU gives."""
    pool = _layer_of(traced, node)
    if type(pool) is not nn.MaxPool2d or len(node.args) != 1:
        return False
    source = _layer_of(traced, node.all_input_nodes[0])
    settings = (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode, pool.return_indices)
    return settings == (3, 2, 1, 1, False, False) and isinstance(source, _FusedConvolution) and source.relu


def _pool_non_negative(x: Tensor) -> Tensor:
    """That maximum, in a quarter of the time. Floats that are not negative have the order of their bits as integers."""
    if x.shape[2] % 2 or x.shape[3] % 2:
        return F.max_pool2d(x, 3, 2, 1)
    bits = x.view(torch.int32 if x.dtype == torch.float32 else torch.int16)
    for _ in range(2):  # over the rows, and then over the columns
        even, odd = bits[:, :, ::2], bits[:, :, 1::2]
        largest = torch.maximum(even, odd)
        torch.maximum(largest[:, :, 1:], odd[:, :, :-1], out=largest[:, :, 1:])
        bits = largest.transpose(2, 3)
    return bits.view(x.dtype)


def round_balanced(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds a weight [out, in, height, width] so that each two-dimensional filter keeps its sum.

    Neighbouring inputs are alike, so rounding errors that add up to nothing mostly cancel. Each tap's error is carried
    to the next smaller tap, which has finer steps. It removes nine tenths of a stem's squared error in bf16.
    """
    filters = weight.flatten(2)
    order = filters.abs().argsort(dim=2, descending=True, stable=True)
    taps = filters.gather(2, order)
    error = torch.zeros_like(taps[..., 0])
    for tap in taps.unbind(2):
        wanted = tap + error
        tap.copy_(wanted.to(dtype))
        error = wanted - tap
    return filters.scatter(2, order, taps).view(weight.shape).to(dtype)


class _FusedConvolution(nn.Module):
    """A convolution, and perhaps a ReLU. It packs its weight for the CPU ahead, and not in every call."""

    def __init__(self, like: nn.Conv2d, weight: Tensor, bias: Tensor | None, relu: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self._geometry: Any = (like.padding, like.stride, like.dilation, like.groups)
        weight = weight.detach().float()
        balances = dtype != torch.float32 and weight.numel() <= _MOST_WEIGHTS_TO_BALANCE
        self._weight = round_balanced(weight, dtype) if balances else weight.to(dtype)
        # A folded bias is large, and in bf16 it would be the largest error of all.
        self._bias = torch.zeros(len(weight)) if bias is None else bias.detach().float()
        self.relu = relu
        self._activation: Any = ("relu" if relu else "none", [], "")
        self._kernels: dict[tuple[int, ...], tuple[int, _Kernel]] = {}  # by the map's size

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self._weight.dtype, memory_format=torch.channels_last)
        # The best layout depends on the batch's size. A smaller batch, such as the last, uses a larger one's.
        size = x.shape[2:]
        packed_for, kernel = self._kernels.get(size, (0, None))
        if kernel is None or packed_for < len(x):
            *_, groups = self._geometry
            is_tiny = size.numel() <= min(_MOST_POSITIONS_AS_MATRIX, self._weight[0, 0].numel())
            kernel = self._as_matrix(x) if is_tiny and groups == 1 else self._as_convolution(x)
            self._kernels[size] = len(x), kernel
        return kernel(x)

    def _as_convolution(self, example: Tensor) -> _Kernel:
        weight = self._weight.contiguous(memory_format=torch.channels_last)
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *self._geometry, list(example.shape))
        arguments = (packed, self._bias, *self._geometry, *self._activation)
        return lambda x: torch.ops.mkldnn._convolution_pointwise(x, *arguments)

    def _as_matrix(self, example: Tensor) -> _Kernel:
        """One product of the whole map with a matrix [rows · columns · out, height · width · in]."""
        padding, stride, dilation, _ = self._geometry
        _, in_channels, height, width = example.shape
        _, out_channels, rows, columns = F.conv2d(example[:0], self._weight, None, stride, padding, dilation).shape
        matrix = self._weight.new_zeros(rows, columns, out_channels, height, width, in_channels)
        for row, column, i, j in product(*map(range, (rows, columns, *self._weight.shape[2:]))):
            top = row * stride[0] - padding[0] + i * dilation[0]
            left = column * stride[1] - padding[1] + j * dilation[1]
            if 0 <= top < height and 0 <= left < width:
                matrix[row, column, :, top, left] = self._weight[..., i, j]
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix.view(rows * columns * out_channels, -1), len(example))
        arguments = (packed, self._bias.repeat(rows * columns), *self._activation)

        def kernel(x: Tensor) -> Tensor:
            y = torch.ops.mkldnn._linear_pointwise(x.permute(0, 2, 3, 1).flatten(1), *arguments)
            return y.view(len(x), rows, columns, out_channels).permute(0, 3, 1, 2)

        return kernel
