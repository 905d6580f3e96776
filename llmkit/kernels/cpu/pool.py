"""Runs a list of kernel calls on several threads, without returning to Python in between.

The tasks of all calls are numbered in one sequence. A thread claims the next task once every task
of the earlier calls is done. Any thread can run any task, so a thread that the operating system
deschedules delays the others only by the task that it has claimed.
"""

import functools
import itertools
import platform
import queue
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from llmkit.kernels.cpu.native import Call, compile_entry, helper
from llmkit.kernels.cpu.vector import I32, I64, advance, call_llvm, longs_at, operation
from llmkit.util.progress_board import LAYER, WORK, ProgressBoard

_CLAIMED, _DONE, _COUNTERS = 0, 16, 32  # a cache line or two apart
_ENTRY = 4  # a call's function, its arguments' address, the number after its last task, its layer
_TASKS_PER_UPDATE = (
    8  # tasks between writes to the progress board, whose cache line all threads share
)
# About 100 microseconds. After that a waiting thread sleeps, which frees its core for the thread
# that it waits for.
_SPINS = 4000

_COUNTER = types.CPointer(types.int64)


class Program:
    """A sequence of calls, laid out as the table that the compiled work loop reads."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls  # they keep their tensors alive
        self._arguments = np.frombuffer(b"".join(call.arguments for call in calls), np.int64).copy()
        sizes = (len(call.arguments) for call in calls[:-1])
        places = itertools.accumulate(sizes, initial=self._arguments.ctypes.data)
        self.ends = list(itertools.accumulate(call.tasks for call in calls))
        rows = zip(calls, places, self.ends, strict=True)
        self._entries = np.array([(c.address, at, end, c.layer) for c, at, end in rows], np.int64)
        self.address = self._entries.ctypes.data
        self.scratch_floats = max(call.scratch_floats for call in calls)
        # The caller runs a last call by itself if that has one task.
        self.shared_tasks = self.ends[-1] - (calls[-1].tasks == 1)
        self.widest = max(call.tasks for call in calls)


class _Run:
    """One execution of a program, with its counters of claimed and finished tasks."""

    def __init__(self, program: Program, board: ProgressBoard) -> None:
        self.program, self.board = program, board
        self.counters = np.zeros(_COUNTERS, np.int64)
        self.address = self.counters.ctypes.data


class _Thread:
    """One thread's scratch memory."""

    def __init__(self, *, is_caller: bool) -> None:
        self._scratch, self._address, self._is_caller = np.empty(0, np.float32), 0, is_caller

    def work(self, run: _Run) -> None:
        program = run.program
        if len(self._scratch) < program.scratch_floats + 16:
            self._scratch = np.empty(program.scratch_floats + 16, np.float32)
            self._address = -(-self._scratch.ctypes.data // 64) * 64
        # ctypes releases the GIL. A helper does not wait for the end, so it is usually done with
        # the GIL before the caller needs it back.
        tasks = program.ends[-1] if self._is_caller else program.shared_tasks
        addresses = (run.address, self._address, run.board.address)
        work_entry().ctypes(program.address, tasks, self._is_caller, *addresses)


class KernelThreadPool:
    """Runs programs on the calling thread and on helper threads, which sleep between programs."""

    def __init__(self, threads: int, board: ProgressBoard) -> None:
        self._board = board
        self._own = _Thread(is_caller=True)
        self._inboxes = [queue.SimpleQueue[_Run]() for _ in range(threads - 1)]
        for inbox in self._inboxes:
            threading.Thread(target=_run_helper, args=(inbox,), name="kernels", daemon=True).start()

    def run(self, program: Program) -> None:
        run = _Run(program, self._board)
        for inbox in self._inboxes[: program.widest - 1]:
            inbox.put(run)
        self._own.work(run)


def _run_helper(inbox: "queue.SimpleQueue[_Run]") -> None:
    thread = _Thread(is_caller=False)
    while True:
        thread.work(inbox.get())


@functools.cache
def work_entry() -> Any:
    """The compiled loop in which each thread claims and runs tasks."""
    return compile_entry(_work, *[types.int64] * 6)


def _work(entries: int, tasks: int, waits: int, counters: int, scratch: int, board: int) -> None:
    claimed, done = advance(longs_at(counters), _CLAIMED), advance(longs_at(counters), _DONE)
    entry, first, waited = longs_at(entries), 0, 0
    while True:
        task = _read(claimed)
        if task >= tasks:
            break
        while task >= entry[2]:
            first, entry = entry[2], advance(entry, _ENTRY)
        if _read(done) < first:
            waited = _wait(waited)
        elif _claim(claimed, task):
            if task % _TASKS_PER_UPDATE == 0 or longs_at(board)[LAYER] != entry[3]:
                longs_at(board)[LAYER] = entry[3]
                _increment(advance(longs_at(board), WORK))
            _invoke(entry[0], entry[1], task - first, scratch)
            _increment(done)
            waited = 0
    while waits and _read(done) < tasks:
        waited = _wait(waited)


@helper
def _wait(waited: int) -> int:
    if waited < _SPINS:
        _pause()
    else:
        _sleep(20)
    return waited + 1


@operation(types.int64, _COUNTER)
def _read(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@operation(types.boolean, _COUNTER, types.int64)
def _claim(builder: Any, counter: Any, task: Any) -> Any:
    swapped = builder.cmpxchg(counter, task, builder.add(task, I64(1)), "monotonic")
    return builder.extract_value(swapped, 1)


@operation(types.void, _COUNTER)
def _increment(builder: Any, counter: Any) -> None:
    builder.atomic_rmw("add", counter, I64(1), "release")


@operation(types.void, *[types.int64] * 4)
def _invoke(builder: Any, address: Any, *arguments: Any) -> None:
    function = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, function.as_pointer()), arguments)


@operation(types.void)
def _pause(builder: Any) -> None:
    if platform.machine() == "x86_64":
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())


@operation(types.void, types.int32)
def _sleep(builder: Any, microseconds: Any) -> None:
    call_llvm(builder, "usleep", I32, microseconds)
