"""Prometheus metrics, under vLLM's names. All but the histograms are read at the scrape."""

import asyncio
import itertools
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from prometheus_client import (
    CollectorRegistry,
    GCCollector,
    PlatformCollector,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from llmkit.config.lora import LoraConfig
from llmkit.engine.engine import Engine
from llmkit.engine.request_tracker import Ending, RequestReport
from llmkit.engine.stats import EngineStats
from llmkit.protocol.openai.responses.store import ResponseStore
from llmkit.server.output_budget import OutputBudget
from llmkit.server.traffic import TrafficMonitor
from llmkit.util.stderr import count_dropped_lines

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# fmt: off
_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
    1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)
_PER_TOKEN = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
_PER_REQUEST = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_CHOICES = (1, 2, 5, 10, 20)
_PREEMPTIONS = (1, 2, 3, 4, 5, 10, 20)
_RECOVERY = (0.5, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)

# Names that vLLM has retired, and that routers and dashboards still read.
_OLD_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
}

_Kind = type[GaugeMetricFamily | CounterMetricFamily]
_TIER_SERIES: tuple[tuple[str, str, _Kind, str], ...] = (
    ("up", "up", GaugeMetricFamily, "1 while the tier answers."),
    ("bytes", "bytes_held", GaugeMetricFamily, "What it holds."),
    ("hits", "hits", CounterMetricFamily, "Entries read."),
    ("stores", "stores", CounterMetricFamily, "Entries written."),
    ("drops", "dropped", CounterMetricFamily, "Entries that it could not take."),
    ("errors", "errors", CounterMetricFamily, "Failed reads and writes."),
)


