"""Limits the memory of output that has been generated and not yet sent, over all replies."""

import logging
from collections.abc import Callable

from llmkit.engine.request import EngineOutput, TokenLogprobs
from llmkit.errors import UnavailableError

logger = logging.getLogger(__name__)

# About what the Python objects take. Their JSON is of a similar size.
_TOKEN_BYTES = 48
_LOGPROBS_BYTES = 256  # for one position, without its alternatives
_ALTERNATIVE_BYTES = 72
_POOLED_VALUE_BYTES = 24  # mostly its JSON


class OutputBudget:
    """The accounts of all open replies. Above the limit, the reply that holds the most fails."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0  # bytes
        self.accounts: set[OutputAccount] = set()

    def evict_largest(self) -> None:
        largest = max(self.accounts, key=lambda account: account.held)
        logger.warning(
            "Reply %r is dropped. It holds %d bytes of unsent output, and all replies together "
            "may hold %d (--max-unsent-output-bytes).",
            *(largest.name, largest.held, self.limit),
        )
        largest.close()
        largest.on_evicted(
            UnavailableError(
                f"The server holds over {self.limit} bytes of unsent output "
                "(--max-unsent-output-bytes), and this reply had the largest share. Stream the "
                "reply and read it promptly, or ask for fewer tokens or logprobs."
            )
        )


class OutputAccount:
    """One reply's share of an `OutputBudget`."""

    def __init__(
        self, budget: OutputBudget, name: str, on_evicted: Callable[[UnavailableError], None]
    ) -> None:
        self.name, self.on_evicted = name, on_evicted
        self.held = 0  # bytes
        self._budget = budget
        budget.accounts.add(self)

    def charge(self, output: EngineOutput) -> None:
        size, budget = _TOKEN_BYTES, self._budget
        if output.pooled is not None:
            size += output.pooled.size * _POOLED_VALUE_BYTES
        if output.logprobs:
            size += _size_of(output.logprobs)
        if output.prompt_logprobs:
            size += len(output.prompt_logprobs) * _size_of(output.prompt_logprobs[0])
        self.held += size
        budget.held += size
        while budget.held > budget.limit:
            budget.evict_largest()

    def release(self, size: int) -> None:
        size = min(size, self.held)  # an eviction has released everything already
        self.held -= size
        self._budget.held -= size

    def close(self) -> None:
        self.release(self.held)
        self._budget.accounts.discard(self)


def _size_of(entry: TokenLogprobs) -> int:
    return _LOGPROBS_BYTES + _ALTERNATIVE_BYTES * len(entry.top_ids)
