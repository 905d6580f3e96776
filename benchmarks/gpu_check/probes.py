"""Two measurements for the speed targets: the time to launch a step, and the FP8 matmul rate."""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

from llmkit.checkpoint import open_checkpoint
from llmkit.checkpoint.sharding import shard_of
from llmkit.config.engine import DeviceConfig, ModelConfig
from llmkit.engine.limits import Limits
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.worker.device import open_kernels
from llmkit.engine.worker.runner import ModelRunner
from llmkit.engine.worker.timing.clocks import CudaClock
from llmkit.models import load_model
from llmkit.util.progress_board import ProgressBoard

LAUNCHED_ROWS = 2048
_PROMPTS, _STEPS, _SIDE = 4, 11, 8192


def launch_seconds(model: Path, rows: int) -> float:
    """The median time in which a worker stages and queues a step of a few new prompts."""
    checkpoint = open_checkpoint(ModelConfig(model=str(model), load_format="dummy"))
    spec = checkpoint.spec
    kernels = open_kernels(DeviceConfig(), getattr(torch, spec.dtype), 0, 1, ProgressBoard())
    limits = Limits(
        num_blocks=rows,
        block_size=16,
        max_model_len=rows,
        max_seqs=256,
        max_tokens=rows,
        max_span=rows,
    )
    loaded = load_model(checkpoint, kernels, shard_of(spec, 0, 1))
    runner, times = ModelRunner(loaded, kernels, limits, eager=False), []
    scheduler = Scheduler(limits, b"", compare_checksums=False)
    for number in range(_STEPS):
        for index in range(number * _PROMPTS, (number + 1) * _PROMPTS):
            params = TokenParams(max_tokens=1, temperature=1.0, seed=index)
            scheduler.add(Request(str(index), [index] * (rows // _PROMPTS), params))
        step = scheduler.schedule()
        assert step
        started = time.perf_counter()
        launched = runner.launch(step)
        times.append(time.perf_counter() - started)
        scheduler.commit(launched.result())  # type: ignore[arg-type]
    return statistics.median(times)


def fp8_flops_per_second() -> float | None:
    """cuBLAS's best rate on random matrices, or None without FP8 tensor cores."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
        return None
    from torch.nn.functional import ScalingType, scaled_mm  # from PyTorch 2.10 on

    device = torch.device("cuda")
    a, b = torch.randn((2, _SIDE, _SIDE), device=device).to(torch.float8_e4m3fn)
    one, clock = torch.ones((), device=device), CudaClock(device, torch.bfloat16)
    whole = ScalingType.TensorWise
    seconds = clock.best(lambda: scaled_mm(a, b.T, one, whole, one, whole))
    return 2 * _SIDE**3 / seconds


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path, help="where the results are saved")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    found = {
        "fp8_flops_per_second": fp8_flops_per_second(),
        "launch_seconds": launch_seconds(args.model, 64 if args.rehearse else LAUNCHED_ROWS),
    }
    (args.folder / "probes.json").write_text(json.dumps(found, indent=1))
    print(found)


if __name__ == "__main__":
    main()
