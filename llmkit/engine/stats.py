"""The statistics and status that the engine reports."""

from collections import deque

import msgspec


class Counters(msgspec.Struct, kw_only=True):
    """Totals since the start."""

    prompt_tokens: int = 0  # of all admitted requests, including cached tokens
    prefix_cache_queries: int = 0  # in tokens, like the hits
    prefix_cache_hits: int = 0
    computed_prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    damaged_entries: int = 0  # kept blocks and states that failed verification
    tier_queries: int = 0  # prompt tokens that missed the workers' prefix cache
    tier_hits: int = 0
    drafts: int = 0  # spans with draft tokens
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()

    def count_prompt(
        self, tokens: int, cached: int, fetched: int | None, *, looked_up: bool
    ) -> None:
        """Count an admitted prompt.

        `fetched` is the part of `cached` that came from the tiers, or None if there are no tiers.
        """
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
    """A scheduler's current load, and its totals."""

    running: int
    waiting: int
    deferred: int = 0  # those of `waiting` that wait for blocks from a KV tier
    running_adapters: tuple[str, ...] = ()  # by name
    waiting_adapters: tuple[str, ...] = ()
    cache_usage: float  # the share of blocks that are held, from 0 to 1
    prefix_hit_rate: float | None  # in tokens, over the last 1,000 requests; None at first
    counters: Counters


class RankInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The device and kernels of one rank."""

    rank: int
    device: str  # such as "cpu" or "cuda:1"
    device_model: str
    kernels: str
    assured: bool  # whether it is batch-invariant: logits are bit-identical in any batch


class EngineStats(SchedulerStats, frozen=True, kw_only=True):
    """The statistics of one replica."""

    ready: bool = True
    block_size: int = 0
    num_blocks: int = 0
    prefix_caching: bool = False
    restarts: int = 0
    incidents: dict[str, int] = {}  # by kind, since the start; every kind has an entry
    step_age: float = 0.0  # seconds that the workers have spent on the current step; 0 if idle
    ranks: list[RankInfo] = []


class StartupProgress(msgspec.Struct, frozen=True):
    """The progress of the engine's first start."""

    phase: str  # "starting", "loading", "compiling" or "warming up"
    done: int = 0
    total: int = 0  # 0 if unknown


class WorkerStatus(msgspec.Struct, frozen=True, kw_only=True):
    """One live worker process."""

    rank: int
    pid: int
    phase: str
    replica: int = 0


class IncidentStatus(msgspec.Struct, kw_only=True):
    """The summary of one incident."""

    id: str
    kind: str
    rank: int | None
    cause: str
    dump: str | None = None  # the path, once the file is written
    replica: int = 0
    time: float = 0.0  # seconds since the epoch
    conclusion: str | None = None  # the result of the isolation search that it started, if any


class BlockedContent(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a request that made workers fail. Requests with that content are refused."""

    incident_id: str
    request_id: str  # the request that was isolated
    prompt_tokens: int
    refusals: int
    expires_in: float  # seconds


class EngineStatus(msgspec.Struct, frozen=True, kw_only=True):
    """The engine's state, workers and recent incidents."""

    state: str  # starting, ready, recovering, bisecting, draining, stopped or failed
    workers: list[WorkerStatus]
    standby: list[WorkerStatus] = []  # the workers that are ready to take over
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
