"""Like `cross_compile`, for an encoder with the widths of BERT-base and a classification head.

python -m tests.gpu.cross_compile_encoder DTYPE CAPABILITY
"""

import json
import sys

import msgspec
import torch
import triton

from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import Checkpoint, DenseSpec, EncoderSpec, ModelSpec, PoolingSpec
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.worker import warmup
from llmkit.engine.worker.runner import ModelRunner
from llmkit.models import load_model
from llmkit.models.loader.weights import Weights
from tests.gpu import cross_compile, machine_code

HEAD = (
    DenseSpec(name="pooler.dense", outputs=768, bias=True, activation="tanh"),
    DenseSpec(name="classifier", outputs=1, bias=True),
)
BERT = ModelSpec(
    family="bert",
    dtype="float32",
    vocab_size=30522,
    hidden_size=768,
    intermediate_size=3072,
    num_layers=1,
    num_heads=12,
    num_kv_heads=12,
    head_dim=64,
    max_positions=512,
    norm_eps=1e-12,
    encoder=EncoderSpec(activation="gelu", token_types=2),
    pooling=PoolingSpec(task="classify", method="cls", size=1, activation="none", dense=HEAD),
)
LIMITS = msgspec.structs.replace(
    cross_compile.LIMITS, windows=(), whole_prompts=True, chunked_prefill=False, max_model_len=512
)


def main(dtype, capability):
    triton.runtime.driver.set_active(cross_compile.AbsentDevice(int(capability)))
    Weights._fill = lambda *_: None
    spec = msgspec.structs.replace(BERT, dtype=dtype)
    kernels = cross_compile.compiling_kernels(int(capability), getattr(torch, dtype))
    checkpoint = Checkpoint(folder="", spec=spec, weights={}, eos_token_ids=())
    model = load_model(checkpoint, kernels, shard_of(spec, 0, 1))
    runner = ModelRunner(model, kernels, LIMITS, eager=False)
    runner.prepare(lambda done, total: None)
    warmup.run_one_request(runner, LIMITS)
    kernels.begin_serving()
    for requests, length in ((1, 1), (3, 5), (200, 9), (4, 512)):
        scheduler = Scheduler(LIMITS, b"", compare_checksums=False)
        params = TokenParams(max_tokens=0, pooling="prompt")
        for index in range(requests):
            scheduler.add(Request(str(index), [index] * length, params))
        runner.run(scheduler.schedule())
    for variant in kernels.launch.first_calls:
        record = {"name": variant.name, "late_compiles": kernels.launch.late_compiles}
        print(json.dumps(record | machine_code.describe(variant)))


if __name__ == "__main__":
    main(*sys.argv[1:])
