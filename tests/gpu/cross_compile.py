"""Compiles, with no GPU, every kernel variant that a server would launch, and prints each as JSON.

    python -m tests.gpu.cross_compile SHAPE[:DTYPE][+SCHEME] CAPABILITY RANKS...

The real runner warms up at the model's real sizes, on memory that is never touched. Triton is told
that it has a device of that capability, and each launch compiles its kernel without running it.
"""

import json
import sys

import msgspec
import torch
import triton
from triton.backends.compiler import GPUTarget

from llmkit.checkpoint.shapes import SHAPES, with_one_layer_of_each_kind
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import Checkpoint, QuantSpec
from llmkit.engine.limits import Limits
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.worker import warmup
from llmkit.engine.worker.runner import ModelRunner
from llmkit.kernels.operands import Matrix
from llmkit.kernels.triton import TritonKernels
from llmkit.kernels.triton.launch import Hardware, KernelLauncher
from llmkit.models import load_model
from llmkit.models.loader.weights import Weights
from tests.gpu import machine_code

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
# To the kernels, the 4-bit formats differ only in the size of their groups.
SCHEMES = {
    "awq": QuantSpec(scheme="awq", group=128),
    "compressed-tensors": QuantSpec(scheme="compressed-tensors", group=32),
    "fp8": QuantSpec(scheme="fp8", group=128, block_rows=128),
    "nvfp4": QuantSpec(scheme="modelopt", group=16, codes="fp4"),
    "mxfp4": QuantSpec(scheme="mxfp4", group=32, codes="fp4"),
    "int8": QuantSpec(scheme="int8", group=64),
}
LIMITS = Limits(
    num_blocks=4096, block_size=16, max_model_len=8192, max_seqs=256, max_tokens=2048, max_span=2048
)


class AbsentDevice:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class CompileOnly(KernelLauncher):
    def __init__(self, hardware):
        super().__init__(hardware)
        self.first_calls = {}  # by variant

    def _launch(self, call):
        options = call.options | self._options
        variant = call.kernel.run(*call.arguments, grid=call.grid, warmup=True, **options)
        self.first_calls.setdefault(variant, call)
        return variant


class UninitializedKernels(TritonKernels):
    def new_matrix(self, outputs, inputs, dtype, bias):
        return Matrix(torch.empty((outputs, inputs), dtype=dtype), bias, outputs, inputs)


class AbsentPeers:
    def __init__(self, ranks):
        self._ranks = ranks

    def sum(self, x, add_in_order):
        add_in_order(x.new_empty(self._ranks, x.numel()), x.view(-1))

    def join_columns(self, x, widths, out):
        pass


def compiling_kernels(capability, dtype):
    hardware = Hardware("absent", capability, 132, SHARED_BYTES[capability])
    kernels = UninitializedKernels(torch.device("cpu"), dtype, hardware=hardware)
    kernels.launch = CompileOnly(hardware)
    return kernels


def compile_variants(spec, capability, ranks):
    kernels = compiling_kernels(capability, getattr(torch, spec.dtype))
    kernels.peers = AbsentPeers(ranks) if ranks > 1 else None
    checkpoint = Checkpoint(folder="", spec=spec, weights={}, eos_token_ids=())
    rank = ranks - 1 if spec.quantization else 0  # only a later rank can begin within a group
    model = load_model(checkpoint, kernels, shard_of(spec, rank, ranks))
    runner = ModelRunner(model, kernels, LIMITS, eager=False)
    runner.prepare(lambda done, total: None)
    warmup.run_one_request(runner, LIMITS)

    kernels.begin_serving()
    for requests, length in ((1, 1), (3, 1), (200, 1), (1, 77), (7, 100), (1, 2048)):
        scheduler = Scheduler(LIMITS, b"", compare_checksums=False)
        params = TokenParams(max_tokens=1, prompt_logprobs=length % 7)
        for index in range(requests):
            scheduler.add(Request(str(index), [index] * length, params))
        runner.run(scheduler.schedule())
    return kernels.launch


def main(model, capability, *layouts):
    triton.runtime.driver.set_active(AbsentDevice(int(capability)))
    Weights._fill = lambda *_: None
    model, _, scheme = model.partition("+")
    name, _, dtype = model.partition(":")
    spec = msgspec.structs.replace(
        with_one_layer_of_each_kind(SHAPES[name]), dtype=dtype or SHAPES[name].dtype
    )
    spec = msgspec.structs.replace(spec, quantization=SCHEMES[scheme] if scheme else None)
    spec = msgspec.structs.replace(spec, fp8_cache=scheme == "nvfp4")  # as NVIDIA publishes them
    for ranks in map(int, layouts):
        launcher = compile_variants(spec, int(capability), ranks)
        for variant, call in launcher.first_calls.items():
            record = {
                "triton": triton.__version__,
                "ranks": ranks,
                "name": variant.name,
                "constants": {
                    name: value for name, value in call.options.items() if name.isupper()
                },
                "shared_limit": SHARED_BYTES[int(capability)],
                "late_compiles": launcher.late_compiles,
            }
            print(json.dumps(record | machine_code.describe(variant)))


if __name__ == "__main__":
    main(*sys.argv[1:])
