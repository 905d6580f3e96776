"""What the fork server and its parent send each other."""

import struct
from typing import NamedTuple

# The server sends two of these for each worker: its pid, and later its exit status as `subprocess`
# gives it. If the fork fails, it sends only the negated errno.
STATUS = struct.Struct("<i")


class WorkerFiles(NamedTuple):
    """The file descriptors that make up a request for a worker."""

    steps: int
    copies: int
    store: int
    board: int
    stacks: int
    output: int
    status: int