class _Histogram:
    """A fast histogram. prometheus_client's takes two locks and a linear search for each value."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, *values: float) -> None:
        bounds, counts = self.bounds, self.counts
        for value in values:
            counts[bisect_left(bounds, value)] += 1
        self.total += sum(values)


def _bucket_label(bound: float) -> str:
    """Formats a bound as vLLM does: 500000.0, but 1e+06. Bounds that large have only one digit."""
    return repr(bound) if bound < 1e6 else f"{bound:.0e}"


class Metrics(Collector):
    """Collects the series of the server and of all replicas, for `/metrics`."""

    def __init__(
        self,
        engine: Engine,
        traffic: TrafficMonitor,
        budget: OutputBudget,
        store: ResponseStore,
        model_name: str,
        lora: LoraConfig,
    ) -> None:
        self._lora = lora
        self._engine, self._traffic, self._budget, self._store = engine, traffic, budget, store
        self.replicas = [
            _Replica(engine, index, model_name) for index in range(len(engine.replicas))
        ]
        self._registry = CollectorRegistry()
        self._registry.register(self)
        for collector in (ProcessCollector, PlatformCollector, GCCollector):
            collector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        by_replica = zip(*(replica.families() for replica in self.replicas), strict=True)
        for family, *others in itertools.chain(by_replica, zip(self._server_families())):
            family.samples += [sample for other in others for sample in other.samples]
            yield family
            if old_name := _OLD_NAMES.get(family.name):
                old = Metric(old_name, f"The same as {family.name}.", family.type)
                for sample in family.samples:
                    suffix = sample.name.removeprefix(family.name)
                    old.add_sample(old_name + suffix, sample.labels, sample.value)
                yield old

    def _server_families(self) -> Iterator[Metric]:
        """Yields the series that belong to no replica. They carry the first replica's labels."""
        first, traffic = self.replicas[0], self._traffic
        yield first.one(
            GaugeMetricFamily,
            "llmkit:open_requests",
            "HTTP requests under way.",
            traffic.open_requests,
        )
        yield first.by("status", "llmkit:http_replies", "HTTP replies.", traffic.replies)
        yield first.one(
            GaugeMetricFamily,
            "llmkit:unsent_output_bytes",
            "The estimated memory of output that clients have not been sent.",
            self._budget.held,
        )
        yield first.one(
            GaugeMetricFamily,
            "llmkit:stored_response_bytes",
            "The memory of the Responses API's store.",
            self._store.held,
        )
        yield first.one(
            CounterMetricFamily,
            "llmkit:log_lines_dropped",
            "Log lines that stderr did not take.",
            count_dropped_lines(),
        )
        audits = self._engine.auditor.results
        yield first.by("result", "llmkit:audits", "Requests that were computed again.", audits)
        tiers = self._engine.tiers.stats() if self._engine.tiers else {}
        for name, field, kind, text in _TIER_SERIES if tiers else ():
            values = {tier: getattr(stats, field) for tier, stats in tiers.items()}
            known = {tier: value for tier, value in values.items() if value is not None}
            yield first.by("tier", f"llmkit:kv_tier_{name}", text, known, kind)
        if self._lora.enable_lora:
            yield self._lora_family()

    def _lora_family(self) -> Metric:
        """Returns one series for all replicas, with only vLLM's labels.

        vLLM keeps a series for each past state, and readers take the one with the latest time.
        """
        stats = [self._engine.stats(index) for index in range(len(self.replicas))]
        running = {name for each in stats for name in each.running_adapters}
        waiting = {name for each in stats for name in each.waiting_adapters}
        labels = {
            "max_lora": str(self._lora.max_loras),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        text = "The adapters in use are in the labels. The value is the time."
        family = GaugeMetricFamily("vllm:lora_requests_info", text, labels=list(labels))
        family.add_metric(list(labels.values()), time.time())
        return family


class _Replica:
    """The series of one replica. The engine calls the `on_` methods as its observer."""

    def __init__(self, engine: Engine, index: int, model_name: str) -> None:
        self._engine, self._index = engine, index
        self._labels = {"engine": str(index), "model_name": model_name}
        self._endings = dict.fromkeys(get_args(Ending), 0)
        self._histograms: list[tuple[str, str, _Histogram]] = []
        steps = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
        lengths = [length for length in steps if length <= engine.max_model_len]

        def new(name: str, bounds: Sequence[float], text: str, prefix: str = "vllm") -> _Histogram:
            self._histograms.append((f"{prefix}:{name}", text, histogram := _Histogram(bounds)))
            return histogram

        self._first = new("time_to_first_token_seconds", _FIRST_TOKEN, "Queued to first token.")
        self._gaps = new("inter_token_latency_seconds", _PER_TOKEN, "Gaps between tokens.")
        self._pace = new("request_time_per_output_token_seconds", _PER_TOKEN, "Mean gap.")
        self._whole = new("e2e_request_latency_seconds", _PER_REQUEST, "Queued to last token.")
        self._queue = new("request_queue_time_seconds", _PER_REQUEST, "Queued to scheduled.")
        self._prefill = new("request_prefill_time_seconds", _PER_REQUEST, "Then to first token.")
        self._decode = new("request_decode_time_seconds", _PER_REQUEST, "First to last token.")
        self._work = new("request_inference_time_seconds", _PER_REQUEST, "Prefill plus decode.")
        self._prompt = new("request_prompt_tokens", lengths, "Prompt length.")
        self._output = new("request_generation_tokens", lengths, "Output length.")
        self._longest = new("request_max_num_generation_tokens", lengths, "Longest of n outputs.")
        self._max_tokens = new("request_params_max_tokens", lengths, "The max_tokens in force.")
        self._choices = new("request_params_n", _CHOICES, "The n of each prompt.")
        self._computed = new("request_prefill_kv_computed_tokens", lengths, "Prompt less cached.")
        self._preemptions = new("request_num_preemptions", _PREEMPTIONS, "Of each sequence.")
        self._steps = new("iteration_tokens_total", _STEP_TOKENS, "Tokens in each step.")
        self._recovery = new("recovery_seconds", _RECOVERY, "Failure to new tokens.", "llmkit")

    def on_step(self, tokens: int, first_waits: Sequence[float], gaps: Sequence[float]) -> None:
        self._steps.add(tokens + len(first_waits))  # vLLM counts a prompt, and its first token too
        self._first.add(*first_waits)
        self._gaps.add(*gaps)

    def on_request_end(self, report: RequestReport) -> None:
        self._endings[report.finish_reason] += 1
        if report.finish_reason in ("abort", "error"):  # it would skew the latencies downwards
            return
        self._prompt.add(report.prompt_tokens)
        self._computed.add(report.prompt_tokens - report.cached_tokens)
        self._preemptions.add(report.preemptions)
        self._output.add(report.output_tokens)
        self._max_tokens.add(report.max_tokens)
        scheduled, first, last = report.first_scheduled, report.first_token, report.last_token
        if first is None and report.finish_reason == "stop":  # its one output is a vector
            first = last = asyncio.get_running_loop().time()
        if scheduled is None or first is None or last is None:  # it only scored its prompt
            return
        self._whole.add(last - report.queued)
        self._queue.add(scheduled - report.queued)
        self._prefill.add(first - scheduled)
        self._decode.add(last - first)
        self._work.add(last - scheduled)
        self._pace.add((last - first) / max(report.output_tokens - 1, 1))

    def on_prompt_end(self, n: int, longest_output: int) -> None:
        self._choices.add(n)
        self._longest.add(longest_output)

    def on_recovery(self, seconds: float) -> None:
        self._recovery.add(seconds)

    def families(self) -> Iterator[Metric]:
        stats = self._engine.stats(self._index)
        return itertools.chain(
            self._gauges(stats), self._counters(stats), self._histogram_families()
        )

    def _gauges(self, stats: EngineStats) -> Iterator[Metric]:
        rows = [
            ("vllm:num_requests_running", stats.running, "Sequences that hold a slot."),
            ("vllm:num_requests_waiting", stats.waiting, "Sequences that wait for one."),
            ("vllm:num_requests_swapped", 0, "Always 0: a preempted sequence waits."),
            ("vllm:kv_cache_usage_perc", stats.cache_usage, "The share of blocks held, 0 to 1."),
            ("vllm:gpu_prefix_cache_hit_rate", stats.prefix_hit_rate or 0, "Of 1,000 requests."),
            ("llmkit:ready", stats.ready and self._engine.state == "ready", "1 while it serves."),
            ("llmkit:step_age_seconds", stats.step_age, "Of the current step; 0 without one."),
        ]
        for name, value, text in rows:
            yield self.one(GaugeMetricFamily, name, text, value)
        reasons = {"capacity": stats.waiting - stats.deferred, "deferred": stats.deferred}
        name, text = "vllm:num_requests_waiting_by_reason", "Deferred ones wait for a KV tier."
        yield self.by("reason", name, text, reasons, GaugeMetricFamily)
        states = {"awake": 1, "weights_offloaded": 0, "discard_all": 0}
        name, text = "vllm:engine_sleep_state", "Always awake: llmkit has no sleep mode."
        yield self.by("sleep_state", name, text, states, GaugeMetricFamily)
        cache = {
            "block_size": str(stats.block_size),
            "num_gpu_blocks": str(stats.num_blocks),
            "enable_prefix_caching": str(stats.prefix_caching),
        }
        yield self.one(GaugeMetricFamily, "vllm:cache_config_info", "In the labels.", 1, **cache)

    def _counters(self, stats: EngineStats) -> Iterator[Metric]:
        totals = stats.counters
        rows = [
            ("vllm:prompt_tokens", totals.prompt_tokens, "Prompt tokens, cached ones included."),
            (
                "vllm:prompt_tokens_cached",
                totals.prefix_cache_hits + totals.tier_hits,
                "Those from the cache.",
            ),
            ("vllm:generation_tokens", totals.generated_tokens, "Tokens generated."),
            ("vllm:prefix_cache_queries", totals.prefix_cache_queries, "Tokens looked up."),
            ("vllm:prefix_cache_hits", totals.prefix_cache_hits, "Tokens found."),
            (
                "vllm:external_prefix_cache_queries",
                totals.tier_queries,
                "Tokens left to the tiers.",
            ),
            ("vllm:external_prefix_cache_hits", totals.tier_hits, "Tokens that they had."),
            ("vllm:spec_decode_num_drafts", totals.drafts, "Drafts that were verified."),
            (
                "vllm:spec_decode_num_draft_tokens",
                totals.draft_tokens,
                "Draft tokens that were proposed.",
            ),
            (
                "vllm:spec_decode_num_accepted_tokens",
                sum(totals.accepted_by_position),
                "Draft tokens that were accepted.",
            ),
            ("vllm:num_preemptions", totals.preemptions, "Sequences that gave way."),
            ("llmkit:damaged_blocks", totals.damaged_entries, "Kept ones that failed a check."),
            ("llmkit:restarts", stats.restarts, "Restarts of the workers."),
        ]
        for name, value, text in rows:
            yield self.one(CounterMetricFamily, name, text, value)
        yield self.by("finished_reason", "vllm:request_success", "Ended sequences.", self._endings)
        yield self.by("kind", "llmkit:incidents", "Failures of the workers.", stats.incidents)
        sources = {
            "local_compute": totals.prompt_tokens - totals.prefix_cache_hits - totals.tier_hits,
            "local_cache_hit": totals.prefix_cache_hits,
            "external_kv_transfer": totals.tier_hits,
        }
        yield self.by("source", "vllm:prompt_tokens_by_source", "Prompt tokens.", sources)
        positions = dict(enumerate(totals.accepted_by_position))
        yield self.by(
            "position",
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "The same, by place.",
            positions,
        )

    def _histogram_families(self) -> Iterator[Metric]:
        for name, text, histogram in self._histograms:
            family = HistogramMetricFamily(name, text, labels=list(self._labels))
            bounds = [*map(_bucket_label, histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
            family.add_metric(list(self._labels.values()), buckets, histogram.total)
            yield family

    def one(
        self,
        kind: _Kind,
        name: str,
        text: str,
        value: float,
        /,
        **labels: str,
    ) -> Metric:
        labels |= self._labels
        family = kind(name, text, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family

    def by(
        self,
        label: str,
        name: str,
        text: str,
        counts: Mapping[Any, int],
        kind: _Kind = CounterMetricFamily,
    ) -> Metric:
        family = kind(name, text, labels=[*self._labels, label])
        for key, count in counts.items():
            family.add_metric([*self._labels.values(), str(key)], count)
        return family
