"""Turns the engine's output tokens into text, for each choice of a request."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Literal

import msgspec

from llmkit.engine.request import EngineOutput, TokenLogprobs
from llmkit.engine.request_tracker import RequestReport
from llmkit.errors import EngineError
from llmkit.frontend.inputs.prompts import Prompt
from llmkit.frontend.running import AbortRequest, RunningRequests
from llmkit.frontend.sampling import SamplingParams
from llmkit.frontend.tokenization.detokenizer import Detokenizer
from llmkit.frontend.tokenization.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


class StopMatcher:
    """Finds stop strings in streamed text, and holds back only text that could begin one."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.matched: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now final. Sets `matched` if a stop string ends in `piece`."""
        text = self._held + piece
        if may_stop and (match := self._first_match(text, len(self._held))):
            end, start = match
            self.matched, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        cut = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """Returns the text that was held back, at the end of the output."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str, old_len: int) -> tuple[int, int] | None:
        """Returns (end, start) of the match that ends first, however the text was split."""
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, old_len - len(stop) + 1))) >= 0
        ]
        return min(matches, default=None)


def _start_of_partial(text: str, stop: str) -> int:
    """Returns the start of the longest suffix of `text` that is a proper prefix of `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)


class Delta(msgspec.Struct, gc=False):
    """The output of a choice since it was last read. A whole result is one large delta."""

    choice: "Choice"
    first: bool
    text: str = ""
    token_ids: list[int] = []
    logprobs: list[TokenLogprobs] = []  # one for each token, if they were asked for
    text_offsets: list[int] = []  # with `logprobs`: where each token starts in the choice's text
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop token; None for EOS


class Choice:
    """One continuation of one prompt. It detokenizes tokens, and ends at a stop string."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        params: SamplingParams,
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
        marker_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.params = params
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self.cached_tokens = 0
        self.finished = False
        self.report: RequestReport | None = None  # the engine's counts and times, once submitted
        self._eos_token_ids = frozenset() if params.ignore_eos else eos_token_ids
        self._detokenizer = Detokenizer(
            tokenizer,
            prompt.token_ids,
            skip_special_tokens=params.skip_special_tokens,
            spaces_between_special_tokens=params.spaces_between_special_tokens,
            marker_ids=marker_ids,
        )
        keep_stop = params.include_stop_str_in_output
        self._stops = StopMatcher(params.stop, keep_stop=keep_stop) if params.stop else None
        self._token_count = 0
        self._text_len = 0
        self._unread: Delta | None = None

    @property
    def has_unread(self) -> bool:
        return self._unread is not None

    def read(self) -> Delta:
        """Returns the unread output, and clears it."""
        delta, self._unread = self._unread, None
        assert delta is not None
        return delta

    def flush(self) -> Delta:
        """After an abort, returns the text that was held back for a stop string or a character."""
        text = self._detokenizer.finish() if self.params.detokenize else ""
        if self._stops:
            text = self._stops.finish() + text
        return Delta(self, self._token_count == 0, text)

    def discard(self) -> None:
        self._unread = self.prompt_logprobs = None

    def add(self, output: EngineOutput) -> None:
        first = self._token_count == 0
        if first:
            self.prompt_logprobs, self.cached_tokens = output.prompt_logprobs, output.cached_tokens
        if (delta := self._unread) is None:
            delta = self._unread = Delta(self, first)
        if output.token_id is not None:
            self._token_count += 1
            delta.token_ids.append(output.token_id)
        if output.logprobs is not None:
            delta.logprobs.append(output.logprobs)
            delta.text_offsets.append(self._text_len)
        if self.params.detokenize:
            delta.text += self._final_text(output)

        if self._stops and self._stops.matched:
            self._finish(delta, "stop", self._stops.matched)
        elif output.finish_reason == "stop" and output.token_id not in self._eos_token_ids:
            self._finish(delta, "stop", output.token_id)
        elif output.finish_reason:
            self._finish(delta, output.finish_reason, None)

    def _final_text(self, output: EngineOutput) -> str:
        hidden = output.finish_reason == "stop" and not self.params.include_stop_str_in_output
        text = "" if hidden or output.token_id is None else self._detokenizer.add(output.token_id)
        if output.finish_reason:
            text += self._detokenizer.finish()
        self._text_len += len(text)
        if self._stops is None:
            return text
        text = self._stops.add(text, may_stop=self._token_count > self.params.min_tokens)
        return text + self._stops.finish() if output.finish_reason else text

    def _finish(self, delta: Delta, reason: FinishReason, cause: str | int | None) -> None:
        self.finished = True
        delta.finish_reason, delta.stop_reason = reason, cause


class Generation(RunningRequests[Choice]):
    """Collects the output of choices that were submitted together, for one reader.

    If one choice fails, all of them end. Leaving the `with` block aborts those that are still
    running. The engine never waits for the reader: unread output is merged into one delta for each
    choice.
    """

    def __init__(self, choices: Mapping[str, Choice], abort_request: AbortRequest) -> None:
        super().__init__(dict(choices), abort_request)
        self.choices = list(choices.values())
        self._unread: list[Choice] = []
        self._error: EngineError | None = None
        self._streaming = False
        self._silent = False  # no output has come since the last timer tick
        self._heartbeat_due = False
        self._timer: asyncio.TimerHandle | None = None

    def receive(self, output: EngineOutput) -> None:
        """Takes one output from the engine, which calls this."""
        if output.error is not None:
            self._error = output.error
            self.abort()
            return
        choice = self._open[output.request_id]
        if not choice.has_unread:
            self._unread.append(choice)
        choice.add(output)
        if choice.finished:
            del self._open[output.request_id]
            if output.finish_reason is None:  # a stop string, which the engine does not see
                self._abort_request(output.request_id, "stop")
        if self._streaming or not self._open:
            self._changed.set()
        if self.on_output:
            self.on_output(output)

    def discard(self) -> None:
        super().discard()
        self._unread.clear()
        for choice in self.choices:
            choice.discard()

    async def stream(self, heartbeat: float | None = None) -> AsyncGenerator[list[Delta]]:
        """Yields the new output each time the reader asks. An error is raised after earlier output.

        An empty list means that there was no output for `heartbeat` seconds.
        """
        self._streaming = True
        if heartbeat:
            self._tick(heartbeat)
        try:
            while self._unread or self._open:
                if self._unread or self._heartbeat_due:
                    unread, self._unread = self._unread, []
                    self._silent, self._heartbeat_due = not unread, False
                    yield [choice.read() for choice in unread]
                else:
                    await self._next_change()
        finally:
            if self._timer:
                self._timer.cancel()
        if self._error:
            raise self._error

    async def wait(self) -> None:
        """Waits until every choice has finished, failed or been aborted."""
        while self._open:
            await self._next_change()

    async def result(self) -> list[Delta]:
        """Waits for the end, and returns one delta for each choice, or none after an abort."""
        await self.wait()
        if self._error:
            raise self._error
        return [] if self.aborted else [choice.read() for choice in self.choices]

    def _tick(self, period: float) -> None:
        """Checks for silence once a period. A timeout on each wait would cost a timer per token."""
        if self._silent:
            self._heartbeat_due = True
            self._changed.set()
        self._silent = True
        self._timer = asyncio.get_running_loop().call_later(period, self._tick, period)
