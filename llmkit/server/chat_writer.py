"""Makes a chat's deltas into messages, with their reasoning and tool calls set apart."""

from collections import defaultdict
from collections.abc import Sequence

from llmkit.frontend import logprobs
from llmkit.frontend.chat.parsers.message import Layout, MessageParser, ReasoningCounter
from llmkit.frontend.chat.parsers.sink import CallPiece, Parsed
from llmkit.frontend.generation import Choice, Delta
from llmkit.frontend.service import Service
from llmkit.protocol.requests import ChatRequest
from llmkit.protocol.responses import (
    ChatChoice,
    ChatMessage,
    Completion,
    CompletionTokensDetails,
    FunctionCall,
    ToolCall,
    Usage,
)
from llmkit.server.writer import ReplyContext, Writer, encode_each


class ChatWriter(Writer):
    id_prefix = "chatcmpl-"
    chunk_name = "chat.completion.chunk"
    request: ChatRequest

    def __init__(
        self,
        service: Service,
        request: ChatRequest,
        context: ReplyContext,
        prompt_tokens: int,
        layout: Layout,
        *,
        is_named: bool,  # whether the request named the one function to call
    ) -> None:
        super().__init__(service, request, context, prompt_tokens)
        names = service.tokenizer.token_text
        self._is_plain = not layout.markers
        self._is_named = is_named
        self._parsers: dict[int, MessageParser] = defaultdict(lambda: MessageParser(layout))
        self._counters: dict[int, ReasoningCounter] = defaultdict(
            lambda: ReasoningCounter(layout, names)
        )
        self._reasoning_tokens = 0

    def whole(self, results: Sequence[Delta]) -> Completion:
        choices = encode_each(map(self._whole_choice, results))
        return self._with_prompt(self._envelope("chat.completion", choices), results[0].choice)

    def count_items(self, deltas: Sequence[Delta]) -> int:
        parsed = 0 if self._is_plain else sum(len(delta.token_ids) for delta in deltas)
        return super().count_items(deltas) + parsed

    def _chunks(self, delta: Delta) -> list[Completion]:
        # The role waits for the first token: clients time that token by the first chunk.
        opening = [self._role_chunk(delta.choice)] if delta.first else []
        choice, parsed = self._read(delta)
        choice.delta = self._message(parsed, streamed=True)
        if parsed.content or self._is_plain:
            choice.delta.content = parsed.content
        return [*opening, self._envelope(self.chunk_name, [choice])]

    def _whole_choice(self, result: Delta) -> ChatChoice:
        choice, parsed = self._read(result)
        message = choice.message = self._message(parsed, streamed=False)
        message.role = "assistant"
        message.content = parsed.content or (None if parsed.calls or parsed.reasoning else "")
        return choice

    def _message(self, parsed: Parsed, *, streamed: bool) -> ChatMessage:
        return ChatMessage(
            reasoning=parsed.reasoning
            if parsed.reasoning and self.request.include_reasoning
            else None,
            tool_calls=[_tool_call(piece, streamed) for piece in parsed.calls] or None,
        )

    def _role_chunk(self, choice: Choice) -> Completion:
        role = ChatChoice(
            index=choice.index,
            delta=ChatMessage(role="assistant", content=""),
            logprobs=None,
            finish_reason=None,
            stop_reason=None,
        )
        return self._with_prompt(self._envelope(self.chunk_name, [role]), choice)

    def _with_prompt(self, reply: Completion, choice: Choice) -> Completion:
        count = self.request.prompt_logprobs
        reply.prompt_logprobs = logprobs.prompt_by_token_id(choice, count, self._names)
        reply.prompt_token_ids = choice.prompt.token_ids if self.request.return_token_ids else None
        return reply

    def _read(self, delta: Delta) -> tuple[ChatChoice, Parsed]:
        self._count(delta)
        choice = ChatChoice(
            index=delta.choice.index,
            logprobs=None,
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
            token_ids=delta.token_ids if self.request.return_token_ids else None,
        )
        if self.request.logprobs:
            choice.logprobs = logprobs.for_chat(delta.logprobs, self._tokenizer, self._names)
        if self._is_plain:
            return choice, Parsed(content=delta.text)
        parser = self._parsers[choice.index]
        parsed = parser.add(delta.text, last=delta.finish_reason is not None)
        self._reasoning_tokens += self._counters[choice.index].add(delta.token_ids)
        # Both APIs report a call that the request named as a plain stop.
        if delta.finish_reason == "stop" and parser.made_calls and not self._is_named:
            choice.finish_reason = "tool_calls"
        return choice, parsed

    def _usage(self) -> Usage:
        usage = super()._usage()
        if self._config.reasoning_parser:
            details = CompletionTokensDetails(reasoning_tokens=self._reasoning_tokens)
            usage.completion_tokens_details = details
        return usage


def _tool_call(piece: CallPiece, streamed: bool) -> ToolCall:
    return ToolCall(
        index=piece.index if streamed else None,
        id=piece.id,
        type="function" if piece.id else None,
        function=FunctionCall(name=piece.name, arguments=piece.arguments),
    )
