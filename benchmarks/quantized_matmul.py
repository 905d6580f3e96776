"""Times all of SmolLM2-135M's matmuls on the CPU kernels, in bfloat16 and each quantized type.

python -m benchmarks.quantized_matmul [THREADS]
"""

import sys
import time

import torch

from llmkit.kernels.codes import Coding, quantize
from llmkit.kernels.cpu import CpuKernels

LAYERS = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30
HEAD = (49152, 576)
CODINGS = [None, Coding("fp8", 128), Coding("fp4", 16)]
CODINGS += [
    Coding(*each, rounds_inputs=True) for each in (("int8", 64), ("int4", 128), ("int4", 32))
]
REPEATS = {1: 40, 4: 15, 16: 15, 96: 3}  # for each number of rows


def build(kernels, coding):
    weights = {shape: torch.randn(shape).bfloat16() for shape in {*LAYERS, HEAD}}
    if not coding:
        return [kernels.pack(weights[shape], None) for shape in (*LAYERS, HEAD)]
    codes = {shape: quantize(w, coding.type, coding.group) for shape, w in weights.items()}
    matrices = [kernels.new_quantized(*shape, coding, None) for shape in (*LAYERS, HEAD)]
    for matrix in matrices:
        kernels.write_codes(matrix, 0, codes[matrix.outputs, matrix.inputs])
    return matrices


def record(kernels, matrices, rows):
    x = {inputs: torch.randn(rows, inputs) for _, inputs in {*LAYERS, HEAD}}
    out = {outputs: torch.empty(rows, outputs) for outputs, _ in {*LAYERS, HEAD}}
    return kernels.record(
        lambda: [kernels.linear(x[m.inputs], m, out[m.outputs]) for m in matrices]
    )


def cpu_time(step):
    start = time.thread_time()
    step()
    return time.thread_time() - start


def main(threads="1"):
    torch.set_num_threads(1)
    kernels = CpuKernels(int(threads))
    models = [build(kernels, coding) for coding in CODINGS]
    print(
        "rows",
        *(f"{f'{c.type}/{c.group}' if c else 'bf16':>8}" for c in CODINGS),
        " (least ms of a thread)",
    )
    for rows, repeats in REPEATS.items():
        steps = [record(kernels, matrices, rows) for matrices in models]
        times = torch.tensor([[cpu_time(step) for step in steps] for _ in range(repeats)])
        print(f"{rows:4}", *(f"{1000 * least:8.1f}" for least in times.amin(dim=0)))


if __name__ == "__main__":
    main(*sys.argv[1:])
