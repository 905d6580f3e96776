"""Measures how far the benchmark client's metrics are from the times at which a mock sent chunks.

    python -m benchmarks.client_accuracy

It exits with 1 if any metric is off by more than both 2% and 2 ms. Run it on a quiet machine.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.serve.run import run_benchmark
from tests.support.mock_server import mock_server
from tests.support.true_metrics import STREAM_STYLES, true_metrics

MOST_SHARE, MOST_MS = 0.02, 2.0
LOAD = {"input_len": 12, "output_len": 13, "max_concurrency": 2, "disable_tqdm": True}


def measure(style: str, requests: int, folder: Path) -> bool:
    """Print the errors for one style of stream, and return whether all are within the limits."""
    (backend, behaviour), origins = STREAM_STYLES[style], []
    with mock_server(ttft=0.08, itl=0.015, **behaviour) as mock:
        options = {"base_url": mock.url, "backend": backend, "num_prompts": requests}
        options["percentile_metrics"] = "ttft,tpot,itl,e2el"
        config = BenchConfig.from_options(LOAD | options)
        result = run_benchmark(config, path=folder / f"{style}.json", on_start=origins.append)
    truth = true_metrics(mock, result, origins[0])
    errors = {name: abs(result.flat[name] - value) for name, value in truth.items()}
    latencies = [name for name in truth if name.endswith("_ms")]
    missed = [
        name
        for name, value in truth.items()
        if errors[name] > max(MOST_SHARE * value, MOST_MS if name in latencies else 0)
    ]
    worst = max(latencies, key=errors.__getitem__)
    print(
        f"{style}: latencies within {errors[worst]:.2f} ms ({worst}), throughput within "
        f"{errors['output_throughput'] / truth['output_throughput']:.3%}"
        + (f"; beyond the limits: {', '.join(missed)}" if missed else "")
    )
    return not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=40, help="for each style of stream")
    requests = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as folder:
        passed = [measure(style, requests, Path(folder)) for style in STREAM_STYLES]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
