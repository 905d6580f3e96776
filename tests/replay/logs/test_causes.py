"""The root cause is told from secondary errors, and errors that a server survives are ignored."""

import itertools

import pytest
from msgspec.structs import astuple

from llmkit.errors import DumpError
from tests.replay.logs import samples
from tests.replay.logs.samples import (
    API,
    CORE,
    ILLEGAL,
    WATCHDOG,
    death,
    died,
    illegal_access,
    say,
    stall,
    start,
    stats,
    step,
    traceback,
    worker,
    worker_error,
)

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
CANCELLED = "RuntimeError: cancelled"
XID = "NVRM: Xid (PCI:0000:3b:00): {}, pid=31, name=python3, details\n"
SHM = "Error while creating shared memory segment /dev/shm/nccl-x (size 9)"
NCCL = "NCCL error in: utils.hpp:3, unhandled system error"
BAD_REQUEST = say(API, 50, traceback("ValueError: too long"), logger="serving_chat.py")
BAD_ROUTE = "ERROR:    Exception in ASGI application\n" + traceback("KeyError: 'x'\n", "a.py")
LOST_WORKER = died(1, 101) + death(101, CANCELLED)
SEEN = say(worker(1), 99, "Graph capturing finished", "INFO")


def old(second, text, logger):
    return say(None, second, text, logger=logger).replace(f"[{logger}:77]", f"{logger}:77]")


def test_a_worker_s_error_is_the_cause_of_the_timeout_five_minutes_later(read):
    log = start() + illegal_access()
    [crash] = read(log)
    assert (crash.kind, crash.cause, crash.rank) == ("crash", ILLEGAL, 1)
    assert (crash.time, crash.seconds_lost) == ("05-06 10:01:40", 300)
    assert log.splitlines()[crash.line - 1].endswith(ILLEGAL)
    assert crash.raised_in == "vllm/v1/worker/gpu_worker.py:12 in run"
    assert (crash.vllm_version, crash.model) == ("0.11.0", "acme/tiny")
    assert (crash.tensor_parallel_size, crash.dtype) == (2, "bfloat16")
    assert list(map(astuple, crash.requests)) == samples.STEP
    assert any(samples.RPC_TIMEOUT in error for error in crash.echoes)


