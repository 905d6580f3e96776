"""Triton kernels for NVIDIA GPUs. Activations have the weights' type; sums are float32.

Weights and the KV cache have the same layout as in the reference kernels, so a reference kernel can
replace any one of these.
"""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from llmkit.kernels.operands import (
    Batch,
    Entries,
    Experts,
    HeadNorms,
    KVCache,
    Matrix,
    MoERouter,
    Routes,
    SamplingMetadata,
    Scores,
    States,
)
from llmkit.kernels.reference import ReferenceKernels
from llmkit.kernels.triton import (
    attention,
    checksums,
    delta,
    elementwise,
    linear,
    moe,
    rope,
    sampling,
    scoring,
    tiles,
)
from llmkit.kernels.triton.graphs import Graphs
from llmkit.kernels.triton.interpreter import InterpretingLauncher, interpreting
from llmkit.kernels.triton.launch import KernelLauncher, source_digest
from llmkit.kernels.triton.progress import DeviceProgress
from llmkit.util.progress_board import NO_LAYER, Phase, ProgressBoard

_LEAST_SHARED_BYTES = 99 * 2**10  # sm_86 and sm_89
_GRAPH_ROWS = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))


class TritonKernels(ReferenceKernels):
    """The GPU back end. It launches Triton kernels, and records steps as CUDA graphs."""

    name = "triton"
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
    ) -> None:
        super().__init__(device, board)
        self.activation_dtype, self.invariant = dtype, deterministic
        self.launch = InterpretingLauncher(self.board) if interpreting() else KernelLauncher()
        self.shared_bytes, self._hardware = _LEAST_SHARED_BYTES, "interpreted"
        if device.type == "cuda":
            self._hardware = torch.cuda.get_device_name(device)  # this also starts the driver
            card = triton.runtime.driver.active.utils.get_device_properties(device.index)
            self.shared_bytes = card["max_shared_mem"]
        self.compiles_variants = not interpreting()
        self.one_tile = False
        self._uses_cublas = not deterministic
        self._replaced: list[str] = []
        self._progress = DeviceProgress(device, self.board)
        self._phase, self._layer = Phase.FORWARD, NO_LAYER
        self._scratches: list[Tensor] = []
        self._needs_host = False
        self._graphs = Graphs()

    def build_id(self) -> str:
        parts = [f"triton {source_digest()}", f"Triton {triton.__version__}", self._hardware]
        parts += ["one tile"] * self.one_tile + ["cuBLAS"] * self._uses_cublas
        return ", ".join([*parts, *(f"reference {name}" for name in self._replaced)])

    def fall_back(self, kernel: str) -> None:
        """Replace `kernel` with the reference kernel from now on. This loses batch invariance."""
        setattr(self, kernel, getattr(ReferenceKernels(self.device), kernel))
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
        self._mark(self._phase)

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
            size = max(floats, attention.SCRATCH_FLOATS)
            self._scratches.append(torch.empty(size, dtype=torch.float32, device=self.device))
        return self._scratches[-1]

    def add_in_order(self, terms: Tensor, out: Tensor) -> None:
        self.launch(elementwise.add_in_order(terms, out))

    def embed(self, table: Matrix, first_token: int, batch: Batch, out: Tensor) -> None:
        self.launch(linear.embed(table, first_token, batch, out))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if self._uses_cublas and not matrix.groups and matrix.bias is None and out.dtype == x.dtype:
            torch.mm(x, matrix.data.T, out=out)
            return
        tile = tiles.choose_tile(len(x), matrix.outputs, self.shared_bytes)
        self.launch(linear.linear(x, matrix, out, tiles.FIXED_TILE if self.one_tile else tile))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self.launch(elementwise.rms_norm(x, None, weight, eps, out))

    def add_rms_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        self.launch(elementwise.rms_norm(residual, x, weight, eps, out))

    def silu_mul(self, gate_up: Tensor, out: Tensor) -> None:
        self.launch(elementwise.silu_mul(gate_up, out))

    def rope_and_cache(
        self, qkv: Tensor, table: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None
    ) -> None:
        self.launch(rope.rope_and_cache(qkv, table, batch, cache, norms))

    def attention(self, qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> None:
        for each in attention.attention(qkv, batch, cache, out, self._scratch):
            self.launch(each)

    def sigmoid_mul(self, gate: Tensor, x: Tensor) -> None:
        self.launch(elementwise.gate(gate, None, 0.0, x))

    def gated_norm(self, gate: Tensor, weight: Tensor, eps: float, x: Tensor) -> None:
        self.launch(elementwise.gate(gate, weight, eps, x))

    def route(self, logits: Tensor, router: MoERouter, out: Routes) -> None:
        for each in moe.route(logits, router, out):
            self.launch(each)

    def expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> None:
        tile = tiles.FIXED_TILE if self.one_tile else tiles.choose_expert_tile(len(routes.experts))
        self.launch(linear.expert_linear(x, experts, routes, out, tile))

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
        for each in delta.convolve(x, taps, batch, states, out):
            self.launch(each)

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
    ) -> None:
        self.launch(delta.delta_rule(qkv, rates, decays, batch, states, out))

    def gather_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self.launch(elementwise.gather_rows(x, rows, out))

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
