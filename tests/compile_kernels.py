"""Compiles every Triton kernel for sm_90, which needs no GPU, and prints the size of each binary."""

import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from untaught.core.optim import triton_kernels


def argument_type(name, annotation):
    if annotation is triton.language.tensor:
        return "*i64" if name == "blocks" else "*fp32"
    return "constexpr" if name.isupper() else "fp32"


sizes = {}
for name, kernel in vars(triton_kernels).items():
    if name.endswith("_kernel"):
        signature = {arg: argument_type(arg, kernel.fn.__annotations__[arg]) for arg in kernel.arg_names}
        source = ASTSource(
            kernel,
            signature,
            {arg: triton_kernels.BLOCK if arg == "BLOCK" else True for arg in signature if arg.isupper()},
        )
        sizes[name] = len(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"])
print(json.dumps(sizes))
