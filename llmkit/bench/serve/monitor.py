"""Watches a server's /metrics, incidents and health during a run."""

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.results import MetricsSample, ObservedIncident
from llmkit.bench.serve.target import probe_for
from llmkit.util.server_probe import ProbeReply, ReportedIncident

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

    def __init__(self, config: BenchConfig) -> None:
        self.incidents: dict[str, ObservedIncident] = {}
        self.samples: list[MetricsSample] = []
        self._probe = probe_for(config, _TIMEOUT_SECONDS)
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
        if values := parse_metrics(metrics.body.decode(errors="replace")):
            self.samples.append(MetricsSample(time=now, values=values))
        for incident in status.incidents():
            if incident.id not in self._earlier_incidents:
                self._record(incident, now)

    def _record(self, reported: ReportedIncident, now: float) -> None:
        """Keep the time at which an incident was first seen, and its latest description."""
        known = self.incidents.get(reported.id)
        self.incidents[reported.id] = ObservedIncident(
            time=known.time if known else now, **reported._asdict()
        )

    async def _get(self, path: str) -> ProbeReply:
        if path in self._missing:
            return ProbeReply(404)
        reply = await self._probe.get_optional(path)
        if reply.status != 200 and not reply.is_server_failure:
            self._missing.add(path)
        return reply

    async def is_dead(self, on_first_failure: Callable[[], None]) -> bool:
        """Whether /health fails twice in a row, with a connection error or a server error.

        `on_first_failure` is called between the two checks.
        """
        if await self._probe.is_alive():
            return False
        on_first_failure()
        await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
        return not await self._probe.is_alive()


def growth(samples: list[MetricsSample], name: str) -> float | None:
    """Return a counter's increase over the samples, or None if it is missing or was reset."""
    if len(samples) < 2 or name not in samples[-1].values:
        return None
    grown = samples[-1].values[name] - samples[0].values.get(name, 0.0)
    return grown if grown >= 0 else None
