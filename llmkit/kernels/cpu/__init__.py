"""Numba kernels for the host's CPU. Weights stay packed; activations and sums are float32."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import torch
from torch import Tensor

from llmkit.checkpoint.spec import Activation
from llmkit.errors import ConfigError
from llmkit.kernels.codes import Codes, Coding
from llmkit.kernels.cpu import (
    attention,
    bf16_pairs,
    checksums,
    codes,
    delta,
    elementwise,
    embed,
    encoder,
    encoder_attention,
    integer_linear,
    latent,
    linear,
    matmul_inputs,
    moe,
    packed_bf16,
    pages,
    quads,
    sampling,
    scoring,
)
from llmkit.kernels.cpu.codes import write_codes as write_panel_codes
from llmkit.kernels.cpu.lora import lora_embed, lora_expand, lora_shrink
from llmkit.kernels.cpu.matmul_tasks import Product, plan_experts, plan_linear
from llmkit.kernels.cpu.native import Call, Kernel, source_digest
from llmkit.kernels.cpu.pool import KernelThreadPool, Program, work_entry
from llmkit.kernels.cpu.tile import PAGE
from llmkit.kernels.cpu.vector import LANES
from llmkit.kernels.interface import Kernels
from llmkit.kernels.memory.arena import Arena
from llmkit.kernels.operands import (
    Batch,
    Entries,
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
)
from llmkit.util.progress_board import NO_LAYER, ProgressBoard


def host_cpu() -> str:
    return str(llvmlite.binding.get_host_cpu_name())


def _rounding(matrix: Matrix) -> Coding | None:
    """The matrix's coding, if products with it round their inputs."""
    coding = matrix.groups and matrix.groups.coding
    return coding if coding and coding.rounds_inputs and quads.has_quads(matrix) else None


