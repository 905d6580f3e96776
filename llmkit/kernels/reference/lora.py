"""LoRA's two products, and the lookup that takes the place of the first in an embedding."""

from collections.abc import Iterator

from torch import Tensor

from llmkit.kernels.operands import Batch, LoraRows, LoraWeights


def lora_shrink(x: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> None:
    for slot, own, module, rank in _updates(lora, rows):
        first = module * lora.max_rank
        out[own, first : first + rank] = x[own].float() @ lora.a[slot, module, :rank].float().T


def lora_embed(
    lora: LoraWeights, first_token: int, batch: Batch, rows: LoraRows, out: Tensor
) -> None:
    for slot, own, module, rank in _updates(lora, rows):
        tokens = batch.history[batch.slots[own], batch.positions[own]] - first_token
        within = tokens.clamp(0, lora.a.shape[-1] - 1)
        columns = lora.a[slot, module, :rank, within].float().T
        out[own, :rank] = columns * (within == tokens)[:, None]


def lora_expand(shrunk: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> None:
    for slot, own, module, rank in _updates(lora, rows):
        first, columns = module * lora.max_rank, slice(*lora.bounds[module : module + 2])
        update = shrunk[own, first : first + rank] @ lora.b[slot, :rank, columns].float()
        out[own, columns] = (out[own, columns] + update).to(out.dtype)


def _updates(lora: LoraWeights, rows: LoraRows) -> Iterator[tuple[int, Tensor, int, int]]:
    """Yield each slot that has rows, with those rows, for each module that it adapts."""
    bounds = rows.bounds.tolist()
    for slot, ranks in enumerate(lora.ranks.tolist()):
        own = rows.order[bounds[slot] : bounds[slot + 1]].long()
        for module, rank in enumerate(ranks):
            if rank and len(own):
                yield slot, own, module, rank
