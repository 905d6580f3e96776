"""Shrinks a dump to the fewest requests, then the fewest tokens, that fail in the same way."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from llmkit.engine.kv.block_table import BlockTable
from llmkit.engine.recovery.dumps.environment import versions
from llmkit.engine.recovery.dumps.format import Dump, Manifest, RequestRecord
from llmkit.replay.dumps.session import ReplayOutcome, ReplaySession
from llmkit.replay.dumps.setup import recorded_option
from llmkit.replay.dumps.step_edit import (
    RecordedSpan,
    compose,
    keep_positions,
    keep_requests,
    spans_of,
)

# A candidate that fails costs a worker restart, while one that passes costs only a step. Small
# parts are therefore tried before halves, to reach the result with fewer failures.
_SMALL_PARTS = 32


async def shrink(
    items: list[int], fails: Callable[[list[int]], Awaitable[bool]], beside: Sequence[int] = ()
) -> list[int]:
    """Return a minimal subset of `items` that still fails when it is combined with `beside`."""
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
    """Searches for a smaller dump that fails with the same signature as the original.

    `best` is always such a dump, so the search can be stopped at any time.
    """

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
        """Remove the requests that the failure does not need."""
        dump = self.best
        if dump.manifest.requests:
            indices = list(range(len(dump.manifest.requests)))
            await shrink(indices, lambda kept: self._fails(keep_requests(dump, kept)))

    async def fewest_tokens(self) -> None:
        """Keep only the failing step, and remove the tokens that the failure does not need.

        A request keeps all of its tokens if the failure needs its images.
        """
        spans = self._one_step()
        if spans and await self._fails_as(spans):
            for index in range(len(spans)):
                if spans[index].record.crops and not await self._drop_images(spans, index):
                    continue
                attempt = functools.partial(self._fails_with, spans, index)
                kept = await shrink(list(range(spans[index].end)), attempt)
                spans[index] = keep_positions(spans[index], kept)

    async def _drop_images(self, spans: list[RecordedSpan], index: int) -> bool:
        """Make a request's image tokens ordinary ones, if the step still fails then."""
        span = spans[index]
        if not span.length:  # it only runs the encoder
            return False
        text = dataclasses.replace(
            span, record=replace(span.record, crops=()), checksums=[], encoded_layers=0
        )
        if is_unneeded := await self._fails_as([*spans[:index], text, *spans[index + 1 :]]):
            spans[index] = text
        return is_unneeded

    def _one_step(self) -> list[RecordedSpan]:
        """Return the failing step's spans, with no shared blocks and no tokens past their ends."""
        dump, outcome = self.best, self._outcome
        if not dump.arrays.steps:
            return []
        assert dump.manifest.limits
        index = outcome.step_index or 0
        self._step_id = dump.arrays.steps[index].id
        spans = {span.slot: span for span in spans_of(dump, index)}
        for step, result in zip(dump.arrays.steps[:index], outcome.results, strict=False):
            ends, rows = step.starts + step.lengths, step.logit_counts.cumsum() - 1
            for slot, end, row, samples in zip(step.slots, ends, rows, step.samples, strict=True):
                if samples and slot in spans:
                    spans[slot].tokens[end] = int(result.tokens[row])
        cut = [x if x.record.crops else keep_positions(x, range(x.end)) for x in spans.values()]
        return _unshare_blocks(cut, dump.manifest.limits.num_blocks)

    async def _fails_with(self, spans: list[RecordedSpan], index: int, kept: list[int]) -> bool:
        return await self._fails_as(
            [*spans[:index], keep_positions(spans[index], kept), *spans[index + 1 :]]
        )

    async def _fails_as(self, spans: list[RecordedSpan]) -> bool:
        return await self._fails(compose(self.best.manifest, spans, self._step_id))

    async def _fails(self, candidate: Dump) -> bool:
        for _ in range(self._repeat):
            outcome = await self._session.run(candidate)
            if outcome.cause and outcome.cause.signature == self._signature:
                self._accept(candidate, outcome)
                return True
        return False

    def _accept(self, dump: Dump, outcome: ReplayOutcome) -> None:
        """Make `dump` the best so far, and record the replay's failure and workers in it."""
        launcher, manifest = self._session.launcher, dump.manifest
        ranks = launcher.records(outcome.reports)
        same_logits = [(r.device, r.ready) for r in ranks] == [
            (r.device, r.ready) for r in manifest.ranks
        ]
        same_logits &= manifest.checkpoint.weights == launcher.checkpoint.weights
        same_logits &= not self._session.has_other_adapters
        arrays, config = dump.arrays, launcher.recorded_config
        if not (same_logits and manifest.assured):
            arrays = replace(arrays, checksums=[own[:0] for own in arrays.checksums])
        if manifest.checkpoint.location == launcher.checkpoint.location:
            # The replay opened a local folder, but another machine needs the model's hub id.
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
            assured=launcher.batch_invariant,
            ranks=ranks,
            history=[],
            requests=[self._with_replayed_adapter(each, manifest) for each in manifest.requests],
            edits=tuple(dict.fromkeys([*manifest.edits, "minimized"])),
        )
        self.best, self._outcome = Dump(manifest, arrays), outcome
        self._on_better(self.best)

    def _with_replayed_adapter(self, request: RequestRecord, manifest: Manifest) -> RequestRecord:
        if not request.adapter:
            return request
        replayed = self._session.adapters[request.adapter.digest].record
        folder = "" if "scrubbed" in manifest.edits else replayed.folder
        return replace(request, adapter=replace(replayed, name=request.adapter.name, folder=folder))


def _unshare_blocks(spans: list[RecordedSpan], num_blocks: int) -> list[RecordedSpan]:
    """Give each span its own blocks, so that its tokens can be changed independently.

    A sliding window also gets the spare block that `keep_positions` needs. Returns an empty list if
    the cache has too few blocks.
    """
    tables = [table for span in spans for table in span.tables]
    if sum(len(table.blocks) + bool(table.window) for table in tables) > num_blocks:
        return []
    used = {block for table in tables for block in table.blocks}
    spare, seen = (block for block in range(num_blocks) if block not in used), set[int]()

    def unshare(table: BlockTable) -> BlockTable:
        blocks = [next(spare) if block in seen else block for block in table.blocks]
        seen.update(blocks)
        blocks += [next(spare)] if table.window else []
        return BlockTable(table.window, table.block_size, blocks, table.first)

    return [dataclasses.replace(span, tables=[*map(unshare, span.tables)]) for span in spans]
