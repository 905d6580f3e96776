"""Times all of SmolLM2-135M's matmuls on the CPU kernels, in bfloat16 and each quantized type.

python -m benchmarks.quantized_matmul [THREADS]
"""

import sys
import time

import torch

from llmkit.kernels.codes import Coding
from llmkit.kernels.cpu import CpuKernels
from llmkit.models.loader.gguf_blocks import coding_of

LAYERS = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30
HEAD = (49152, 576)
CODINGS = [None, Coding("fp8", 128), Coding("fp4", 16), Coding("int8", 64), Coding("int4", 128)]
CODINGS += map(coding_of, ("Q8_0", "Q6_K", "Q5_0", "Q4_K", "Q4_0", "IQ4_XS"))
REPEATS = {1: 20, 4: 10, 16: 7, 96: 3}  # for each number of rows


def build(kernels, coding):
    if not coding:
        weights = {shape: torch.randn(shape).bfloat16() for shape in {*LAYERS, HEAD}}
        return [kernels.pack(weights[shape], None) for shape in (*LAYERS, HEAD)]
    coding = coding._replace(rounds_inputs=True)
    matrices = [kernels.new_quantized(*shape, coding, None) for shape in (*LAYERS, HEAD)]
    for matrix in matrices:  # the values do not affect the time
        for tensor in (matrix.data, *matrix.groups.tables):
            if tensor is not None:
                tensor.fill_(57)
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
        *(f"{c.type if c else 'bf16':>8}" for c in CODINGS),
        " (least ms of a thread)",
    )
    for rows, repeats in REPEATS.items():
        steps = [record(kernels, matrices, rows) for matrices in models]
        times = torch.tensor([[cpu_time(step) for step in steps] for _ in range(repeats)])
        print(f"{rows:4}", *(f"{1000 * least:8.1f}" for least in times.amin(dim=0)))


if __name__ == "__main__":
    main(*sys.argv[1:])
