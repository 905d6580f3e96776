"""The entry point of a local worker.

It is run as `python -m llmkit.engine.worker PARENT_PID`, followed by four file descriptors.
"""

import ctypes
import faulthandler
import gc
import logging
import os
import signal
import socket
import sys

from llmkit.util.progress_board import Phase, ProgressBoard

_PR_SET_PDEATHSIG = 1


def _die_with(parent: int) -> None:
    """Have Linux kill this process when its parent dies, even if it is stopped or stuck.

    On other systems, the process exits when it finds its socket closed.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def main() -> None:
    parent, connection, copies, board_file, stacks = map(int, sys.argv[1:])
    _die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    logging.basicConfig(format="llmkit: %(message)s")  # the host copies these lines to its log
    board = ProgressBoard(board_file)
    board.enter(Phase.STARTING)

    gc.disable()  # the imports make no garbage, and collection takes a sixth of their time
    from llmkit.engine.worker.rank import serve

    gc.freeze()
    gc.enable()
    serve(socket.socket(fileno=connection), socket.socket(fileno=copies), board)


if __name__ == "__main__":
    main()
