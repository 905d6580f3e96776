"""Watches a server's /metrics, incidents and health during a run."""

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from llmkit.bench.results import Incident, MetricsSample
from llmkit.bench.serve.target import QueryClient, as_object

_TIMEOUT_SECONDS = 2.0
_SECONDS_BETWEEN_CHECKS = 0.2
# Matches an engine's own metrics, such as `vllm:num_requests_running`. Histogram buckets, which are
# most of the text, are left out.
_WANTED = re.compile(r"^\w+:[\w:]+(?<!_bucket)(?<!_created)(?<!_info)[{ ].*", re.MULTILINE)
_POSITION = "position"  # the only label whose values are not summed together


def parse_metrics(text: str) -> dict[str, float]:
    """Parse Prometheus text into one value per metric, summed over labels."""
    values: dict[str, float] = defaultdict(float)
    for line in _WANTED.findall(text):
        with suppress(ValueError, IndexError):
            for sample in next(iter(text_string_to_metric_families(line))).samples:
                position = sample.labels.get(_POSITION)
                if math.isfinite(sample.value):
                    values[sample.name + (f"[{position}]" if position else "")] += sample.value
    return dict(values)


class ServerMonitor:
    """Polls a server's /metrics and /status, and checks /health on request."""

    def __init__(self, peer: QueryClient) -> None:
        self.incidents: dict[str, Incident] = {}
        self.samples: list[MetricsSample] = []
        self._peer = peer
        self._earlier_incidents: set[str] = set()
        self._missing: set[str] = set()  # routes that the server lacks; not requested again

    async def begin(self) -> None:
        """Sample the counters before the run, and note earlier incidents so as to ignore them."""
        await self.poll(lambda: 0.0)
        self._earlier_incidents, self.incidents = set(self.incidents), {}

    async def watch(self, clock: Callable[[], float], interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            await self.poll(clock)

    async def poll(self, clock: Callable[[], float]) -> None:
        """Take one sample of /metrics, and record any new incidents in /status."""
        metrics, status = await asyncio.gather(self._get("/metrics"), self._get("/status"))
        now = round(clock(), 3)
        if values := parse_metrics(metrics.decode(errors="replace")):
            self.samples.append(MetricsSample(time=now, values=values))
        listed = as_object(status).get("incidents")
        for entry in listed if isinstance(listed, list) else ():
            if isinstance(entry, dict) and "id" in entry:
                self._note(entry, now)

    def _note(self, entry: dict[str, Any], now: float) -> None:
        if (name := str(entry["id"])) in self._earlier_incidents:
            return
        self.incidents[name] = Incident(
            time=self.incidents[name].time if name in self.incidents else now,
            id=name,
            kind=str(entry.get("kind", "")),
            cause=str(entry.get("cause", "")),
            dump=str(entry["dump"]) if entry.get("dump") else None,  # it is written a little later
        )

    async def _get(self, path: str) -> bytes:
        if path not in self._missing:
            with suppress(OSError):
                status, body = await self._peer.get(path, _TIMEOUT_SECONDS)
                if status == 200:
                    return body
                if status < 500 or status == 501:
                    self._missing.add(path)
        return b""

    async def is_dead(self, on_first_failure: Callable[[], None]) -> bool:
        """Whether /health fails twice in a row, with a connection error or a server error.

        `on_first_failure` is called between the two checks.
        """
        if await self._is_alive():
            return False
        on_first_failure()
        await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
        return not await self._is_alive()

    async def _is_alive(self) -> bool:
        try:
            status, _ = await self._peer.get("/health", _TIMEOUT_SECONDS)
        except TimeoutError:  # the server is busy or hung; the stall timeout detects a hang
            return True
        except OSError:
            return False
        return status < 500 or status == 501


def growth(samples: list[MetricsSample], name: str) -> float | None:
    """Return a counter's increase over the samples, or None if it is missing or was reset."""
    if len(samples) < 2 or name not in samples[-1].values:
        return None
    grown = samples[-1].values[name] - samples[0].values.get(name, 0.0)
    return grown if grown >= 0 else None
