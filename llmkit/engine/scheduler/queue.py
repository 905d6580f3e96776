"""The queue that holds running or waiting requests in the order in which they are served."""

import bisect

from llmkit.engine.scheduler.placement import Placement


def _sort_key(placement: Placement) -> tuple[float, int]:
    return placement.request.priority, placement.request.arrival


class RequestQueue:
    """Placements, found by request id and ordered by priority (lowest first), then by arrival."""

    def __init__(self) -> None:
        self._by_id: dict[str, Placement] = {}
        self._in_order: list[Placement] = []
        # How many at the front are known to lack an adapter slot. A change among them resets it.
        self.refused = 0

    def __len__(self) -> int:
        return len(self._in_order)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._by_id

    def __getitem__(self, request_id: str) -> Placement:
        return self._by_id[request_id]

    def values(self) -> list[Placement]:
        """Return the placements in order. The list is not a copy, and changes with the queue."""
        return self._in_order

    def adapter_names(self) -> tuple[str, ...]:
        adapters = {placement.request.adapter for placement in self._in_order}
        return tuple(sorted({adapter.record.name for adapter in adapters if adapter}))

    def add(self, placement: Placement) -> None:
        self._by_id[placement.request.id] = placement
        index = bisect.bisect(self._in_order, _sort_key(placement), key=_sort_key)
        self._in_order.insert(index, placement)
        self._note_change(index)

    def pop(self, request_id: str) -> Placement:
        placement = self._by_id.pop(request_id)
        first = bisect.bisect_left(self._in_order, _sort_key(placement), key=_sort_key)
        del self._in_order[index := self._in_order.index(placement, first)]
        self._note_change(index)
        return placement

    def _note_change(self, index: int) -> None:
        if index < self.refused:
            self.refused = 0
