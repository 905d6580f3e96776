"""A slow step is not a hang: kernels report progress often, and only its absence times out.

`python -m benchmarks.starved_worker` shows both together, on a real worker in real time.
"""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from llmkit.config.engine import RecoveryConfig
from llmkit.engine.executors.group import WorkerGroup
from llmkit.engine.recovery.watchdog import Watchdog
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.reference import ReferenceKernels
from llmkit.util.progress_board import ProgressBoard
from tests.support.checkpoints import build_checkpoint
from tests.support.kernels import AttentionCase
from tests.support.rig import Rig, job
from tests.support.virtual_time import virtual_time

CONFIG = RecoveryConfig(step_timeout=10)
INTERVAL = Watchdog(CONFIG).interval
# Multiply-adds for each report of progress, on average. One core does them in well under 1 s.
MOST_WORK_A_REPORT = 2**29


def seconds_until_failure(script):
    """Run `script(group, board)` while a worker owes an answer, and then wait in silence."""

    async def run():
        loop, board = asyncio.get_running_loop(), ProgressBoard()
        group = WorkerGroup(
            [SimpleNamespace(progress=board.read)], CONFIG, on_progress_check=lambda: None
        )
        group.starting = False
        with group.watching_for_hangs():
            await script(group, board)
            assert not group.failed.done(), "a false alarm"
            silent_since = loop.time()
            await group.failed
            return loop.time() - silent_since

    with virtual_time() as loop:
        return loop.run_until_complete(run())


async def slow_step(group, board):
    for _ in range(20):
        await asyncio.sleep(CONFIG.step_timeout - 2 * INTERVAL)
        board.advance()


async def paused_host(group, board):
    await asyncio.sleep(1)
    asyncio.get_running_loop().advance(20 * CONFIG.step_timeout)
    await asyncio.sleep(1)  # the worker wakes later than the host
    board.advance()


async def worker_waits_for_the_host(group, board):
    group.waiting_for_host = True
    await asyncio.sleep(20 * CONFIG.step_timeout + INTERVAL / 2)
    group.waiting_for_host = False


@pytest.mark.parametrize("script", [slow_step, paused_host, worker_waits_for_the_host])
def test_only_a_lack_of_progress_is_a_hang_and_it_is_detected_on_time(script):
    assert seconds_until_failure(script) == pytest.approx(CONFIG.step_timeout, abs=INTERVAL + 1e-6)


@pytest.fixture(params=["cpu", "reference"])
def kernels(request):
    return (
        CpuKernels(threads=1) if request.param == "cpu" else ReferenceKernels(torch.device("cpu"))
    )


@pytest.mark.parametrize(("rows", "outputs"), [(8192, 512), (512, 8192)])
def test_a_large_product_reports_progress(kernels, rows, outputs):
    matrix = kernels.pack(torch.ones(outputs, 1024), None)
    before = kernels.board.read().work
    kernels.linear(torch.ones(rows, 1024), matrix, torch.empty(rows, outputs))
    assert kernels.board.read().work - before >= rows * outputs * 1024 / MOST_WORK_A_REPORT


def test_attention_over_a_long_prompt_reports_progress(kernels, monkeypatch):
    tokens, heads, head_dim = 4096, 4, 64
    scene = AttentionCase(kernels, [tokens], 1, heads, head_dim, 16, torch.float32)
    monkeypatch.setattr(kernels, "rope_and_cache", lambda *_: None)  # which reports progress too
    scene.cache.keys.zero_()
    scene.cache.values.zero_()
    before = kernels.board.read().work
    scene.at_once()
    assert kernels.board.read().work - before >= tokens**2 * heads * head_dim / MOST_WORK_A_REPORT


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
def test_the_host_sees_the_progress_within_one_layer(tmp_path, monkeypatch, backend):
    """The same kernels run for both prompts, so only reports from inside them can differ."""
    groups, connect = [], WorkerGroup.connect
    monkeypatch.setattr(
        WorkerGroup, "connect", lambda group: groups.append(group) or connect(group)
    )
    model = build_checkpoint(tmp_path, max_position_embeddings=4096, num_hidden_layers=1)
    sizes = {"max_model_len": 4096, "max_num_batched_tokens": 4096, "num_gpu_blocks_override": 512}
    with Rig(model, spare_workers=False, kernels=backend, cpu_threads=1, **sizes) as rig:
        [worker] = groups[0].workers

        def reports(tokens):
            before = worker.progress().work
            rig.run([job([7] * tokens, max_tokens=1)])
            return worker.progress().work - before

        assert reports(4000) - reports(2000) >= 2000 // 256
