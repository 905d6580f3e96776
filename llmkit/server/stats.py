"""vLLM's periodic statistics line."""

import asyncio
import logging

from llmkit.engine.engine import Engine
from llmkit.engine.stats import Counters, EngineStats

logger = logging.getLogger(__name__)


class StatsLog:
    """Logs statistics at each interval. After an idle interval, it stops until `wake` is called."""

    def __init__(self, engine: Engine, interval: float) -> None:
        self._engine = engine
        self._interval = interval
        self._loop = asyncio.get_running_loop()
        self._ticking = False
        self._woken = False

    def wake(self) -> None:
        self._woken = True
        if not self._ticking:
            self._ticking = True
            self._schedule(self._read())

    def _read(self) -> list[EngineStats]:
        return [replica.stats() for replica in self._engine.replicas]

    def _schedule(self, replicas: list[EngineStats]) -> None:
        before = [stats.counters for stats in replicas]
        self._loop.call_later(self._interval, self._tick, before, self._loop.time())

    def _tick(self, befores: list[Counters], since: float) -> None:
        replicas, seconds = self._read(), max(self._loop.time() - since, self._interval)
        # A request that was still being tokenized is in none of the engine's figures.
        busy, self._woken = self._woken, False
        for index, (stats, before) in enumerate(zip(replicas, befores, strict=True)):
            logger.info("%s", format_line(stats, before, seconds, self._engine.device_type, index))
            busy |= bool(stats.running or stats.waiting or stats.counters != before)
        self._ticking = busy
        if busy:
            self._schedule(replicas)


def format_line(
    stats: EngineStats, before: Counters, seconds: float, device_type: str, replica: int = 0
) -> str:
    now = stats.counters
    prompt_rate = (now.computed_prompt_tokens - before.computed_prompt_tokens) / seconds
    output_rate = (now.generated_tokens - before.generated_tokens) / seconds
    parts = [
        f"Avg prompt throughput: {prompt_rate:.1f} tokens/s",
        f"Avg generation throughput: {output_rate:.1f} tokens/s",
        f"Running: {stats.running} reqs",
        f"Waiting: {stats.waiting} reqs",
    ]
    if preemptions := now.preemptions - before.preemptions:
        parts.append(f"Preemptions: {preemptions}")
    device = "GPU" if device_type == "cuda" else device_type.upper()
    parts.append(f"{device} KV cache usage: {stats.cache_usage:.1%}")
    if stats.prefix_hit_rate is not None:
        parts.append(f"Prefix cache hit rate: {stats.prefix_hit_rate:.1%}")
    if now.tier_queries:
        parts.append(f"External prefix cache hit rate: {now.tier_hits / now.tier_queries:.1%}")
    if draft_tokens := now.draft_tokens - before.draft_tokens:
        accepted = sum(now.accepted_by_position) - sum(before.accepted_by_position)
        parts.append(f"Draft acceptance rate: {accepted / draft_tokens:.1%}")
    return f"Engine {replica:03}: " + ", ".join(parts)
