"""Measures speculative decoding on the editing workload, one stream at a time, against none."""

import argparse
import json
import statistics
import time
from pathlib import Path

from tests.support.checkpoints import REAL_MODEL
from tests.support.servers import Server, serve
from tests.support.streams import read_stream

WORKLOAD = Path(__file__).parents[1] / "datasets" / "editing.jsonl"


def answer(server: Server, row: dict[str, object], temperature: float) -> tuple[object, int, float]:
    """The stream, its tokens, and the seconds that the whole request took."""
    server.http.post("/reset_prefix_cache").raise_for_status()
    body = {"messages": [{"role": "user", "content": row["prompt"]}], "seed": 0}
    body |= {"max_tokens": row["output_tokens"], "temperature": temperature}
    began = time.monotonic()
    stream = read_stream(server.url, body)
    return stream, len(stream[0]["ids"]), time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--speculative-config", default='{"method": "ngram"}')
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    rows = [json.loads(line) for line in WORKLOAD.read_text().splitlines()]
    flags = ["--speculative-config", options.speculative_config]
    with serve(options.model) as plain, serve(options.model, *flags) as speculating:
        rates: tuple[list[float], list[float]] = [], []
        for _ in range(options.runs):
            pairs = [
                [answer(s, row, options.temperature) for s in (plain, speculating)] for row in rows
            ]
            if any(first[0] != second[0] for first, second in pairs):
                raise SystemExit("Speculation has changed a stream.")
            for rate, answers in zip(rates, zip(*pairs, strict=True), strict=True):
                rate.append(sum(a[1] for a in answers) / sum(a[2] for a in answers))
        metrics = speculating.metrics()
    without, with_it = map(statistics.median, rates)
    drafted = metrics["vllm:spec_decode_num_draft_tokens_total"]
    accepted = metrics["vllm:spec_decode_num_accepted_tokens_total"] / max(drafted, 1)
    print(f"{without:.1f} tokens/s without, {with_it:.1f} with: {with_it / without:.2f}x")
    print(f"{drafted:.0f} draft tokens, {accepted:.0%} of them accepted")


if __name__ == "__main__":
    main()
