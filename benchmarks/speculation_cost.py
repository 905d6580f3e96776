"""The cost of speculative decoding on random prompts, where few draft tokens are accepted.

Single runs differ by more than the effect. So a server with speculation and one without get the
same prompts, in alternating order, and the result is the mean of the pairs' ratios.
"""

import argparse
import json
import math
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from llmkit.bench.report.statistics import estimate
from llmkit.checkpoint.download import fetch_config
from llmkit.config.engine import ModelConfig
from tests.support.checkpoints import REAL_MODEL
from tests.support.servers import Server, serve


class Workload(NamedTuple):
    requests: int
    prompt_len: int
    output_len: int


WORKLOADS = {
    "solo": Workload(1, 32, 128),
    "batch": Workload(16, 32, 64),
    "prefill": Workload(1, 1024, 1),
    "mixed": Workload(8, 512, 64),
}


class Run(NamedTuple):
    texts: list[str]
    seconds: float
    cpu_seconds: float


def cpu_seconds(server: Server) -> float:
    processes = [psutil.Process(server.process.pid), *server.processes()]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def run(server: Server, body: dict[str, object]) -> Run:
    used, began = cpu_seconds(server), time.perf_counter()
    reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
    seconds = time.perf_counter() - began
    return Run([choice["text"] for choice in reply["choices"]], seconds, cpu_seconds(server) - used)


def describe(ratios: list[float]) -> str:
    """The geometric mean, and its 95% interval."""
    mean, margin = estimate([math.log(ratio) for ratio in ratios])
    low, high = (math.exp(mean + side * (margin or 0)) for side in (-1, 1))
    return f"{math.exp(mean):.3f} ({low:.3f} to {high:.3f})"


def compare(plain: Server, speculating: Server, name: str, options: argparse.Namespace) -> None:
    load, draw, before = WORKLOADS[name], random.Random(name), speculating.metrics()
    speeds, costs, deadline = [], [], time.monotonic() + options.seconds
    while len(speeds) < 2 or time.monotonic() < deadline:
        prompts = [
            draw.choices(range(300, 40_000), k=load.prompt_len) for _ in range(load.requests)
        ]
        body = {"prompt": prompts, "max_tokens": load.output_len, "ignore_eos": True, "seed": 0}
        body["temperature"], order = options.temperature, (-1) ** len(speeds)
        without, with_it = [run(server, body) for server in (plain, speculating)[::order]][::order]
        if without.texts != with_it.texts:
            raise SystemExit("Speculation has changed an output.")
        speeds.append(without.seconds / with_it.seconds)
        costs.append(with_it.cpu_seconds / without.cpu_seconds)
    after = speculating.metrics()
    series = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted"))
    drafted, accepted = (after[each] - before[each] for each in series)
    rows = len(speeds) * load.requests * (load.prompt_len + load.output_len - 1)
    print(
        f"{name}: {len(speeds)} pairs, speed {describe(speeds)}, CPU time {describe(costs)}, "
        f"{drafted:.0f} draft tokens, {accepted:.0f} accepted, "
        f"{(drafted - accepted) / rows:.1%} more rows",
        flush=True,
    )


def write_head_config(model: str, folder: Path) -> None:
    """Describe an EAGLE3 head with the layer of a Llama, and a quarter of its vocabulary."""
    config = json.loads((fetch_config(ModelConfig(model=model)) / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "draft_vocab_size": config["vocab_size"] // 4}
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--speculative-config", default='{"method": "ngram"}')
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--seconds", type=float, default=120, help="for each workload")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--useless-head", action="store_true", help="EAGLE3, all weights random")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shared, flags = [], ["--speculative-config", options.speculative_config]
        if options.useless_head:
            write_head_config(options.model, Path(folder))
            shared, flags = ["--load-format", "dummy"], ["--spec-model", folder]
        with serve(options.model, *shared) as plain, serve(options.model, *shared, *flags) as other:
            for name in options.workloads:
                compare(plain, other, name, options)


if __name__ == "__main__":
    main()
