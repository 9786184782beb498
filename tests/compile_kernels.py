"""Compiles every Triton kernel for sm_90, which needs no GPU, and prints the size of each binary."""

import json
from itertools import product

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from untaught.core import triton_kernels
from untaught.core.optim import triton_kernels as optimizer_kernels
from untaught.data_pipeline import triton_views


def argument_types(name, annotation):
    if annotation is triton.language.tensor:
        return {"blocks": ["*i64"], "crops": ["*u8", "*fp32"]}.get(name, ["*fp32"])
    return ["constexpr" if name.isupper() else "i32" if annotation is triton.language.int32 else "fp32"]


def variants(kernel, block):
    """Triton makes a constant of any integer that is 1, as a stride or a width may be."""
    names, annotations = kernel.arg_names, kernel.fn.__annotations__
    for types in product(*(argument_types(name, annotations[name]) for name in names)):
        signature = dict(zip(names, types, strict=True))
        for flag, ones in product((False, True), repeat=2):
            constants = {name: block if name == "BLOCK" else flag for name in names if name.isupper()}
            constants |= {name: 1 for name in ("channel_stride", "width", "radius") if ones and name in names}
            yield ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)


sizes = {
    name: min(
        len(triton.compile(x, target=GPUTarget("cuda", 90, 32)).asm["cubin"]) for x in variants(kernel, module.BLOCK)
    )
    for module in (optimizer_kernels, triton_kernels, triton_views)
    for name, kernel in vars(module).items()
    if name.endswith("_kernel")
}
print(json.dumps(sizes))
