"""A grammar leaves the compiler with the last request that waits for it."""

import asyncio
import subprocess
import sys

from llmkit import StructuredOutputsParams
from llmkit.frontend.constraints import compiler
from llmkit.server.app import _unless_disconnected
from tests.support.checkpoints import EOS_ID, TINY_LLAMA
from tests.support.rig import until

NEVER_ENDS = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]


def test_queued_and_running_compilations_end_when_their_clients_leave(byte_level, monkeypatch):
    grammars = compiler.GrammarCompiler(byte_level, TINY_LLAMA["vocab_size"], frozenset([EOS_ID]))
    popen, stuck = subprocess.Popen, []

    def start(command, **options):
        if left.is_set():
            started_later.append(command)
            return popen(command, **options)
        stuck.append(process := popen(NEVER_ENDS, **options))
        return process

    def submit(numbers, leaves):
        async def receive():
            await leaves.wait()
            return {"type": "http.disconnect"}

        return asyncio.gather(*(_unless_disconnected(compile_(f"a{n}"), receive) for n in numbers))

    def compile_(regex):
        return grammars.compile(StructuredOutputsParams(regex=regex))

    async def main():
        running = submit(range(compiler._THREADS), last_left := asyncio.Event())
        queued = submit(range(compiler._THREADS, 20), left)
        await until(lambda: len(stuck) == compiler._THREADS)
        # The queued ones leave first, or a thread that becomes free could start one of them.
        left.set()
        replies = await queued
        last_left.set()
        assert replies + await running == [None] * 20
        assert not (await compile_("a0")).is_error()  # a retry starts afresh
        await until(lambda: all(process.returncode for process in stuck))

    left, started_later = asyncio.Event(), []
    monkeypatch.setattr(subprocess, "Popen", start)
    try:
        asyncio.run(main())
    finally:
        grammars.close()
    assert len(started_later) == 1
