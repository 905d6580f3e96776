"""Classifies the error messages of vLLM, torch, NCCL, the GPU drivers and the Linux kernel."""

import enum
import functools
import re
from typing import NamedTuple

from llmkit.replay.logs.crash import Category


class Specificity(enum.IntEnum):
    """How much a message says about the root cause.

    A less specific message is normally a secondary error of a more specific one.
    """

    AFTERMATH = 0  # a consequence of any failure, such as a closed connection
    STALL = 1  # a warning that a process is still waiting
    UNRESPONSIVE = 2  # a process is gone or does not answer
    ABORT = 3  # a process aborted, usually after it printed the reason
    SYMPTOM = 4  # a fatal signal's exit code, or a collective's timeout
    ERROR = 5  # the error itself


class ErrorPattern(NamedTuple):
    """The classification of one kind of error message."""

    category: Category
    specificity: Specificity
    fatal: bool = True  # False if a server can survive it
    engine_died: bool = False  # the message shows that the engine has given up


# Only lines that contain one of these are parsed, so every pattern below must contain one.
KEYWORDS = (
    *("rror", "xception", "ailed", "died", " fault", "egfault", "SIG", "Killed", "timed out"),
    *("terminate ", "what():", "Xid", "Watchdog", "broadcast block", "core dumped", " dead"),
    *("code=killed", "with code 13", ".exc.", "OutOfRes", "StopIter", "low on memory", "fatal s"),
)

_VLLM_PROCESS = r"(?i:python|vllm|pt_main|ray::)"  # Linux also logs the deaths of other programs
_AFTERMATH = ErrorPattern("unknown", Specificity.AFTERMATH, fatal=False)
_GAVE_UP = ErrorPattern("unknown", Specificity.AFTERMATH, engine_died=True)
EXCEPTION = ErrorPattern("exception", Specificity.ERROR)


def _error(category: Category, *, fatal: bool = True) -> ErrorPattern:
    return ErrorPattern(category, Specificity.ERROR, fatal)


# The first pattern that matches is used.
_PATTERNS = {
    r"Watchdog caught collective operation timeout": ErrorPattern(
        "collective-timeout", Specificity.SYMPTOM
    ),
    r"shared memory segment|(?:extend|allocate|attach\w*) (?:to )?/dev/shm|No space left.*/dev/shm"
    r"|Bus error|SIGBUS": _error("shared-memory"),
    r"Xid \(.{1,30}\): (?:13|31|43),": _error("illegal-access", fatal=False),
    r"Xid \(.{1,30}\): 45,": _AFTERMATH,  # the driver clearing up after a process
    r"Xid \(.{1,30}\): \d": _error("hardware", fatal=False),
    r"uncorrectable (?:ECC|NVLink) error|HW Exception by GPU": _error("hardware"),
    rf"Killed process \d+ \({_VLLM_PROCESS}": _error("host-memory", fatal=False),
    r"OOMKilled|running low on memory|DefaultCPUAllocator|^MemoryError|std::bad_alloc"
    r"|killed by the OOM killer\.|result 'oom-kill'": _error("host-memory"),
    r"(?:CUDA|HIP|NPU|XPU) (?:error:? )?out of memory|OutOfMemoryError|failure (?:2 )?'out of mem"
    r"|CUDA Error: out of memory|CUBLAS_STATUS_ALLOC_FAILED": _error("device-memory"),
    r"No available memory for the cache|larger than the (?:available KV|maximum number of tokens)"
    r"|Free memory on device.{1,60}less than desired": _error("cache-too-small"),
    r"illegal (?:memory access|instruction was)|misaligned address"
    r"|Memory access fault by GPU": _error("illegal-access"),
    r"device-side assert triggered|(?:\] |Device-side )[Aa]ssertion `.*failed": _error(
        "device-assert"
    ),
    r"\b(?:CUDA|Cuda|HIP|cuDNN|Triton) [Ee]rror\b|CUBLAS_STATUS_|Cuda failure": _error(
        "device-error"
    ),
    r"Connection (?:reset|closed) by|remote process exited|ncclRemoteError|was aborted"
    r"|Broken ?[Pp]ipe|^EOFError|ZMQError: (?:Socket op|Context)|CancelledError|RayTaskError"
    r"|^(?:asyncio\.\S*)?TimeoutError:?$|Event loop is closed|failed to recv": _AFTERMATH,
    r"NCCL error|nccl\w+Error": _error("nccl-error"),
    rf"{_VLLM_PROCESS}\S*\[\d+\]: segfault at": _error("native-crash", fatal=False),
    r"Fatal Python error: Aborted|SIGABRT received|^terminate called|Aborted +\(core dumped"
    r"|died, exit code: -6\b": ErrorPattern("native-crash", Specificity.ABORT),
    r"Fatal Python error|SIG(?:SEGV|ILL|FPE) received|Segfault encountered|^Segmentation fault"
    r"|Caught signal \d+|\(core dumped\)": _error("native-crash"),
    r"died.{0,40}code:? -11\b|exited with code 139": ErrorPattern(
        "native-crash", Specificity.SYMPTOM
    ),
    r"died.{0,40}code:? -9\b|exited with code 137|code=killed, status=9|^Killed$"
    r"|line \d+: +\d+ Killed|Failed core proc.*: -9\b": ErrorPattern("killed", Specificity.SYMPTOM),
    r"died, exit code: -15": _AFTERMATH,  # the engine ends the other workers itself
    r"Engine core proc \S+ died": ErrorPattern(
        "process-died", Specificity.UNRESPONSIVE, engine_died=True
    ),
    r"Worker proc \S+ died|pid \d+ died|actor died unexpectedly|A worker died or was killed"
    r"|Engine process \(pid \d+\) died": ErrorPattern("process-died", Specificity.UNRESPONSIVE),
    r"RPC call to \w+ timed out|Engine iteration timed out|No heartbeat received"
    r"|RayChannelTimeoutError": ErrorPattern("hang", Specificity.UNRESPONSIVE, engine_died=True),
    r"EngineDeadError|EngineCore (?:encountered a fatal|hit an exception|failed to start)"
    r"|Engine (?:background task failed|core initialization failed|process failed to start)"
    r"|Engine (?:is already dead|has failed)|WorkerProc initialization failed|Executor failed"
    r"|^RuntimeError: cancelled|got fatal signal|ChildProcessError: worker died"
    r"|^RuntimeError: Worker failed with error": _GAVE_UP,
}
_COMPILED_PATTERNS = [(re.compile(regex), pattern) for regex, pattern in _PATTERNS.items()]
STALL = re.compile(r"No available (?:shared memory broadcast )?block found in (\d{1,6}) second")

