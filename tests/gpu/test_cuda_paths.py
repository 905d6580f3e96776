"""The Python code that runs only with a GPU, tested on the fake CUDA."""

import gc
import logging
import os
import socket
from collections import deque
from unittest.mock import Mock, patch

import msgspec
import numpy as np
import pytest
import torch
import torch.distributed as dist

from llmkit.checkpoint import open_models
from llmkit.checkpoint.spec import QuantSpec
from llmkit.config.bench_kernels import KernelsBenchConfig
from llmkit.config.engine import DeviceConfig, EngineConfig
from llmkit.engine.memory_store import MemoryStore, StoreClient
from llmkit.engine.messages import (
    Allocate,
    CopyRequest,
    LoadAdapter,
    LoadModel,
    Measure,
    RankPlacement,
)
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.sizing import plan_limits, probe_limits
from llmkit.engine.wire import frame
from llmkit.engine.worker import loading, staging
from llmkit.engine.worker.device import describe, open_kernels
from llmkit.engine.worker.startup import Startup
from llmkit.engine.worker.timing import time_kernels
from llmkit.errors import ConfigError
from llmkit.kernels.collectives import Collectives, init_process_group, open_rendezvous
from llmkit.kernels.memory import open_shared_region
from llmkit.kernels.memory.region import SharingError
from llmkit.util.progress_board import ProgressBoard
from tests.gpu.fake_cuda import SHARED_BYTES, worker_environment
from tests.gpu.fake_cuda.api import NAME
from tests.gpu.fake_cuda.runtime import TOTAL_BYTES
from tests.gpu.test_engine import JOBS, kill_at_the_first_token, replay, tokens
from tests.support.adapters import build_adapter, open_adapter
from tests.support.inline import InlineModel, load_crops
from tests.support.rig import Rig
from tests.support.vision import image_prompt, random_crop

CUDA = torch.device("cuda:0")
SMALL = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 4, "dtype": "float32"}


@pytest.fixture(autouse=True)
def _threads_as_they_were():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def store():
    memory, (ours, theirs) = MemoryStore(), socket.socketpair()
    memory.serve(ours)
    with theirs:
        yield StoreClient(theirs)
    memory.close()


def requests():
    sampled = TokenParams(max_tokens=3, temperature=1.0, seed=1, top_k=5, logprobs=1)
    return [Request("a", [5, 6, 7, 8, 9], TokenParams(max_tokens=3)), Request("b", [9], sampled)]


def start(model, store, limits=None, **options):
    """Run the start-up exchange between the host and a worker, in this process."""
    config = EngineConfig.from_options({"model": str(model)} | SMALL | options)
    checkpoint, placement = (
        open_models(config),
        RankPlacement(address="127.0.0.1", device=0, ranks_on_node=1),
    )
    startup = Startup(
        LoadModel(
            config=config,
            checkpoint=checkpoint,
            rank=0,
            placement=placement,
        ),
        ProgressBoard(),
        store,
    )
    measured = startup.loaded
    if not limits:
        probe = probe_limits(config, checkpoint.spec, (0,), [startup.loaded])
        measured = startup.measure(Measure(limits=probe, rendezvous=None))
        limits = plan_limits(config, checkpoint.spec, (0,), [measured])
    return startup, measured, limits, *startup.allocate(Allocate(limits=limits, rendezvous=None))


def generate(runner, limits):
    """Generate with two steps in flight, as a rank does."""
    scheduler, launched = Scheduler(limits, b"", compare_checksums=False), deque()
    for request in (batch := requests()):
        scheduler.add(request)
    while scheduler.requests or launched:
        while len(launched) < 2 and (step := scheduler.schedule()):
            launched.append(runner.launch(step))
        while not launched[0].fence.passed():
            pass
        scheduler.commit(launched.popleft().result())
    return [list(request.tokens) for request in batch]


def check_block_copies(copier, gpus):
    host, worker = socket.socketpair()
    entry, errors = os.urandom(copier.blocks.entry_bytes), []
    with host:
        copier.start(worker, lambda error: (errors.append(error), worker.close()))
        host.settimeout(60)
        host.sendall(frame(CopyRequest(part="block", places=[1], to_worker=True)) + entry)
        assert host.recv(1) == b"\0", errors
        host.sendall(frame(CopyRequest(part="block", places=[1], to_worker=False)))
        assert host.makefile("rb").read(len(entry)) == entry, errors
    assert gpus.queues[-1] not in gpus.queues[: gpus.count], "the copies have their own stream"
    assert gpus.queues[-1].completed


