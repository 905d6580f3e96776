"""Launches the workers of a restart, which must outlast a shortage of the machine's resources."""

import asyncio
import itertools
import logging
from collections.abc import Callable

from llmkit.engine.executors.interface import Executor, Worker
from llmkit.engine.executors.shortage import ShortageError

log = logging.getLogger(__name__)

_TICK = 0.25
_LAUNCHES_PER_WARNING = 240  # about a minute of retries


async def launch_with_retries(executor: Executor, on_tick: Callable[[], None]) -> list[Worker]:
    """This may take long, so it calls `on_tick` meanwhile, for the caller to enforce timeouts."""

    async def tick() -> None:
        while True:
            await asyncio.sleep(_TICK)
            on_tick()

    ticking, attempts = asyncio.create_task(tick()), itertools.count()
    try:
        while True:
            try:
                return await executor.launch()
            except ShortageError as error:
                if next(attempts) % _LAUNCHES_PER_WARNING == 0:
                    log.warning("%s llmkit keeps trying.", error)
            await asyncio.sleep(_TICK)
    finally:
        ticking.cancel()
