"""Shrinks a dump to the fewest requests, then the fewest tokens, that fail in the same way."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from llmkit.engine.recovery.dumps.environment import versions
from llmkit.engine.recovery.dumps.format import Dump
from llmkit.replay.dumps.session import ReplayOutcome, ReplaySession
from llmkit.replay.dumps.setup import recorded_option
from llmkit.replay.dumps.step_edit import (
    RecordedSpan,
    compose,
    keep_positions,
    keep_requests,
    lanes_of,
)

# A try that fails costs a restart, and one that passes only a step. So small parts go first.
_SMALL_PARTS = 32


async def shrink(
    items: list[int], fails: Callable[[list[int]], Awaitable[bool]], beside: Sequence[int] = ()
) -> list[int]:
    """A part of `items` that fails together with `beside`, and needs each of its members."""
    if len(items) == 1:
        return items
    left, right = items[: len(items) // 2], items[len(items) // 2 :]
    size = -(-len(items) // _SMALL_PARTS)
    small = [items[start : start + size] for start in range(0, len(items), size)]
    for part in (*small * (len(small) > 2 and not beside), left, right):
        if await fails(sorted([*beside, *part])):
            return await shrink(part, fails, beside)
    left = await shrink(left, fails, [*beside, *right])
    return left + await shrink(right, fails, [*beside, *left])


class Minimizer:
    """`best` always fails as the original did, so the search can be cut short at any time."""

    def __init__(
        self,
        session: ReplaySession,
        dump: Dump,
        outcome: ReplayOutcome,
        repeat: int,
        on_better: Callable[[Dump], None],
    ) -> None:
        assert outcome.cause
        self._session, self._repeat, self._on_better = session, repeat, on_better
        self._signature = outcome.cause.signature
        self._accept(dump, outcome)

    async def fewest_requests(self) -> None:
        dump = self.best
        if dump.manifest.requests:
            everyone = list(range(len(dump.manifest.requests)))
            await shrink(everyone, lambda kept: self._fails(keep_requests(dump, kept)))

    async def fewest_tokens(self) -> None:
        lanes = self._one_step()
        if lanes and await self._fails_as(lanes):
            for index in range(len(lanes)):
                attempt = functools.partial(self._fails_with, lanes, index)
                kept = await shrink(list(range(lanes[index].end)), attempt)
                lanes[index] = self._cut(lanes[index], kept)

    def _one_step(self) -> list[RecordedSpan]:
        """The failing step alone, with no block shared and no token that it does not reach."""
        dump, outcome = self.best, self._outcome
        if not dump.arrays.steps:
            return []
        assert dump.manifest.limits
        index = outcome.step_index or 0
        self._step_id = dump.arrays.steps[index].id
        lanes = {lane.slot: lane for lane in lanes_of(dump, index)}
        for step, result in zip(dump.arrays.steps[:index], outcome.results, strict=False):
            ends, rows = step.starts + step.lengths, step.logit_counts.cumsum() - 1
            for slot, end, row, samples in zip(step.slots, ends, rows, step.samples, strict=True):
                if samples and slot in lanes:
                    lanes[slot].tokens[end] = int(result.tokens[row])
        cut = [self._cut(lane, range(lane.end)) for lane in lanes.values()]
        return _unshared(cut, dump.manifest.limits.num_blocks)

    def _cut(self, lane: RecordedSpan, kept: Sequence[int]) -> RecordedSpan:
        assert self.best.manifest.limits
        return keep_positions(lane, kept, self.best.manifest.limits.block_size)

    async def _fails_with(self, lanes: list[RecordedSpan], index: int, kept: list[int]) -> bool:
        return await self._fails_as(
            [*lanes[:index], self._cut(lanes[index], kept), *lanes[index + 1 :]]
        )

    async def _fails_as(self, lanes: list[RecordedSpan]) -> bool:
        return await self._fails(compose(self.best.manifest, lanes, self._step_id))

    async def _fails(self, candidate: Dump) -> bool:
        for _ in range(self._repeat):
            outcome = await self._session.run(candidate)
            if outcome.cause and outcome.cause.signature == self._signature:
                self._accept(candidate, outcome)
                return True
        return False

    def _accept(self, dump: Dump, outcome: ReplayOutcome) -> None:
        """From here on the dump describes the replay's failure, on the replay's workers."""
        launcher, manifest = self._session.launcher, dump.manifest
        ranks = launcher.records(outcome.reports)
        same_logits = [(r.device, r.ready) for r in ranks] == [
            (r.device, r.ready) for r in manifest.ranks
        ]
        same_logits &= manifest.checkpoint.weights == launcher.checkpoint.weights
        arrays, config = dump.arrays, launcher.recorded_config
        if not (same_logits and manifest.assured):
            arrays = replace(arrays, checksums=[own[:0] for own in arrays.checksums])
        if manifest.checkpoint.folder == launcher.checkpoint.folder:
            # The replay opened the folder, but another machine needs the name on the hub.
            config["model"]["model"] = (
                recorded_option(manifest, "model", "model") or config["model"]["model"]
            )
        manifest = replace(
            manifest,
            incident=replace(
                manifest.incident, cause=outcome.cause, request_ids=tuple(outcome.request_ids)
            ),
            config=config,
            versions=versions(),
            checkpoint=launcher.checkpoint,
            assured=launcher.assured,
            ranks=ranks,
            history=[],
            edits=tuple(dict.fromkeys([*manifest.edits, "minimized"])),
        )
        self.best, self._outcome = Dump(manifest, arrays), outcome
        self._on_better(self.best)


def _unshared(lanes: list[RecordedSpan], num_blocks: int) -> list[RecordedSpan]:
    """Lanes that may now hold other tokens each. Empty if the cache has no room for that."""
    used = {block for lane in lanes for block in lane.blocks}
    if sum(len(lane.blocks) for lane in lanes) > num_blocks:
        return []
    spare, seen = (block for block in range(num_blocks) if block not in used), set[int]()
    result = []
    for lane in lanes:
        blocks = [next(spare) if block in seen else block for block in lane.blocks]
        seen.update(blocks)
        result.append(dataclasses.replace(lane, blocks=blocks))
    return result
