"""Times a Llama with dummy weights, and compares the times with the targets."""

import argparse
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from llmkit import LLM, SamplingParams
from llmkit.checkpoint import footprint, open_checkpoint
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import DTYPE_BYTES, ModelSpec
from llmkit.config.engine import ModelConfig

MODELS = {"bfloat16": "llama", "no-deterministic": "llama", "fp8": "llama-fp8", "awq": "llama-awq"}
MODES = (*MODELS, "transformers")
LEAST_BANDWIDTH_SHARES = {"bfloat16": 0.75, "fp8": 0.70, "awq": 0.60}
LEAST_MATMUL_SHARE, MOST_DETERMINISM_COST, MOST_LAUNCH_SECONDS = 0.60, 0.10, 1e-3
_RUNS = 3  # of each batch; the median counts
_SHORT_PROMPT = 16


class Batch(NamedTuple):
    prompts: int
    input_len: int
    output_len: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


class Plan(NamedTuple):
    batches: dict[str, Batch]
    long_context: Batch
    neighbours: tuple[int, ...]  # how many short requests decode beside the long one


REAL = Plan(
    batches={
        "decode": Batch(1, 32, 256),
        "prefill": Batch(32, 1024, 1),
        "mixed": Batch(256, 256, 128),
        "offline": Batch(1024, 128, 128),
    },
    long_context=Batch(1, 32768, 128),
    neighbours=(0, 95),
)
REHEARSAL = Plan({"decode": Batch(1, 8, 16), "prefill": Batch(2, 64, 1)}, Batch(1, 600, 4), (0, 3))


class Timer:
    def __init__(self, llm: LLM, vocab_size: int) -> None:
        self._llm, self._tokens, self._random = llm, range(2, vocab_size), random.Random(0)

    def prompts(self, count: int, length: int) -> list[list[int]]:
        """Return new prompts on each call, so that none is in the prefix cache."""
        return [self._random.choices(self._tokens, k=length) for _ in range(count)]

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> float:
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, temperature=1.0)
        inputs, started = [{"prompt_token_ids": each} for each in prompts], time.perf_counter()
        self._llm.generate(inputs, params, use_tqdm=False)
        return time.perf_counter() - started


def time_engine(model: Path, spec: ModelSpec, plan: Plan, mode: str, path: Path) -> None:
    seconds: dict[str, float] = {}

    def record(name: str, value: float) -> None:
        seconds[name] = value
        path.write_text(json.dumps(seconds, indent=1))  # each time, since the job may be cut short
        print(f"{name}: {value:.3f} s", flush=True)

    deterministic = mode != "no-deterministic"
    with LLM(model, load_format="dummy", deterministic=deterministic, spare_workers=False) as llm:
        timer = Timer(llm, spec.vocab_size)
        for batch in plan.batches.values():
            timer.seconds(timer.prompts(min(batch.prompts, 8), batch.input_len), 4)  # a warm-up
            runs = [timer.prompts(batch.prompts, batch.input_len) for _ in range(_RUNS)]
            record(str(batch), statistics.median(timer.seconds(p, batch.output_len) for p in runs))
        if mode != "bfloat16":  # attention is the same in every mode
            return
        long, steps = timer.prompts(1, plan.long_context.input_len), plan.long_context.output_len
        record("long prefill", timer.seconds(long, 1))  # from now on it is in the prefix cache
        for count in plan.neighbours:
            for name, first in (("short", timer.prompts(1, _SHORT_PROMPT)), ("long", long)):
                prompts = [*first, *timer.prompts(count, _SHORT_PROMPT)]
                record(f"{name} beside {count}", timer.seconds(prompts, steps))


def decode_bytes(spec: ModelSpec, batch: Batch) -> float:
    """The bytes that decoding reads: per token, all weights but the embedding, and the KV cache."""
    shard = shard_of(spec, 0, 1)
    embedding = spec.vocab_size * spec.hidden_size * DTYPE_BYTES[spec.dtype]
    context = (batch.input_len + batch.output_len / 2) * footprint.token_bytes(spec, shard)
    return batch.output_len * (footprint.weight_bytes(spec, shard) - embedding + context)


def prefill_flops(spec: ModelSpec, batch: Batch) -> float:
    table = spec.vocab_size * spec.hidden_size
    layers = footprint.parameter_count(spec, shard_of(spec, 0, 1)) - 2 * table
    attention = 2 * batch.input_len * spec.num_layers * spec.num_heads * spec.head_dim
    return batch.prompts * (batch.input_len * (2 * layers + attention) + 2 * table)