CASES = {
    "device memory": (worker_error(0, 100, OOM) + death(100, CANCELLED), "device-memory", 0, OOM),
    "an assertion with one rank": (
        step(100) + death(100, "AssertionError"),
        "exception",
        None,
        "AssertionError",
    ),
    "a kernel's assertion": (
        "Indexing.cu:9: select: block: [1,0,0], thread: [2,0,0] Assertion `i < n` failed.\n"
        + worker_error(1, 100, "RuntimeError: CUDA error: device-side assert triggered")
        + death(100),
        "device-assert",
        1,
        "`i < n`",
    ),
    "a GPU off the bus": (
        SEEN + XID.format(79) + worker_error(0, 100, ILLEGAL) + death(400),
        "hardware",
        1,
        "Xid",
    ),
    "an Xid long survived": (
        stats(1) + XID.format(63) + stats(50) + worker_error(0, 100, OOM),
        "device-memory",
        0,
        OOM,
    ),
    "the OOM killer": (
        SEEN + "[91.5] Out of memory: Killed process 31 (VLLM::Worker_TP)\n" + LOST_WORKER,
        "host-memory",
        1,
        "Killed process 31",
    ),
    "another program's death": (
        "[91.5] Out of memory: Killed process 7 (chrome)\n" + LOST_WORKER,
        "process-died",
        1,
        "VllmWorker-1 died",
    ),
    "ROCm": (
        "Memory access fault by GPU node-3 (Agent handle: 0x1) on address 0x2.\n" + LOST_WORKER,
        "illegal-access",
        1,
        "GPU node-3",
    ),
    "a segfault": (
        "Fatal Python error: Segmentation fault\n" + LOST_WORKER,
        "native-crash",
        1,
        "Segmentation fault",
    ),
    "an abort": (
        "terminate called after throwing an instance of 'c10::Error'\n  what():  bad stride\n"
        + LOST_WORKER,
        "exception",
        1,
        "bad stride",
    ),
    "a peer that complains first": (
        worker_error(0, 100, "RuntimeError: Connection closed by peer") + LOST_WORKER,
        "process-died",
        1,
        "died",
    ),
    "a watchdog that waits for the dead": (
        died(1, 100) + death(400) + WATCHDOG.format(0),
        "process-died",
        1,
        "died",
    ),
    "a watchdog after the engine's timeout": (
        old(100, "Engine iteration timed out. This should never happen!", "async_llm_engine.py")
        + "(RayWorkerWrapper pid=7) "
        + WATCHDOG.format(3)
        + "Fatal Python error: Aborted\n",
        "collective-timeout",
        3,
        "OpType=ALLREDUCE",
    ),
    "the teardown after a hang": (
        death(400) + died(0, 401) + worker_error(1, 402, "ValueError: closed file"),
        "hang",
        None,
        "timed out",
    ),
    "SIGKILL": (
        old(100, "Worker VllmWorkerProcess pid 8 died, exit code: -15", "multiproc_worker_utils.py")
        + old(
            100, "Worker VllmWorkerProcess pid 9 died, exit code: -9", "multiproc_worker_utils.py"
        ),
        "killed",
        None,
        "pid 9",
    ),
    "the shell's word": (stats(9) + "Killed\n", "killed", None, "Killed"),
    "NCCL's reason on a later line": (
        worker_error(1, 100, f"RuntimeError: {NCCL}\nLast error:\n{SHM}") + death(100, CANCELLED),
        "shared-memory",
        1,
        SHM,
    ),
    "an error quoted by a secondary error": (
        death(100, f"RuntimeError: Worker failed with error '{OOM}', please check the stack trace"),
        "device-memory",
        None,
        OOM,
    ),
    "a repr": (
        old(100, "RuntimeError('shape is invalid\\nfor input')", "engine.py"),
        "exception",
        None,
        "RuntimeError: shape is invalid for input",
    ),
    "a failed start": (
        say(CORE, 9, "EngineCore failed to start.")
        + say(CORE, 9, traceback("ValueError: No available memory for the cache blocks."))
        + traceback("RuntimeError: Engine core initialization failed. See root cause above.\n"),
        "cache-too-small",
        None,
        "No available memory",
    ),
    "a bare traceback at the end": (
        traceback("OSError: [Errno 98] Address already in use\n"),
        "exception",
        None,
        "already in use",
    ),
    "bad requests before": (BAD_REQUEST + BAD_ROUTE + LOST_WORKER, "process-died", 1, "died"),
    "a failure to log the failure": (
        traceback("ValueError: bad repr\n", "logging/__init__.py") + death(400),
        "hang",
        None,
        "timed out",
    ),
    "the kernel in journald": (
        samples.COLLECTORS["journald"](SEEN)
        + f"May 06 17:00:01 gpu-7 kernel: {XID.format(31)}"
        + samples.COLLECTORS["journald"](death(400)),
        "illegal-access",
        1,
        "Xid",
    ),
    "lines out of order": (
        worker_error(0, 130, "ValueError: later") + worker_error(1, 100, "KeyError: 'first'"),
        "exception",
        1,
        "first",
    ),
    "a pipeline stage": (
        worker_error(1, 100, OOM).replace("Worker_TP1", "Worker_PP1_TP1"),
        "device-memory",
        3,
        OOM,
    ),
    "after a progress bar": (
        "Loading:  50%|###   | 1/2\r" + say(worker(1), 9, OOM),
        "device-memory",
        1,
        OOM,
    ),
    "only secondary errors": (
        say(API, 100, traceback(samples.DEAD), logger="async_llm.py"),
        "unknown",
        None,
        "EngineDeadError",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_cause_and_its_rank(read, name):
    log, category, rank, words = CASES[name]
    [crash] = read(start() + log)
    assert (crash.category, crash.rank) == (category, rank)
    assert words in crash.cause


def test_interleaved_ranks_keep_their_own_tracebacks(read):
    first = worker_error(1, 100, ILLEGAL)
    second = worker_error(0, 100, ILLEGAL).replace("gpu_worker", "sampler")
    pairs = zip(first.splitlines(True), second.splitlines(True), strict=True)
    [crash] = read("".join(itertools.chain(*pairs)))
    assert crash.rank == 1 and "gpu_worker" in crash.raised_in
    assert "Ranks 0, 1" in crash.notes[0]


@pytest.mark.parametrize(
    ("log", "seconds"),
    [
        (stall(160) + stall(220) + death(400), 300),
        (stall(60) + stats(90) + stall(160) + death(400), 300),
        (stats(95) + stats(105, 0.0) + death(400), 305),
        (stall(160) + stall(220), 120),
        (death(400), None),
    ],
)
def test_a_hang_names_no_rank_and_counts_from_when_work_stopped(read, log, seconds):
    [crash] = read(start() + log)
    assert (crash.kind, crash.rank, crash.seconds_lost) == ("hang", None, seconds)


def test_time_lost_is_correct_across_the_new_year(read):
    log = worker_error(1, 0, ILLEGAL).replace("05-06 10:00", "12-31 23:58")
    assert read(log + death(0).replace("05-06 10:00", "01-01 00:03"))[0].seconds_lost == 300


@pytest.mark.parametrize(
    "noise",
    [
        BAD_REQUEST,
        BAD_ROUTE,
        say(API, 5, traceback(f"ValueError: bad role '{ILLEGAL}'"), logger="serving_chat.py"),
        say(API, 5, f"Received request a: prompt: '{ILLEGAL}'", "INFO", "logger.py"),
        say(CORE, 5, traceback("ImportError: no flashinfer"), "WARNING"),
        traceback("ImportError: optional\n") + "INFO:     Application startup complete.\n",
        "Exception ignored in: <function __del__>\n" + traceback("AttributeError: x\n"),
        stall(60) + stats(90),
        worker_error(0, 10, "ValueError: no such adapter") + stats(90),
        traceback("asyncio.exceptions.CancelledError\nKeyboardInterrupt\n"),
    ],
    ids=itertools.count(),
)
def test_an_error_that_the_server_survives_is_not_a_crash(read, noise):
    with pytest.raises(DumpError, match="has no crash"):
        read(start() + noise)


@pytest.mark.parametrize("restart", [start(4000), ""], ids=["restart shown", "restart not shown"])
def test_each_crash_keeps_its_own_cause_and_step(read, restart):
    first, second = read(illegal_access() + restart + worker_error(0, 4100, OOM) + death(4100))
    assert (first.cause, first.rank, len(first.requests)) == (ILLEGAL, 1, 3)
    assert (second.cause, second.rank, second.requests) == (OOM, 0, [])


def test_a_dead_engine_that_refuses_requests_for_hours_is_one_crash(read):
    refusals = (say(API, t, samples.DEAD, logger="async_llm.py") for t in range(500, 30000, 5000))
    assert len(read(illegal_access() + "".join(refusals))) == 1


def test_a_pickle_is_named_and_never_opened(read):
    error = (
        "vllm.engine.multiprocessing.MQEngineDeadError: Engine loop is not running. Inspect the "
        "stacktrace to find the original error: DistBackendError('Error in model execution "
        f"(input dumped to /tmp/input.pkl): {NCCL}\\nLast error:\\n{SHM}')."
    )
    [crash] = read(old(100, traceback(error), "serving_chat.py"))
    assert crash.cause == f"DistBackendError: {NCCL} Last error: {SHM}"
    assert (crash.category, crash.requests) == ("shared-memory", [])
    assert "/tmp/input.pkl" in crash.notes[0] and "runs whatever code" in crash.notes[0]
