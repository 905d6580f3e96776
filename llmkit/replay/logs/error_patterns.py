"""What the messages of vLLM, torch, NCCL, the drivers and the kernel say about a failure."""

import enum
import functools
import re
from typing import NamedTuple

from llmkit.replay.logs.crash import Category


class Depth(enum.IntEnum):
    """How near a message is to the cause. The shallow ones are echoes of any deeper one."""

    AFTERMATH = 0
    STALL = 1
    SILENCE = 2  # a process is gone or does not answer
    ABORT = 3
    SYMPTOM = 4
    ERROR = 5


class ErrorPattern(NamedTuple):
    category: Category
    depth: Depth
    fatal: bool = True  # False if a server can live through it
    noticed: bool = False  # the engine has given up


# A line is read only if it holds one of these, so every pattern below must hold one.
KEYWORDS = (
    *("rror", "xception", "ailed", "died", " fault", "egfault", "SIG", "Killed", "timed out"),
    *("terminate ", "what():", "Xid", "Watchdog", "broadcast block", "core dumped", " dead"),
    *("code=killed", "with code 13", ".exc.", "OutOfRes", "StopIter", "low on memory", "fatal s"),
)

_OURS = r"(?i:python|vllm|pt_main|ray::)"  # the kernel also logs other programs' deaths
_AFTERMATH = ErrorPattern("unknown", Depth.AFTERMATH, fatal=False)
_GAVE_UP = ErrorPattern("unknown", Depth.AFTERMATH, noticed=True)
EXCEPTION = ErrorPattern("exception", Depth.ERROR)


def _error(category: Category, *, fatal: bool = True) -> ErrorPattern:
    return ErrorPattern(category, Depth.ERROR, fatal)


# The first match counts.
_PATTERNS = {
    r"Watchdog caught collective operation timeout": ErrorPattern(
        "collective-timeout", Depth.SYMPTOM
    ),
    r"shared memory segment|(?:extend|allocate|attach\w*) (?:to )?/dev/shm|No space left.*/dev/shm"
    r"|Bus error|SIGBUS": _error("shared-memory"),
    r"Xid \(.{1,30}\): (?:13|31|43),": _error("illegal-access", fatal=False),
    r"Xid \(.{1,30}\): 45,": _AFTERMATH,  # the driver clearing up after a process
    r"Xid \(.{1,30}\): \d": _error("hardware", fatal=False),
    r"uncorrectable (?:ECC|NVLink) error|HW Exception by GPU": _error("hardware"),
    rf"Killed process \d+ \({_OURS}": _error("host-memory", fatal=False),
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
    rf"{_OURS}\S*\[\d+\]: segfault at": _error("native-crash", fatal=False),
    r"Fatal Python error: Aborted|SIGABRT received|^terminate called|Aborted +\(core dumped"
    r"|died, exit code: -6\b": ErrorPattern("native-crash", Depth.ABORT),
    r"Fatal Python error|SIG(?:SEGV|ILL|FPE) received|Segfault encountered|^Segmentation fault"
    r"|Caught signal \d+|\(core dumped\)": _error("native-crash"),
    r"died.{0,40}code:? -11\b|exited with code 139": ErrorPattern("native-crash", Depth.SYMPTOM),
    r"died.{0,40}code:? -9\b|exited with code 137|code=killed, status=9|^Killed$"
    r"|line \d+: +\d+ Killed|Failed core proc.*: -9\b": ErrorPattern("killed", Depth.SYMPTOM),
    r"died, exit code: -15": _AFTERMATH,  # the engine ends the other workers itself
    r"Engine core proc \S+ died": ErrorPattern("process-died", Depth.SILENCE, noticed=True),
    r"Worker proc \S+ died|pid \d+ died|actor died unexpectedly|A worker died or was killed"
    r"|Engine process \(pid \d+\) died": ErrorPattern("process-died", Depth.SILENCE),
    r"RPC call to \w+ timed out|Engine iteration timed out|No heartbeat received"
    r"|RayChannelTimeoutError": ErrorPattern("hang", Depth.SILENCE, noticed=True),
    r"EngineDeadError|EngineCore (?:encountered a fatal|hit an exception|failed to start)"
    r"|Engine (?:background task failed|core initialization failed|process failed to start)"
    r"|Engine (?:is already dead|has failed)|WorkerProc initialization failed|Executor failed"
    r"|^RuntimeError: cancelled|got fatal signal|ChildProcessError: worker died"
    r"|^RuntimeError: Worker failed with error": _GAVE_UP,
}
_SIGNS = [(re.compile(pattern), sign) for pattern, sign in _PATTERNS.items()]
STALL = re.compile(r"No available (?:shared memory broadcast )?block found in (\d{1,6}) second")

_EXCEPTION = re.compile(
    r"(?:^|[\]|>]\s|\t)((?:\w+\.){0,9}(?:\w*(?:Error|Exception)|(?<=exc\.)\w+|OutOfResources"
    r"|StopIteration))(?::(?: |$)|$|\(['\"]|\(\)$)"
)
_SOURCE = re.compile(r"""\s*(?:raise |File "|except |frame #|Exception raised from|f?["'])| {4}""")
_CARRIERS = (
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
    sign: ErrorPattern
    text: str
    raised: bool = False  # it ends a Python traceback


@functools.lru_cache(maxsize=1024)  # a dead engine repeats itself for every request
def recognise(message: str) -> ErrorMatch | None:
    if _SOURCE.match(message):
        return None
    text = message.strip()
    raised = _EXCEPTION.search(text)
    carried = next(filter(None, (carrier.search(text) for carrier in _CARRIERS)), None)
    if carried and not carried[1].startswith("', please"):
        text = _tidy(carried[1])
        return ErrorMatch((_look_up(text) or EXCEPTION)._replace(fatal=True, noticed=True), text)
    native = text.startswith("what():")
    text = _tidy(text[raised.start(1) :] if raised else text)
    sign = _look_up(text) or (EXCEPTION if raised or native else None)
    return ErrorMatch(sign, text, bool(raised)) if sign else None


def _look_up(text: str) -> ErrorPattern | None:
    return next((sign for pattern, sign in _SIGNS if pattern.search(text)), None)


def _tidy(text: str) -> str:
    if found := _REPR.match(text):
        text = f"{found[1]}: " + found[3].replace("\\n", " ")
    return _NOISE.sub("", " ".join(text.split()))
