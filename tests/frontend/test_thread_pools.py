import asyncio
import subprocess
import sys
import threading

import pytest

from llmkit.frontend.thread_pools import pool_for, size_of

FORKED = """
import asyncio, os
from llmkit.frontend.thread_pools import pool_for

def seven():
    return asyncio.run(asyncio.wait_for(pool_for(2**20).run(lambda: 7), 60))

seven()
if os.fork() == 0:
    os._exit(seven())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize(("size", "most"), [(0, 2), (2**18, 2), (2**18 + 1, 1)])
def test_many_jobs_share_a_few_threads(size, most):
    async def flood():
        return await asyncio.gather(*(pool_for(size).run(threading.get_ident) for _ in range(500)))

    assert len(set(asyncio.run(flood()))) <= most


def test_a_small_job_overtakes_larger_ones():
    release = threading.Event()

    async def main():
        larger = [pool_for(size).run(lambda: release.wait(60)) for size in [2**16, 2**20] * 3]
        return await asyncio.gather(*larger, pool_for(100).run(release.set))

    assert asyncio.run(main()) == [True] * 6 + [None]


def test_a_forked_child_gets_threads_of_its_own():
    assert subprocess.check_output([sys.executable, "-c", FORKED], text=True) == "7\n"


def test_the_size_of_nested_data_counts_all_that_is_in_it():
    loop = []
    loop.append(loop)
    large = ["a" * 2**19], [{"a" * 2**19: 1}], [[]] * 2**15, loop
    assert {pool_for(size_of({"key": value})).name for value in large} == {"large"}
    assert pool_for(size_of([{"role": "user", "content": "hello"}] * 100)).name == "small"
