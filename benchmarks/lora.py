"""Compares the throughput of requests for several adapters with that of the base model.

    python -m benchmarks.lora [--adapters 8] [--rank 16] [--requests 8 32 64]

Two engines take turns: one without --enable-lora, and one with it. The adapters are random, and
change every linear layer but the head. All requests of a run arrive together, and are spread evenly
over the adapters.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from llmkit.engine.request import TokenParams
from tests.support.adapters import build_adapter, open_adapter
from tests.support.checkpoints import REAL_MODEL
from tests.support.rig import Rig


def tokens_per_second(rig: Rig, adapters: list, count: int, options: argparse.Namespace) -> float:
    draw, params = random.Random(count), TokenParams(max_tokens=options.output_len)
    jobs = [
        (draw.choices(range(100, 400), k=options.input_len), params, adapters[i % len(adapters)])
        for i in range(count)
    ]
    began = time.perf_counter()
    contents = rig.run(jobs)
    return sum(map(len, contents)) / (time.perf_counter() - began)


def random_adapters(options: argparse.Namespace) -> list:
    adapters, model, rank = [], options.model, options.rank
    for seed in range(options.adapters):
        with tempfile.TemporaryDirectory() as folder:
            build_adapter(Path(folder), model, seed=seed, rank=rank, modules="_proj", lora_alpha=1)
            adapters.append(open_adapter(folder, model, max_lora_rank=rank))
    return adapters


def time_swap(rig: Rig, adapters: list) -> float:
    """The seconds that one token takes longer if the engine's only slot has another adapter."""

    def one_token(adapter: object) -> float:
        began = time.perf_counter()
        rig.run([([100], TokenParams(max_tokens=1), adapter)])
        return time.perf_counter() - began

    return statistics.median(one_token(each) - one_token(each) for each in adapters * 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--quantization")
    parser.add_argument("--requests", type=int, nargs="+", default=[8, 32, 64])
    sizes = {"adapters": 8, "rank": 16, "input-len": 128, "output-len": 128, "runs": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    adapters = random_adapters(options)
    shared = {"quantization": options.quantization, "spare_workers": False}
    shared |= {"num_gpu_blocks_override": None, "max_model_len": None}
    lora = shared | {"enable_lora": True, "max_lora_rank": options.rank}
    with (
        Rig(options.model, **shared) as base,
        Rig(options.model, **lora, max_loras=len(adapters)) as adapted,
    ):
        cases = [(base, [None]), (adapted, [None]), (adapted, adapters)]
        print(f"requests  base tokens/s  unused --enable-lora  {len(adapters)} adapters")
        for count in options.requests:
            _, *runs = (  # the first run records the steps
                [tokens_per_second(*case, count, options) for case in cases]
                for _ in range(options.runs + 1)
            )
            unused, used = (statistics.median(run[i] / run[0] for run in runs) for i in (1, 2))
            rate = statistics.median(run[0] for run in runs)
            print(f"{count:8}  {rate:13.0f}  {unused:20.1%}  {used:10.1%}", flush=True)
    with Rig(options.model, **lora) as one_slot:
        size, seconds = len(adapters[0].data) / 1e6, time_swap(one_slot, adapters)
    print(f"Changing a slot's adapter, of {size:.0f} MB, takes {1000 * seconds:.0f} ms.")


if __name__ == "__main__":
    main()
