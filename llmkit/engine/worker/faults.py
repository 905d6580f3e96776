"""Fault injection for `--inject-fault`: makes a real worker fail between its kernel calls."""

import ctypes
import random
import resource
import threading
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from llmkit.config.faults import Fault
from llmkit.kernels.interface import Batch, Kernels, KVCache, States
from llmkit.util.progress_board import COLLECTIVES, NO_LAYER, STEP, Phase


class InjectedFault(RuntimeError):
    """The error that an injected fault raises."""


class FaultyKernels:
    """Wraps `inner` and injects faults.

    A fault's conditions are tested each time a step runs, not when its calls are recorded.
    """

    def __init__(self, inner: Kernels, faults: Sequence[Fault], first_layer: int = 0) -> None:
        self._inner = inner
        self._faults = [replace(f, layer=first_layer) if f.layer is None else f for f in faults]
        self._layer = NO_LAYER
        self._batch: Batch | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def enter_layer(self, index: int) -> None:
        self._layer = index
        self._inner.enter_layer(index)

    def attention(self, qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> None:
        self._batch = batch
        self._inner.attention(qkv, batch, cache, out)
        self._inject("attention", out)

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
    ) -> None:
        self._batch = batch
        self._inner.delta_rule(qkv, rates, decays, batch, states, out)
        self._inject("attention", out)

    def all_reduce(self, x: Tensor) -> None:
        self._inject("collective", x)
        self._batch = None  # only the layer's first collective
        self._inner.all_reduce(x)

    def _inject(self, place: str, out: Tensor) -> None:
        batch = self._batch
        faults = [f for f in self._faults if f.at == place and f.layer == self._layer]
        if batch and faults:
            self._inner.call(lambda: self._fire_matching(faults, batch, out))

    def _fire_matching(self, faults: Sequence[Fault], batch: Batch, out: Tensor) -> None:
        board = self._inner.board
        step = board.cells[STEP]
        rows = int(batch.bounds[-1])  # without the padding
        slots = batch.slots[:rows]
        tokens = batch.history[slots, batch.positions[:rows]]
        self._inner.show_progress()  # reading the bounds has synchronized with the device
        for fault in faults:
            matches = [tokens == token for token in fault.token]
            if (
                step >= 0  # not in the warm-up
                and fault.step in (None, step)
                and len(tokens) >= fault.rows
                and all(match.any() for match in matches)
                and random.random() < fault.probability
            ):
                if fault.kind == "nan":
                    out[:rows][matches[0] if matches else slots == slots[0]] = torch.nan
                    continue
                if fault.at == "collective":
                    board.cells[COLLECTIVES] += 1
                    board.enter(Phase.COLLECTIVE)
                if fault.kind == "illegal-access":
                    self._read_out_of_bounds(out)
                else:
                    _fail(fault)

    def _read_out_of_bounds(self, x: Tensor) -> None:
        """Make a real kernel read out of bounds. A GPU reports that later, from another call."""
        _forbid_core_file()
        row = torch.tensor([2**31 - 1], dtype=torch.int32, device=x.device)
        self._inner.gather_rows(x, row, x[:1])


def _forbid_core_file() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _fail(fault: Fault) -> None:
    if fault.kind == "segfault":
        _forbid_core_file()
        ctypes.string_at(0)
    if fault.kind == "hang":
        threading.Event().wait()
    raise (MemoryError if fault.kind == "oom" else InjectedFault)("--inject-fault asked for this")
