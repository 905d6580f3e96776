"""Requests in the order in which they are served."""

import bisect

from llmkit.engine.scheduler.placement import Placement


def _rank(placement: Placement) -> tuple[int, int]:
    return placement.request.priority, placement.request.arrival


class RequestQueue:
    """Placements by request id: the lowest priority value first, and then the oldest."""

    def __init__(self) -> None:
        self._by_id: dict[str, Placement] = {}
        self._in_order: list[Placement] = []

    def __len__(self) -> int:
        return len(self._in_order)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._by_id

    def __getitem__(self, request_id: str) -> Placement:
        return self._by_id[request_id]

    def values(self) -> list[Placement]:
        """Not a copy."""
        return self._in_order

    def add(self, placement: Placement) -> None:
        self._by_id[placement.request.id] = placement
        bisect.insort(self._in_order, placement, key=_rank)

    def pop(self, request_id: str) -> Placement:
        placement = self._by_id.pop(request_id)
        first = bisect.bisect_left(self._in_order, _rank(placement), key=_rank)
        del self._in_order[self._in_order.index(placement, first)]
        return placement
