"""Triton kernels for NVIDIA GPUs. Activations have the weights' type; sums are float32.

The caches and all but 4-bit weights have the reference kernels' layout.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch
import triton
from torch import Tensor

from llmkit.checkpoint.spec import Activation
from llmkit.kernels.codes import Codes, Coding, Groups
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
    reordered,
)
from llmkit.kernels.reference import ReferenceKernels
from llmkit.kernels.triton import (
    checksums,
    convolution,
    delta,
    elementwise,
    embed,
    encoder,
    encoder_attention,
    latent,
    moe,
    rope,
    sampling,
    scoring,
    tiles,
)
from llmkit.kernels.triton.attention import SCRATCH_FLOATS, Attention
from llmkit.kernels.triton.codes import panels_shape, read_panels, write_panels
from llmkit.kernels.triton.graphs import Graphs
from llmkit.kernels.triton.interpreter import InterpretingLauncher, interpreting
from llmkit.kernels.triton.launch import Hardware, KernelLauncher, source_digest
from llmkit.kernels.triton.lora_embed import lora_embed
from llmkit.kernels.triton.matmul import Matmuls
from llmkit.kernels.triton.progress import DeviceProgress
from llmkit.util.progress_board import NO_LAYER, Phase, ProgressBoard

_GRAPH_ROWS = (1, 2, 4, *range(8, 256, 8), *range(256, 512, 16), *range(512, 2049, 64))


class TritonKernels(ReferenceKernels):
    """The GPU back end. It launches Triton kernels, and records steps as CUDA graphs."""

    name = "triton"
    chunks_recurrence = True
    packs_gguf = False
    fuses_gating = True
    head_rows = 256
    padded_rows = _GRAPH_ROWS
    row_classes = tiles.ROW_CLASSES

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        board: ProgressBoard | None = None,
        *,
        deterministic: bool = True,
        hardware: Hardware | None = None,
    ) -> None:
        super().__init__(device, board)
        self.activation_dtype, self.invariant = dtype, deterministic
        self.hardware = hardware or (Hardware.of(device) if device.type == "cuda" else Hardware())
        self.launch = (
            InterpretingLauncher(self.hardware, self.board)
            if interpreting()
            else KernelLauncher(self.hardware)
        )
        self.compiles_variants = not interpreting()
        self.matmuls = Matmuls(self.hardware, device, self._scratch)
        self._attention = Attention(self.hardware, self._scratch)
        self._uses_cublas = not deterministic
        self._replaced: list[str] = []
        self._progress = DeviceProgress(device, self.board)
        self._phase, self._layer = Phase.FORWARD, NO_LAYER
        self._scratches: list[Tensor] = []
        self._needs_host = False
        self._graphs = Graphs()

    def build_id(self) -> str:
        parts = [f"triton {source_digest()}", f"Triton {triton.__version__}", self.hardware.name]
        parts += ["one tile"] * self.matmuls.one_tile + ["cuBLAS"] * self._uses_cublas
        return ", ".join([*parts, *(f"reference {name}" for name in self._replaced)])

    def fall_back(self, kernel: str) -> None:
        """Replace `kernel` with the reference kernel from now on. This loses batch invariance."""
        reference = getattr(ReferenceKernels(self.device), kernel)
        setattr(self, kernel, lambda *arguments: reference(*self.for_reference(*arguments)))
        self._replaced.append(kernel)
        self.invariant = False

    def begin_serving(self) -> None:
        self.launch.serving = self.compiles_variants

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        self._needs_host = bool(self._replaced)  # the reference reads tensors on the host
        if self.compiles_variants:
            calls()  # nothing may be compiled or set up during a capture
        if self.device.type != "cuda":
            return calls
        # NCCL needs a collective to be captured by all of its ranks or by none, so the ranks agree
        # first. Pipeline stages have no such agreement, and never capture.
        if self.neighbours or (
            self.peers.any(self._needs_host) if self.peers else self._needs_host
        ):
            return calls
        return self._graphs.capture(calls)

    def call(self, function: Callable[[], None]) -> None:
        self._needs_host = True
        function()

    def enter_phase(self, phase: Phase) -> None:
        self._phase, self._layer = phase, NO_LAYER
        self._mark(phase)

    def enter_layer(self, index: int) -> None:
        self._layer = index
        self._progress.defer(self._phase, index)
        self._progress.publish()

    def show_progress(self) -> None:
        self._progress.publish()

    def _communicate(self, collective: Callable[[], None], phase: Phase = Phase.COLLECTIVE) -> None:
        self._mark(phase)
        collective()
        self._mark(self._phase)

    def _mark(self, phase: Phase) -> None:
        self.launch(self._progress.mark(phase, self._layer))
        self._progress.publish()

    def _scratch(self, floats: int) -> Tensor:
        # Old buffers are kept because CUDA graphs hold their addresses.
        if not self._scratches or len(self._scratches[-1]) < floats:
            size = max(floats, SCRATCH_FLOATS)
            self._scratches.append(torch.empty(size, dtype=torch.float32, device=self.device))
        return self._scratches[-1]

    def new_quantized(
        self, outputs: int, inputs: int, coding: Coding, bias: Tensor | None
    ) -> Matrix:
        if not coding.has_nibbles:
            return super().new_quantized(outputs, inputs, coding, bias)
        rows, row_bytes = panels_shape(outputs, inputs)
        data = self.new_matrix(rows, row_bytes, torch.uint8, bias)
        groups = Groups.allocate(coding, inputs, rows, self._zeros)
        return dataclasses.replace(data, outputs=outputs, inputs=inputs, groups=groups)

    def write_codes(self, matrix: Matrix, first: int, codes: Codes) -> None:
        assert matrix.groups
        if not matrix.groups.coding.has_nibbles:
            return super().write_codes(matrix, first, codes)
        write_panels(matrix.data, first, codes.values)
        matrix.groups.write(first, codes)

    def unpack(self, matrix: Matrix) -> Tensor:
        if matrix.groups and matrix.groups.coding.has_nibbles:
            return read_panels(matrix.data, matrix.outputs, matrix.inputs)
        return matrix.data

    def rounded(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.matmuls.rounded(x, matrix)

    def add_in_order(self, terms: Tensor, out: Tensor) -> None:
        self.launch(elementwise.add_in_order(terms, out))

    def embed(self, table: Matrix, first_token: int, batch: Batch, out: Tensor) -> None:
        self.launch(embed.embed(table, first_token, batch, out))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        is_plain = not matrix.groups and matrix.bias is None and out.dtype == x.dtype
        with _contiguous(out) as product:
            if self._uses_cublas and is_plain:
                torch.mm(x, matrix.data.T, out=product)
            else:
                self.launch(*self.matmuls.linear(reordered(x, matrix), matrix, product))

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if self._uses_cublas and not matrix.groups:
            super().gated_linear(x, matrix, out)
        else:
            self.launch(*self.matmuls.linear(reordered(x, matrix), matrix, out))

    def lora_shrink(self, x: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> None:
        self.launch(self.matmuls.lora_shrink(x, lora, rows, out))

    def lora_embed(
        self, lora: LoraWeights, first_token: int, batch: Batch, rows: LoraRows, out: Tensor
    ) -> None:
        self.launch(lora_embed(lora, first_token, batch, rows, out))

    def lora_expand(self, shrunk: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> None:
        self.launch(self.matmuls.lora_expand(shrunk, lora, rows, out))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self.launch(elementwise.rms_norm(x, None, weight, eps, out, self._progress.take_deferred()))

    def add_rms_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        self.launch(
            elementwise.rms_norm(residual, x, weight, eps, out, self._progress.take_deferred())
        )

    def silu_mul(self, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=1)
        self.launch(elementwise.combine("silu_mul", gate, up, out))

    def gelu_mul(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        self.launch(elementwise.combine("gelu_mul", gate, up, out))

    def add(self, x: Tensor, y: Tensor | None, out: Tensor) -> None:
        self.launch(elementwise.combine("add", x, y, out))

    def clamped_swiglu(self, gate_up: Tensor, alpha: float, limit: float, out: Tensor) -> None:
        self.launch(elementwise.clamped_swiglu(gate_up, alpha, limit, out))

    def scale(self, x: Tensor, factor: float, cap: float | None = None) -> None:
        self.launch(elementwise.scale(x, factor, cap))

    def rope_and_cache(
        self, qkv: Tensor, table: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None
    ) -> None:
        self.launch(*self._progress.flush())  # a transformers model runs its own norms
        self.launch(rope.rope_and_cache(qkv, table, batch, cache, norms))

    def cache_latent(
        self, inputs: LatentInputs, table: Tensor, batch: Batch, cache: KVCache, queries: Tensor
    ) -> None:
        self.launch(latent.cache_latent(inputs, table, batch, cache, queries))

    def attention(self, qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> None:
        self.launch(*self._attention.calls(qkv, batch, cache, out))

    def sigmoid_mul(self, gate: Tensor, x: Tensor) -> None:
        self.launch(elementwise.gate(gate, None, 0.0, x))

    def gated_norm(self, gate: Tensor, weight: Tensor, eps: float, x: Tensor) -> None:
        self.launch(elementwise.gate(gate, weight, eps, x))

    def route(self, logits: Tensor, router: MoERouter, out: Routes) -> None:
        self.launch(*moe.route(logits, router, out))

    def expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> None:
        x = reordered(x, experts.matrix, routes)
        with _contiguous(out) as product:
            self.launch(*self.matmuls.expert_linear(x, experts, routes, product))

    gated_expert_linear = expert_linear  # the width of `out` tells them apart

    def mix_experts(
        self,
        outputs: Tensor,
        routes: Routes,
        shared: Tensor | None,
        gates: Tensor | None,
        out: Tensor,
    ) -> None:
        self.launch(moe.mix_experts(outputs, routes, shared, gates, out))

    def convolve(self, x: Tensor, taps: Tensor, batch: Batch, states: States, out: Tensor) -> None:
        self.launch(*convolution.convolve(x, taps, batch, states, out))

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
    ) -> None:
        self.launch(*delta.delta_rule(qkv, rates, decays, batch, states, out, self._scratch))

    def add_rows(self, table: Tensor, rows: Tensor, x: Tensor) -> None:
        self.launch(encoder.add_rows(table, rows, x))

    def layer_norm(
        self, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> None:
        self.launch(encoder.layer_norm(x, update, weight, bias, eps))

    def activate(self, x: Tensor, function: Activation) -> None:
        self.launch(encoder.activate(x, function))

    def encoder_attention(self, qkv: Tensor, batch: Batch, heads: int, out: Tensor) -> None:
        self.launch(*self._progress.flush())  # an encoder has no RMS norm to write the mark
        self.launch(encoder_attention.encoder_attention(qkv, batch, heads, out))

    def pool(self, x: Tensor, firsts: Tensor, lasts: Tensor, takes_max: bool, out: Tensor) -> None:
        self.launch(encoder.pool(x, firsts, lasts, takes_max, out))

    def gather_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self.launch(elementwise.gather_rows(x, rows, out))

    def scatter_columns(self, x: Tensor, columns: Tensor, out: Tensor) -> None:
        self.launch(elementwise.scatter_columns(x, columns, out))

    def all_finite(self, x: Tensor, out: Tensor) -> None:
        self.launch(elementwise.all_finite(x, out))

    def checksum(self, logits: Tensor, out: Tensor) -> None:
        self.launch(sampling.checksum(logits, out))

    def add_checksums(self, entries: Entries, places: Tensor, fills: Tensor, out: Tensor) -> None:
        self.launch(checksums.add_checksums(entries, places, fills, out))

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        self.launch(sampling.sample(logits, metadata, out, self._scratch))

    def score(self, logits: Tensor, tokens: Tensor, out: Scores) -> None:
        self.launch(scoring.score(logits, tokens, out))


@contextlib.contextmanager
def _contiguous(out: Tensor) -> Iterator[Tensor]:
    """The matmuls write whole rows, so some of a tensor's columns are written through a copy."""
    whole = out if out.is_contiguous() else out.new_zeros(out.shape)
    yield whole
    if whole is not out:
        out.copy_(whole)