@torch.inference_mode()
def test_a_rank_starts_and_serves(tiny_model, gpus, store, caplog):
    from llmkit.kernels.reference import ReferenceKernels

    reference = InlineModel(tiny_model, ReferenceKernels(torch.device("cpu")), dtype="float32")
    reference.run(wanted := requests())

    startup, measured, limits, runner, copier, ready = start(
        tiny_model, store, gpu_memory_utilization=0.15
    )

    assert (measured.device.name, measured.device.model) == ("cuda:0", NAME)
    assert (ready.kernels, ready.assured, ready.padded_sizes) == ("triton", True, (1, 2, 4))
    assert startup.kernels.hardware.shared_bytes == SHARED_BYTES
    assert not ready.unshared_reason
    # The memory profile reserves 512 MiB for graphs. The standby needs that too, and a context and
    # the same working buffers.
    unused = 0.15 * TOTAL_BYTES - gpus.allocated[0] - gpus.external[0]
    assert unused == pytest.approx((2 * 512 + 640) * 2**20 + gpus.allocated[0], abs=2**23)
    waits, replays = gpus.waits, gpus.replays
    assert generate(runner, limits) == [list(request.tokens) for request in wanted]
    steps = gpus.waits - waits  # each step waits once, for its result
    assert 2 * steps >= gpus.replays - replays > steps >= 4
    assert startup.kernels.launch.late_compiles == 0
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    check_block_copies(copier, gpus)


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        {"deterministic": False},
        {"enforce_eager": True},
        {"inject_fault": "raise:step=99"},
        {"quantization": "int8", "load_format": "dummy"},
        {"kernels": "reference"},
    ],
    ids=str,
)
@torch.inference_mode()
def test_a_rank_serves_with_other_options(tiny_model, gpus, store, options):
    _, _, limits, runner, _, _ = start(tiny_model, store, num_gpu_blocks_override=8, **options)
    assert [len(each) for each in generate(runner, limits)] == [8, 4]
    assert bool(gpus.replays) == (not {"enforce_eager", "kernels"} & set(options))


@pytest.mark.full
@torch.inference_mode()
def test_a_graph_serves_the_adapter_that_is_loaded(tiny_model, gpus, store, tmp_path, monkeypatch):
    from llmkit.engine.worker import selftest
    from llmkit.kernels.reference import ReferenceKernels

    folders = (build_adapter(tmp_path / str(n), tiny_model, seed=n, rank=n) for n in (8, 3))
    first, second = (open_adapter(each, tiny_model, dtype="float32") for each in folders)
    self_test, tested = selftest.replace_failing_kernels, []

    def turns():
        params, adapters = TokenParams(max_tokens=1, logprobs=0), enumerate([first, None, second])
        return [Request(str(n), [5, 6, 7], params, adapter=each) for n, each in adapters]

    def short_self_test(model, kernels, block_size, lora):
        tested.append(lora)
        self_test(model, kernels, block_size, (2, 1), lora)

    monkeypatch.setattr(selftest, "replace_failing_kernels", short_self_test)
    options = {"enable_lora": True, "max_loras": 1, "gpu_memory_utilization": 0.15}
    startup, _, limits, runner, _, ready = start(tiny_model, store, **options)
    assert (tested, ready.assured) == ([limits.lora], True)

    launched, replays = [], gpus.replays
    for request in turns():  # no result is read until all steps are queued
        if adapter := request.adapter:
            command = LoadAdapter(slot=0, modules=adapter.modules, size=len(adapter.data))
            runner.load_adapter(command, bytearray(adapter.data))
        (scheduler := Scheduler(limits, b"", compare_checksums=False)).add(request)
        launched.append(runner.launch(scheduler.schedule()))
    got = [each.result().logprobs[0] for each in launched]
    assert (gpus.replays - replays, startup.kernels.launch.late_compiles) == (6, 0)
    reference = InlineModel(tiny_model, ReferenceKernels(torch.device("cpu")), dtype="float32")
    reference.run(turns(), lora=limits.lora)
    assert got == pytest.approx([each.logprobs.logprob for each in reference.outputs], abs=1e-4)


@pytest.mark.full
@torch.inference_mode()
def test_a_second_worker_maps_the_first_ones_memory(tiny_model, gpus, store):
    _, _, limits, runner, _, _ = start(tiny_model, store, num_gpu_blocks_override=8)
    wanted, taken = generate(runner, limits), gpus.external[0]
    _, loaded, _, successor, _, ready = start(tiny_model, store, limits)
    assert (ready.reload_reason, ready.new_cache_reason, loaded.read_files) == ("", "", False)
    assert gpus.external[0] == taken
    assert torch.equal(successor.cache.layers[0].keys, runner.cache.layers[0].keys)
    assert generate(successor, limits) == wanted


