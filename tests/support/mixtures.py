"""Runs the expert and recurrent kernels, to compare back ends and batches."""

import itertools

import torch
from hypothesis import strategies as st

from llmkit.checkpoint.cache_specs import RecurrentSpec
from llmkit.checkpoint.spec import MoeSpec
from llmkit.kernels.operands import Batch, Experts, MoERouter, Routes, States
from tests.support.kernels import ints

mixtures = st.builds(
    lambda groups, size, kept, **rules: MoeSpec(
        layers=(), experts=groups * size, groups=groups, kept_groups=min(kept, groups), **rules
    ),
    groups=st.integers(1, 3),
    size=st.integers(3, 5),
    kept=st.integers(1, 3),
    per_token=st.integers(1, 3),
    intermediate_size=st.integers(1, 70),
    normalised=st.booleans(),
    scale=st.sampled_from([1.0, 2.5]),
    biased_sigmoid=st.booleans(),
    shared_size=st.integers(0, 1),
    shared_gate=st.booleans(),
)


def mix(kernels, moe, rows, part=slice(None), spoil=None, inputs=37):
    """Run `part` of the rows through a rank that lacks the first expert. Buffers start as NaN.

    `spoil` overwrites the first row's router logits.
    """
    torch.manual_seed(0)
    own, width = range(1, moe.experts), moe.intermediate_size
    x, logits, shared = (
        torch.randn(rows, n)[part].clone() for n in (inputs, moe.experts + 1, width)
    )
    if spoil is not None:
        logits[0] = spoil
    bias = torch.randn(moe.experts) if moe.biased_sigmoid else None
    tall = torch.randn(len(own) * Experts.stride_for(width), inputs) / inputs**0.5
    experts, choices = Experts(kernels.pack(tall, None), len(own), width), len(x) * moe.per_token
    routes = Routes(
        ints([0] * choices).view(len(x), -1),
        torch.empty(len(x), moe.per_token),
        ints([0] * choices),
        ints([9] * (len(own) + 1)),
    )
    products, out = torch.full((choices, width), torch.nan), torch.full_like(shared, torch.nan)
    kernels.route(logits, MoERouter(moe, own, bias), routes)
    kernels.expert_linear(x, experts, routes, products)
    gates = logits if moe.shared_gate else None
    kernels.mix_experts(products, routes, shared if moe.shared_size else None, gates, out)
    return routes.experts, out


def recur(
    kernels,
    lengths,
    key_heads,
    group,
    key_dim,
    value_dim,
    taps,
    chunk=None,
    chunked=None,
    rollback=0,
):
    """Run a batch through the delta net, `chunk` tokens of each a step. States start as NaN.

    With `rollback`, all but a step's first token are drafts, and some wrong drafts follow them.
    """
    torch.manual_seed(0)
    heads, dtype = key_heads * group, kernels.activation_dtype
    channels, width = 2 * key_heads * key_dim + heads * value_dim, heads * value_dim
    given = [torch.randn(length, channels + 2 * heads + width) for length in lengths]
    weights, decays, norm = (
        torch.randn(taps, channels),
        torch.rand(2, heads),
        torch.randn(value_dim),
    )
    shapes = (taps - 1, channels), (heads, key_dim, value_dim)
    spec = RecurrentSpec(*shapes, channels * dtype.itemsize + 8 * heads)
    shapes = spec.shapes(kernels.chunks_recurrence if chunked is None else chunked, rollback)
    states = States(
        **{k: torch.full((len(lengths), *shape), torch.nan) for k, shape in shapes.items()}
    )
    results = {}
    chunk = chunk or max(lengths)
    start = 0
    while start < max(lengths):
        end, wrong = start + chunk, 0
        if rollback:  # the first token is certain, and the others are drafts
            drafts = min(chunk - 1 + rollback // 2, rollback, 15 - (start + 1) % 16)
            end = start + min(chunk, 1 + drafts)
            wrong = start + 1 + drafts - end
        spans = [range(start, min(end + wrong, length)) for length in lengths]
        rows = [(slot, position) for slot, span in enumerate(spans) for position in span]
        slots, positions = ints(rows).T.contiguous()
        bounds = ints([0, *itertools.accumulate(map(len, spans))])
        batch = Batch(slots, positions, slots, slots, slots, bounds)
        parts = torch.stack([given[slot][p] * (1 if p < end else -2) for slot, p in rows]).split(
            [channels, 2 * heads, width], 1
        )
        x, rates, gate = (part.contiguous() for part in parts)
        x, gate = x.to(dtype), gate.to(dtype)
        qkv, out = torch.empty_like(x), torch.empty_like(gate)
        kernels.convolve(x, weights, batch, states, qkv)
        kernels.delta_rule(qkv, rates, decays, batch, states, out)
        kernels.gated_norm(gate, norm, 1e-2, out)
        kernels.sigmoid_mul(gate, out)
        results |= zip(rows, out, strict=True)
        start = end
    return torch.stack([results[key] for key in sorted(results)])


def recurrences(longest):
    lengths, sizes = st.lists(st.integers(1, longest), min_size=1, max_size=3), st.integers(1, 40)
    return st.tuples(lengths, st.integers(1, 2), st.integers(1, 2), sizes, sizes, st.integers(2, 4))
