"""Checks of the encoders' kernels, for every back end: right, and the same bits in any batch."""

import itertools

import torch

from llmkit.kernels.operands import Batch
from tests.support.kernels import ints

_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 5e-6}


def _assert_close(got, wanted):
    tolerance = _TOLERANCE[got.dtype]
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)


def check_row_kernels(kernels, reference, width):
    torch.manual_seed(width)
    x, update = (torch.randn(2, 5, width) * 3 + 1).to(kernels.activation_dtype)
    x[4, 0] = torch.nan
    weight, bias, *table = torch.randn(6, width)
    table, indices = torch.stack(table), ints([3, 0, 0, 2, 1])
    calls = [
        lambda k, x, rows: k.add_rows(table, indices[rows].clone(), x),
        lambda k, x, rows: k.layer_norm(x, None, weight, bias, 1e-12),
        lambda k, x, rows: k.layer_norm(x, update[rows].clone(), weight, bias, 1e-5),
    ]
    for name in ("gelu", "gelu_tanh", "relu", "tanh"):
        calls.append(lambda k, x, rows, name=name: k.activate(x, name))
    for run in calls:
        run(kernels, got := x.clone(), slice(None))
        run(reference, wanted := x.clone(), slice(None))
        run(kernels, alone := x[3:4].clone(), slice(3, 4))
        _assert_close(got, wanted)
        assert torch.equal(alone, got[3:4])


def _attend(kernels, spans, heads):
    qkv, none = torch.cat(spans), ints([])
    ends = [0, *itertools.accumulate(map(len, spans))]
    history = torch.empty(0, max(map(len, spans)) + 1, dtype=torch.int32)
    batch = Batch(none, none, none, none, history, ints([*ends, ends[-1], ends[-1]]))
    guarded = torch.full((len(qkv) + 1, qkv.shape[1] // 3), 7.0, dtype=qkv.dtype)
    kernels.encoder_attention(qkv, batch, heads, guarded[:-1])
    assert (guarded[-1] == 7).all(), "the kernel wrote past its output"
    return guarded[:-1]


def check_attention(kernels, reference, lengths, heads, head_dim):
    torch.manual_seed(head_dim)
    spans = [torch.randn(n, 3 * heads * head_dim).to(kernels.activation_dtype) for n in lengths]
    spans[0][-1] = torch.nan  # it must reach every row of its span, and no other
    together = _attend(kernels, spans, heads)
    _assert_close(together, _attend(reference, spans, heads))
    for span, rows in zip(spans[1:], together.split(lengths)[1:], strict=True):
        assert torch.equal(_attend(kernels, [span], heads), rows)


def check_pool(kernels, reference, width):
    torch.manual_seed(width)
    x = (torch.randn(60, width) - 2).to(kernels.activation_dtype)
    firsts, lasts = ints([0, 1, 19, 59]), ints([0, 18, 58, 59])
    for takes_max in (False, True):
        got, wanted, alone = torch.empty(4, width), torch.empty(4, width), torch.empty(1, width)
        kernels.pool(x, firsts, lasts, takes_max, got)
        reference.pool(x, firsts, lasts, takes_max, wanted)
        kernels.pool(x[19:59].clone(), ints([0]), ints([39]), takes_max, alone)
        _assert_close(got, wanted)
        assert torch.equal(alone[0], got[2])
        assert torch.equal(got[3], x[59].float())
