"""Writes a chat's events as a `message`, or as its stream of events."""

import msgspec

from llmkit.frontend.chat.events import FinishEvent
from llmkit.frontend.chat.messages import parse_arguments
from llmkit.frontend.generation import Delta
from llmkit.frontend.service import Service
from llmkit.protocol.anthropic import wire
from llmkit.protocol.anthropic.errors import error_body
from llmkit.protocol.common.blocks import Block, BlockWriter, named_event
from llmkit.protocol.common.errors import Failure
from llmkit.protocol.common.reasoning import encode_reasoning
from llmkit.protocol.common.writer import ReplyContext

_DELTAS = {  # the type of each block's deltas, and their key
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    """Each block is a content block."""

    def __init__(
        self, service: Service, request: wire.MessagesRequest, context: ReplyContext
    ) -> None:
        super().__init__(service, request, f"msg_{context.request_id}")
        self._message = wire.Message(id=self.id, model=context.model, usage=self._count(0))
        self._hides_thinking = request.thinking.display == "omitted"
        self._eager_tools = {tool.name for tool in request.tools if tool.eager_input_streaming}
        self._max_tokens, self._max_model_len = request.max_tokens, service.engine.max_model_len

    def keep_alive(self) -> bytes:
        self._emit("ping")
        if self._open and self._open.kind == "call":  # the SDKs hide pings from their callers
            self._emit_delta(self._open, "")
        return self._take_events()

    def failing(self, failure: Failure) -> bytes:
        return named_event("error", {"error": error_body(failure).error})

    def _read(self, delta: Delta) -> None:
        if delta.first:  # only now is it known how much of the prompt was cached
            self._message.usage = self._count(delta.choice.cached_tokens)
            self._emit("message_start", message=self._message)
        super()._read(delta)

    def _on_open(self, block: Block) -> None:
        empty: wire.ReplyBlock
        if block.kind == "call":
            empty = wire.ToolUseBlock(block.call_id, block.name, {})
        else:
            empty = wire.TextBlock("") if block.kind == "text" else wire.ThinkingBlock("", "")
        self._emit("content_block_start", index=block.index, content_block=empty)

    def _on_text(self, block: Block, text: str) -> None:
        """Arguments wait until they are whole, since the SDKs raise an error at invalid JSON."""
        if block.kind == "call" and block.name not in self._eager_tools:
            return
        if not (self._hides_thinking and block.kind == "reasoning"):
            self._emit_delta(block, text)

    def _emit_delta(self, block: Block, text: str) -> None:
        kind, key = _DELTAS[block.kind]
        self._emit("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def _on_close(self, block: Block) -> None:
        content, text = self._message.content, block.text.decode()
        if block.kind == "reasoning":
            # Some clients send thinking back only if it has a signature, so there always is one.
            shown, hidden = ("", text) if self._hides_thinking else (text, "")
            content.append(thinking := wire.ThinkingBlock(shown, encode_reasoning(hidden)))
            delta = {"type": "signature_delta", "signature": thinking.signature}
            self._emit("content_block_delta", index=block.index, delta=delta)
        elif block.kind == "text":
            content.append(wire.TextBlock(text))
        else:
            arguments = parse_arguments(text)
            content.append(wire.ToolUseBlock(block.call_id, block.name, arguments))
            if self.streams and block.name not in self._eager_tools:
                self._emit_delta(block, msgspec.json.encode(arguments).decode())
        self._emit("content_block_stop", index=block.index)

    def _on_finish(self, event: FinishEvent) -> None:
        message = self._message
        message.stop_reason, message.usage = (
            self._stop_reason(event),
            self._count(self._usage.cached_tokens),
        )
        if message.stop_reason == "stop_sequence":
            message.stop_sequence = str(event.stop_reason)
        ending = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
        self._emit("message_delta", delta=ending, usage=message.usage)
        self._emit("message_stop")

    def _stop_reason(self, event: FinishEvent) -> wire.StopReason:
        if event.reason == "length":
            written = self._usage.completion_tokens
            is_full = self._prompt_tokens + written >= self._max_model_len
            is_early = written < self._max_tokens
            return "model_context_window_exceeded" if is_full and is_early else "max_tokens"
        if event.reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if isinstance(event.stop_reason, str) else "end_turn"

    def _count(self, cached: int) -> wire.MessageUsage:
        return wire.MessageUsage(
            input_tokens=self._prompt_tokens - cached,
            cache_read_input_tokens=cached,
            output_tokens=self._usage.completion_tokens,
        )

    def _body(self) -> wire.Message:
        return self._message