def show_throughput(plan: Plan, seconds: dict[str, dict[str, float]]) -> None:
    print(f"{'Output or prefill tokens/s':28}" + "".join(f"{mode:>18}" for mode in MODES))
    for name, batch in plan.batches.items():
        tokens = batch.prompts * (batch.output_len if batch.output_len > 1 else batch.input_len)
        times = [seconds[mode].get(str(batch)) for mode in MODES]
        cells = [f"{tokens / taken:,.0f}" if taken else "" for taken in times]
        print(f"{f'{name} {batch}':28}" + "".join(f"{cell:>18}" for cell in cells))


def show_long_context(plan: Plan, seconds: dict[str, float]) -> None:
    heading = f"one of {plan.long_context.input_len:,}"
    print(f"\n{'A decode step, ms':28}{'all short':>18}{heading:>18}")
    for count in plan.neighbours:
        times = [seconds.get(f"{name} beside {count}") for name in ("short", "long")]
        cells = [f"{1000 * t / plan.long_context.output_len:.1f}" if t else "" for t in times]
        print(f"{f'batch of {count + 1}':28}" + "".join(f"{cell:>18}" for cell in cells))


def show_targets(
    models: Path, plan: Plan, seconds: dict[str, dict[str, float]], measured: dict[str, Any]
) -> None:
    def show(target: str, is_met: bool, figure: str) -> None:
        print(f"Target: {target}: {'met' if is_met else 'MISSED'}, {figure}")

    def show_share(
        mode: str, name: str, work: Callable[..., float], ceiling: str, least: float
    ) -> None:
        batch, unit = plan.batches[name], "read bandwidth" if name == "decode" else "matmul rate"
        target = f"{name} in {mode} at {least:.0%} of the measured {unit}"
        if (taken := seconds[mode].get(str(batch))) and measured.get(ceiling):
            share = work(spec_of(models / MODELS[mode]), batch) / taken / measured[ceiling]
            show(target, share >= least, f"{share:.1%}")
        else:
            print(f"Target: {target}: not measured")

    print()
    for mode, least in LEAST_BANDWIDTH_SHARES.items():
        show_share(mode, "decode", decode_bytes, "bytes_per_second", least)
    show_share("bfloat16", "prefill", prefill_flops, "flops_per_second", LEAST_MATMUL_SHARE)
    show_share("fp8", "prefill", prefill_flops, "fp8_flops_per_second", LEAST_MATMUL_SHARE)
    exact, relaxed = seconds["bfloat16"], seconds["no-deterministic"]
    costs = {
        name: 1 - relaxed[str(batch)] / exact[str(batch)]
        for name, batch in plan.batches.items()
        if str(batch) in exact and str(batch) in relaxed
    }
    if costs:
        target = f"determinism costs under {MOST_DETERMINISM_COST:.0%} of throughput"
        figures = ", ".join(f"{cost:.1%} in {name}" for name, cost in costs.items())
        show(target, max(costs.values()) < MOST_DETERMINISM_COST, figures)
    if launch := measured.get("launch_seconds"):
        target = f"a large step is launched in under {MOST_LAUNCH_SECONDS * 1000:g} ms"
        show(target, launch < MOST_LAUNCH_SECONDS, f"{launch * 1000:.2f} ms")


def report(models: Path, plan: Plan, folder: Path) -> None:
    def saved(name: str) -> dict[str, Any]:
        path = folder / f"{name}.json"
        return dict(json.loads(path.read_text())) if path.exists() else {}

    seconds = {mode: saved(mode) for mode in MODES}
    show_throughput(plan, seconds)
    show_long_context(plan, seconds["bfloat16"])
    show_targets(models, plan, seconds, saved("kernels").get("ceilings", {}) | saved("probes"))


def spec_of(model: Path) -> ModelSpec:
    return open_checkpoint(ModelConfig(model=str(model), load_format="dummy")).spec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*MODES, "targets"])
    parser.add_argument("models", type=Path)
    parser.add_argument("folder", type=Path, help="where the times are saved")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    plan, path = REHEARSAL if args.rehearse else REAL, args.folder / f"{args.task}.json"
    if args.task == "transformers":
        batches = [str(plan.batches[name]) for name in ("decode", "prefill")]
        baseline = ["-m", "benchmarks.transformers_baseline", args.models / "llama", *batches, path]
        os.execv(sys.executable, [sys.executable, *baseline])
    if args.task == "targets":
        report(args.models, plan, args.folder)
    else:
        model = args.models / MODELS[args.task]
        time_engine(model, spec_of(model), plan, args.task, path)


if __name__ == "__main__":
    main()
