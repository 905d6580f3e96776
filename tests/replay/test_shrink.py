import asyncio

from hypothesis import given
from hypothesis import strategies as st

from llmkit.replay.dumps.minimize import shrink


def search(size, needed):
    """Return the items that are left, and the number of tries that failed."""
    failures = []

    async def fails(kept):
        failures.append(needed <= set(kept))
        return failures[-1]

    return asyncio.run(shrink(list(range(size)), fails)), sum(failures)


@given(st.data(), st.integers(1, 300))
def test_exactly_the_needed_items_are_left(data, size):
    needed = data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=5))
    assert search(size, needed)[0] == sorted(needed)


def test_one_faulty_item_costs_few_restarts():
    assert search(32, {31}) == ([31], 1)
    assert search(1000, {567}) == ([567], 2)
