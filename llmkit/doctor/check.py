"""The result of one check."""

from typing import Literal

import msgspec


class Check(msgspec.Struct, frozen=True):
    """What a check found, and how to fix it if the status is not ok."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    found: str
    remedy: str = ""
