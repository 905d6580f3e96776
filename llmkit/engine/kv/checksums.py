"""Plans which cache entries a step checksums, and compares the results with the recorded ones.

A failing worker may have written anywhere in the cache that the next worker takes over. So an entry
gets a checksum in the step that completes it, and the host keeps that. After a restart, the first
step that uses the entry computes it again. If the two differ, that step's result is discarded for
the requests that used the entry.

A request's last block is partial, and a failing step writes to it. Its checksum covers only the
committed positions, and is kept with the request.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.kv.groups import Part
from llmkit.engine.scheduler.placement import PartialBlock, Placement
from llmkit.engine.step import Ints, Longs


class Damage(NamedTuple):
    """The entries that failed verification in one step, and the requests that used them."""

    entries: int = 0
    placements: Sequence[Placement] = ()


class _Check(NamedTuple):
    expected: int | None  # None if the step writes the entry, or a tier has filled it
    users: list[Placement]


class _PartialCheck(NamedTuple):
    user: Placement
    end: int
    blocks: list[int]  # one of each cache group
    expected: list[int] | None


class _StepChecks(NamedTuple):
    """In the order of a result's sums. A model with states has no partial checks."""

    entries: dict[Part, dict[int, _Check]]
    partial: list[_PartialCheck]


class CacheChecksums:
    """The checks of the step that is being planned, and of those in flight."""

    def __init__(self, pools: Mapping[Part, BlockPool], block_size: int) -> None:
        self._pools, self._block_size = pools, block_size
        self._planned = self._no_checks()
        self._inflight: deque[_StepChecks] = deque()

    def record(self, part: Part, entries: Sequence[int]) -> None:
        """Take the checksums of entries that the next step completes."""
        self._planned.entries[part].update(dict.fromkeys(entries, _Check(None, [])))

    def verify(self, part: Part, entries: Sequence[int], user: Placement) -> None:
        """Check those of a request's cached entries that these workers have not checked yet."""
        pool, planned = self._pools[part], self._planned.entries[part]
        for entry in pool.unverified(entries):
            planned.setdefault(entry, _Check(pool.checksum_of(entry), [])).users.append(user)

    def check_partial(self, user: Placement, end: int, expected: list[int] | None = None) -> None:
        """Take the checksums of the partial block before `end`, or compare them with `expected`."""
        index = end // self._block_size
        blocks = [table.blocks[index - table.first] for table in user.tables]
        self._planned.partial.append(_PartialCheck(user, end, blocks, expected))

    def end_step(self) -> dict[str, Ints]:
        """Return the step's `checked_blocks`, `checked_lengths` and `checked_states`."""
        planned, self._planned = self._planned, self._no_checks()
        self._inflight.append(planned)
        blocks, states = [*planned.entries["block"]], [*planned.entries.get("state", ())]
        fills = [self._block_size] * len(blocks)
        for check in planned.partial:
            blocks += check.blocks
            fills += [check.end % self._block_size] * len(check.blocks)
        lists = {"checked_blocks": blocks, "checked_lengths": fills, "checked_states": states}
        return {name: np.array(values, np.int32) for name, values in lists.items() if values}

    def commit(self, sums: Longs) -> Damage:
        """Apply the oldest step's checksums. Damaged entries leave the prefix cache."""
        results, damaged, users = iter(sums.tolist()), 0, dict[Placement, None]()
        step = self._inflight.popleft()
        for part, checks in step.entries.items():
            pool = self._pools[part]
            for entry, check in checks.items():
                if check.expected in (None, checksum := next(results)):
                    pool.set_checksum(entry, checksum)
                else:
                    damaged += pool.checksum_of(entry) is not None  # two steps may check it
                    pool.invalidate([entry])
                    users |= dict.fromkeys(check.users)
        for user, end, blocks, expected in step.partial:
            found = [next(results) for _ in blocks]
            if expected and found != expected:
                damaged, user.partial, users[user] = damaged + 1, None, None
            elif user not in users and not user.evicted:
                user.partial = PartialBlock(end, found)
        return Damage(damaged, list(users))

    def _no_checks(self) -> _StepChecks:
        return _StepChecks({part: {} for part in self._pools}, [])
