"""Compiles grammars off the event loop, and caches the recent ones."""

import asyncio
import functools
import json
import re
import signal
import subprocess
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import is_lark_syntax

from llmkit.errors import RequestError, UnavailableError
from llmkit.frontend.constraints import check_process
from llmkit.frontend.constraints.params import FIELD, StructuredOutputsParams
from llmkit.frontend.tokenization.tokenizer import Tokenizer
from llmkit.util.children import child_environment, module_command

MAX_SOURCE_LENGTH = 2**20  # characters
_MAX_CACHED, _MAX_CACHED_LENGTH = 256, 4 * MAX_SOURCE_LENGTH
_MAX_PENDING = 1024
_THREADS = 4
_CHECK_TIMEOUT = 120  # seconds, for a check that gets no CPU
_LLGUIDANCE_ADVICE = re.compile(r"(\. Enable |; either increase ).*")  # about llguidance's options
_POSITION = re.compile(r"(?:at )?(\d+)\(\d+\): ")  # a line and a column of the Lark text
_OF_A_SCHEMA = "failed to compile JSON schema: "
_NOISE = re.compile(rf"^{_OF_A_SCHEMA}|(?<= \(in regex\):) regex parse error:| \(in regex\)")
_TOO_COMPLEX = {
    -signal.SIGSEGV: "its rules or references are chained too deeply",
    -signal.SIGBUS: "its rules or references are chained too deeply",
    -signal.SIGABRT: "it takes too much memory to compile",
    -signal.SIGXCPU: f"it takes over {check_process.CPU_SECONDS} s to compile",
}


class _Source(NamedTuple):
    kind: str
    text: str