_EXCEPTION = re.compile(
    r"(?:^|[\]|>]\s|\t)((?:\w+\.){0,9}(?:\w*(?:Error|Exception)|(?<=exc\.)\w+|OutOfResources"
    r"|StopIteration))(?::(?: |$)|$|\(['\"]|\(\)$)"
)
_SOURCE = re.compile(r"""\s*(?:raise |File "|except |frame #|Exception raised from|f?["'])| {4}""")
_WRAPPED_ERRORS = (
    re.compile(r"to find the original error: (.*?)\.?$"),
    re.compile(r"Worker failed with error '(.+?)(?:', please check.*)?$(?<!'')"),
)
_REPR = re.compile(r"""([\w.]+)\((['"])(.*?)(?:\2\))?$""")
_NOISE = re.compile(
    r"Error in model execution(?: \(input dumped to \S+\))?: "
    r"|^\[[EF][\d :.]*\S+:\d+\] (?:\[[\w ()]*Rank \d+\] )?|^what\(\): +"
    r"| CUDA kernel errors might be.*| If reserved but unallocated.*| This should never happen!.*"
)


class ErrorMatch(NamedTuple):
    """An error message, cleaned up and classified."""

    pattern: ErrorPattern
    text: str
    raised: bool = False  # it ends a Python traceback


@functools.lru_cache(maxsize=1024)  # a dead engine repeats itself for every request
def recognise(message: str) -> ErrorMatch | None:
    """Classify a log message, or return None if it is not an error."""
    if _SOURCE.match(message):
        return None
    text = message.strip()
    raised = _EXCEPTION.search(text)
    wrapped = next(filter(None, (wrapper.search(text) for wrapper in _WRAPPED_ERRORS)), None)
    if wrapped and not wrapped[1].startswith("', please"):
        text = _tidy(wrapped[1])
        return ErrorMatch(
            (_look_up(text) or EXCEPTION)._replace(fatal=True, engine_died=True), text
        )
    native = text.startswith("what():")
    text = _tidy(text[raised.start(1) :] if raised else text)
    pattern = _look_up(text) or (EXCEPTION if raised or native else None)
    return ErrorMatch(pattern, text, bool(raised)) if pattern else None


def _look_up(text: str) -> ErrorPattern | None:
    return next((pattern for regex, pattern in _COMPILED_PATTERNS if regex.search(text)), None)


def _tidy(text: str) -> str:
    if found := _REPR.match(text):
        text = f"{found[1]}: " + found[3].replace("\\n", " ")
    return _NOISE.sub("", " ".join(text.split()))
