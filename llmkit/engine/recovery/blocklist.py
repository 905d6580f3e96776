"""Remembers the content of suspect and faulty requests, so that a retry starts no new search.

A request's content is its prompt, adapter, output constraint and sampling parameters. All replicas
share one `Blocklist`. It has no clock: its callers pass the time.
"""

from collections import OrderedDict
from dataclasses import dataclass

from llmkit.engine.request import Request
from llmkit.engine.stats import BlockedContent

MAX_ENTRIES = 1024  # of each kind; beyond that, the oldest is forgotten
_SUSPECT_SECONDS = 600.0


@dataclass(slots=True)
class _Entry:
    incident_id: str
    request_id: str
    prompt_len: int
    output_len: int  # the tokens that the request had generated when it failed
    expires_at: float
    refusals: int = 0


class Blocklist:
    """The content that was found to make workers fail, and the content that is only suspected."""

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        # Both are in order of expiry. A key's seed is None if the failure did not depend on it.
        self._blocked: OrderedDict[tuple[bytes, int | None], _Entry] = OrderedDict()
        self._suspected: OrderedDict[bytes, float] = OrderedDict()

    def suspect(self, request: Request, now: float) -> None:
        """Remember a request that was in a failed step, and has left before it was cleared."""
        self._suspected.pop(request.content_hash, None)
        self._suspected[request.content_hash] = now + _SUSPECT_SECONDS
        if len(self._suspected) > MAX_ENTRIES:
            self._suspected.popitem(last=False)

    def is_suspected(self, request: Request, now: float) -> bool:
        self._expire(now)
        return bool(self._suspected) and request.content_hash in self._suspected

    def block(self, request: Request, incident_id: str, now: float) -> None:
        """Refuse, from now on, the requests that would compute what this one failed on."""
        sampled = request.output_len > 0 and request.params.temperature > 0
        key = request.content_hash, request.params.seed if sampled else None
        self._blocked.pop(key, None)
        self._blocked[key] = _Entry(
            incident_id, request.id, request.prompt_len, request.output_len, now + self._ttl
        )
        if len(self._blocked) > MAX_ENTRIES:
            self._blocked.popitem(last=False)

    def check(self, request: Request, now: float) -> str | None:
        """If the request must be refused, count that and return the id of the incident."""
        self._expire(now)
        for seed in (None, request.params.seed) if self._blocked else ():
            entry = self._blocked.get((request.content_hash, seed))
            # A request that ends before the failing position is harmless.
            if entry and max(request.params.max_tokens, 1) > entry.output_len:
                entry.refusals += 1
                return entry.incident_id
        return None

    def describe(self, now: float) -> list[BlockedContent]:
        self._expire(now)
        return [
            BlockedContent(
                incident_id=entry.incident_id,
                request_id=entry.request_id,
                prompt_tokens=entry.prompt_len,
                refusals=entry.refusals,
                expires_in=entry.expires_at - now,
            )
            for entry in self._blocked.values()
        ]

    def clear(self) -> None:
        self._blocked.clear()
        self._suspected.clear()

    def _expire(self, now: float) -> None:
        while self._blocked and next(iter(self._blocked.values())).expires_at <= now:
            self._blocked.popitem(last=False)
        while self._suspected and next(iter(self._suspected.values())) <= now:
            self._suspected.popitem(last=False)