class _Compilation:
    """A grammar that is queued or being compiled, for one or more requests."""

    result: asyncio.Future[LLMatcher]

    def __init__(self, source: _Source) -> None:
        self.source = source
        self.waiters = 0
        self.cancelled = False
        self._process: subprocess.Popen[bytes] | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if self._process:
            self._process.kill()

    def run_check(self) -> tuple[int, bytes]:
        """Runs `check_process` on the grammar, and returns its exit status and output."""
        with subprocess.Popen(
            module_command(check_process.__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=child_environment(),
            start_new_session=True,  # Ctrl-C is the host's to handle
        ) as process:
            self._process = process
            try:
                if self.cancelled:  # before `cancel` could see the process
                    process.kill()
                output, _ = process.communicate(json.dumps(self.source).encode(), _CHECK_TIMEOUT)
            finally:
                process.kill()
        return process.returncode, output


class GrammarCompiler:
    """Compiles each new grammar in a child process first, and then in a thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        """This holds the GIL for up to a second, so call it before any stream runs."""
        self._threads = ThreadPoolExecutor(_THREADS, "llmkit-grammars")
        self._compiled: OrderedDict[_Source, LLMatcher] = OrderedDict()  # least recently used first
        self._pending: dict[_Source, _Compilation] = {}
        self._vocabulary: LLTokenizer | str  # or why there is none
        try:
            self._vocabulary = _read_vocabulary(tokenizer, vocab_size, eos_ids)
        except (ValueError, AttributeError) as error:
            self._vocabulary = f"llguidance cannot use this model's tokenizer ({error})"

    async def compile(self, constraint: StructuredOutputsParams) -> LLMatcher:
        """Returns a matcher in its initial state. It is shared, so copy it before use.

        When every caller that waits for a grammar has been cancelled, so is its compilation.
        """
        source = _source_of(constraint)
        if source in self._compiled:
            self._compiled.move_to_end(source)
            return self._compiled[source]
        compilation = self._pending.get(source) or self._enqueue(source)
        compilation.waiters += 1
        try:
            return await asyncio.shield(compilation.result)  # others may wait for it too
        finally:
            compilation.waiters -= 1
            if not compilation.waiters:
                del self._pending[source]
                compilation.result.cancel()
                compilation.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for compilation in self._pending.values():
            compilation.cancel()

    def _enqueue(self, source: _Source) -> _Compilation:
        if len(self._pending) >= _MAX_PENDING:
            raise UnavailableError("Too many grammars are waiting to be compiled. Try again.")
        compilation, loop = _Compilation(source), asyncio.get_running_loop()
        compilation.result = loop.run_in_executor(self._threads, self._build, compilation)
        compilation.result.add_done_callback(functools.partial(self._remember, source))
        self._pending[source] = compilation
        return compilation

    def _remember(self, source: _Source, done: asyncio.Future[LLMatcher]) -> None:
        if done.cancelled() or done.exception():
            return
        cache = self._compiled
        cache[source] = done.result()
        while len(cache) > _MAX_CACHED or sum(len(s.text) for s in cache) > _MAX_CACHED_LENGTH:
            cache.popitem(last=False)

    def _build(self, compilation: _Compilation) -> LLMatcher:
        source = compilation.source
        if isinstance(self._vocabulary, str):
            raise _refusal(self._vocabulary)
        matcher = LLMatcher(
            self._vocabulary, _check_grammar(compilation), log_level=0, limits=check_process.LIMITS
        )
        # A warning says that a part of the grammar would be ignored.
        if warnings := matcher.get_grammar_warnings():
            raise _refusal(warnings[0], source)
        matcher.compute_bitmask()  # the first is the slowest, and its work is kept
        if matcher.is_error():
            raise _refusal(matcher.get_error(), source)
        return matcher


def explain(error: str, *, in_lark: bool = False) -> str:
    """Shortens an error of llguidance's to one line. Line numbers are kept only if `in_lark`."""
    if error.startswith("NoExtension"):
        return "no token can go on with it"
    first, *rest = error.strip().split("\n")  # most of the rest quotes the grammar
    if position := _POSITION.match(first):
        first = first[position.end() :]
        if in_lark and not first.startswith(_OF_A_SCHEMA):  # a tool's is wrapped in Lark too
            first = f"line {position[1]}: {first}"
    causes = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    line = _LLGUIDANCE_ADVICE.sub("", " ".join([_NOISE.sub("", first)[:200], *causes[:1]]))
    return line[:400].rstrip(".")


def _refusal(reason: str, source: _Source | None = None) -> RequestError:
    in_lark = source is not None and source.kind == "grammar" and is_lark_syntax(source.text)
    why = explain(reason, in_lark=in_lark)
    return RequestError(f"The structured output cannot be enforced: {why}.", FIELD)


def _read_vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> LLTokenizer:
    if not eos_ids:
        raise ValueError("it has no EOS token")
    # llguidance.hf does the same, but names a transformers class that imports torch.
    text = tokenizer.pretrained.backend_tokenizer.to_str()
    size = max(vocab_size, len(tokenizer.pretrained))
    return LLTokenizer(text, n_vocab=size, eos_token=sorted(eos_ids))


def _source_of(constraint: StructuredOutputsParams) -> _Source:
    if constraint.regex is not None:
        source = _Source("regex", constraint.regex)
    elif constraint.grammar is not None:
        source = _Source("grammar", constraint.grammar)
    elif constraint.choice is not None:
        source = _Source("choice", _to_json(constraint.choice))
    else:
        schema = {"type": "object"} if constraint.json is None else constraint.json
        kind = "one-line json" if constraint.disable_any_whitespace else "json"
        source = _Source(kind, schema if isinstance(schema, str) else _to_json(schema))
    if len(source.text) > MAX_SOURCE_LENGTH:
        raise _refusal(f"it has {len(source.text)} characters, of at most {MAX_SOURCE_LENGTH}")
    return source


def _to_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal(f"the schema is not JSON ({error})") from None


def _check_grammar(compilation: _Compilation) -> str:
    """Compiles the grammar in a child process with resource limits, and returns it as Lark."""
    try:
        status, output = compilation.run_check()
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else "the machine is too busy"
        raise UnavailableError(f"The grammar cannot be compiled now: {reason}.") from None
    if status in _TOO_COMPLEX:
        raise _refusal(_TOO_COMPLEX[status])
    if status:
        raise UnavailableError(f"The grammar's compiler ended with status {status}.")
    answer = json.loads(output or '{"error": "the compiler fails on it"}')
    if "error" in answer:
        raise _refusal(answer["error"], compilation.source)
    return str(answer["lark"])
