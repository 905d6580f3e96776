"""Times each kernel call within a real step."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from llmkit.engine.worker.timing.clocks import Clock, Reading
from llmkit.engine.worker.timing.work import Work, work_of
from llmkit.kernels.interface import Kernels
from llmkit.util.progress_board import KERNEL_NAMES, NO_LAYER


class TimedKernels:
    """Wraps `inner`. It lists the calls of a first step, and times them when the step repeats."""

    def __init__(self, inner: Kernels, clock: Clock) -> None:
        self._inner, self._clock = inner, clock
        self._layer = NO_LAYER
        self.calls: list[tuple[str, int, Work]] = []  # the kernel, its layer and its work
        self.readings: list[Reading] | None = None

    def __getattr__(self, name: str) -> Any:
        if name in KERNEL_NAMES:
            return functools.partial(self._call, name)
        return getattr(self._inner, name)

    def enter_layer(self, index: int) -> None:
        self._layer = index

    def all_reduce(self, x: Tensor) -> None:
        """Do nothing, since the benchmark runs only one rank."""

    def all_gather(self, x: Tensor, widths: Sequence[int], out: Tensor) -> None:
        out.copy_(x.repeat(1, -(-out.shape[1] // x.shape[1]))[:, : out.shape[1]])

    def _call(self, kernel: str, *arguments: Any) -> None:
        call = functools.partial(getattr(self._inner, kernel), *arguments)
        if self.readings is None:
            self.calls.append((kernel, self._layer, work_of(kernel, arguments)))
            call()
        else:  # a server replays recorded calls, so their dispatch is not timed
            recorded = self._inner.name == "cpu"
            self.readings.append(self._clock.time(self._inner.record(call) if recorded else call))
