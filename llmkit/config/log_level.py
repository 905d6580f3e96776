"""The option that sets how much the server logs."""

import logging
from typing import Annotated, Literal

from llmkit.config.options import Option, Section


class LogLevelConfig(Section, frozen=True, kw_only=True):
    """Logs"""

    log_level: Annotated[
        Literal["CRITICAL", "ERROR", "WARNING", "INFO", "DEBUG", "NOTSET"],
        Option("The lowest level of llmkit's own lines that is logged.", parse=str.upper),
    ] = "INFO"

    @property
    def level(self) -> int:
        # A logger at NOTSET would take the root's level, and not log everything.
        return logging.getLevelNamesMapping()[self.log_level] or logging.DEBUG
