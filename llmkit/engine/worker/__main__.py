"""The fork server: imports torch once, and forks a worker for each request of its parent.

It is run as `python -m llmkit.engine.worker PARENT_PID CONNECTION`. It starts no thread and opens
no device, so a fork is safe. multiprocessing's own fork server would import the user's script
again, and leave a socket in /tmp.
"""

import ctypes
import faulthandler
import gc
import logging
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from llmkit.engine.executors.fork_protocol import STATUS, WorkerFiles
from llmkit.util.progress_board import Phase, ProgressBoard

Serve = Callable[[socket.socket, socket.socket, socket.socket, ProgressBoard], NoReturn]

_PR_SET_PDEATHSIG = 1


def _import_rank() -> Serve:
    gc.disable()  # the imports make no garbage, and collection takes a sixth of their time
    from llmkit.engine.worker.rank import serve

    gc.freeze()  # a collection would also write to every page that the workers share
    gc.enable()
    return serve


class ForkServer:
    """Forks workers, and reports the pid and the exit status of each."""

    def __init__(self, connection: socket.socket, import_rank: Callable[[], Serve]) -> None:
        self._connection, self._import_rank = connection, import_rank
        self._statuses: dict[int, socket.socket] = {}  # by pid
        self._wakeup = socket.socketpair()

    def run(self) -> None:
        """Serve until the parent closes the connection, and every worker has been reaped."""
        woken, waker = self._wakeup
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        sources = [self._connection, woken]
        while self._connection in sources or self._statuses:
            if woken in select.select(sources, [], [])[0]:
                woken.recv(4096)
                self._reap()
                continue
            request, descriptors, _, _ = socket.recv_fds(
                self._connection, 1, len(WorkerFiles._fields)
            )
            if request:
                self._fork(WorkerFiles(*descriptors))
            else:
                sources.remove(self._connection)
                for pid in self._statuses:
                    os.kill(pid, signal.SIGKILL)

    def _fork(self, files: WorkerFiles) -> None:
        # Until the fork, this process stands for the worker. So a crash or a hang in the imports
        # shows in the worker's output and stacks.
        _redirect_output(files.output)
        faulthandler.enable(files.stacks)
        faulthandler.register(signal.SIGUSR1, files.stacks)
        ProgressBoard(files.board).enter(Phase.STARTING)
        if sys.platform == "linux":  # elsewhere, system libraries may not survive a fork
            with suppress(Exception):  # each worker raises it again, and reports it
                self._import_rank()
        status, parent = socket.socket(fileno=files.status), os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            print(f"A worker cannot be started: {error.strerror}.", flush=True)
            pid = -(error.errno or 1)
        if not pid:
            for each in (self._connection, *self._wakeup, status, *self._statuses.values()):
                each.close()
            self._run_worker(parent, files)
        with suppress(OSError):
            status.sendall(STATUS.pack(pid))
        if pid > 0:
            self._statuses[pid] = status
        else:
            status.close()
        faulthandler.disable()
        faulthandler.unregister(signal.SIGUSR1)
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            _redirect_output(nowhere.fileno())
        for descriptor in set(files) - {files.status}:
            os.close(descriptor)

    def _run_worker(self, parent: int, files: WorkerFiles) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _die_with(parent)
            logging.basicConfig(format="llmkit: %(message)s")  # the host copies these to its log
            steps, copies, store = (socket.socket(fileno=each) for each in files[:3])
            self._import_rank()(steps, copies, store, ProgressBoard(files.board))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for pid in list(self._statuses):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with self._statuses.pop(pid) as connection, suppress(OSError):
                    connection.sendall(STATUS.pack(os.waitstatus_to_exitcode(status)))


def _redirect_output(descriptor: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
        os.dup2(descriptor, stream.fileno())


def _die_with(parent: int) -> None:
    """Have Linux kill this process when its parent dies, even if it is stopped or stuck.

    On other systems, the process exits when it finds its socket closed.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def main(import_rank: Callable[[], Serve] = _import_rank) -> NoReturn:
    parent, descriptor = map(int, sys.argv[-2:])
    _die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # select() accepts only low descriptors, and a busy parent may have passed a high one.
    with socket.socket(fileno=descriptor) as inherited:
        connection = inherited.dup()
    ForkServer(connection, import_rank).run()
    os._exit(0)  # torch takes a third of a second to shut down


if __name__ == "__main__":
    main()
