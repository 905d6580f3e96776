"""Decides when a lack of progress is a hang."""

from collections.abc import Sequence

from llmkit.config.engine import RecoveryConfig
from llmkit.util.progress_board import Mark, Phase

_LONGEST_INTERVAL = 0.25


class Watchdog:
    """It is shown the ranks' boards every `interval`, for as long as they owe an answer."""

    def __init__(self, config: RecoveryConfig) -> None:
        self._config = config
        shortest = min(config.step_timeout, config.load_timeout, config.compile_timeout)
        self.interval = min(shortest / 4, _LONGEST_INTERVAL)
        self.rest()

    def rest(self) -> None:
        """Nothing is owed now, so the time until the next look does not count."""
        self._work: list[int] | None = None
        self._looked_at = 0.0
        self._silence = 0.0

    def look(
        self, now: float, marks: Sequence[Mark], *, starting: bool, any_stopped: bool
    ) -> float | None:
        """The deadline that was missed, if one was."""
        work = [mark.work for mark in marks]
        # A late look means that the host did not run, and then the ranks may not have either.
        if (elapsed := now - self._looked_at) > 2 * self.interval:
            elapsed = self.interval
        self._silence = self._silence + elapsed if work == self._work else 0.0
        self._work, self._looked_at = work, now
        deadline = self._config.step_timeout + max(mark.grace for mark in marks) / 1000
        if starting:
            compiling = any(mark.phase == Phase.COMPILING for mark in marks)
            patient = self._config.compile_timeout if compiling else self._config.load_timeout
            deadline = min(deadline, patient) if any_stopped else patient
        return deadline if self._silence >= deadline else None
