"""Reads a log once, from top to bottom, and divides it into crashes."""

import collections
import itertools
import re
from pathlib import Path

from msgspec.structs import replace

from llmkit.errors import DumpError
from llmkit.replay.logs.chunk import LogChunk
from llmkit.replay.logs.crash import LogCrash
from llmkit.replay.logs.error_patterns import (
    KEYWORDS,
    STALL,
    ErrorMatch,
    ErrorPattern,
    Specificity,
    recognise,
)
from llmkit.replay.logs.evidence import Event, Evidence, LoggedConfig
from llmkit.replay.logs.line import STAMP, ParsedLine
from llmkit.replay.logs.source import ReadStopped, read_chunks
from llmkit.replay.logs.step import STEP_END, find_prompts, read_step
from llmkit.util.redaction import Redactor

MAX_CRASHES = 1000
_MAX_KEYWORD_LINES = 5_000_000
_LONGEST_MESSAGE = 4000
_RECENT_TEXT = 2**24  # characters before a step in which its prompts are looked for
_MAX_PROCESSES = 4096

_KEYWORDS = (
    *KEYWORDS,
    *("LLM engine (", "API server version", "args: ", "SchedulerOutput(", "in world size"),
    *("startup complete", "block found in"),
)
_STARTING = re.compile(r"vLLM API server version (\d[\w.+-]{0,60})|(?:non-default )?args: ")
_ENGINE = re.compile(
    r"(Initializing an? |Dumping input data for |)(?:V\d )?LLM engine \(v(\d[\w.+-]{0,60})"
)
_MODEL = re.compile(r"""config: ?model=['"]([^'"]{1,500})['"]""")
_DTYPE = re.compile(r"[ ,]dtype=torch\.(\w{1,20}),")
_RANKS = re.compile(r"[ ,]tensor_parallel_size=(\d{1,5}),")
_STEP = re.compile(r"(?:Dumping scheduler output for model execution: ?)?\w*SchedulerOutput\(")
_PICKLE = re.compile(r"(?:failed execution|input dumped) to (\S{1,500}?\.pkl)")
_WORK = re.compile(
    r"throughput: ([\d.]+) tokens/s, Avg generation throughput: ([\d.]+).*?Running: (\d)"
)
_FRAME = re.compile(r'\s*File +"(.{1,500}?)", line (\d+),? in (\S+)')
_WAITED = re.compile(r"ran for (\d{1,12}) milliseconds")

_OWN_RANK = re.compile(r"rank (\d{1,6}) in world size")
_WORKER = re.compile(r"(?:PP(\d{1,4})\w*?)?(?:TP|rank=)(\d{1,6})|PP(\d{1,4})")
_NAMED_RANK = re.compile(r"(?:VllmWorker-|\bRank )(\d{1,6})")
_NAMED_PID = re.compile(r"(?:\bpid[ =]|Killed process |\[(?=\d+\]: segfault))(\d+)")

# An exception from these loggers has ended a step. Other exceptions affect only one request, or are
# handled.
_ENGINE_LOGGERS = re.compile(
    r"(?:core|engine|async_llm|async_llm_engine|worker_base|multiproc_\w+|ray_\w+)\.py"
)
_REQUEST_LOGGERS = re.compile(r"serving|chat_utils|protocol|parser|api_server|api_router")
_HANDLED = re.compile(
    r"/(?:starlette|fastapi|uvicorn/protocols)/|preprocess_add_request|Exception ignored"
    r"|Exception in (?:ASGI|thread)|--- Logging error|/logging/__init__\.py"
)


def read_log(path: Path) -> list[LogCrash]:
    """Every crash in a vLLM server's log, in order. Raises DumpError if there is none."""
    reader, cut = _LogReader(), ""
    try:
        for text in read_chunks(path):
            reader.read(text)
    except ReadStopped as error:
        cut = f"was read only up to line {reader.next_line:,}, because {error}."
    reader.close_crash()
    if reader.crashes:
        reader.crashes[-1].notes += [f"The log {cut}"] if cut else []
        return reader.crashes
    if cut:
        raise DumpError(f"{path} {cut} That part has no crash.")
    if not reader.is_vllm:
        raise DumpError(f"{path} is neither a dump nor a vLLM log: no line of it is vLLM's.")
    raise DumpError(
        f"{path} has no crash. If the server died, save its stderr too (2>&1), or the container "
        "before this one (kubectl logs --previous)."
    )


