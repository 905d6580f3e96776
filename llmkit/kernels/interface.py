"""The interface between models and devices.

Kernels write into tensors that the caller owns, and read every length but the number of rows from a
tensor. So the calls of one step can be recorded, and replayed for any other step with as many rows.
Activations are contiguous `[rows, width]` tensors of `Kernels.activation_dtype`; logits are
float32.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from llmkit.checkpoint.spec import Activation
from llmkit.kernels.codes import Codes, Coding
from llmkit.kernels.collectives import Collectives, Neighbours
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
    matrix_of,
    reordered,
)
from llmkit.util.progress_board import LAYER, NO_LAYER, Phase, ProgressBoard


class Kernels(ABC):
    """The operations that a model runs on a device. Each back end implements all of them."""

    name: ClassVar[str]
    invariant: bool  # whether a row's result is bit for bit the same in any batch
    activation_dtype = torch.float32
    device: torch.device
    board: ProgressBoard  # long kernels also advance it as they run
    peers: Collectives | None = None  # set if there are several tensor-parallel ranks
    neighbours: Neighbours | None = None  # set if there are several pipeline stages

    arena: Arena | None = None  # where matrices are allocated, if not by PyTorch
    cache_block_dim = 0  # the dimension of `cache_shapes` that runs over the blocks

    chunks_recurrence = False  # if so, `States` have pending inputs
    packs_gguf = True  # whether `new_quantized` takes GGUF's types
    fuses_gating = False  # if so, models call `gated_linear` and `gated_expert_linear`

    # Logits are computed for this many rows at a time, so prompt logprobs need no extra memory.
    head_rows = 96
    # If set, a forward pass is padded to the next of these sizes, and only these are recorded.
    padded_rows: Sequence[int] = ()
    row_classes: Sequence[int] = ()  # batch sizes that together reach every variant of every kernel
    compiles_variants = False  # if so, a variant compiles at its first call, so warm-up runs all

    def call(self, function: Callable[[], None]) -> None:
        """Run Python at this point of the step, also when the step is replayed."""
        function()

    def enter_phase(self, phase: Phase) -> None:
        """Mark the phase that the following calls belong to. `record` does not capture this."""
        self.board.cells[LAYER] = NO_LAYER
        self.board.enter(phase)

    def show_progress(self) -> None:  # noqa: B027
        """Update the progress board, for a device that runs asynchronously."""

    def begin_serving(self) -> None:  # noqa: B027
        """Called once, when the warm-up is over."""

    def enter_head_rows(self, rows: Tensor) -> None:  # noqa: B027
        """Note that the next calls see only these rows of the head's tile. A trace needs that."""

    def enter_crop(self, slot: int, position: int) -> None:  # noqa: B027
        """Note that the next calls encode the crop at this position. A trace needs that."""

    def enter_layer(self, index: int) -> None:
        """Mark the layer that the following calls belong to, or NO_LAYER."""
        self.board.cells[LAYER] = index
        self.board.advance()

    def all_reduce(self, x: Tensor) -> None:
        """Sum `x` over the ranks, in place."""
        if peers := self.peers:
            self._communicate(lambda: peers.sum(x, self.add_in_order))

    def all_gather(self, x: Tensor, widths: Sequence[int], out: Tensor) -> None:
        """Concatenate the ranks' `x` along the columns. It needs more than one rank."""
        peers = self.peers
        assert peers
        self._communicate(lambda: peers.join_columns(x, widths, out))

    def receive(self, batch: Batch, *rows: Tensor) -> None:
        """Fill `rows` with what the previous pipeline stage sent for `batch`."""
        neighbours = self.neighbours
        assert neighbours
        self._communicate(lambda: neighbours.receive(rows), Phase.HANDING_OVER)

    def send(self, *rows: Tensor) -> None:
        neighbours = self.neighbours
        assert neighbours
        self._communicate(lambda: neighbours.send(rows), Phase.HANDING_OVER)

    def _communicate(self, collective: Callable[[], None], phase: Phase = Phase.COLLECTIVE) -> None:
        def run() -> None:
            with self.board.communicating(phase):
                collective()

        self.call(run)

    def add_in_order(self, terms: Tensor, out: Tensor) -> None:
        """Sum `[ranks, size]` over the ranks, from first to last. It is never deferred."""
        first, second, *rest = terms
        torch.add(first, second, out=out)
        for term in rest:
            out += term

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats `calls`. Recording need not run the kernels."""
        return calls

    def compile(self, on_progress: Callable[[int, int], None]) -> None:  # noqa: B027
        """Build or load all code now, so that no step waits for it. Reports (done, total)."""

    def check_block_size(self, block_size: int) -> None:  # noqa: B027
        """Raise ConfigError if this back end does not support the block size."""

    def build_id(self) -> str:
        """Identify the build and the hardware, since different ones may round differently."""
        return f"{self.name}, torch {torch.__version__}, {self.device.type}"

    def pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        """Move a `[outputs, inputs]` matrix to the device."""
        matrix = self.new_matrix(len(weight), weight.shape[1], weight.dtype, bias)
        self.write_rows(matrix, 0, weight)
        return self.finish(matrix)

    def finish(self, matrix: Matrix, *, many_rows: bool = False) -> Matrix:
        """Return the final form of a matrix, once all of its rows are written.

        With `many_rows`, only `linear` uses it, on enough rows to be bound by arithmetic.
        """
        return matrix

    @abstractmethod
    def new_matrix(
        self, outputs: int, inputs: int, dtype: torch.dtype, bias: Tensor | None
    ) -> Matrix:
        """Allocate a matrix of zeros."""

    @abstractmethod
    def write_rows(self, matrix: Matrix, first: int, weight: Tensor) -> None:
        """Pack the weights of the outputs from `first` on."""

    @abstractmethod
    def new_quantized(
        self, outputs: int, inputs: int, coding: Coding, bias: Tensor | None
    ) -> Matrix:
        """Allocate a quantized matrix of zeros. `embed` takes only int8 and GGUF's types."""

    @abstractmethod
    def write_codes(self, matrix: Matrix, first: int, codes: Codes) -> None:
        """Pack the codes of the outputs from `first` on. Each output is written once."""

    @abstractmethod
    def unpack(self, matrix: Matrix) -> Tensor:
        """Return `data` in the reference kernels' layout: the original weight, or its codes."""

    def for_reference(self, *arguments: Any) -> list[Any]:
        """Convert a call's arguments, so that the reference kernels can repeat the call."""

        def convert(each: Any) -> Any:
            if isinstance(each, Experts):
                return dataclasses.replace(each, matrix=convert(each.matrix))
            if isinstance(each, Matrix):
                return dataclasses.replace(each, data=self.unpack(each), input_order=None)
            return each

        converted = list(map(convert, arguments))
        if matrix := matrix_of(arguments):
            routes = arguments[2] if isinstance(arguments[1], Experts) else None
            converted[0] = self.rounded(reordered(arguments[0], matrix, routes), matrix)
        return converted

    def rounded(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Return `x` with the values that a product with `matrix` uses."""
        return x

    @abstractmethod
    def cache_shapes(
        self, num_blocks: int, block_size: int, kv_heads: int, head_dim: int
    ) -> list[tuple[int, ...]]:
        """The shapes of one layer's keys and of its values. A latent has the latter."""

    def cache_positions(self, block_size: int, dtype: torch.dtype) -> list[Tensor]:
        """The position of each key and value in its block. It broadcasts to one block's shapes."""
        return [torch.arange(block_size).view(-1, 1, 1)] * 2

    @abstractmethod
    def unpack_cache(self, cache: KVCache, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """These blocks' keys and values, each `[blocks, block_size, kv_heads, head_dim]`."""

    @abstractmethod
    def embed(self, table: Matrix, first_token: int, batch: Batch, out: Tensor) -> None:
        """Look up each row's token. The table starts at `first_token`; others give zeros."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Here and in `expert_linear`, `out` may be some of a wider tensor's columns."""

    @abstractmethod
    def lora_shrink(self, x: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> None:
        """Write `x @ A.T` of each row's adapter to `out`, which is float32.

        Module m's part of a row begins at `m * max_rank`. Rows without an adapter are not written.
        """

    @abstractmethod
    def lora_embed(
        self, lora: LoraWeights, first_token: int, batch: Batch, rows: LoraRows, out: Tensor
    ) -> None:
        """Like `lora_shrink`, where `x` is 1 at the row's token minus `first_token`, if at all."""

    @abstractmethod
    def lora_expand(self, shrunk: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> None:
        """Add `shrunk @ B` of each row's adapter to `out`."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None: ...

    @abstractmethod
    def add_rms_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        """Add `x` to `residual` in place, and write the norm of the sum."""

    @abstractmethod
    def silu_mul(self, gate_up: Tensor, out: Tensor) -> None:
        """silu(first half) * second half."""

    @abstractmethod
    def gelu_mul(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        """gelu(gate) * up, with the tanh approximation. Each may be a wider tensor's columns."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor | None, out: Tensor) -> None:
        """Write `x + y`, or else `x`. `out` may be `x`, or some of a wider tensor's columns."""

    @abstractmethod
    def clamped_swiglu(self, gate_up: Tensor, alpha: float, limit: float, out: Tensor) -> None:
        """gate * sigmoid(alpha * gate) * (up + 1), where gate <= limit and |up| <= limit."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float, cap: float | None = None) -> None:
        """Multiply `x` in place. With a soft cap, then replace it with cap * tanh(x / cap)."""

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """`linear`, and then `silu_mul`."""
        self.linear(x, matrix, gate_up := x.new_empty(len(out), matrix.outputs))
        self.silu_mul(gate_up, out)

    def gated_expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> None:
        """`expert_linear`, and then `silu_mul`."""
        gate_up = x.new_zeros(len(out), experts.outputs)
        self.expert_linear(x, experts, routes, gate_up)
        self.silu_mul(gate_up, out)

    @abstractmethod
    def rope_and_cache(
        self, qkv: Tensor, table: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None
    ) -> None:
        """Normalise and rotate queries and keys in place, and store keys and values.

        A row of `table` holds a position's cosines, then its sines. A head's dimensions past
        the table's width are not rotated.
        """

    @abstractmethod
    def cache_latent(
        self, inputs: LatentInputs, table: Tensor, batch: Batch, cache: KVCache, queries: Tensor
    ) -> None:
        """Store each row's normalised latent, followed by its rotated key.

        Each head of `queries` gets its absorbed part, followed by its rotated part.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> None:
        """Attention of the queries in `qkv` over the cache. It is causal by default."""

    @abstractmethod
    def sigmoid_mul(self, gate: Tensor, x: Tensor) -> None:
        """Multiply `x` in place by sigmoid(gate)."""

    @abstractmethod
    def gated_norm(self, gate: Tensor, weight: Tensor, eps: float, x: Tensor) -> None:
        """In place, the RMS norm of each head of `len(weight)` values, times silu(gate)."""

    @abstractmethod
    def route(self, logits: Tensor, router: MoERouter, out: Routes) -> None:
        """Choose each row's experts from its leading float32 logits. Ties go to the lowest id."""

    @abstractmethod
    def expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> None:
        """Write a row for each choice of a local expert. `x` has a row per token or per choice."""

    @abstractmethod
    def mix_experts(
        self,
        outputs: Tensor,
        routes: Routes,
        shared: Tensor | None,
        gates: Tensor | None,
        out: Tensor,
    ) -> None:
        """Write the weighted sum of local experts, plus shared * sigmoid(last column of gates)."""

    @abstractmethod
    def convolve(self, x: Tensor, taps: Tensor, batch: Batch, states: States, out: Tensor) -> None:
        """silu of each channel's causal convolution. `taps`: `[width, channels]`, oldest first."""

    @abstractmethod
    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
    ) -> None:
        """For each token and head, with q and k scaled to length 1, and (b, a) the float32 rates:

        memory *= exp(-decays[0] * softplus(a + decays[1]))
        memory += outer(k, v - k @ memory) * sigmoid(b)
        out = q @ memory / sqrt(key_dim)
        """

    @abstractmethod
    def add_rows(self, table: Tensor, rows: Tensor, x: Tensor) -> None:
        """Add `table[rows]` to `x` in place. A row of -1 adds nothing.

        The table is float32, or has the activations' type.
        """

    @abstractmethod
    def layer_norm(
        self, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> None:
        """Replace `x` with the layer norm of `x + update`."""

    @abstractmethod
    def activate(self, x: Tensor, function: Activation) -> None:
        """Apply the function to each value, in place."""

    @abstractmethod
    def encoder_attention(self, qkv: Tensor, batch: Batch, heads: int, out: Tensor) -> None:
        """Attention of each row over all rows of its span, scaled by head_dim ** -0.5."""

    @abstractmethod
    def pool(self, x: Tensor, firsts: Tensor, lasts: Tensor, takes_max: bool, out: Tensor) -> None:
        """Write to `out[i]` the mean or maximum of the rows `firsts[i]` through `lasts[i]`."""

    @abstractmethod
    def gather_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        """Write `x[rows]` to `out`. A row of -1 leaves its row of `out` alone."""

    @abstractmethod
    def scatter_columns(self, x: Tensor, columns: Tensor, out: Tensor) -> None:
        """Write column i of `x` to column `columns[i]` of `out`, and leave the others alone."""

    @abstractmethod
    def all_finite(self, x: Tensor, out: Tensor) -> None:
        """Write an int32 for each row: 1 if it has no NaN or infinity."""

    @abstractmethod
    def checksum(self, logits: Tensor, out: Tensor) -> None:
        """Write an int64 for each row: the sum of bits[i] * (2 * i + 1), modulo 2**64.

        Integer sums do not depend on their order, and changing any one value changes this sum.
        """

    @abstractmethod
    def add_checksums(self, entries: Entries, places: Tensor, fills: Tensor, out: Tensor) -> None:
        """Add to `out[i]` the checksum of the first `fills[i]` positions of entry `places[i]`.

        That is the sum of word n * (n * CHECKSUM_FACTOR + 1), with both cut to 32 unsigned bits,
        modulo 2**64.
        """

    @abstractmethod
    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        """Write each row's next token to `out`, and a sampled one to the history too.

        The order is vLLM's: mask, bias, penalties, temperature, min-p, top-k, top-p. A filter keeps
        every token that ties with one that it keeps. The winner has the largest sum of score and
        Gumbel noise, and is a valid id even if the logits are not finite.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, out: Scores) -> None:
        """The log probability and rank of each row's token, and its likeliest alternatives."""
