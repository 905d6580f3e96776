"""Compiles the hot kernels with no GPU, and prints the instructions in each inner loop as JSON.

python -m tests.gpu.inner_loops CAPABILITY
"""

import json
import sys

import torch
import triton

from llmkit.kernels.codes import Coding
from llmkit.kernels.operands import Batch, KVCache, States
from llmkit.kernels.triton.tiles import ROW_CLASSES
from tests.gpu import machine_code
from tests.gpu.cross_compile import AbsentDevice, compiling_kernels

CODINGS = (None, Coding("int4", 128), Coding("fp8", 128), Coding("int8", 64), Coding("fp4", 16))
WIDE, DEEP, ROWS = 28672, 4096, 64


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def call_hot_kernels(kernels):
    for coding in CODINGS:
        matrix = kernels.new_matrix(WIDE, DEEP, torch.bfloat16, None)
        matrix = kernels.new_quantized(WIDE, DEEP, coding, None) if coding else matrix
        for rows in (ROW_CLASSES[0], ROWS, ROW_CLASSES[-1]):
            kernels.linear(empty(rows, DEEP), matrix, empty(rows, WIDE))
    ints = empty(ROWS, dtype=torch.int32)
    batch, cache = (
        Batch(ints, ints, ints, ints, ints[None], ints),
        KVCache(*empty(2, 1, 16, 8, 128), 16, 8, 128),
    )
    kernels.attention(empty(ROWS, 6144), batch, cache, empty(ROWS, 4096))
    rates, memories = (
        empty(ROWS, 16, dtype=torch.float32),
        empty(1, 8, 128, 128, dtype=torch.float32),
    )
    states = States(ints, memories, empty(1, 16, 784, dtype=torch.float32))
    kernels.delta_rule(empty(ROWS, 1536), rates, rates, batch, states, empty(ROWS, 1024))


def main(capability):
    triton.runtime.driver.set_active(AbsentDevice(capability))
    call_hot_kernels(kernels := compiling_kernels(capability, torch.bfloat16))
    loops = {}
    for variant, call in kernels.launch.first_calls.items():
        name, options = variant.name, call.options
        if "ROWS" in options:
            name = "{} {ROWS}x{COLUMNS}x{DEPTH}".format(options["CODE"] or "bfloat16", **options)
        if count := machine_code.describe(variant)["loop_instructions"]:
            loops[name] = count
    print(json.dumps({f"Triton {triton.__version__}, sm_{capability}": loops}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
