"""One continuation of one prompt: the engine's tokens, made into text and cut at stop strings."""

import msgspec

from llmkit.engine.request import EngineOutput, TokenLogprobs
from llmkit.frontend.prompts import Prompt
from llmkit.frontend.sampling import SamplingParams
from llmkit.frontend.stops import StopMatcher
from llmkit.frontend.tokenization.detokenizer import Detokenizer
from llmkit.frontend.tokenization.tokenizer import Tokenizer
from llmkit.protocol.responses import FinishReason


class Delta(msgspec.Struct, gc=False):
    """What a choice has gained since it was last read. A whole result is one large delta."""

    choice: "Choice"
    first: bool
    text: str = ""
    token_ids: list[int] = []
    logprobs: list[TokenLogprobs] = []  # one a token, if they were asked for
    text_offsets: list[int] = []  # beside `logprobs`: where each token starts in the choice's text
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop token; None for EOS


class Choice:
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
        delta, self._unread = self._unread, None
        assert delta is not None
        return delta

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
