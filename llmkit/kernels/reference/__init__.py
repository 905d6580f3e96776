"""The reference kernels, in plain PyTorch: every kernel's specification, and the fallback."""

import dataclasses
from typing import ClassVar

import torch
from torch import Tensor

from llmkit.kernels.codes import Codes, Coding, Groups, pack_codes
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import (
    Batch,
    Entries,
    Experts,
    KVCache,
    Matrix,
    Routes,
    SamplingMetadata,
    States,
    reordered,
)
from llmkit.kernels.reference import (
    attention,
    checksums,
    delta,
    elementwise,
    encoder,
    linear,
    lora,
    moe,
    sampling,
)
from llmkit.util.progress_board import ProgressBoard


class ReferenceKernels(Kernels):
    """A slow back end that runs on any device, and is not batch-invariant."""

    name: ClassVar[str] = "reference"
    invariant = False  # PyTorch picks the order of a sum by the shape of the batch

    def __init__(self, device: torch.device, board: ProgressBoard | None = None) -> None:
        self.device, self.board = device, board or ProgressBoard()

    def new_matrix(
        self, outputs: int, inputs: int, dtype: torch.dtype, bias: Tensor | None
    ) -> Matrix:
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        return Matrix(self._zeros((outputs, inputs), dtype), bias, outputs, inputs)

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.arena:
            return self.arena.take(shape, dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def write_rows(self, matrix: Matrix, first: int, weight: Tensor) -> None:
        matrix.data[first : first + len(weight)].copy_(weight)

    def new_quantized(
        self, outputs: int, inputs: int, coding: Coding, bias: Tensor | None
    ) -> Matrix:
        matrix = self.new_matrix(outputs, coding.row_bytes(inputs), torch.uint8, bias)
        groups = Groups.allocate(coding, inputs, outputs, self._zeros)
        return dataclasses.replace(matrix, inputs=inputs, groups=groups)

    def write_codes(self, matrix: Matrix, first: int, codes: Codes) -> None:
        assert matrix.groups
        self.write_rows(matrix, first, pack_codes(codes.values, matrix.groups.coding.format.bits))
        matrix.groups.write(first, codes)

    def unpack(self, matrix: Matrix) -> Tensor:
        return matrix.data

    def cache_shapes(
        self, num_blocks: int, block_size: int, kv_heads: int, head_dim: int
    ) -> list[tuple[int, ...]]:
        return [(num_blocks, block_size, kv_heads, head_dim)] * 2

    def unpack_cache(self, cache: KVCache, blocks: Tensor) -> tuple[Tensor, Tensor]:
        return cache.keys[blocks], cache.values[blocks]

    embed = staticmethod(linear.embed)
    lora_shrink = staticmethod(lora.lora_shrink)
    lora_embed = staticmethod(lora.lora_embed)
    lora_expand = staticmethod(lora.lora_expand)
    rms_norm = staticmethod(elementwise.rms_norm)
    add_rms_norm = staticmethod(elementwise.add_rms_norm)
    silu_mul = staticmethod(elementwise.silu_mul)
    gelu_mul = staticmethod(elementwise.gelu_mul)
    add = staticmethod(elementwise.add)
    clamped_swiglu = staticmethod(elementwise.clamped_swiglu)
    scale = staticmethod(elementwise.scale)
    gather_rows = staticmethod(elementwise.gather_rows)
    scatter_columns = staticmethod(elementwise.scatter_columns)
    all_finite = staticmethod(elementwise.all_finite)
    rope_and_cache = staticmethod(attention.rope_and_cache)
    cache_latent = staticmethod(attention.cache_latent)
    sigmoid_mul = staticmethod(elementwise.sigmoid_mul)
    gated_norm = staticmethod(elementwise.gated_norm)
    route = staticmethod(moe.route)
    mix_experts = staticmethod(moe.mix_experts)
    convolve = staticmethod(delta.convolve)
    add_rows = staticmethod(encoder.add_rows)
    layer_norm = staticmethod(encoder.layer_norm)
    activate = staticmethod(encoder.activate)
    pool = staticmethod(encoder.pool)
    checksum = staticmethod(sampling.checksum)
    score = staticmethod(sampling.score)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        linear.linear(reordered(x, matrix), matrix, out, self.board.advance)

    def attention(self, qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> None:
        attention.attention(qkv, batch, cache, out, self.board.advance)

    def encoder_attention(self, qkv: Tensor, batch: Batch, heads: int, out: Tensor) -> None:
        encoder.encoder_attention(qkv, batch, heads, out, self.board.advance)

    def expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> None:
        x = reordered(x, experts.matrix, routes)
        moe.expert_linear(x, experts, routes, out, self.board.advance)

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
    ) -> None:
        delta.delta_rule(qkv, rates, decays, batch, states, out, self.board.advance)

    def add_checksums(self, entries: Entries, places: Tensor, fills: Tensor, out: Tensor) -> None:
        checksums.add_checksums(entries, places, fills, out, self.board.advance)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        sampling.sample(logits, metadata, out, self.board.advance)
