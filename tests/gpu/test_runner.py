"""The model runner on the Triton kernels, in this process."""

import gc
import logging
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from llmkit.engine.request import Request, TokenParams
from llmkit.util.progress_board import Phase
from tests.support.inline import InlineModel

SMALL = {"max_model_len": 64, "max_seqs": 4, "max_tokens": 32, "max_span": 32}
PIECES = (17, 2, 1)


def requests():
    sampled = {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 1}
    return [
        Request(
            str(n), range(5, 5 + n), TokenParams(max_tokens=3, seed=n, **(sampled if n % 2 else {}))
        )
        for n in (1, 3, 14)
    ]


def trace(model, *, together=True, **sizes):
    batch = requests()
    model.run(*([batch] if together else ([each] for each in batch)), **SMALL | sizes)
    return [(list(request.tokens), list(request.checksums)) for request in batch]


@pytest.fixture
def model_in(tiny_model, triton_in):
    return lambda dtype: InlineModel(tiny_model, triton_in(getattr(torch, dtype)), dtype=dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.full)])
def test_padded_batches_match_eager_single_requests_exactly(model_in, dtype):
    model = model_in(dtype)
    assert trace(model, max_tokens=11) == trace(model, together=False, eager=True, depth=1)


@pytest.mark.gpu
def test_steps_are_graphs_and_nothing_compiles_late(model_in, monkeypatch):
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    model = model_in("bfloat16")
    graphs = trace(model)
    assert len(replays) >= 6
    replays.clear()
    model.kernels.begin_serving()
    assert trace(model, eager=True) == graphs
    assert not replays
    assert model.kernels.launch.late_compiles == 0


def test_the_board_follows_the_device(triton_in, device):
    kernels = triton_in()
    kernels.enter_phase(Phase.FORWARD)
    kernels.enter_layer(3)
    x = torch.ones(2, 8, device=device)
    for _ in range(2):  # only the first marks the layer
        kernels.rms_norm(x, x[0], 0.0, x)
    if device.type == "cuda":
        torch.cuda.synchronize()
    kernels.show_progress()
    mark = kernels.board.read()
    assert mark.label == "forward at layer 3"
    kernels.show_progress()
    assert kernels.board.read().work == mark.work, "polling must not count as progress"


def test_a_compile_while_serving_is_counted_and_logged(device, caplog):
    from llmkit.kernels.triton.launch import Call, Hardware, KernelLauncher

    launcher = KernelLauncher(Hardware())
    launcher._launch = lambda call: call.arguments
    old, new = (Call(requests, (1,), (variant,), {}) for variant in "ab")
    launcher(old)
    launcher.serving = True
    for call in (old, new, new):
        launcher(call)
    assert launcher.late_compiles == 1
    assert caplog.text.count("was compiled while serving") == 1


def test_no_garbage_is_collected_inside_a_capture_and_its_pool_stays(device, monkeypatch):
    from llmkit.kernels.triton.graphs import Graphs

    pools, collecting = [], []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    monkeypatch.setattr(torch.cuda, "graph", lambda _, pool, **__: nullcontext(pools.append(pool)))
    graphs = Graphs()
    for _ in range(3):
        graphs.capture(lambda: collecting.append(gc.isenabled()))
    assert (collecting, gc.isenabled()) == ([False] * 3, True)
    assert pools[0] is None
    assert pools[1] is pools[2] is not None


def test_the_self_test_allows_a_near_tie_of_experts_and_no_more(device):
    from llmkit.engine.worker.selftest import _allowing_near_ties

    wanted = torch.arange(20).view(10, 2)
    for swapped, allowed in ((1, True), (3, False)):
        got = torch.cat([wanted[:swapped].flip(1), wanted[swapped:]])
        assert torch.equal(_allowing_near_ties(got, wanted), got) == allowed


def run_self_test(model):
    from llmkit.engine.worker.selftest import replace_failing_kernels

    replace_failing_kernels(model.model, model.kernels, 16, PIECES)


def test_the_self_test_passes_correct_kernels(model_in, caplog):
    run_self_test(model := model_in("float16"))
    assert model.kernels.invariant
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.full
def test_the_self_test_passes_a_quantized_head(tiny_model, triton_in):
    """Its logits are float32, but its weights are rounded to the activations' type."""
    model = InlineModel(tiny_model, triton_in(torch.bfloat16), quantization="int8")
    run_self_test(model)
    assert model.kernels.invariant and not model.kernels.matmuls.one_tile


def wrong(kernels):
    right = kernels.gated_linear
    kernels.gated_linear = lambda x, matrix, out: (right(x, matrix, out), out.mul_(1.1))


def raising(kernels):
    kernels.gated_linear = lambda x, matrix, out: 1 / 0


def varying(kernels):
    right = kernels.gated_linear
    kernels.gated_linear = lambda x, matrix, out: (
        right(x, matrix, out),
        out.mul_(1 + len(x) * 1e-6),
    )


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (varying, "depends on the batch"),
        (wrong, "disagrees with the reference"),
        (raising, "raises ZeroDivisionError"),
    ],
)
@pytest.mark.full
def test_a_failing_kernel_is_replaced_loudly(model_in, tiny_model, reference, caplog, spoil, said):
    spoil((model := model_in("float32")).kernels)
    run_self_test(model)
    assert f"the kernel gated_linear {said}" in caplog.text
    assert caplog.text.count("OUTPUTS ARE NOT BATCH-INVARIANT") == 1
    assert not model.kernels.invariant
    wanted = trace(InlineModel(tiny_model, reference, dtype="float32"))
    assert [tokens for tokens, _ in trace(model)] == [tokens for tokens, _ in wanted]


@pytest.mark.full
def test_tiles_that_round_differently_fall_back_to_one_tile(model_in):
    kernels = (model := model_in("float32")).kernels
    right = kernels.linear

    def by_tile(x, matrix, out):
        right(x, matrix, out)
        out.mul_(1 if kernels.matmuls.one_tile or len(x) > 16 else 1 + 1e-6)

    kernels.linear = by_tile
    run_self_test(model)
    assert kernels.matmuls.one_tile
    assert kernels.invariant
