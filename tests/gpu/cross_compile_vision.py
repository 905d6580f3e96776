"""Like `cross_compile`, for a language model with a vision encoder of the published widths.

python -m tests.gpu.cross_compile_vision SHAPE CAPABILITY
"""

import json
import sys

import torch
import triton
from msgspec.structs import replace

from llmkit.checkpoint.shapes import SHAPES, with_one_layer_of_each_kind
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import Checkpoint
from llmkit.checkpoint.vision_spec import VisionSpec
from llmkit.config.engine import CacheConfig
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.sizing import image_limits
from llmkit.engine.worker import warmup
from llmkit.engine.worker.assembly import build_runner
from llmkit.models import load_model
from llmkit.models.loader.weights import Weights
from tests.gpu import cross_compile, machine_code
from tests.support.inline import load_crops
from tests.support.vision import IMAGE, image_prompt, random_crop

SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "num_kv_heads": 16}
SIGLIP |= {"head_dim": 72, "num_layers": 2, "norm_eps": 1e-6, "image_token": IMAGE}
ENCODERS = {
    "gemma-3-27b": {"kind": "gemma3", "patch_size": 14, "merge": 4, "positions": 64}
    | {"most_tokens": 256, "bidirectional": "all"},
    "gemma-4-31b": {"kind": "gemma4", "patch_size": 16, "merge": 3, "positions": 10240}
    | {"most_tokens": 1120, "bidirectional": "windowed", "rope_theta": 100.0, "standardized": True},
    "qwen3.5-122b-a10b": {"kind": "qwen3_vl", "patch_size": 16, "merge": 2, "positions": 48}
    | {"most_tokens": 16384, "rope_theta": 1e4, "mrope_section": (11, 11, 10), "frames": 2},
}


def main(shape, capability):
    triton.runtime.driver.set_active(cross_compile.AbsentDevice(int(capability)))
    Weights._fill = lambda *_: None
    vision = VisionSpec(**SIGLIP | ENCODERS[shape])
    spec = replace(with_one_layer_of_each_kind(SHAPES[shape]), vision=vision)
    kernels = cross_compile.compiling_kernels(int(capability), getattr(torch, spec.dtype))
    checkpoint = Checkpoint(folder="", spec=spec, weights={}, eos_token_ids=())
    kernels.peers = cross_compile.AbsentPeers(2)
    model = load_model(checkpoint, kernels, shard_of(spec, 0, 2))
    limits = replace(cross_compile.LIMITS, images=image_limits(CacheConfig(), spec))
    runner = build_runner(model, None, kernels, limits, eager=False)
    runner.prepare(lambda done, total: None)
    warmup.run_one_request(runner, limits)
    warmup.run_encoder(runner, limits, vision, kernels.row_classes)
    kernels.begin_serving()
    grids = [(16, 16)] if vision.kind == "gemma3" else [(1, 1), (3, 5), (9, 7), (16, 16), (21, 33)]
    for rows, columns in grids:
        crop = random_crop(rows * vision.token_side, columns * vision.token_side, 0)
        prompt = image_prompt(vision, 5, crop, 9)
        scheduler = Scheduler(limits, b"", compare_checksums=False)
        scheduler.add(Request("", prompt, TokenParams(max_tokens=1), crops=prompt.crops))
        step = scheduler.schedule()
        load_crops(runner, scheduler.inflight_steps[0], set())
        runner.run(step)
    for variant, call in kernels.launch.first_calls.items():
        record = {"name": variant.name, "late_compiles": kernels.launch.late_compiles}
        record["shared_limit"] = cross_compile.SHARED_BYTES[int(capability)]
        record["constants"] = {key: value for key, value in call.options.items() if key.isupper()}
        print(json.dumps(record | machine_code.describe(variant)))


if __name__ == "__main__":
    main(*sys.argv[1:])
