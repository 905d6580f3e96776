"""Records a pass's kernel calls for each batch size, and replays them. On CUDA they are graphs."""

import functools
from collections.abc import Callable, Iterator

from llmkit.engine.padding import pad, padded_sizes
from llmkit.kernels.interface import Kernels

_MAX_RECORDINGS = 160  # enough for every decode batch size of a default server, and some prefills


class Recordings:
    """Runs `calls(rows)` from a recording where possible, to avoid dispatching each kernel."""

    def __init__(
        self, kernels: Kernels, calls: Callable[[int], None], most_rows: int, eager: bool
    ) -> None:
        self._kernels, self._calls, self._most_rows = kernels, calls, most_rows
        self.sizes = () if eager else padded_sizes(kernels.padded_rows, most_rows)
        self._on_demand = not eager and not self.sizes
        self._recording = functools.lru_cache(_MAX_RECORDINGS)(
            lambda rows: kernels.record(lambda: calls(rows))
        )

    def padded(self, rows: int) -> int:
        return pad(rows, self.sizes)

    def run(self, rows: int) -> None:
        if self._on_demand or rows in self.sizes:
            self._recording(rows)()
        else:
            self._calls(rows)

    def preparations(self) -> Iterator[Callable[[], object]]:
        """Yield the compilations and recordings to run before serving, largest first.

        The caller must have staged a batch in which every row is padding.
        """
        if self._kernels.compiles_variants:
            for rows in sorted({min(r, self._most_rows) for r in self._kernels.row_classes})[::-1]:
                yield functools.partial(self._calls, rows)
        for rows in reversed(self.sizes):
            yield functools.partial(self._recording, rows)