@pytest.mark.parametrize("is_freed", [True, False])
@torch.inference_mode()
def test_a_restart_waits_for_the_last_workers_memory(tiny_model, gpus, store, is_freed):
    config = EngineConfig.from_options({"model": str(tiny_model)} | SMALL)
    load = LoadModel(config=config, checkpoint=open_models(config), rank=0, cache_bytes=2**30)
    held, now = TOTAL_BYTES - 2**30, [0.0]
    gpus.external[0] += held

    def sleep(seconds):
        now[0] += 1
        gpus.external[0] -= held * (is_freed and now[0] == 3)

    with patch.object(loading, "time", Mock(monotonic=lambda: now[0], sleep=sleep)):
        loaded = Startup(load, ProgressBoard(), store).loaded
    assert (loaded.free_bytes >= 2**30, now[0]) == ((True, 3) if is_freed else (False, 10))


def test_a_region_is_zeroed_shared_and_freed(gpus):
    region = open_shared_region(CUDA, 1000)
    assert not region.memory.any().item()
    region.memory[:3] = 7
    region.make_read_only()
    twin = open_shared_region(CUDA, 1000, region.descriptor)
    twin.close_descriptor()
    view = twin.memory[:4]
    del region, twin
    assert (view.tolist(), gpus.external[0]) == ([7, 7, 7, 0], 2 * 2**20)
    del view
    gc.collect()
    assert gpus.external[0] == 0
    with pytest.raises(SharingError, match="cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY"):
        open_shared_region(CUDA, 2 * TOTAL_BYTES)


@pytest.mark.full
@torch.inference_mode()
def test_a_driver_that_cannot_share_memory_is_named(tiny_model, gpus, store):
    from cuda.bindings import driver

    refusal = driver.CUresult.CUDA_ERROR_NOT_SUPPORTED, None
    with patch.object(driver, "cuMemCreate", return_value=refusal):
        _, _, limits, runner, _, ready = start(tiny_model, store, num_gpu_blocks_override=8)
    assert ready.unshared_reason == "cuMemCreate failed with CUDA_ERROR_NOT_SUPPORTED"
    assert [len(each) for each in generate(runner, limits)] == [8, 4]


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
def test_real_workers_survive_a_kill(tiny_model, device, ranks, caplog):
    if device.type == "cuda":
        pytest.skip("the fake CUDA needs Triton's interpreter")
    with Rig(tiny_model, device="cpu", kernels="reference", dtype="float32") as rig:
        wanted = tokens(rig.run(JOBS))
    options = SMALL | {
        "max_num_batched_tokens": 8,
        "step_timeout": 300,
        "spare_workers": ranks == 1,
    }
    with patch.dict(os.environ, worker_environment()):
        with Rig(tiny_model, device="cuda", tensor_parallel_size=ranks, **options) as rig:
            kill_at_the_first_token(rig, ranks - 1)
            assert tokens(rig.run(JOBS)) == wanted
            (incident,) = rig.new_incidents()
            assert rig.manifest(incident)["ranks"][-1]["device"]["name"] == f"cuda:{ranks - 1}"
        assert "not kept" not in caplog.text
        assert replay(incident.dump, "--device", "cuda")["verdict"] == "clean"


def test_ranks_take_consecutive_gpus(gpus):
    kernels = open_kernels(DeviceConfig(device="cuda:1"), torch.float16, 2, 1, ProgressBoard())
    assert (kernels.device, gpus.thread.device) == (torch.device("cuda:3"), 3)
    assert describe(kernels.device).uuid == "GPU-00000000-0000-0000-0000-000000000003"
    assert NAME in kernels.build_id()
    with pytest.raises(ConfigError, match="needs cuda:4, and 4 GPUs are visible"):
        open_kernels(DeviceConfig(device="cuda:1"), torch.float16, 3, 1, ProgressBoard())


def test_an_old_gpu_gets_the_reference_kernels(gpus, caplog):
    gpus.capability = (7, 5)
    assert open_kernels(DeviceConfig(), torch.float16, 0, 1, ProgressBoard()).name == "reference"
    assert f"untested on {NAME}" in caplog.text