class _LogReader:
    """Parses a log chunk by chunk, and starts a new crash at each restart of the server."""

    def __init__(self) -> None:
        self.crashes: list[LogCrash] = []
        self.is_vllm = False
        self.next_line = 1
        self._keyword_lines = 0
        self._chunk: LogChunk | None = None
        self._evidence = Evidence()
        self._config = LoggedConfig()
        self._redactor = Redactor("(hidden)")
        self._ranks: dict[str, int] = {}  # by pid
        self._recent: collections.deque[str] = collections.deque()

    def read(self, text: str) -> None:
        chunk = self._chunk = LogChunk(text, self.next_line, self._chunk)
        self.is_vllm = self.is_vllm or "vllm/" in chunk.text or bool(STAMP.search(chunk.text))
        self._recent.append(chunk.text)
        while sum(map(len, self._recent)) > _RECENT_TEXT:
            self._recent.popleft()
        starts = chunk.find(_KEYWORDS)
        for previous, start in itertools.pairwise([0, *starts]):
            self._note_activity(chunk, previous, start)
            self._read_line(chunk, start)
            if len(self.crashes) >= MAX_CRASHES:
                self._evidence, self.next_line = Evidence(), chunk.number(start)
                raise ReadStopped(f"it has more than {MAX_CRASHES:,} crashes")
        self._note_activity(chunk, starts[-1] if starts else 0, len(chunk.text))
        self.next_line += chunk.line_count
        self._keyword_lines += len(starts)
        if self._keyword_lines > _MAX_KEYWORD_LINES:
            raise ReadStopped(f"it has more than {_MAX_KEYWORD_LINES:,} lines of errors")

    def close_crash(self) -> None:
        """Finish the current crash, if the evidence shows one, and start collecting the next."""
        evidence, self._evidence = self._evidence, Evidence()
        crash = evidence.conclude(self._config, self._redactor)
        if crash and (self.is_vllm or evidence.fatal or crash.category != "exception"):
            self.crashes.append(crash)

    def _note_activity(self, chunk: LogChunk, start: int, end: int) -> None:
        """Look between two keyword lines for signs that the server was still working.

        Only the last successful response and the last statistics line with work in it matter.
        """
        if chunk.text.rfind('" 200', start, end) >= 0:
            self._evidence.note_answer()
        while (end := chunk.text.rfind("Avg prompt throughput", start, end)) >= 0:
            work = _WORK.search(chunk.text, end, end + 200)
            if work and (work[1], work[2]) != ("0.0", "0.0"):
                timestamp = chunk.record(chunk.start_of(end)).timestamp
                if self._evidence.outlived_by(timestamp):
                    self.close_crash()
                self._evidence.note_work(timestamp, unfinished=work[3] != "0")
                return

    def _read_line(self, chunk: LogChunk, start: int) -> None:
        record = chunk.record(start)
        message = record.message[:_LONGEST_MESSAGE]
        if starting := _STARTING.match(message):
            self._restart(starting[1])
            self._redactor.learn_message(record.message)
        elif engine := _ENGINE.match(message):
            if engine[1].startswith("Initializing"):
                self._restart(None)
            else:
                self._close_if_over(ErrorPattern("exception", Specificity.ERROR), record)
            self._config = _read_logged_config(engine[2], chunk.continued(start, "quantization="))
        elif _STEP.match(message):
            self._read_step(chunk, start, record)
        elif stall := STALL.match(message):
            pattern = ErrorPattern("hang", Specificity.STALL, fatal=False)
            self._add(
                chunk, start, record, ErrorMatch(pattern, stall[0] + "s"), waited=int(stall[1])
            )
        elif message.startswith("Application startup complete"):
            self._evidence.note_ready()
        elif (own := _OWN_RANK.match(message)) and len(self._ranks) < _MAX_PROCESSES:
            self._ranks[record.process[1]] = int(own[1])
        elif not record.routine and (finding := recognise(message)):
            waited = _WAITED.search(message)
            self._add(chunk, start, record, finding, round(int(waited[1]) / 1000) if waited else 0)
        trusted = not record.routine or record.logger == "model_runner_base.py"
        if trusted and ".pkl" in message and (pickle := _PICKLE.search(message)):
            self._evidence.pickle = pickle[1]

    def _restart(self, version: str | None) -> None:
        if not self._evidence.fatal and not version:
            self._evidence = Evidence()  # this is a later phase of the same start, not a restart
        self.close_crash()
        self._ranks.clear()
        if version:
            self._config = LoggedConfig(version)

    def _close_if_over(self, pattern: ErrorPattern, record: ParsedLine) -> None:
        if self._evidence.ended_before(pattern, record.timestamp):
            self.close_crash()

    def _read_step(self, chunk: LogChunk, start: int, record: ParsedLine) -> None:
        pattern = ErrorPattern("unknown", Specificity.AFTERMATH, engine_died=True)
        self._add(
            chunk,
            start,
            record,
            ErrorMatch(pattern, "Dumping scheduler output for model execution"),
        )
        evidence = self._evidence
        if evidence.step_notes is None:  # with several engines, keep the first step that failed
            requests, evidence.step_notes = read_step(chunk.continued(start, STEP_END))
            evidence.requests = [replace(r, id=self._redactor.message(r.id)) for r in requests]
            evidence.prompts = find_prompts(self._recent, evidence.requests)
            self._recent = collections.deque([chunk.text])

    def _add(
        self,
        chunk: LogChunk,
        start: int,
        record: ParsedLine,
        finding: ErrorMatch,
        waited: float = 0,
    ) -> None:
        pattern, frame, fatal_if_last = finding.pattern, None, True
        by_request = bool(_REQUEST_LOGGERS.search(record.logger))
        if finding.raised and pattern.specificity == Specificity.ERROR:
            if by_request and pattern.category == "exception":
                return
            frame, handled = _read_traceback(chunk, start, record)
            if handled and pattern.category == "exception":
                return
            fatal_if_last = not record.level
            in_engine = _ENGINE_LOGGERS.fullmatch(record.logger)
            if by_request or (pattern.category == "exception" and not in_engine):
                pattern = pattern._replace(fatal=False)
        elif by_request and pattern.specificity == Specificity.ERROR and not pattern.engine_died:
            return
        timestamp = record.timestamp
        timed = bool(timestamp.text)
        if timed:
            self._close_if_over(pattern, record)
        elif pattern.specificity > Specificity.AFTERMATH:
            timestamp = chunk.last_timestamp(start)
        message = record.message[:_LONGEST_MESSAGE]
        event = Event(
            pattern=pattern,
            text=finding.text,
            line=chunk.number(start),
            timestamp=timestamp,
            timed=timed,
            rank=None if pattern.category == "hang" else self._rank_in(chunk, record, message),
            frame=frame,
            waited=waited,
            fatal_if_last=fatal_if_last,
        )
        self._evidence.add(event)

    def _rank_in(self, chunk: LogChunk, record: ParsedLine, text: str) -> int | None:
        if (rank := self._rank_of_writer(record)) is not None and "died" not in text:
            return rank
        if named := _NAMED_RANK.search(text):
            return int(named[1])
        if not (pid := _NAMED_PID.search(text)):
            return None
        if (at := chunk.text.find(f" pid={pid[1]})")) >= 0:
            return self._rank_of_writer(chunk.record(chunk.start_of(at)))
        return self._ranks.get(pid[1])

    def _rank_of_writer(self, record: ParsedLine) -> int | None:
        if (rank := record.torch_rank) is not None:
            return rank
        name, pid = record.process
        if not (worker := _WORKER.search(name)):
            return self._ranks.get(pid) if pid else None
        if worker[3]:
            return int(worker[3])
        stage, shards = int(worker[1] or 0), self._config.tensor_parallel_size
        if stage and not shards:
            return self._ranks.get(pid)
        return stage * (shards or 0) + int(worker[2])


def _read_logged_config(version: str, config: str) -> LoggedConfig:
    model, ranks, dtype = (pattern.search(config) for pattern in (_MODEL, _RANKS, _DTYPE))
    return LoggedConfig(
        version,
        model[1] if model else None,
        int(ranks[1]) if ranks else None,
        dtype[1] if dtype else None,
    )


def _read_traceback(chunk: LogChunk, start: int, last: ParsedLine) -> tuple[str | None, bool]:
    """Return the innermost frame, and whether the process caught the exception and continued."""
    writer, frame, at_top = (last.process, last.torch_rank, last.logger), None, False
    for record in chunk.before(start):
        if record.logger != last.logger and not at_top:
            continue
        if (record.process, record.torch_rank) != writer[:2]:
            continue
        if _HANDLED.search(record.message, 0, _LONGEST_MESSAGE):
            return frame, True
        if at_top:
            break
        if not frame and (found := _FRAME.match(record.message)):
            frame = f"{found[1].rpartition('-packages/')[2]}:{found[2]} in {found[3]}"
        at_top = "Traceback (most" in record.message
    return frame, False
