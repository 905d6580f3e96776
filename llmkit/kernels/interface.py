"""What a model may ask of a device.

Kernels write into tensors that the caller owns, and read every length but the number of rows
from a tensor. So the calls of one step can be recorded, and replayed for any other step with as
many rows. Activations are contiguous `[rows, width]` tensors of `Kernels.activation_dtype`; logits
are float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from llmkit.checkpoint.spec import MoeSpec
from llmkit.kernels.codes import Codes, Coding, Groups
from llmkit.kernels.collectives import Collectives, Neighbours
from llmkit.util.progress_board import LAYER, NO_LAYER, Board, Phase


class PackedBF16(NamedTuple):
    """What it takes to restore bfloat16 weights from the 12 bits that the cpu kernels keep."""

    base: int
    spilled: Tensor


@dataclass(frozen=True)
class Matrix:
    """The weights of `y = x @ W.T + bias`, in the layout of the back end that packed them."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    name: str = ""  # in the checkpoint
    groups: Groups | None = None  # if `data` holds codes
    squeezed: PackedBF16 | None = None


@dataclass(frozen=True)
class Experts:
    """Matrices of one shape, stacked in a tall one. Expert i begins at its row `i * stride`."""

    matrix: Matrix
    count: int
    outputs: int

    @staticmethod
    def stride_for(outputs: int) -> int:
        return -(-outputs // 32) * 32  # a whole number of any back end's panels

    @property
    def stride(self) -> int:
        return self.stride_for(self.outputs)


@dataclass(frozen=True)
class MoERouter:
    moe: MoeSpec
    own: range  # the experts of this rank
    bias: Tensor | None  # [experts]: sways the choice, and not the weights


@dataclass(frozen=True)
class Routes:
    """Where a step's rows go. Choice c is the (c % per_token)th best of row c // per_token."""

    experts: Tensor  # [rows, per_token]: among this rank's own, or -1 for another rank's
    weights: Tensor  # [rows, per_token], float32
    order: Tensor  # [rows * per_token]: the choices, sorted by expert
    bounds: Tensor  # [own + 1]: expert i has those from order[bounds[i]] to order[bounds[i + 1]]


@dataclass(frozen=True)
class States:
    """One layer's recurrent states, by slot, in float32. A span from position 0 ignores its own."""

    recent: Tensor  # [slots, kept, channels]: the convolution's input at position p is at p % kept
    memories: Tensor  # [slots, heads, key_dim, value_dim]


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, in the layout of the back end that made them."""

    keys: Tensor
    values: Tensor
    block_size: int
    kv_heads: int
    head_dim: int
    window: int = 0  # how many positions a query sees, its own included; 0 is all


@dataclass(frozen=True)
class HeadNorms:
    """The RMS norm of each query head and each key head."""

    weights: Tensor  # [2, head_dim]: of queries, and of keys
    eps: float


@dataclass(frozen=True)
class Batch:
    """Where each row of a step belongs. A request's rows are adjacent and in order. All int32.

    Rows past the last bound are padding: they have a slot and a block to write to, and their
    results mean nothing.
    """

    slots: Tensor  # [rows]
    positions: Tensor  # [rows]
    tables: Tensor  # [rows]: where the row's block table starts in `blocks`
    blocks: Tensor  # the block tables, end to end
    history: Tensor  # [slots, positions]: every request's tokens
    bounds: Tensor  # [spans + 1]: span i has the rows from bounds[i] to bounds[i + 1], if any


@dataclass(frozen=True)
class SamplingMetadata:
    """How the token after each row of logits is chosen."""

    spans: Tensor  # [rows]: the row's index into the arrays of spans below
    positions: Tensor  # [rows]
    samples: Tensor  # [rows]: 0 if the next token is given
    history: Tensor

    slots: Tensor
    prompt_lens: Tensor
    seeds: Tensor  # int64
    temperatures: Tensor
    top_ks: Tensor
    top_ps: Tensor
    min_ps: Tensor
    repetition_penalties: Tensor
    presence_penalties: Tensor
    frequency_penalties: Tensor
    bias_ends: Tensor  # [spans + 1]: span i has the entries from bias_ends[i] to bias_ends[i + 1]
    bias_ids: Tensor
    bias_values: Tensor
    mask_starts: Tensor  # [spans]: where the span's mask begins in `masks`, or -1 for none
    masks: Tensor  # token t is allowed if bit t % 32 of the mask's word t // 32 is set


@dataclass(frozen=True)
class Scores:
    """Log probabilities, a row each. Ranks start at 1, and ties go to the lowest id."""

    logprobs: Tensor  # [rows]
    ranks: Tensor  # [rows]
    top_ids: Tensor  # [rows, n], likeliest first
    top_logprobs: Tensor  # [rows, n]


def entries_of(blocks: Tensor, per_block: int) -> Tensor:
    """The indices of all entries of `blocks`, in an array with `per_block` entries a block."""
    within = torch.arange(per_block, device=blocks.device)
    return (blocks.long()[:, None] * per_block + within).flatten()


class Kernels(ABC):
    name: ClassVar[str]
    invariant: bool  # whether a row's result is bit for bit the same in any batch
    activation_dtype = torch.float32
    device: torch.device
    board: Board  # every back end counts its work there, inside long kernels too
    peers: Collectives | None = None  # set once several ranks have met
    neighbours: Neighbours | None = None  # the same, for several stages

    # Logits exist for this many rows at a time, so prompt logprobs need no memory of their own.
    head_rows = 96
    # If there are any, a pass is padded to the next of these, and only these are recorded.
    padded_rows: Sequence[int] = ()
    row_classes: Sequence[int] = ()  # passes of these sizes reach every variant of every kernel
    compiles_variants = False  # each at its first call, so all of them must run before serving

    def call(self, function: Callable[[], None]) -> None:
        """Run Python at this point of the step, also when the step is replayed."""
        function()

    def enter_phase(self, phase: Phase) -> None:
        """Say which phase the following calls belong to. It is not recorded."""
        self.board.cells[LAYER] = NO_LAYER
        self.board.enter(phase)

    def show_progress(self) -> None:  # noqa: B027
        """Bring the board up to date, on a device that works behind the host's back."""

    def begin_serving(self) -> None:  # noqa: B027
        """The warm-up is over."""

    def enter_layer(self, index: int) -> None:
        """Say which layer the following calls belong to, or NO_LAYER."""
        self.board.cells[LAYER] = index
        self.board.advance()

    def all_reduce(self, x: Tensor) -> None:
        """Sum `x` over the ranks, in place."""
        if peers := self.peers:
            self._meet(lambda: peers.sum(x, self.add_in_order))

    def all_gather(self, x: Tensor, widths: Sequence[int], out: Tensor) -> None:
        """Put the ranks' `x` side by side. Only for more than one rank."""
        peers = self.peers
        assert peers
        self._meet(lambda: peers.join_columns(x, widths, out))

    def receive(self, batch: Batch, *rows: Tensor) -> None:
        """Fill `rows` with what the stage before has sent for `batch`."""
        neighbours = self.neighbours
        assert neighbours
        self._meet(lambda: neighbours.receive(rows), Phase.HANDING_OVER)

    def send(self, *rows: Tensor) -> None:
        neighbours = self.neighbours
        assert neighbours
        self._meet(lambda: neighbours.send(rows), Phase.HANDING_OVER)

    def _meet(self, collective: Callable[[], None], phase: Phase = Phase.COLLECTIVE) -> None:
        def meet() -> None:
            with self.board.meeting(phase):
                collective()

        self.call(meet)

    def add_in_order(self, terms: Tensor, out: Tensor) -> None:
        """Sum `[ranks, size]` over the ranks, from first to last. It runs at once."""
        first, second, *rest = terms
        torch.add(first, second, out=out)
        for term in rest:
            out += term

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Return a function that does what `calls` does. It may not have run `calls`' kernels."""
        return calls

    def compile(self, on_progress: Callable[[int, int], None]) -> None:  # noqa: B027
        """Build or load all code now, so that no step waits for it. Reports (done, total)."""

    def check_block_size(self, block_size: int) -> None:  # noqa: B027
        """Raise ConfigError if a cache cannot have such blocks."""

    def build_id(self) -> str:
        """Tells apart the builds and hardware that may round differently."""
        return f"{self.name}, torch {torch.__version__}, {self.device.type}"

    def pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        """Move a `[outputs, inputs]` matrix to the device."""
        matrix = self.new_matrix(len(weight), weight.shape[1], weight.dtype, bias)
        self.write_rows(matrix, 0, weight)
        return self.finish(matrix)

    def finish(self, matrix: Matrix) -> Matrix:
        """The matrix to use in place of one whose rows are all written."""
        return matrix

    @abstractmethod
    def new_matrix(
        self, outputs: int, inputs: int, dtype: torch.dtype, bias: Tensor | None
    ) -> Matrix:
        """A matrix of zeros."""

    @abstractmethod
    def write_rows(self, matrix: Matrix, first: int, weight: Tensor) -> None:
        """Pack the weights of the outputs from `first` on."""

    @abstractmethod
    def new_quantized(
        self, outputs: int, inputs: int, coding: Coding, bias: Tensor | None
    ) -> Matrix:
        """A matrix of zeros that stays quantized. `embed` takes one only in int8."""

    @abstractmethod
    def write_codes(self, matrix: Matrix, first: int, codes: Codes) -> None:
        """Pack the codes of the outputs from `first` on. Each output is written once."""

    @abstractmethod
    def unpack(self, matrix: Matrix) -> Tensor:
        """`data` as the reference keeps it: the weight that was packed, or its codes."""

    @abstractmethod
    def new_cache(
        self, num_blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> KVCache:
        """A cache whose content is undefined until it is written."""

    @abstractmethod
    def unpack_cache(self, cache: KVCache, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """These blocks' keys and values, each `[blocks * block_size, kv_heads, head_dim]`."""

    def block_views(self, cache: KVCache) -> list[Tensor]:
        """All of a cache's memory, as views whose first index is the block."""
        return [each.unflatten(0, (-1, cache.block_size)) for each in (cache.keys, cache.values)]

    @abstractmethod
    def embed(self, table: Matrix, first_token: int, batch: Batch, out: Tensor) -> None:
        """Look up each row's token. The table starts at `first_token`; others give zeros."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None: ...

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
    def rope_and_cache(
        self, qkv: Tensor, table: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None
    ) -> None:
        """Normalise and rotate queries and keys in place, and store keys and values.

        A row of `table` holds a position's cosines, then its sines. A head's dimensions past
        the table's width do not turn.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> None:
        """Causal attention of the queries in `qkv` over the cache, scaled by head_dim ** -0.5."""

    @abstractmethod
    def sigmoid_mul(self, gate: Tensor, x: Tensor) -> None:
        """Multiply `x` in place by sigmoid(gate)."""

    @abstractmethod
    def gated_norm(self, gate: Tensor, weight: Tensor, eps: float, x: Tensor) -> None:
        """In place, the RMS norm of each head of `len(weight)` values, times silu(gate)."""

    @abstractmethod
    def route(self, logits: Tensor, router: MoERouter, out: Routes) -> None:
        """Choose each row's experts by its first float32 logits. Ties go to the lowest."""

    @abstractmethod
    def expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> None:
        """Write a row for each choice of this rank's. `x` has one a token, or one a choice."""

    @abstractmethod
    def mix_experts(
        self,
        outputs: Tensor,
        routes: Routes,
        shared: Tensor | None,
        gates: Tensor | None,
        out: Tensor,
    ) -> None:
        """The weighted sum of this rank's choices, plus shared * sigmoid(last column of gates)."""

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
    def gather_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def all_finite(self, x: Tensor, out: Tensor) -> None:
        """Write an int32 for each row: 1 if it has no NaN or infinity."""

    @abstractmethod
    def checksum(self, logits: Tensor, out: Tensor) -> None:
        """Write an int64 for each row: the sum of bits[i] * (2 * i + 1), modulo 2**64.

        Integer sums do not depend on their order, and any one changed value changes this one.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: SamplingMetadata, out: Tensor) -> None:
        """Write each row's next token to `out`, and a sampled one to the history too.

        The order is vLLM's: mask, bias, penalties, temperature, min-p, top-k, top-p. A filter keeps
        every token that ties with one that it keeps. The winner has the largest sum of score and
        Gumbel noise, and is a valid id even if the logits are not finite.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, out: Scores) -> None:
        """The log probability and rank of each row's token, and its likeliest alternatives."""
