"""Computes the token masks that a step awaits, and sends them to its workers."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from llmkit.engine.executors.group import WorkerGroup
from llmkit.engine.masks import compute_masks, pack_masks, watch_mask
from llmkit.engine.recovery.dumps.recorder import IncidentRecorder
from llmkit.engine.scheduler.results import InflightStep

_MASK_SLICE = 0.01  # seconds


def send_masks(
    group: WorkerGroup, inflight: InflightStep, recorder: IncidentRecorder, pump: Callable[[], None]
) -> None:
    """Begin the work, which may end later. `pump` is called when a slow mask becomes ready.

    It runs on the event loop, in time slices, because most masks take less time than handing them
    to a thread would.
    """
    loop, done = asyncio.get_running_loop(), list[bytes | None]()
    pending = compute_masks(inflight.spans, lambda request: watch_mask(request, pump_soon))

    def pump_soon() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(pump)

    def work() -> None:
        if group.failed.done():
            return
        deadline = time.monotonic() + _MASK_SLICE
        for mask in pending:
            done.append(mask)
            if time.monotonic() > deadline:
                loop.call_soon(work)
                return
        recorder.masks = pack_masks(inflight.step.id, done)
        group.broadcast(recorder.masks)
        group.waiting_for_host = False

    group.waiting_for_host = True
    work()
