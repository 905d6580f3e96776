"""Timers for each kind of device, and measurements of its peak bandwidth and FLOP rate."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from llmkit.engine.timings import Ceilings
from llmkit.kernels import cpu_peaks

Reading = Callable[[], float]  # waits for the device, and returns seconds

_TRIES = 20  # the fastest try counts, since other load can only slow a try down


class Clock(ABC):
    """Times calls on one kind of device."""

    @abstractmethod
    def time(self, call: Callable[[], object]) -> Reading: ...

    @abstractmethod
    def evict(self) -> None:
        """Evict the weights from the device's caches, as a model's other layers would."""

    @abstractmethod
    def ceilings(self) -> Ceilings: ...

    def best(self, call: Callable[[], object]) -> float:
        return min(reading() for reading in [self.time(call) for _ in range(_TRIES)])


class CudaClock(Clock):
    _BYTES = 2**31
    _SIDE = 8192
    # About 10 ms, in which the host queues a whole step, so that no timed call waits for the host.
    _EVICTIONS = 16

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._floats, self._dtype = torch.rand(self._BYTES // 4, device=device), dtype

    def time(self, call: Callable[[], object]) -> Reading:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()

        def read() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

        return read

    def evict(self) -> None:
        for _ in range(self._EVICTIONS):
            self._floats.sum()

    def ceilings(self) -> Ceilings:
        shape = (3, self._SIDE, self._SIDE)
        a, b, out = torch.randn(shape, dtype=self._dtype, device=self._floats.device)
        self.evict()
        return Ceilings(
            bytes_per_second=self._BYTES / self.best(self._floats.sum),
            flops_per_second=2 * self._SIDE**3 / self.best(lambda: torch.mm(a, b.T, out=out)),
        )


class CpuClock(Clock):
    _BYTES = 2**29
    _ROUNDS = 4 * 10**6

    def __init__(self, threads: int) -> None:
        each = self._BYTES // 4 // threads // cpu_peaks.READ_STEP * cpu_peaks.READ_STEP
        self._floats, self._sums = torch.ones(threads, each), torch.ones(threads, 2)
        self._read, self._multiply = cpu_peaks.compile_loops()
        self._pool = ThreadPoolExecutor(threads)

    def time(self, call: Callable[[], object]) -> Reading:
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        return lambda: seconds

    def evict(self) -> None:
        def read(part: torch.Tensor, out: torch.Tensor) -> None:
            self._read.ctypes(part.data_ptr(), len(part), out.data_ptr())

        list(self._pool.map(read, self._floats, self._sums))

    def ceilings(self) -> Ceilings:
        def multiply(out: torch.Tensor) -> None:
            self._multiply.ctypes(self._ROUNDS, out.data_ptr())

        flops = len(self._sums) * self._ROUNDS * cpu_peaks.FLOPS_PER_ROUND
        return Ceilings(
            bytes_per_second=self._floats.nbytes / self.best(self.evict),
            flops_per_second=flops / self.best(lambda: list(self._pool.map(multiply, self._sums))),
        )
