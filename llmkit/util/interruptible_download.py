"""Lets a signal end a hub download at once.

On an interrupt, the hub's client waits for every file that it has begun, and so does Python's exit.
A shard can take minutes. So the download runs on a thread that a command can leave behind.
"""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from llmkit.util.stderr import drain_stderr

T = TypeVar("T")

_abandoned = threading.Event()


def run_interruptibly(download: Callable[[], T]) -> T:
    """KeyboardInterrupt is raised at once, and the download goes on in the background."""
    executor = ThreadPoolExecutor(1, "download")
    try:
        return executor.submit(download).result()
    except KeyboardInterrupt:
        _abandoned.set()
        raise
    finally:
        executor.shutdown(wait=False)


def exit_if_download_abandoned(status: int) -> None:
    """End the process without waiting for an interrupted download, and remove its partial files."""
    if not _abandoned.is_set():
        return
    import psutil  # it would slow --help

    try:
        for file in psutil.Process().open_files():
            if file.path.endswith(".incomplete"):
                Path(file.path).unlink(missing_ok=True)
        sys.stdout.flush()
        drain_stderr()
    finally:
        os._exit(status)
