"""How long streams stall when one of a model's two Ray nodes is killed or cut off. Needs root."""

import argparse
import statistics
import threading
from collections.abc import Callable

from benchmarks.recovery import ONE_REPLICA, STREAMS, read_streams
from llmkit.checkpoint.download import fetch_folder
from llmkit.config.engine import ModelConfig
from tests.support.checkpoints import REAL_MODEL
from tests.support.cluster import SMALL, Cluster, Machine


def measure(model: str, layout: str, fault: Callable[[Cluster, Machine], None]) -> float:
    with Cluster() as cluster:
        cluster.grow(3)
        with cluster.head.serve(model, *cluster.flags, *SMALL, layout, 2) as server:
            expected, _ = read_streams(server, threading.Event(), ONE_REPLICA)
            victim = next(node for node in cluster.nodes[1:] if node.workers())
            midway = threading.Event()
            threading.Thread(target=lambda: (midway.wait(), fault(cluster, victim))).start()
            streams, stall = read_streams(server, midway, ONE_REPLICA)
            assert streams == expected, "The tokens changed."
            assert "cannot be reached" in server.log, "The streams ended before the fault."
            print(*(line for line in server.log.splitlines() if "estarted in" in line))
    return stall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL, help="a folder, or a cached hub model")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--stages", action="store_true", help="use -pp 2 in place of -tp 2")
    args = parser.parse_args()
    # The nodes cannot reach the hub.
    folder = str(fetch_folder(ModelConfig(model=args.model), weights=True))
    faults = {"killed": lambda _, node: node.kill(), "cut off": Cluster.cut}
    for name, fault in faults.items():
        stalls = [measure(folder, "-pp" if args.stages else "-tp", fault) for _ in range(args.runs)]
        print(
            f"A node is {name}: {STREAMS} streams stall for {statistics.median(stalls):.1f} s "
            f"({min(stalls):.1f} to {max(stalls):.1f} s in {args.runs} runs)"
        )


if __name__ == "__main__":
    main()
