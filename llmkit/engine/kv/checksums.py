"""Plans which cache entries a step checksums, and compares the results with the recorded ones.

A failing worker may have written anywhere in the cache that the next worker takes over. So an entry
gets a checksum in the step that completes it, and the host keeps that. After a restart, the first
step that uses the entry computes it again. If the two differ, that step's result is discarded for
the requests that used the entry.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.kv.groups import Part
from llmkit.engine.scheduler.placement import Placement
from llmkit.engine.step import Ints, Longs


class Damage(NamedTuple):
    """The entries that failed verification in one step, and the requests that used them."""

    entries: int = 0
    placements: Sequence[Placement] = ()


class _Check(NamedTuple):
    expected: int | None  # None if the step writes the entry, or a tier has filled it
    users: list[Placement]


class CacheChecksums:
    """The checks of the step that is being planned, and of those in flight."""

    def __init__(self, pools: Mapping[Part, BlockPool]) -> None:
        self._pools = pools  # blocks first, as in a step's result
        self._planned = self._no_checks()
        self._inflight: deque[dict[Part, dict[int, _Check]]] = deque()

    def record(self, part: Part, entries: Sequence[int]) -> None:
        """Take the checksums of entries that the next step completes."""
        self._planned[part].update(dict.fromkeys(entries, _Check(None, [])))

    def verify(self, part: Part, entries: Sequence[int], user: Placement) -> None:
        """Check those of a request's cached entries that these workers have not checked yet."""
        pool, planned = self._pools[part], self._planned[part]
        for entry in pool.unverified(entries):
            planned.setdefault(entry, _Check(pool.checksum_of(entry), [])).users.append(user)

    def end_step(self) -> dict[str, Ints]:
        """Return the step's `checked_blocks` and `checked_states`."""
        planned, self._planned = self._planned, self._no_checks()
        self._inflight.append(planned)
        return {f"checked_{part}s": np.array([*planned[part]], np.int32) for part in planned}

    def commit(self, sums: Longs) -> Damage:
        """Apply the oldest step's checksums. Damaged entries leave the prefix cache."""
        results, damaged, users = iter(sums.tolist()), 0, dict[Placement, None]()
        for part, checks in self._inflight.popleft().items():
            pool = self._pools[part]
            for entry, check in checks.items():
                if check.expected in (None, checksum := next(results)):
                    pool.set_checksum(entry, checksum)
                else:
                    damaged += pool.checksum_of(entry) is not None  # two steps may check it
                    pool.invalidate([entry])
                    users |= dict.fromkeys(check.users)
        return Damage(damaged, list(users))

    def _no_checks(self) -> dict[Part, dict[int, _Check]]:
        return {part: {} for part in self._pools}
