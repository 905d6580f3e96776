"""Paces the vision encoder, and decides which of its outputs the workers keep.

Encoding counts against a step's token budget. A crop that exceeds the budget is encoded over
several steps, a few layers in each, so it delays other requests about as much as a long prompt.

A worker encodes whatever a span needs and it lacks. So this plan affects speed and memory, and
never a result. Workers run steps in order, so an entry that a step in flight uses can be freed.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from llmkit.engine.crops import Crop, PlacedCrop, crop_around
from llmkit.engine.limits import ImageLimits
from llmkit.engine.scheduler.placement import Placement, Span


@dataclass
class _Entry:
    tokens: int
    layers: int = 0  # that are done


class EncoderPlan(NamedTuple):
    """How far a request gets in one step."""

    length: int
    encoded_layers: int  # see `Span`
    cost: int  # of the encoder's work, in tokens


class EncoderCache:
    """The crops that the workers hold, least recently used first."""

    def __init__(self, limits: ImageLimits) -> None:
        self._limits, self._epoch = limits, 0
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._awaited: dict[Placement, int] = {}  # the key that each request's next span needs
        self._in_step: set[int] = set()
        self._is_full = False  # a request has found no room in this step
        self._newest_key = -1

    @property
    def keys(self) -> Collection[int]:
        return self._entries.keys()

    def restart(self) -> None:
        """Forget the entries of workers that are gone."""
        self._entries.clear()

    def invalidate(self) -> None:
        """Give later requests new keys, so that none uses an entry that exists now."""
        self._epoch += 1

    def begin_step(self) -> None:
        self._in_step.clear()
        self._is_full = False
        self._awaited = {
            each: key
            for each, key in self._awaited.items()
            if not each.evicted and each.scheduled < each.request.crops[-1].end
        }
        if (key := self._unfinished()) is not None and key not in self._awaited.values():
            del self._entries[key]

    def admit(self, placement: Placement) -> None:
        request = placement.request
        owner = (self._epoch, request.cache_salt, request.avoid_cache and request.arrival)
        placement.crop_keys = [crop_key(each.crop, ascii(owner)) for each in request.crops]

    def plan(self, placement: Placement, length: int, budget: int, free_rows: int) -> EncoderPlan:
        """Plan a span of up to `length` positions, which stops at a crop that is not yet encoded.

        To keep a crop whole, the span may instead be longer than that, up to `free_rows`.
        """
        limits, crops, start = self._limits, placement.request.crops, placement.scheduled
        end, cost, encoded_layers = start + length, 0, 0
        if limits.whole_crops and (cut := crop_around(crops, end)):
            end = cut.end if cut.start == start and cut.length <= free_rows else cut.start
        self._awaited.pop(placement, None)
        for placed, key in zip(crops, placement.crop_keys, strict=True):
            if placed.end <= start or placed.start >= end:
                continue
            first, spent = max(placed.start, start), 0
            if entry := self._find_or_add(key, placed.length):
                spent = self._encode(entry, budget - cost - (first - start), is_first_work=not cost)
                cost += spent
            if not entry or entry.layers < limits.layers:
                end, encoded_layers = first, entry.layers if entry and spent else 0
            if entry and placed.end > end:
                self._awaited[placement] = key
        return EncoderPlan(end - start, encoded_layers, cost)

    def _encode(self, entry: _Entry, budget: int, *, is_first_work: bool) -> int:
        """Run as many layers as fit the budget, or else one for progress. Returns their cost."""
        each, left = self._limits.layer_cost(entry.tokens), self._limits.layers - entry.layers
        layers = min(max(budget // each, is_first_work), left)
        entry.layers += layers
        return layers * each

    def _find_or_add(self, key: int, tokens: int) -> _Entry | None:
        """Returns None if there is no room. Later requests then add none, so none starves."""
        if key not in self._entries:
            self._is_full = self._is_full or not self._make_room(tokens)
            if self._is_full:
                return None
            self._entries[key], self._newest_key = _Entry(tokens), key
        self._entries.move_to_end(key)
        self._in_step.add(key)
        return self._entries[key]

    def _make_room(self, tokens: int) -> bool:
        """Only one crop may be half encoded, since it has a row for each patch until it is done."""
        entries, room = self._entries, self._limits.cache_tokens - tokens
        in_use = self._in_step.union(self._awaited.values()) & entries.keys()
        if in_use and sum(entries[key].tokens for key in in_use) > room:
            return False
        if self._unfinished() is not None:
            return False
        held = sum(each.tokens for each in entries.values())
        for unused in [key for key in entries if key not in in_use]:
            if held <= room:
                break
            held -= entries.pop(unused).tokens
        return True

    def _unfinished(self) -> int | None:
        key = self._newest_key
        entry = self._entries.get(key)
        return key if entry and entry.layers < self._limits.layers else None


def crop_key(crop: Crop, owner: str = "") -> int:
    return int.from_bytes(hashlib.sha256(crop.digest + owner.encode()).digest()[:8], "little") >> 1


def crops_by_key(spans: Sequence[Span]) -> dict[int, Crop]:
    """The crops that a step with these spans names."""
    return {key: placed.crop for span in spans for placed, key in _crops_of(span)}


def crop_fields(spans: Sequence[Span], layers: int) -> dict[str, Any]:
    """The fields of a step that describe images, for an encoder with this many layers."""
    with_crops = [(index, span) for index, span in enumerate(spans) if span.placement.request.crops]
    if not with_crops:
        return {}
    counts, shifts, rows = np.zeros(len(spans), np.int32), np.zeros(len(spans), np.int32), []
    for index, span in with_crops:
        passed = (each for each in reversed(span.placement.request.crops) if each.end <= span.start)
        shifts[index] = next((each.rope_shift for each in passed), 0)
        for placed, key in _crops_of(span):
            is_used = span.length and placed.start < span.start + span.length
            rows.append((key, placed.start, layers if is_used else span.encoded_layers))
            counts[index] += 1
    keys, starts, done = np.array(rows, np.int64).reshape(-1, 3).T
    return {
        "crop_counts": counts,
        "crop_keys": keys.copy(),
        "crop_starts": starts.astype(np.int32),
        "crop_layers": done.astype(np.int32),
        "rope_shifts": shifts,
    }


def _crops_of(span: Span) -> Iterator[tuple[PlacedCrop, int]]:
    placement, crops = span.placement, span.placement.request.crops
    if crops and span.start < crops[-1].end and (span.length or span.encoded_layers):
        for placed, key in zip(crops, placement.crop_keys, strict=True):
            if placed.start < span.reach and span.start < placed.end:
                yield placed, key
