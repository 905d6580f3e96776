"""CUDA graph capture."""

import gc
from collections.abc import Callable

import torch


class Graphs:
    """Captures CUDA graphs into one memory pool, which is safe as they never run concurrently."""

    def __init__(self) -> None:
        # Kept, since PyTorch cannot capture into a pool again once all of its graphs are gone.
        self._first: torch.cuda.CUDAGraph | None = None

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        graph, pool = torch.cuda.CUDAGraph(), self._first.pool() if self._first else None
        collecting = gc.isenabled()
        gc.disable()  # destroying an old graph during a capture would invalidate the capture
        try:
            # NCCL's watchdog thread polls events, which would invalidate a capture in global mode.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                calls()
        finally:
            if collecting:
                gc.enable()
        self._first = self._first or graph
        return graph.replay
