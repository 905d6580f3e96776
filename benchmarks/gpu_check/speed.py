"""Times a Llama with dummy weights, and compares the times with the targets.

The model keeps its full context length, because split-KV attention is sized by it.
"""

import argparse
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from llmkit import LLM, SamplingParams
from llmkit.checkpoint import footprint, open_checkpoint
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import DTYPE_BYTES, ModelSpec
from llmkit.config.engine import ModelConfig

LEAST_BANDWIDTH_SHARE, LEAST_MATMUL_SHARE, MOST_DETERMINISM_COST = 0.75, 0.60, 0.15
MODES = ("deterministic", "no-deterministic", "transformers")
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
    },
    long_context=Batch(1, 32768, 128),
    neighbours=(0, 15, 31, 95),  # at 131,072 positions, split-KV is off in steps of over 24 rows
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

    deterministic = mode == "deterministic"
    with LLM(model, load_format="dummy", deterministic=deterministic, spare_workers=False) as llm:
        timer = Timer(llm, spec.vocab_size)
        for batch in plan.batches.values():
            timer.seconds(timer.prompts(min(batch.prompts, 8), batch.input_len), 4)  # a warm-up
            prompts = timer.prompts(batch.prompts, batch.input_len)
            record(str(batch), timer.seconds(prompts, batch.output_len))
        if not deterministic:  # attention is the same in both modes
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
    print(f"{'Tokens/s, in and out':28}" + "".join(f"{mode:>18}" for mode in MODES))
    for name, batch in plan.batches.items():
        tokens = batch.prompts * (batch.input_len + batch.output_len)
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
    spec: ModelSpec, plan: Plan, seconds: dict[str, dict[str, float]], ceilings: Any
) -> None:
    exact, relaxed = seconds["deterministic"], seconds["no-deterministic"]
    print()
    for name, work, ceiling, what, least in (
        ("decode", decode_bytes, "bytes_per_second", "read bandwidth", LEAST_BANDWIDTH_SHARE),
        ("prefill", prefill_flops, "flops_per_second", "matmul rate", LEAST_MATMUL_SHARE),
    ):
        verdict, batch = "not measured", plan.batches[name]
        if ceilings and (taken := exact.get(str(batch))):
            share = work(spec, batch) / taken / ceilings[ceiling]
            verdict = f"{'met' if share >= least else 'MISSED'}, {share:.1%}"
        print(f"Target: {name} at {least:.0%} of the measured {what}: {verdict}")
    costs = {
        name: 1 - relaxed[str(batch)] / exact[str(batch)]
        for name, batch in plan.batches.items()
        if str(batch) in exact and str(batch) in relaxed
    }
    verdict = "not measured"
    if costs:
        verdict = "met" if max(costs.values()) < MOST_DETERMINISM_COST else "MISSED"
        verdict += "".join(f", {cost:.1%} in {name}" for name, cost in costs.items())
    print(f"Target: determinism costs under {MOST_DETERMINISM_COST:.0%} of throughput: {verdict}")


def report(spec: ModelSpec, plan: Plan, folder: Path) -> None:
    def saved(name: str) -> dict[str, Any]:
        path = folder / f"{name}.json"
        return dict(json.loads(path.read_text())) if path.exists() else {}

    seconds = {mode: saved(mode) for mode in MODES}
    show_throughput(plan, seconds)
    show_long_context(plan, seconds["deterministic"])
    show_targets(spec, plan, seconds, saved("kernels").get("ceilings"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*MODES, "targets"])
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path, help="where the times are saved")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    plan, path = REHEARSAL if args.rehearse else REAL, args.folder / f"{args.task}.json"
    if args.task == "transformers":
        batches = [str(plan.batches[name]) for name in ("decode", "prefill")]
        baseline = ["-m", "benchmarks.transformers_baseline", args.model, *batches, path]
        os.execv(sys.executable, [sys.executable, *baseline])
    spec = open_checkpoint(ModelConfig(model=str(args.model), load_format="dummy")).spec
    if args.task == "targets":
        report(spec, plan, args.folder)
    else:
        time_engine(args.model, spec, plan, args.task, path)


if __name__ == "__main__":
    main()