class CpuKernels(Kernels):
    """The CPU back end. It runs each kernel as a set of tasks on a thread pool."""

    name = "cpu"
    invariant = True
    device = torch.device("cpu")
    cache_block_dim = 1
    arena: Arena

    def __init__(self, threads: int, board: ProgressBoard | None = None) -> None:
        self.board = board or ProgressBoard()
        self._threads = threads
        self._pool = KernelThreadPool(threads, self.board)
        self._layer = NO_LAYER
        self.arena, self._shared_buffer = Arena(), attention.SharedBuffer()
        self._rounded_inputs = attention.SharedBuffer()
        self._reordered_inputs = attention.SharedBuffer()
        self._recording: list[Call | Callable[[], None]] | None = None

    def compile(self, on_progress: Callable[[int, int], None]) -> None:
        for done, kernel in enumerate(Kernel.common):
            on_progress(done, len(Kernel.common))
            kernel.compiled  # noqa: B018
        work_entry()

    def check_block_size(self, block_size: int) -> None:
        if block_size % PAGE:
            raise ConfigError(
                f"--block-size {block_size} must be a multiple of {PAGE} for the cpu kernels."
            )

    def build_id(self) -> str:
        return f"cpu {source_digest()}, {LANES} lanes, {host_cpu()}"

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        recorded = self._recording = []
        try:
            calls()
        finally:
            self._recording = None
        parts: list[Callable[[], None]] = []
        for native, run in itertools.groupby(recorded, lambda item: isinstance(item, Call)):
            items: list[Any] = list(run)
            parts += [functools.partial(self._pool.run, Program(items))] if native else items

        def replay() -> None:
            for part in parts:
                part()

        return replay

    def call(self, function: Callable[[], None]) -> None:
        if self._recording is None:
            function()
        else:
            self._recording.append(function)

    def enter_layer(self, index: int) -> None:
        self._layer = index  # the pool writes it to the progress board when it runs the call

    def _run(self, call: Call) -> None:
        call = call._replace(layer=self._layer)
        if self._recording is None:
            self._run_now(call)
        else:
            self._recording.append(call)

    def _run_now(self, call: Call) -> None:
        self._pool.run(Program([call]))

    def new_matrix(
        self, outputs: int, inputs: int, dtype: torch.dtype, bias: Tensor | None
    ) -> Matrix:
        return linear.new_matrix(outputs, inputs, dtype, bias, self.arena)

    def new_quantized(
        self, outputs: int, inputs: int, coding: Coding, bias: Tensor | None
    ) -> Matrix:
        return linear.new_quantized(outputs, inputs, coding, bias, self.arena)

    write_rows = staticmethod(linear.write_rows)
    cache_shapes = staticmethod(pages.cache_shapes)
    unpack_cache = staticmethod(pages.unpack_cache)

    def write_codes(self, matrix: Matrix, first: int, codes: Codes) -> None:
        (quads.write_codes if quads.has_quads(matrix) else write_panel_codes)(matrix, first, codes)

    def rounded(self, x: Tensor, matrix: Matrix) -> Tensor:
        if bf16_pairs.has_pairs(matrix):
            return x.bfloat16().float()
        coding = _rounding(matrix)
        return matmul_inputs.rounded(x, coding) if coding else x

    def _inputs_for(self, x: Tensor, matrix: Matrix, routes: Routes | None = None) -> Tensor:
        if (orders := matrix.input_order) is not None:
            rows = routes.experts.numel() if routes else len(x)
            x, given = self._reordered_inputs.rows(rows, matrix.inputs), x
            self._run(matmul_inputs.reorder_inputs(given, orders, routes, x))
        if coding := _rounding(matrix):
            width = matrix.data.shape[1] * matmul_inputs.BLOCK_FLOATS
            x, given = self._rounded_inputs.rows(len(x), width), x
            self._run(matmul_inputs.round_inputs(given, coding, x))
        elif bf16_pairs.has_pairs(matrix):
            x, given = self._rounded_inputs.rows(len(x), matrix.inputs // 2), x
            self._run(bf16_pairs.round_inputs(given, x))
        return x

    def _multiply(self, product: Product, matrix: Matrix) -> None:
        floats = bf16_pairs if bf16_pairs.has_pairs(matrix) else linear
        self._run((integer_linear if quads.has_quads(matrix) else floats).linear(product, matrix))

    def finish(self, matrix: Matrix, *, many_rows: bool = False) -> Matrix:
        if many_rows and bf16_pairs.can_pair(matrix):
            return bf16_pairs.pair(matrix)
        return packed_bf16.pack_12bit(matrix, self.arena, self._run_now)

    def unpack(self, matrix: Matrix) -> Tensor:
        if matrix.groups:
            return quads.unpack(matrix) if quads.has_quads(matrix) else codes.unpack(matrix)
        if bf16_pairs.has_pairs(matrix):
            return bf16_pairs.unpack(matrix)
        return linear.unpack(packed_bf16.restore(matrix, self._run_now))[: matrix.outputs]

    def cache_positions(self, block_size: int, dtype: torch.dtype) -> list[Tensor]:
        return pages.cache_positions(block_size, dtype)

    def embed(self, table: Matrix, first_token: int, batch: Batch, out: Tensor) -> None:
        self._run(embed.embed(table, first_token, batch, out))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._multiply(plan_linear(self._inputs_for(x, matrix), matrix, out, self._threads), matrix)

    def lora_shrink(self, x: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> None:
        self._run(lora_shrink(x, lora, rows, out, self._threads))

    def lora_embed(
        self, lora: LoraWeights, first_token: int, batch: Batch, rows: LoraRows, out: Tensor
    ) -> None:
        self._run(lora_embed(lora, first_token, batch, rows, out))

    def lora_expand(self, shrunk: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> None:
        self._run(lora_expand(shrunk, lora, rows, out, self._threads))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self._run(elementwise.rms_norm(x, None, weight, eps, out))

    def add_rms_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        self._run(elementwise.rms_norm(residual, x, weight, eps, out))

    def silu_mul(self, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=1)
        self._run(elementwise.combine(elementwise.SILU_MUL, gate, up, out))

    def gelu_mul(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        self._run(elementwise.combine(elementwise.GELU_MUL, gate, up, out))

    def add(self, x: Tensor, y: Tensor | None, out: Tensor) -> None:
        operation, other = (elementwise.COPY, x) if y is None else (elementwise.ADD, y)
        self._run(elementwise.combine(operation, x, other, out))

    def clamped_swiglu(self, gate_up: Tensor, alpha: float, limit: float, out: Tensor) -> None:
        self._run(elementwise.clamped_swiglu(gate_up, alpha, limit, out))

    def scale(self, x: Tensor, factor: float, cap: float | None = None) -> None:
        self._run(elementwise.scale(x, factor, cap))

    def rope_and_cache(
        self, qkv: Tensor, table: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None
    ) -> None:
        self._run(pages.rope_and_cache(qkv, table, batch, cache, norms, self._threads))

    def cache_latent(
        self, inputs: LatentInputs, table: Tensor, batch: Batch, cache: KVCache, queries: Tensor
    ) -> None:
        self._run(latent.cache_latent(inputs, table, batch, cache, queries))

    def attention(self, qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> None:
        for each in attention.attention(qkv, batch, cache, out, self._threads, self._shared_buffer):
            self._run(each)

    def sigmoid_mul(self, gate: Tensor, x: Tensor) -> None:
        self._run(elementwise.gate(gate, None, 0.0, x))

    def gated_norm(self, gate: Tensor, weight: Tensor, eps: float, x: Tensor) -> None:
        self._run(elementwise.gate(gate, weight, eps, x))

    def route(self, logits: Tensor, router: MoERouter, out: Routes) -> None:
        for each in moe.route(logits, router, out):
            self._run(each)

    def expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> None:
        x = self._inputs_for(x, experts.matrix, routes)
        self._multiply(plan_experts(x, experts, routes, out, self._threads), experts.matrix)

    def mix_experts(
        self,
        outputs: Tensor,
        routes: Routes,
        shared: Tensor | None,
        gates: Tensor | None,
        out: Tensor,
    ) -> None:
        self._run(moe.mix_experts(outputs, routes, shared, gates, out))

    def convolve(self, x: Tensor, taps: Tensor, batch: Batch, states: States, out: Tensor) -> None:
        self._run(delta.convolve(x, taps, batch, states, out))

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
    ) -> None:
        self._run(delta.delta_rule(qkv, rates, decays, batch, states, out))

    def add_rows(self, table: Tensor, rows: Tensor, x: Tensor) -> None:
        self._run(encoder.add_rows(table, rows, x))

    def layer_norm(
        self, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> None:
        self._run(encoder.layer_norm(x, update, weight, bias, eps))

    def activate(self, x: Tensor, function: Activation) -> None:
        self._run(encoder.activate(x, function))

    def encoder_attention(self, qkv: Tensor, batch: Batch, heads: int, out: Tensor) -> None:
        self._run(encoder_attention.encoder_attention(qkv, batch, heads, out))

    def pool(self, x: Tensor, firsts: Tensor, lasts: Tensor, takes_max: bool, out: Tensor) -> None:
        self._run(encoder.pool(x, firsts, lasts, takes_max, out))

    def gather_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self._run(elementwise.gather_rows(x, rows, out))

    def scatter_columns(self, x: Tensor, columns: Tensor, out: Tensor) -> None:
        self._run(elementwise.scatter_columns(x, columns, out))

    def all_finite(self, x: Tensor, out: Tensor) -> None:
        self._run(elementwise.all_finite(x, out))

    def checksum(self, logits: Tensor, out: Tensor) -> None:
        self._run(sampling.checksum(logits, out))

    def add_checksums(self, entries: Entries, places: Tensor, fills: Tensor, out: Tensor) -> None:
        self._run(checksums.add_checksums(entries, places, fills, out))

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        self._run(sampling.sample(logits, metadata, out))

    def score(self, logits: Tensor, tokens: Tensor, out: Scores) -> None:
        self._run(scoring.score(logits, tokens, out))
