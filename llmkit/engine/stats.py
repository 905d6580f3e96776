"""What the engine tells of itself."""

from collections import deque

import msgspec


class Counters(msgspec.Struct, kw_only=True):
    """Totals since the start."""

    prompt_tokens: int = 0  # of the requests that were admitted, cached ones included
    prefix_cache_queries: int = 0  # in tokens, like the hits
    prefix_cache_hits: int = 0
    computed_prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    tier_queries: int = 0  # of what the workers did not have
    tier_hits: int = 0
    drafts: int = 0  # spans with guesses
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()

    def count_prompt(
        self, tokens: int, cached: int, fetched: int | None, *, looked_up: bool
    ) -> None:
        """`fetched` is the part of `cached` that came from the tiers, if there are any."""
        own = cached - (fetched or 0)
        self.prompt_tokens += tokens
        if looked_up:
            self.prefix_cache_queries += tokens
            self.prefix_cache_hits += own
        if fetched is not None:
            self.tier_queries += tokens - own
            self.tier_hits += fetched

    def count_drafts(self, tried: int, accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += tried
        counts = self.accepted_by_position + (0,) * (tried - len(self.accepted_by_position))
        self.accepted_by_position = tuple(n + (at < accepted) for at, n in enumerate(counts))


class SchedulerStats(msgspec.Struct, frozen=True, kw_only=True):
    running: int
    waiting: int
    cache_usage: float  # the share of blocks that are held, from 0 to 1
    prefix_hit_rate: float | None  # of the last 1,000 requests' tokens; None before the first
    counters: Counters


class RankInfo(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    device: str  # such as "cpu" or "cuda:1"
    device_model: str
    kernels: str
    assured: bool  # whether logits are bit-identical in any batch


class EngineStats(SchedulerStats, frozen=True, kw_only=True):
    """Of one replica."""

    ready: bool = True
    block_size: int = 0
    num_blocks: int = 0
    prefix_caching: bool = False
    restarts: int = 0
    incidents: dict[str, int] = {}  # by kind, since the start; every kind is there
    step_age: float = 0.0  # seconds for which the workers have had the current step; 0 without one
    ranks: list[RankInfo] = []


class StartupProgress(msgspec.Struct, frozen=True):
    """How far the start has come."""

    phase: str  # "starting", "loading", "compiling" or "warming up"
    done: int = 0
    total: int = 0  # 0 if unknown


class WorkerStatus(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    pid: int
    phase: str
    replica: int = 0


class IncidentStatus(msgspec.Struct, kw_only=True):
    id: str
    kind: str
    rank: int | None
    cause: str
    dump: str | None = None  # the path, once the file is written
    replica: int = 0
    time: float = 0.0  # seconds since the epoch


class EngineStatus(msgspec.Struct, frozen=True, kw_only=True):
    state: str  # starting, ready, recovering, bisecting, draining, stopped or failed
    workers: list[WorkerStatus]
    incidents: list[IncidentStatus]  # the last hundred of each replica, oldest first


class HitRate:
    """The share of prompt tokens that the prefix cache held, over the last 1,000 requests."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, int]] = deque(maxlen=1000)

    def record(self, tokens: int, hits: int) -> None:
        self._recent.append((tokens, hits))

    @property
    def value(self) -> float | None:
        asked = sum(tokens for tokens, _ in self._recent)
        return sum(hits for _, hits in self._recent) / asked if asked else None
