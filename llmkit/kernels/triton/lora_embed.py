"""The lookup that takes the place of LoRA's first product in an embedding."""

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import Batch, LoraRows, LoraWeights
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit
from llmkit.kernels.triton.lora import slot_operands


def lora_embed(
    lora: LoraWeights, first_token: int, batch: Batch, rows: LoraRows, out: Tensor
) -> Call:
    assert lora.modules == 1, "an embedding is one module"
    return call(
        _lora_embed,
        (len(out),),
        lora.a,
        batch.history,
        batch.slots,
        batch.positions,
        out,
        first_token,
        lora.a.shape[-1],
        batch.history.stride(0),
        out.stride(0),
        **slot_operands(lora, rows),
        BLOCK=triton.next_power_of_2(lora.max_rank),
    )


@jit
def _lora_embed(
    a: tl.tensor,
    history: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    history_stride: tl.tensor,
    out_stride: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    ranks: tl.tensor,
    slot_count: tl.tensor,
    max_rank: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    place, i = tl.program_id(0), tl.arange(0, SLOTS)
    is_earlier = (i < slot_count) & (tl.load(bounds + i + 1, i < slot_count, 0) <= place)
    slot = tl.sum(is_earlier.to(tl.int64), 0)
    if slot >= slot_count:
        return
    row = tl.load(order + place).to(tl.int64)
    at = tl.load(slots + row).to(tl.int64) * history_stride + tl.load(positions + row)
    token, line = tl.load(history + at) - first_token, tl.arange(0, BLOCK)
    rank = tl.load(ranks + slot)
    found = line < tl.where((token >= 0) & (token < tokens), rank, 0)
    values = tl.load(a + (slot * max_rank + line) * tokens + token, found, 0.0)
    tl.store(out + row * out_stride + line, values.to(tl.float32), line < rank)
