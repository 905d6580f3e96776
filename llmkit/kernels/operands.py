"""The structures that kernels take besides tensors: weights, caches, and a step's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from llmkit.checkpoint.spec import MoeSpec
from llmkit.kernels.codes import Groups


class PackedBF16(NamedTuple):
    """What the CPU kernels need to restore bfloat16 weights from their 12-bit packing."""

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
    packed_12bit: PackedBF16 | None = None
    # If set, the matrix's input k is x[input_order[k]], or 0 where that is -1. It is int32, and has
    # a row for each expert.
    input_order: Tensor | None = None


@dataclass(frozen=True)
class Experts:
    """The experts' matrices, stacked into one. Expert i begins at row `i * stride`."""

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
class LoraWeights:
    """The adapters of a linear layer, whose outputs are those of several modules, side by side.

    Module m of slot s has the rank `ranks[s, m]`. Its entries past that rank may hold anything.
    """

    a: Tensor  # [slots, modules, max_rank, inputs]
    b: Tensor  # [slots, max_rank, outputs]
    ranks: Tensor  # [slots, modules], int32; 0 if the slot's adapter leaves the module alone
    bounds: tuple[int, ...]  # module m has the outputs from bounds[m] to bounds[m + 1]
    name: str = ""

    @property
    def modules(self) -> int:
        return self.a.shape[1]

    @property
    def max_rank(self) -> int:
        return self.a.shape[2]


@dataclass(frozen=True)
class LoraRows:
    """The rows that have an adapter, in int32."""

    order: Tensor  # [rows]: those rows, sorted by slot, and then any values
    bounds: Tensor  # [slots + 1]: slot s has those from order[bounds[s]] to order[bounds[s + 1]]


@dataclass(frozen=True)
class MoERouter:
    moe: MoeSpec
    own: range  # the experts of this rank
    bias: Tensor | None  # [experts]: affects which experts are chosen, but not their weights
    scales: Tensor | None = None  # [experts]: multiplies the final weights


@dataclass(frozen=True)
class Routes:
    """The experts chosen for each row. Choice c is row c // per_token's (c % per_token)th best."""

    experts: Tensor  # [rows, per_token]: an index into this rank's experts, or -1 for another's
    weights: Tensor  # [rows, per_token], float32
    order: Tensor  # [rows * per_token]: the choices, sorted by expert
    bounds: Tensor  # [own + 1]: expert i has those from order[bounds[i]] to order[bounds[i + 1]]

    @classmethod
    def to_all(cls, rows: int, count: int, device: torch.device) -> "Routes":
        """Every row chooses each of `count` experts in turn, as for a product with each head."""
        choices = torch.arange(rows * count, dtype=torch.int32, device=device).view(rows, count)
        bounds = torch.arange(count + 1, dtype=torch.int32, device=device) * rows
        weights = torch.ones((rows, count), dtype=torch.float32, device=device)
        return cls(choices % count, weights, choices.T.flatten(), bounds)


