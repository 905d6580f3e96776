"""Like `cross_compile`, for the LoRA kernels alone, at the widths of Llama-3.1-8B.

python -m tests.gpu.cross_compile_lora CAPABILITY DTYPE ADAPTER_DTYPE SLOTS MAX_RANK LAYERS...
"""

import itertools
import json
import sys

import torch
import triton

from llmkit.kernels.operands import Batch, LoraRows, LoraWeights
from tests.gpu import cross_compile, machine_code

LAYERS = {  # the inputs, and each module's outputs
    "qkv": (4096, (4096, 1024, 1024)),
    "gate_up": (4096, (14336, 14336)),
    "down": (14336, (4096,)),
    "embedding": (128256, (4096,)),
    "head": (4096, (128256,)),
    "gate": (4096, (1,)),  # of a shared expert, in other models
}


def ints(*shape):
    return torch.empty(shape, dtype=torch.int32)


def call_kernels(kernels, layer, rows, dtype, slots, max_rank):
    inputs, widths = LAYERS[layer]
    lora = LoraWeights(
        a=torch.empty((slots, len(widths), max_rank, inputs), dtype=dtype),
        b=torch.empty((slots, max_rank, sum(widths)), dtype=dtype),
        ranks=ints(slots, len(widths)),
        bounds=tuple(itertools.accumulate(widths, initial=0)),
    )
    grouped, own = LoraRows(ints(rows), ints(slots + 1)), kernels.activation_dtype
    shrunk = torch.empty((rows, len(widths) * max_rank))
    if layer == "embedding":
        batch = Batch(*[ints(rows)] * 4, ints(2, rows), ints(2))
        kernels.lora_embed(lora, 0, batch, grouped, shrunk)
    else:
        kernels.lora_shrink(torch.empty((rows, inputs), dtype=own), lora, grouped, shrunk)
    gives_logits = layer in ("head", "gate")
    out = torch.empty((rows, sum(widths)), dtype=torch.float32 if gives_logits else own)
    kernels.lora_expand(shrunk, lora, grouped, out)


def main(capability, dtype, adapter_dtype, slots, max_rank, *layers):
    triton.runtime.driver.set_active(cross_compile.AbsentDevice(int(capability)))
    kernels = cross_compile.compiling_kernels(int(capability), getattr(torch, dtype))
    sizes = (getattr(torch, adapter_dtype), int(slots), int(max_rank))
    for batches in (kernels.row_classes, (1, 3, 257, 2048, 8192)):  # the warm-up, and then steps
        for layer, rows in itertools.product(layers, batches):
            call_kernels(kernels, layer, min(rows, 256) if layer == "head" else rows, *sizes)
        kernels.begin_serving()
    for variant, call in kernels.launch.first_calls.items():
        record = {
            "name": variant.name,
            "constants": {name: value for name, value in call.options.items() if name.isupper()},
            "late_compiles": kernels.launch.late_compiles,
        }
        print(json.dumps(record | machine_code.describe(variant)))


if __name__ == "__main__":
    main(*sys.argv[1:])
