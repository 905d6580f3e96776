"""Decides when a lack of progress is a hang."""

from collections.abc import Sequence

from llmkit.config.engine import RecoveryConfig
from llmkit.util.progress_board import Phase, RankProgress

_MAX_INTERVAL = 0.25


class Watchdog:
    """Checks the ranks' progress boards every `interval`, while the host awaits a reply."""

    def __init__(self, config: RecoveryConfig) -> None:
        self._config = config
        shortest = min(config.step_timeout, config.load_timeout, config.compile_timeout)
        self.interval = min(shortest / 4, _MAX_INTERVAL)
        self.reset()

    def reset(self) -> None:
        """Note that no reply is awaited, so the time until the next check does not count."""
        self._work: list[int] | None = None
        self._checked_at = 0.0
        self._stalled_for = 0.0

    def check(
        self, now: float, progress: Sequence[RankProgress], *, starting: bool, any_stopped: bool
    ) -> float | None:
        """Check for progress. Returns the timeout that was exceeded, or None if none was."""
        work = [each.work for each in progress]
        # A late check means that the host was paused, and the ranks may have been paused too.
        if (elapsed := now - self._checked_at) > 2 * self.interval:
            elapsed = self.interval
        self._stalled_for = self._stalled_for + elapsed if work == self._work else 0.0
        self._work, self._checked_at = work, now
        deadline = self._config.step_timeout + max(each.grace for each in progress) / 1000
        if starting:
            compiling = any(each.phase == Phase.COMPILING for each in progress)
            startup = self._config.compile_timeout if compiling else self._config.load_timeout
            deadline = min(deadline, startup) if any_stopped else startup
        return deadline if self._stalled_for >= deadline else None