@dataclass(frozen=True)
class States:
    """One layer's float32 recurrent states, by slot. A span at position 0 starts from zeros.

    After rejected draft tokens, a span starts before the end of the last one. So `memories` may lag
    behind, with the inputs that they lack in `pending` or in `deferred`.
    """

    recent: Tensor  # [slots, kept, channels]: the convolution's input at position p is at p % kept
    memories: Tensor  # [slots, heads, key_dim, value_dim]
    # [slots, chunk, words]: the recurrence's inputs at position p are at p % chunk. With these,
    # `memories` are as they were at the start of the current chunk.
    pending: Tensor | None = None
    # [slots, heads, words]: an int32 position, and then the updates from that position on. Each is
    # a key, a value, a decay and a strength. A span defers as many as fit, but never its first.
    deferred: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in vars(self).values() if each is not None]

    def pending_inputs(self, qkv: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the views of `pending` that hold rows of `qkv` and rows of `rates`."""
        assert self.pending is not None
        own_qkv = self.pending.view(qkv.dtype)[..., : qkv.shape[1]]
        return own_qkv, self.pending[..., -rates.shape[1] :]


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, in the layout of the back end that made them.

    The blocks of either need not be adjacent in memory.
    """

    keys: Tensor
    values: Tensor
    block_size: int
    kv_heads: int
    head_dim: int
    window: int = 0  # how many positions a query sees, its own included; 0 is all
    group: int = 0  # the cache group, whose block tables the layer uses
    attention_scale: float | None = None  # if it is not the usual one
    # [query heads], float32: the score of an extra key that every query sees, and whose value is 0.
    sinks: Tensor | None = None
    # An FP8 cache holds bytes: the E4M3 code of each key or value, divided by its scale.
    scales: tuple[float, float] = (1.0, 1.0)
    clipped: Tensor | None = None  # an int32, only for FP8: set if a value was beyond the range
    latent_dim: int = 0  # if set, `values` is `keys`, and a key begins with its value of this size
    is_shared: bool = False  # another layer writes it
    first_position: int = 0  # no query sees an earlier one
    bidirectional: bool = False  # see `Batch.last_seen`

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def new_heads(self) -> int:
        """How many key heads follow the queries in a row of `qkv`. As many value heads follow."""
        return 0 if self.is_shared or self.latent_dim else self.kv_heads

    @property
    def softmax_scale(self) -> float:
        """What the product of a query and a key is multiplied by."""
        return self.attention_scale or self.head_dim**-0.5


@dataclass(frozen=True)
class HeadNorms:
    """The RMS norm of each head."""

    weights: Tensor  # [2 or 3, head_dim]: of queries, of keys, and of values if they have a norm
    eps: float


@dataclass(frozen=True)
class LatentInputs:
    """What multi-head latent attention projects from each row."""

    absorbed: Tensor  # [rows, heads * latent_dim]: each query's part that multiplies the latent
    rotary: Tensor  # [rows, heads * rotary_dim]: each query's part that RoPE rotates
    key: Tensor  # [rows, latent_dim + rotary_dim]: the latent, and the one rotary key
    norm: Tensor  # [latent_dim]: the weight of the latent's RMS norm
    eps: float
    interleaved: bool  # whether RoPE pairs neighbours, and not the two halves


@dataclass(frozen=True, eq=False)
class Batch:
    """Each row's slot, position and block table, in int32. A request's rows are consecutive.

    Rows past the last bound are padding: they write to a spare slot and block, and are ignored.
    Each forward pass has its own instance, so kernels may keep what they derive from one.
    """

    slots: Tensor  # [rows]
    positions: Tensor  # [rows]
    tables: Tensor  # [rows]: block i is blocks[tables[row] + i], unless it is behind the window
    blocks: Tensor  # the block tables, end to end
    history: Tensor  # [slots, positions]: every request's tokens
    bounds: Tensor  # [spans + 1]: span i has the rows from bounds[i] to bounds[i + 1], if any
    # [rows]: the row of the RoPE table, if that is not the position.
    rope_rows: Tensor | None = None
    # [rows]: the last position that each row sees in a `bidirectional` layer. It is in the row's
    # span, and is never less than that of the span's row before.
    last_seen: Tensor | None = None

    @property
    def rotations(self) -> Tensor:
        return self.positions if self.rope_rows is None else self.rope_rows

    def last_seen_in(self, cache: KVCache) -> Tensor:
        if cache.bidirectional and self.last_seen is not None:
            return self.last_seen
        return self.positions


@dataclass(frozen=True)
class SamplingMetadata:
    """The sampling parameters for each row of logits."""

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
    mask_starts: Tensor  # [rows]: where the row's mask begins in `masks`, or -1 for none
    masks: Tensor  # token t is allowed if bit t % 32 of the mask's word t // 32 is set


@dataclass(frozen=True)
class Scores:
    """The log probabilities of each row's token. Ranks start at 1, and ties go to the lowest id."""

    logprobs: Tensor  # [rows]
    ranks: Tensor  # [rows]
    top_ids: Tensor  # [rows, n], likeliest first
    top_logprobs: Tensor  # [rows, n]

    @classmethod
    def empty(cls, rows: int, width: int, device: torch.device) -> "Scores":
        return cls(
            logprobs=torch.empty(rows, dtype=torch.float32, device=device),
            ranks=torch.empty(rows, dtype=torch.int32, device=device),
            top_ids=torch.empty((rows, width), dtype=torch.int32, device=device),
            top_logprobs=torch.empty((rows, width), dtype=torch.float32, device=device),
        )


@dataclass(frozen=True)
class Entries:
    """Memory as integers, divided into entries of equal size, such as the blocks of a cache."""

    words: Tensor  # [parts, entries, width], int32; int16 if the layout allows an odd size
    positions: Tensor  # [width], int32: the position within an entry that each word belongs to

    @classmethod
    def undivided(cls, words: Tensor) -> "Entries":
        """Entries that have a single position."""
        return cls(words, torch.zeros(words.shape[2], dtype=torch.int32, device=words.device))


def matrix_of(arguments: Sequence[object]) -> Matrix | None:
    """The weights among a matmul's arguments, or None if they are another kernel's."""
    weights = arguments[1]
    if isinstance(weights, Experts):
        return weights.matrix
    return weights if isinstance(weights, Matrix) else None


def reordered(x: Tensor, matrix: Matrix, routes: Routes | None = None) -> Tensor:
    """Apply the matrix's `input_order`, if any. For experts, that gives a row for each choice."""
    if matrix.input_order is None:
        return x
    padded = torch.nn.functional.pad(x, (0, 1))
    if routes is None:
        return padded.index_select(1, matrix.input_order[0] % padded.shape[1])
    orders = (matrix.input_order % padded.shape[1]).long()[routes.experts.long()]
    return padded.gather(1, orders.view(len(x), -1)).view(-1, matrix.inputs)
