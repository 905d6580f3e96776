"""At default limits, the large kernels have enough programs to fill an H100."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llmkit.checkpoint.shapes import SHAPES, with_one_layer_of_each_kind
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import Checkpoint
from llmkit.kernels.operands import Batch, KVCache, Routes
from llmkit.models import load_model
from llmkit.models.loader.weights import Weights
from tests.support.kernels import ints, without_shrinking

MULTIPROCESSORS = 132
FULL = 0.9 * MULTIPROCESSORS  # 128 programs leave four of them idle
ROWS = (1, 64, 2001)  # the last is the mixed step of `test_attention`
LARGE_BYTES = 2**23  # reading less takes an H100 no longer than a launch does
LAYOUTS = list(itertools.product(["llama-3.1-8b", "glm-4.5", "qwen3.5-122b-a10b"], [1, 4, 8]))


@pytest.fixture
def h100(device):
    """Kernels for an H100 that allocate no weights, and only list their launches."""
    from llmkit.kernels.triton.launch import Hardware
    from tests.gpu.cross_compile import UninitializedKernels

    hardware = Hardware("H100", 90, MULTIPROCESSORS, 227 * 2**10)
    kernels = UninitializedKernels(torch.device("cpu"), torch.bfloat16, hardware=hardware)
    kernels.calls = []
    kernels.launch = lambda *calls: kernels.calls.extend(calls)
    return kernels


def batch_of(spans, length):
    """A batch of (first position, rows) spans, in a server for `length` positions."""
    positions = ints([first + row for first, rows in spans for row in range(rows)])
    bounds = ints([0, *itertools.accumulate(rows for _, rows in spans)])
    return Batch(positions, positions, positions * 0, positions, torch.empty(0, length + 1), bounds)


def entries(table):
    return table[1 : 1 + int(table[0, 0])].tolist()


@pytest.fixture
def catalog(h100, monkeypatch, name, ranks):
    monkeypatch.setattr(Weights, "_fill", lambda *_: None)
    spec = with_one_layer_of_each_kind(SHAPES[name])
    checkpoint = Checkpoint(folder="", spec=spec, weights={}, eos_token_ids=())
    return load_model(checkpoint, h100, shard_of(spec, 0, ranks)).catalog


def activations(rows, width):
    return torch.empty(rows, width, dtype=torch.bfloat16)


@pytest.mark.parametrize(("name", "ranks"), LAYOUTS)
def test_matmuls(h100, catalog):
    of_experts = {id(experts.matrix) for experts in catalog.experts}
    large = [
        m for m in catalog.matrices if m.data.nbytes >= LARGE_BYTES and id(m) not in of_experts
    ]
    assert large
    for matrix, rows in itertools.product(large, ROWS):
        h100.linear(activations(rows, matrix.inputs), matrix, activations(rows, matrix.outputs))
        tiles, parts = h100.calls[-1].grid
        assert tiles * parts >= FULL, (matrix.name, rows)


@pytest.mark.parametrize(("name", "ranks"), LAYOUTS[3:])
def test_experts(h100, catalog, name):
    """The grid allows for any routing, so this counts the programs that an even one keeps busy."""
    moe = SHAPES[name].moe
    assert catalog.experts
    for experts, rows in itertools.product(catalog.experts, ROWS):
        chosen = torch.empty(rows, moe.per_token, dtype=torch.int32)
        out = activations(chosen.numel(), experts.outputs)
        routes = Routes(chosen, chosen, chosen, chosen)
        h100.expert_linear(activations(rows, experts.matrix.inputs), experts, routes, out)
        launch = h100.calls[-1]
        busy = experts.count * (1 - (1 - moe.per_token / moe.experts) ** rows)
        across = -(-experts.outputs // launch.options["COLUMNS"])
        assert round(busy) * across * launch.grid[1] >= FULL, (experts.matrix.name, rows)


@pytest.mark.parametrize(("name", "ranks"), LAYOUTS)
@pytest.mark.parametrize(
    "spans",
    [
        [(40_000, 1)],
        pytest.param([(1000, 1)] * 64, marks=pytest.mark.full),
        [(100_000, 1), (0, 2000)],
    ],
    ids=["one", "64", "mixed"],
)
def test_attention(h100, triton_in, device, name, ranks, spans):
    spec, rows = SHAPES[name], sum(rows for _, rows in spans)
    shard = shard_of(spec, 0, ranks)
    heads, kv_heads = len(shard.heads.kept), len(shard.kv_heads.kept)
    with device:
        qkv = torch.empty(rows, heads * spec.head_dim, dtype=torch.bfloat16)
        cache = KVCache(qkv, qkv, 16, kv_heads, spec.head_dim)
        h100.attention(qkv, batch_of(spans, spec.max_positions), cache, qkv)
    planning, *_, segments, _ = h100.calls
    triton_in().launch(planning)
    tasks = entries(segments.arguments[0])
    assert len(tasks) == sum(first // 256 + 1 for first, rows in spans if rows == 1)
    assert min(len(tasks) * kv_heads, segments.grid[0]) >= MULTIPROCESSORS


@given(
    st.lists(
        st.tuples(st.integers(0, 3000), st.sampled_from([0, 1, 3, 17, 40, 200])),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from([0, 100, 700]),
    st.sampled_from([5, 60, 5000]),
)
@without_shrinking(15)
def test_a_plan_covers_each_row_once_within_its_memory(triton_in, device, spans, window, capacity):
    from llmkit.kernels.triton.attention_plan import Division, make_plan

    with device:
        batch = batch_of([*spans, (0, 1)], 3200)
        plan, planning = make_plan(batch, Division(window, 32, 16, capacity))
    triton_in().launch(planning)
    positions, written = batch.positions.tolist(), {}
    for top, rows, first, _, segment, part, stride, _ in entries(plan.tasks):
        assert first == positions[top]
        for row in range(rows):
            assert written.setdefault(part + row * stride, (top + row, segment)) == (
                top + row,
                segment,
            )
    assert set(written) <= set(range(capacity))
    covered = [top + row for top, rows, *_ in entries(plan.tiles) for row in range(rows)]
    for row, part, count, *_ in entries(plan.joins):
        oldest = max(positions[row] + 1 - window, 0) if window else 0
        seen = range(oldest // 256, positions[row] // 256 + 1)
        assert [written[part + n] for n in range(count)] == [(row, segment) for segment in seen]
        covered.append(row)
    assert sorted(covered) == list(range(len(positions)))
