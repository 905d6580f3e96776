"""The parts of `torch.cuda` that llmkit uses, implemented on the fake GPUs."""

import contextlib
import gc
import time
import types
import weakref

import torch

from tests.gpu.fake_cuda.runtime import TOTAL_BYTES, Capture, Queue, require

NAME = "NVIDIA Stand-in"


def properties(gpus, device=None):
    major, minor = gpus.capability
    uuid = f"00000000-0000-0000-0000-{gpus.resolve(device).index:012}"
    fields = {"name": NAME, "uuid": uuid, "total_memory": TOTAL_BYTES}
    return types.SimpleNamespace(**fields, major=major, minor=minor)


def event_class(gpus):
    class Event:
        def __init__(self, enable_timing=False):
            self._timed, self._queue = enable_timing, None

        def record(self):
            gpus.outside_capture("recording an event")
            gpus.queue.add()
            self._queue, self._position = gpus.queue, gpus.queue.submitted
            self._time, self._asked = time.perf_counter(), False

        def query(self):
            """The first query never advances the stream, as if the device were still busy."""
            gpus.outside_capture("querying an event")
            require(self._queue, "an event was queried before it was recorded")
            if self._asked:
                with gpus.bypass():
                    self._queue.complete(self._position)
            self._asked = True
            return self._has_passed()

        def synchronize(self):
            require(self._queue, "an event was awaited before it was recorded")
            gpus.wait("waiting for an event", self._queue, self._position)

        def elapsed_time(self, end_event):
            for event in (self, end_event):
                require(event._timed, "elapsed_time needs events with enable_timing")
                require(event._queue and event._has_passed(), "elapsed_time needs finished events")
            return 1000 * (end_event._time - self._time)

        def _has_passed(self):
            return self._queue.completed >= self._position

    return Event


def stream_api(gpus):
    class Stream:
        def __init__(self):
            self._queue = Queue()
            gpus.queues.append(self._queue)

    @contextlib.contextmanager
    def stream(stream):
        before, gpus.thread.queue = gpus.thread.queue, stream._queue
        try:
            yield
        finally:
            gpus.thread.queue = before

    return {"Stream": Stream, "stream": stream}


def graph_api(gpus):
    pools = []  # for each, the graphs that keep it alive

    class CUDAGraph:
        def __init__(self):
            self._capture = None

        def pool(self):
            require(self._capture, "a graph has no pool before its capture")
            return (0, self._pool)

        def replay(self):
            require(self._capture, "a graph was replayed before its capture")
            gpus.replay(self._capture)

    @contextlib.contextmanager
    def graph(cuda_graph, pool=None, capture_error_mode="global"):
        require(not cuda_graph._capture, "a graph was captured twice")
        require(capture_error_mode in ("global", "thread_local", "relaxed"), "no such capture mode")
        require(
            capture_error_mode != "global" or not torch.distributed.is_initialized(),
            "in the global mode, NCCL's watchdog thread spoils a capture",
        )
        require(not gc.isenabled(), "a collection could destroy another graph during this capture")
        gpus.synchronize()
        gpus.empty_cache()
        if pool is None:
            pools.append(weakref.WeakSet())
        else:
            require(pools[pool[1]], "a pool was used again after its last graph was destroyed")
        cuda_graph._pool = len(pools) - 1 if pool is None else pool[1]
        pools[cuda_graph._pool].add(cuda_graph)
        gpus.thread.capture = capture = Capture()
        try:
            yield
        finally:
            gpus.thread.capture = None
        cuda_graph._capture = capture

    return {"CUDAGraph": CUDAGraph, "graph": graph}


def cuda_api(gpus):
    """The fake functions and classes, by their names in `torch.cuda`."""

    def set_device(device):
        require(isinstance(device, int) or torch.device(device).index is not None, "no index")
        gpus.thread.device = gpus.resolve(device).index

    def get_device_capability(device=None):
        gpus.resolve(device)
        return gpus.capability

    return {
        "is_available": lambda: True,
        "device_count": lambda: gpus.count,
        "init": lambda: None,
        "set_device": set_device,
        "get_device_properties": lambda device=None: properties(gpus, device),
        "get_device_name": lambda device=None: properties(gpus, device).name,
        "get_device_capability": get_device_capability,
        "is_current_stream_capturing": lambda: bool(gpus.thread.capture),
        "mem_get_info": gpus.mem_get_info,
        "empty_cache": gpus.empty_cache,
        "synchronize": gpus.synchronize,
        "Event": event_class(gpus),
        **stream_api(gpus),
        **graph_api(gpus),
    }