def test_a_missing_compiler_is_named(gpus):
    import triton

    failure = RuntimeError("Failed to find C compiler.")
    with (
        patch.object(triton.runtime.driver.active, "get_current_target", side_effect=failure),
        pytest.raises(ConfigError, match=r"Failed to find C compiler\. It needs"),
    ):
        open_kernels(DeviceConfig(), torch.float16, 0, 1, ProgressBoard())


@pytest.mark.parametrize("scheme", [None, pytest.param("awq", marks=pytest.mark.full)])
def test_kernels_are_timed_with_events(tiny_model, gpus, scheme):
    spec = open_models(EngineConfig.from_options({"model": str(tiny_model)})).spec
    spec = msgspec.structs.replace(spec, quantization=scheme and QuantSpec(scheme=scheme, group=32))
    config = KernelsBenchConfig(model="tiny", batch_size=[1], context_len=2, rows=2, num_iters=1)
    timings = time_kernels(spec, config)
    assert timings.device == f"cuda:0 ({NAME})"
    assert timings.ceilings.bytes_per_second > 0
    assert all(kernel.seconds > 0 for step in timings.steps for kernel in step.kernels)


def test_collectives_are_captured_in_a_graph(gpus):
    kernels = open_kernels(DeviceConfig(), torch.float32, 0, 1, ProgressBoard())
    store = open_rendezvous("127.0.0.1", 1)
    with patch.dict(os.environ):
        init_process_group(0, 1, "127.0.0.1", ("127.0.0.1", store.port), CUDA)
    try:
        kernels.peers = Collectives(1, CUDA)
        x, out = torch.zeros(2, 2, 3, device=CUDA)
        run = kernels.record(lambda: (kernels.all_reduce(x), kernels.all_gather(x, [3], out)))
        x.fill_(7)
        run()
        assert (out.tolist(), gpus.replays) == ([[7] * 3] * 2, 1)
    finally:
        dist.destroy_process_group()


def test_scatter_and_gather_do_not_wait(gpus):
    table = torch.zeros((2, 3), dtype=torch.int32, device=CUDA)
    staging.scatter(np.array([7, 8], np.int32), np.array([1, 5]), table)
    gathered = staging.gather(table, np.array([5, 0, 1]))
    assert gpus.waits == 0
    staging.Fence(CUDA).wait()
    assert gathered.tolist() == [8, 0, 7]


def test_pinned_memory_is_reused_and_never_freed(gpus):
    """A free after a CUDA error would abort the worker."""
    draw, kept = np.random.default_rng(0), deque()
    tensor = torch.zeros(3000, dtype=torch.int32, device=CUDA)
    for _ in range(200):
        for _ in range(draw.integers(1, 4)):
            staging.upload(values := draw.integers(99, size=draw.choice([0, 5, 3000])), tensor)
        staging.download(tensor)  # dropped at once, as a draft model's results are
        kept.append((staging.download(tensor[: len(values)])[::2], values[::2]))
        if len(kept) > 3:
            staging.Fence(CUDA).wait()
            np.testing.assert_array_equal(*kept.popleft())
    gc.collect()
    assert gpus.pinned_frees == 0
    assert gpus.pinned_allocations < 30


@pytest.mark.full
@pytest.mark.parametrize("name", ["idefics3", "gemma3", "gemma4", "qwen3_vl"])
@torch.inference_mode()
def test_a_rank_encodes_images(vision_model, gpus, store, name):
    from llmkit.kernels.reference import ReferenceKernels

    folder = vision_model(name)
    reference = InlineModel(folder, ReferenceKernels(torch.device("cpu")), dtype="float32")
    vision = reference.model.spec.vision
    size = {"gemma4": (12, 24), "qwen3_vl": (8, 16)}.get(name, (48, 48))
    prompt = image_prompt(vision, random_crop(*size, 0))
    wanted, got = (Request("", prompt, TokenParams(max_tokens=2), crops=prompt.crops) for _ in "ab")
    reference.run([wanted])

    sizes = {"max_model_len": len(prompt) + 2, "max_num_batched_tokens": len(prompt)}
    _, _, limits, runner, _, _ = start(
        folder, store, gpu_memory_utilization=0.3, max_num_seqs=1, enforce_eager=True, **sizes
    )
    scheduler, held = Scheduler(limits, b"", compare_checksums=False), set()
    scheduler.add(got)
    while step := scheduler.schedule():
        load_crops(runner, scheduler.inflight_steps[0], held)
        scheduler.commit(runner.run(step))
    assert got.tokens == wanted.tokens
