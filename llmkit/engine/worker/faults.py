"""Fault injection for `--inject-fault`: makes a real worker fail between its kernel calls."""

import ctypes
import logging
import random
import resource
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from llmkit.config.faults import Fault
from llmkit.engine.worker.kept_weights import KeptWeights
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Batch, KVCache, States
from llmkit.models.caches import CacheTensors
from llmkit.models.decoder import Decoder
from llmkit.models.interface import Model
from llmkit.util.progress_board import COLLECTIVES, NO_LAYER, STEP, Phase

log = logging.getLogger(__name__)

_WILD_WRITES = 2  # to each kind of place
_FLIPPED_BYTE, _FLIPPED_BIT = 10, 0x40  # of a matrix; a high bit of a mantissa in every layout


class InjectedFault(RuntimeError):
    """The error that an injected fault raises."""


class FaultyKernels:
    """Wraps `inner` and injects faults.

    A fault's conditions are tested each time a step runs, not when its calls are recorded.
    """

    def __init__(
        self,
        inner: Kernels,
        faults: Sequence[Fault],
        model: Model,
        weights: KeptWeights,
        get_cache: Callable[[], CacheTensors],
    ) -> None:
        self._inner, self._model, self._weights, self._get_cache = inner, model, weights, get_cache
        self._faults: dict[int, list[Fault]] = {}  # by layer
        for fault in faults:
            default = NO_LAYER if fault.at == "encoder" else model.shard.layers.kept.start
            layer = default if fault.layer is None else fault.layer
            self._faults.setdefault(layer, []).append(fault)
        self._earlier_blocks: set[int] = set()
        self._layer = NO_LAYER
        self._batch: Batch | None = None
        self._block_size = 0  # until the first attention layer has run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def enter_layer(self, index: int) -> None:
        self._layer = index
        self._inner.enter_layer(index)

    def attention(self, qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> None:
        self._batch, self._block_size = batch, cache.block_size
        self._inner.attention(qkv, batch, cache, out)
        self._inject("attention", out)

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
    ) -> None:
        self._batch = batch
        self._inner.delta_rule(qkv, rates, decays, batch, states, out)
        self._inject("attention", out)

    def encoder_attention(self, qkv: Tensor, batch: Batch, heads: int, out: Tensor) -> None:
        self._batch = batch
        self._inner.encoder_attention(qkv, batch, heads, out)
        self._inject("attention", out)

    def all_reduce(self, x: Tensor) -> None:
        self._inject("collective", x)
        self._batch = None  # only the layer's first collective
        self._inner.all_reduce(x)

    def _inject(self, place: str, out: Tensor) -> None:
        batch = self._batch
        in_layer = self._faults.get(self._layer, [])
        faults = [f for f in in_layer if (f.at == "collective") == (place == "collective")]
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
            in_use = self._note_blocks(batch, rows) if fault.kind == "wild-write" else []
            matches = [tokens == token for token in fault.token]
            if (
                step >= 0  # not in the warm-up
                and fault.step in (None, step)
                and len(tokens) >= fault.rows
                and all(match.any() for match in matches)
                and random.random() < fault.probability
            ):
                chosen = matches[0] if matches else slots == slots[0]
                if fault.kind == "nan":
                    out[:rows][chosen] = torch.nan
                    continue
                if fault.kind == "bit-flip":
                    self._flip_bit(fault, out[int(chosen.int().argmax())])
                    continue
                if fault.kind == "wild-write":
                    self._damage_cache(in_use)
                if fault.at == "collective":
                    board.cells[COLLECTIVES] += 1
                    board.enter(Phase.COLLECTIVE)
                if fault.kind == "illegal-access":
                    self._read_out_of_bounds(out)
                else:
                    _fail(fault)

    def _note_blocks(self, batch: Batch, rows: int) -> list[int]:
        """Return the blocks of this step, and remember them, since they may stay cached."""
        if not (rows and self._block_size) or self._inner.board.cells[STEP] < 0:
            return []
        last = batch.tables[:rows] + batch.positions[:rows] // self._block_size
        blocks: list[int] = batch.blocks[: int(last.max()) + 1].tolist()
        self._earlier_blocks.update(blocks)
        return blocks

    def _damage_cache(self, in_use: list[int]) -> None:
        """Change a few bytes in this step's blocks, in other used blocks, and in some states."""
        cache, blocks = self._get_cache(), list[int]()
        for choices in (set(in_use), self._earlier_blocks - set(in_use)):
            blocks += random.sample(sorted(choices), min(_WILD_WRITES, len(choices)))
        log.warning("--inject-fault damages the blocks %s.", sorted(blocks))
        damaged = [(random.choice(cache.blocks).words, block) for block in blocks]
        for words in (each.words for each in cache.states):
            written = words[0].any(dim=1).nonzero().flatten().tolist()
            damaged += [(words, state) for state in random.choices(written, k=_WILD_WRITES)]
        for words, entry in damaged:
            part, word = random.randrange(len(words)), random.randrange(words.shape[2])
            words[part, entry, word : word + 1].bitwise_xor_(random.randrange(1, 2**15))

    def _flip_bit(self, fault: Fault, row: Tensor) -> None:
        if fault.at == "weights":
            model = cast(Decoder, self._model)
            matrix = model.catalog.matrices[-1] if model.spec.pooling else model.head
            octets = matrix.data.view(-1).view(torch.uint8)
            with self._weights.unprotected():
                octets[_FLIPPED_BYTE : _FLIPPED_BYTE + 1].bitwise_xor_(_FLIPPED_BIT)
        else:  # the sign of the largest value, which rounding cannot hide
            largest = int(row.abs().argmax())
            row[largest : largest + 1].neg_()

    def _read_out_of_bounds(self, x: Tensor) -> None:
        """Make a real kernel read out of bounds. A GPU reports that later, from another call."""
        _forbid_core_file()
        row = torch.tensor([2**31 - 1], dtype=torch.int32, device=x.device)
        self._inner.gather_rows(x, row, x[:1])


def _forbid_core_file() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _fail(fault: Fault) -> None:
    if fault.kind in ("segfault", "wild-write"):
        _forbid_core_file()
        ctypes.string_at(0)
    if fault.kind == "hang":
        threading.Event().wait()
    raise (MemoryError if fault.kind == "oom" else InjectedFault)("--inject-fault asked for this")
