"""A failure, and what each rank looked like when it happened."""

from typing import Literal

import msgspec

from llmkit.engine.messages import Failure

Kind = Literal["crash", "hang", "non-finite", "diverged"]

UNREACHABLE = "unreachable"  # the signature of a lost node
DAMAGED_WEIGHTS = "DamagedWeightsError"  # and of weights that no longer match their checksum


class Cause(msgspec.Struct, frozen=True, kw_only=True):
    """The diagnosis of a failure."""

    kind: Kind
    rank: int | None  # None where the ranks cannot be told apart
    text: str
    signature: str  # the same for failures "of the same kind", such as "SIGSEGV" or "ValueError"
    outside: bool = False  # the rank was stopped, killed or cut off, so no request is at fault
    out_of_memory: bool = False

    @property
    def is_memory_fault(self) -> bool:
        """Whether a page of memory could not be read, so that it must not be used again."""
        return self.signature == "SIGBUS" or "uncorrectable ECC error" in self.text


class Incident(msgspec.Struct, frozen=True, kw_only=True):
    """One failure, as a dump records it."""

    id: str
    time: float  # seconds since the epoch
    cause: Cause
    request_ids: tuple[str, ...] = ()  # the requests with non-finite or diverged logits


class Exit(msgspec.Struct, frozen=True, kw_only=True):
    """How a worker process ended."""

    code: int | None = None
    signal: str | None = None
    by_oom_killer: bool = False
    unreachable: str | None = None  # how its node was lost; the process may still be running


class RankReport(msgspec.Struct, frozen=True, kw_only=True):
    """The state of one rank at the time of a failure."""

    rank: int
    host: str = ""
    pid: int = 0
    phase: str  # such as "forward at layer 3"
    step: int = -1  # the last step that it began
    collectives: int = 0
    in_collective: bool = False
    between_stages: bool = False  # that collective passes rows from one stage to the next
    finished: bool = False  # it had replied to every message
    stopped: bool = False
    exit: Exit | None = None
    failure: Failure | None = None
    stack: str = ""
    stderr: str = ""
