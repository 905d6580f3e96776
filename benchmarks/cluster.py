"""How long streams stall when one of a model's two Ray nodes is killed or cut off. Needs root."""

import argparse
import statistics
from collections.abc import Callable

from benchmarks.recovery import SHORT_CONTEXTS
from benchmarks.stalls import read_streams
from llmkit.checkpoint.download import fetch_model
from llmkit.config.engine import ModelConfig
from tests.support.checkpoints import REAL_MODEL
from tests.support.cluster import SMALL, Cluster, Machine


def measure(model: str, layout: str, fault: Callable[[Cluster, Machine], None]) -> float:
    with Cluster() as cluster:
        cluster.grow(3)
        with cluster.head.serve(model, *cluster.flags, *SMALL, layout, 2) as server:
            undisturbed = read_streams(server, SHORT_CONTEXTS)
            victim = next(node for node in cluster.nodes[1:] if node.workers())
            reading = read_streams(server, SHORT_CONTEXTS, lambda: fault(cluster, victim))
            reading.check_against(undisturbed)
            assert "cannot be reached" in server.log, "The streams ended before the fault."
            print(*(line for line in server.log.splitlines() if "estarted in" in line))
    return reading.longest_gap()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL, help="a folder, or a cached hub model")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--stages", action="store_true", help="use -pp 2 in place of -tp 2")
    args = parser.parse_args()
    # The nodes cannot reach the hub.
    folder = str(fetch_model(ModelConfig(model=args.model), weights=True))
    faults = {"killed": lambda _, node: node.kill(), "cut off": Cluster.cut}
    for name, fault in faults.items():
        stalls = [measure(folder, "-pp" if args.stages else "-tp", fault) for _ in range(args.runs)]
        print(
            f"A node is {name}: streams stall for {statistics.median(stalls):.1f} s "
            f"({min(stalls):.1f} to {max(stalls):.1f} s in {args.runs} runs)"
        )


if __name__ == "__main__":
    main()
