"""Checks each kernel call against the reference kernels, and stops at the first wrong result."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from llmkit.checkpoint.spec import Activation
from llmkit.engine.messages import TraceFinding
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import (
    Batch,
    Experts,
    HeadNorms,
    KVCache,
    LatentInputs,
    LoraRows,
    LoraWeights,
    Matrix,
    MoERouter,
    Routes,
    SamplingMetadata,
    Scores,
    States,
    matrix_of,
)
from llmkit.kernels.reference import ReferenceKernels
from llmkit.kernels.reference.attention import places_of, write_cache
from llmkit.util.progress_board import KERNEL, KERNEL_NAMES, LAYER, NO_LAYER, STEP

# Relative to the largest value in the row. Two correct kernels differ in the order of their sums
# and in rounding.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class TraceStop(Exception):
    """Raised at the first kernel call whose result is wrong."""

    def __init__(self, finding: TraceFinding) -> None:
        super().__init__(f"{finding.kernel} {finding.what}")
        self.finding = finding


class TracingKernels:
    """Wraps `inner`, which must run eagerly, and compares each call with the reference kernels.

    It writes the running kernel to the progress board, so the host knows it even after a segfault.
    """

    def __init__(self, inner: Kernels) -> None:
        self._inner, self._reference = inner, ReferenceKernels(inner.device, inner.board)
        self._layer = NO_LAYER
        self._slots = self._positions = torch.empty(0)  # of the rows that the next call sees
        self._head_rows = torch.empty(0)  # the batch's rows that are in the head's tile
        self._batch: Batch | None = None
        self._crop: tuple[int, int] | None = None  # its slot and position, while one is encoded
        self._dequantizes = False  # the call that is being checked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def enter_layer(self, index: int) -> None:
        self._layer = index
        self._inner.enter_layer(index)

    def enter_crop(self, slot: int, position: int) -> None:
        self._crop = slot, position

    def embed(self, table: Matrix, first_token: int, batch: Batch, out: Tensor) -> None:
        self._crop = None
        self._batch, self._slots, self._positions = batch, batch.slots, batch.positions
        self._compare("embed", (table, first_token, batch, out), [out], table.name)

    def receive(self, batch: Batch, *rows: Tensor) -> None:
        self._batch, self._slots, self._positions = batch, batch.slots, batch.positions
        self._take_rows(batch, rows)

    def _take_rows(self, batch: Batch, rows: tuple[Tensor, ...]) -> None:
        self._inner.receive(batch, *rows)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._compare("linear", (x, matrix, out), [out], matrix.name)

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._compare("gated_linear", (x, matrix, out), [out], matrix.name)

    def lora_shrink(self, x: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> None:
        out.zero_()  # rows without an adapter are not written, and may hold anything
        self._compare("lora_shrink", (x, lora, rows, out), [out], lora.name)

    def lora_embed(
        self, lora: LoraWeights, first_token: int, batch: Batch, rows: LoraRows, out: Tensor
    ) -> None:
        out.zero_()
        self._compare("lora_embed", (lora, first_token, batch, rows, out), [out], lora.name)

    def lora_expand(self, shrunk: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> None:
        self._compare("lora_expand", (shrunk, lora, rows, out), [out], lora.name)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self._compare("rms_norm", (x, weight, eps, out), [out])

    def add_rms_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        self._compare("add_rms_norm", (residual, x, weight, eps, out), [residual, out])

    def silu_mul(self, gate_up: Tensor, out: Tensor) -> None:
        self._compare("silu_mul", (gate_up, out), [out])

    def gelu_mul(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        self._compare("gelu_mul", (gate, up, out), [out])

    def add(self, x: Tensor, y: Tensor | None, out: Tensor) -> None:
        self._compare("add", (x, y, out), [out])

    def clamped_swiglu(self, gate_up: Tensor, alpha: float, limit: float, out: Tensor) -> None:
        self._compare("clamped_swiglu", (gate_up, alpha, limit, out), [out])

    def scale(self, x: Tensor, factor: float, cap: float | None = None) -> None:
        self._compare("scale", (x, factor, cap), [x])

    def sigmoid_mul(self, gate: Tensor, x: Tensor) -> None:
        self._compare("sigmoid_mul", (gate, x), [x])

    def gated_norm(self, gate: Tensor, weight: Tensor, eps: float, x: Tensor) -> None:
        self._compare("gated_norm", (gate, weight, eps, x), [x])

    def route(self, logits: Tensor, router: MoERouter, out: Routes) -> None:
        wanted = Routes(*(part.clone() for part in vars(out).values()))
        self._reference.route(logits, router, wanted)
        self._run("route", lambda: self._inner.route(logits, router, out))
        self._check("route", out.weights, wanted.weights)
        self._check("route", out.experts, wanted.experts)

    def expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> None:
        out.zero_()  # the rows of other ranks' experts are not written, and may hold anything
        self._compare("expert_linear", (x, experts, routes, out), [out], experts.matrix.name)

    def gated_expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> None:
        out.zero_()
        self._compare("gated_expert_linear", (x, experts, routes, out), [out], experts.matrix.name)

    def mix_experts(
        self,
        outputs: Tensor,
        routes: Routes,
        shared: Tensor | None,
        gates: Tensor | None,
        out: Tensor,
    ) -> None:
        self._compare("mix_experts", (outputs, routes, shared, gates, out), [out])

    def convolve(self, x: Tensor, taps: Tensor, batch: Batch, states: States, out: Tensor) -> None:
        wanted = out.clone()
        self._reference.convolve(x, taps, *_copied(batch, states), wanted)
        self._run("convolve", lambda: self._inner.convolve(x, taps, batch, states, out))
        self._check("convolve", out, wanted)

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
    ) -> None:
        wanted, given = out.clone(), (qkv, rates, decays)
        self._reference.delta_rule(*given, *_copied(batch, states), wanted)
        self._run("delta_rule", lambda: self._inner.delta_rule(*given, batch, states, out))
        self._check("delta_rule", out, wanted)

    def add_rows(self, table: Tensor, rows: Tensor, x: Tensor) -> None:
        self._compare("add_rows", (table, rows, x), [x])

    def layer_norm(
        self, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> None:
        self._compare("layer_norm", (x, update, weight, bias, eps), [x])

    def activate(self, x: Tensor, function: Activation) -> None:
        self._compare("activate", (x, function), [x])

    def encoder_attention(self, qkv: Tensor, batch: Batch, heads: int, out: Tensor) -> None:
        self._compare("encoder_attention", (qkv, batch, heads, out), [out])

    def pool(self, x: Tensor, firsts: Tensor, lasts: Tensor, takes_max: bool, out: Tensor) -> None:
        self._begin_head(lasts)
        self._compare("pool", (x, firsts, lasts, takes_max, out), [out])

    def gather_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self._begin_head(torch.where(rows < 0, torch.arange(len(rows), device=rows.device), rows))
        self._compare("gather_rows", (x, rows, out), [out])

    def _begin_head(self, rows: Tensor) -> None:
        assert self._batch, "the head follows a pass"
        self._slots, self._positions = self._batch.slots[rows], self._batch.positions[rows]
        self._head_rows = rows

    def enter_head_rows(self, rows: Tensor) -> None:
        assert self._batch, "the head follows a pass"
        rows = self._head_rows[rows]
        self._slots, self._positions = self._batch.slots[rows], self._batch.positions[rows]

    def all_finite(self, x: Tensor, out: Tensor) -> None:
        self._compare("all_finite", (x, out), [out])

    def checksum(self, logits: Tensor, out: Tensor) -> None:
        self._compare("checksum", (logits, out), [out])

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        self._compare("sample", (logits, metadata, out), [out])

    def all_reduce(self, x: Tensor) -> None:
        self._run("all_reduce", lambda: self._inner.all_reduce(x))
        self._check("all_reduce", x, x)

    def score(self, logits: Tensor, tokens: Tensor, out: Scores) -> None:
        wanted = Scores(*(part.clone() for part in vars(out).values()))
        self._reference.score(logits, tokens, wanted)
        self._run("score", lambda: self._inner.score(logits, tokens, out))
        for name, part in vars(out).items():
            self._check("score", part, getattr(wanted, name))

    def rope_and_cache(
        self, qkv: Tensor, table: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None
    ) -> None:
        self._batch, self._slots, self._positions = batch, batch.slots, batch.positions
        wanted, (compact, wanted_cache) = qkv.clone(), self._unpacked(batch, cache)
        self._reference.rope_and_cache(wanted, table, compact, wanted_cache, norms)
        self._run(
            "rope_and_cache", lambda: self._inner.rope_and_cache(qkv, table, batch, cache, norms)
        )
        self._check("rope_and_cache", qkv, wanted)
        stored = self._unpacked(batch, cache)[1]
        places = places_of(compact, cache, batch.tables, batch.positions)
        if cache.clipped is not None:  # a last bit could change a code, so start from the same bits
            write_cache(qkv, compact, wanted_cache)
        self._check("rope_and_cache", stored.keys[places], wanted_cache.keys[places])
        self._check("rope_and_cache", stored.values[places], wanted_cache.values[places])

    def cache_latent(
        self, inputs: LatentInputs, table: Tensor, batch: Batch, cache: KVCache, queries: Tensor
    ) -> None:
        wanted, (compact, wanted_cache) = queries.clone(), self._unpacked(batch, cache)
        self._reference.cache_latent(inputs, table, compact, wanted_cache, wanted)
        self._run(
            "cache_latent", lambda: self._inner.cache_latent(inputs, table, batch, cache, queries)
        )
        self._check("cache_latent", queries, wanted)
        places = places_of(compact, cache, batch.tables, batch.positions)
        got, right = self._unpacked(batch, cache)[1].keys[places], wanted_cache.keys[places]
        if cache.clipped is not None:  # a last bit could change a code to its neighbour
            right = torch.where((got.int() - right.int()).abs() == 1, got, right)
        self._check("cache_latent", got, right)

    def attention(self, qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> None:
        wanted = out.clone()
        self._reference.attention(qkv, *self._unpacked(batch, cache), wanted)
        self._run("attention", lambda: self._inner.attention(qkv, batch, cache, out))
        self._check("attention", out, wanted)

    def _unpacked(self, batch: Batch, cache: KVCache) -> tuple[Batch, KVCache]:
        """Copy the step's blocks into a compact cache in the reference kernels' layout."""
        used = int((batch.tables + batch.positions // cache.block_size).max()) + 1
        keys, values = self._inner.unpack_cache(cache, batch.blocks[:used])
        in_order = torch.arange(used, device=keys.device)
        return (
            dataclasses.replace(batch, blocks=in_order),
            dataclasses.replace(cache, keys=keys, values=values),
        )

    def _compare(
        self, kernel: str, arguments: tuple[Any, ...], outputs: list[Tensor], weight: str = ""
    ) -> None:
        wanted = {id(output): output.clone() for output in outputs}
        given = (wanted.get(id(argument), argument) for argument in arguments)
        getattr(self._reference, kernel)(*self._inner.for_reference(*given))
        self._run(kernel, lambda: getattr(self._inner, kernel)(*arguments))
        self._dequantizes = bool((matrix := matrix_of(arguments)) and matrix.groups)
        for output in outputs:
            self._check(kernel, output, wanted[id(output)], weight)
        self._dequantizes = False

    def _run(self, kernel: str, call: Callable[[], None]) -> None:
        cells, device = self._inner.board.cells, self._inner.device
        cells[LAYER], cells[KERNEL] = self._layer, KERNEL_NAMES.index(kernel)
        call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        cells[KERNEL] = 0

    def _check(self, kernel: str, got: Tensor, wanted: Tensor, weight: str = "") -> None:
        if self._inner.board.cells[STEP] >= 0:  # warm-up steps are not traced
            self._stop_if_wrong(kernel, got, wanted, weight)

    def _stop_if_wrong(self, kernel: str, got: Tensor, wanted: Tensor, weight: str) -> None:
        if not got.numel():
            return
        tolerance = _TOLERANCE.get(got.dtype)
        if self._dequantizes:  # to the activations' type, even for a float32 result
            tolerance = _TOLERANCE[self._inner.activation_dtype]
        rows = len(got if self._crop else self._slots)
        got, wanted = got.reshape(rows, -1), wanted.reshape(rows, -1)
        if tolerance is None:
            bad, what = (got != wanted).any(dim=1), "disagrees with the reference"
        elif (bad := ~got.isfinite().all(dim=1)).any():
            also = not wanted[bad].isfinite().all()
            what = f"turns non-finite, {'as does' if also else 'unlike'} the reference"
        else:
            error = (got.float() - wanted.float()).abs().amax(dim=1)
            bad = ~(error <= tolerance * wanted.float().abs().amax(dim=1) + 1e-6)
            what = f"disagrees with the reference by {float(error.max()):.3g}"
        if bad.any():
            row = int(bad.int().argmax())
            slot, position = self._crop or (int(self._slots[row]), int(self._positions[row]))
            raise TraceStop(
                TraceFinding(kernel=kernel, weight=weight, what=what, slot=slot, position=position)
            )


def _copied(batch: Batch, states: States) -> tuple[Batch, States]:
    """Copy the step's recurrent states, so that the reference kernels can overwrite them."""
    used, slots = batch.slots.unique(return_inverse=True)
    copies = {name: each[used] for name, each in vars(states).items() if each is not None}
    return dataclasses.replace(batch, slots=slots), States(**copies)
