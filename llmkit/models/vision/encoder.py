"""What all vision encoders share: patches, their attention, and encoding a few layers at a time."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from llmkit.checkpoint.cache_specs import PagedSpec
from llmkit.checkpoint.vision_spec import VisionSpec
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Batch, HeadNorms, KVCache, Matrix
from llmkit.models.caches import CacheSizes, CacheTensors
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import WeightScope
from llmkit.models.workspace import Workspace
from llmkit.util.progress_board import NO_LAYER

_BLOCK_SIZE = 16
Layer = Callable[[ForwardContext, Tensor], None]  # it updates the hidden states in place


@dataclass
class Encoding:
    """A crop on its way through the encoder."""

    hidden: Tensor  # a row for each patch; the patches of a token are adjacent
    angles: Tensor  # each patch's row of a RoPE table
    layers_done: int = 0
    # In the end, the embeddings of the crop's tokens, and then any that later layers add.
    outputs: list[Tensor] = field(default_factory=list)


class VisionEncoder(ABC):
    """A vision transformer, with the projector to the language model's hidden size."""

    patch_embedding: Matrix
    layers: Sequence[Layer]

    def __init__(self, scope: WeightScope, vision: VisionSpec) -> None:
        self.vision, self._dtype = vision, scope.spec.dtype

    def begin(self, kernels: Kernels, pixels: Tensor) -> Encoding:
        """Embed the patches of `[height, width, 3]` bytes, which are on the device."""
        kernels.enter_layer(NO_LAYER)
        size, merge = self.vision.patch_size, self.vision.merge
        height, width = pixels.shape[0] // size, pixels.shape[1] // size
        places = torch.arange(height * width, device=pixels.device)
        places = places.view(-1, merge, width // merge, merge).transpose(1, 2).flatten()
        ys, xs = places // width, places % width
        patches = self._scaled(pixels.view(height, size, width, size, 3)[ys, :, xs])
        inputs = self._flattened(patches).to(kernels.activation_dtype).contiguous()
        hidden = inputs.new_empty(len(inputs), self.vision.hidden_size)
        kernels.linear(inputs, self.patch_embedding, hidden)
        positions = self._position_embeddings(ys, xs, height, width)
        kernels.add_rows(positions, torch.arange(len(ys), device=ys.device).int(), hidden)
        return Encoding(hidden, self._angles(ys, xs))

    def advance(self, kernels: Kernels, encoding: Encoding, layers: int) -> None:
        """Run the layers until this many are done. The projector follows the last one."""
        ctx = self._context(kernels, encoding)
        for index in range(encoding.layers_done, layers):
            kernels.enter_layer(NO_LAYER)  # this shows progress
            self.layers[index](ctx, encoding.hidden)
            if index in self.vision.deepstack:
                encoding.outputs.append(self._project(ctx, encoding.hidden.clone(), index))
            encoding.layers_done = index + 1
        if encoding.layers_done == len(self.layers):
            encoding.outputs.insert(0, self._project(ctx, encoding.hidden, None))

    @abstractmethod
    def _position_embeddings(self, ys: Tensor, xs: Tensor, height: int, width: int) -> Tensor:
        """A float32 row for each patch, in a crop of `height` by `width` patches."""

    @abstractmethod
    def _project(self, ctx: ForwardContext, hidden: Tensor, after_layer: int | None) -> Tensor:
        """Return a new tensor with a row for each token. It may overwrite `hidden`."""

    def _scaled(self, pixels: Tensor) -> Tensor:
        scale, device = self.vision.pixels, pixels.device
        mean, std = (torch.tensor(each, device=device) for each in (scale.mean, scale.std))
        return (pixels * scale.factor - mean) / std

    def _flattened(self, patches: Tensor) -> Tensor:
        """Order `[patches, height, width, 3]` as the inputs of a convolution's weights."""
        by_channel = patches.permute(0, 3, 1, 2)[:, :, None]
        return by_channel.expand(-1, -1, self.vision.frames, -1, -1).flatten(1)

    def _angles(self, ys: Tensor, xs: Tensor) -> Tensor:
        """By default there is no RoPE: the table rotates one pair of dimensions by nothing."""
        return torch.tensor([1.0, 0.0], device=ys.device).repeat(len(ys), 1)

    def _axial_angles(self, *coordinates: Tensor) -> Tensor:
        """Give each of two coordinates half of the frequencies."""
        half, device = self.vision.head_dim // 2, coordinates[0].device
        periods = self.vision.rope_theta ** (torch.arange(0, half, 2, device=device) / half)
        angles = torch.cat([each[:, None] * (1 / periods) for each in coordinates], dim=1).double()
        return torch.cat([angles.cos(), angles.sin()], dim=1).float()

    def _context(self, kernels: Kernels, encoding: Encoding) -> ForwardContext:
        """The patches are one request's positions, in a KV cache that every layer overwrites."""
        vision, rows = self.vision, len(encoding.hidden)
        spec, blocks = (
            PagedSpec(vision.num_kv_heads, vision.head_dim, self._dtype),
            -(-rows // _BLOCK_SIZE),
        )
        (cache,) = CacheTensors(kernels, [spec], CacheSizes(blocks, _BLOCK_SIZE, 0)).layers
        positions = torch.arange(rows, dtype=torch.int32, device=kernels.device)
        zeros = torch.zeros_like(positions)
        bounds = torch.cat([zeros[:1], zeros[:1] + rows])
        batch = Batch(
            zeros, positions, zeros, positions, zeros[None], bounds, last_seen=zeros + rows - 1
        )
        cache = dataclasses.replace(cast(KVCache, cache), bidirectional=True)
        return ForwardContext(
            kernels, [batch], [cache], [encoding.angles], Workspace(kernels, rows)
        )


def attend(
    ctx: ForwardContext, qkv: Tensor, norms: HeadNorms | None = None, scale: float | None = None
) -> Tensor:
    """Attention of each patch over all patches."""
    cache = dataclasses.replace(cast(KVCache, ctx.caches[0]), attention_scale=scale)
    mixed = ctx.buffer("mixed", qkv.shape[1] - 2 * cache.kv_heads * cache.head_dim)
    ctx.kernels.rope_and_cache(qkv, ctx.rope_tables[0], ctx.batch, cache, norms)
    ctx.kernels.attention(qkv, ctx.batch, cache, mixed)
    return mixed


def multiply(kernels: Kernels, x: Tensor, matrix: Matrix) -> Tensor:
    """The product as a new tensor, for rows that are tokens and not patches."""
    kernels.linear(x, matrix, out := x.new_empty(len(x), matrix.outputs))
    return out


def average_patches(kernels: Kernels, hidden: Tensor, count: int) -> Tensor:
    """The mean of each token's `count` patches."""
    firsts = torch.arange(0, len(hidden), count, dtype=torch.int32, device=hidden.device)
    out = hidden.new_empty(len(firsts), hidden.shape[1])
    kernels.pool(hidden, firsts, firsts + (count - 1), False, out)
    return out
