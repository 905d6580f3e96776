"""Writes a chat's events as a `response`, or as its stream of events."""

import itertools
import re
import secrets
import time

import msgspec

from llmkit.frontend.chat.events import FinishEvent
from llmkit.frontend.generation import Delta
from llmkit.frontend.service import Service
from llmkit.protocol.common.blocks import Block, BlockWriter
from llmkit.protocol.common.errors import Failure
from llmkit.protocol.common.reasoning import encode_reasoning
from llmkit.protocol.common.writer import ReplyContext, token_namer
from llmkit.protocol.openai.chat import describe_tokens
from llmkit.protocol.openai.replies import ChatTokenLogprobs
from llmkit.protocol.openai.responses import items, wire
from llmkit.protocol.openai.responses.errors import error_body, error_code
from llmkit.protocol.openai.responses.inputs import Translation
from llmkit.protocol.openai.responses.store import ResponseStore
from llmkit.protocol.openai.responses.tools import CUSTOM_INPUT

_REPEATED = [
    name
    for name in wire.ResponseObject.__struct_fields__
    if name in wire.ResponsesRequest.__struct_fields__ and name != "model"
]


def _new_id(request_id: str) -> str:
    """An id retrieves its response, so it has a random part, and it must fit in a URL."""
    return f"resp_{re.sub(r'[^A-Za-z0-9_-]', '_', request_id[:36])}{secrets.token_hex(10)}"


class ResponseWriter(BlockWriter):
    """Each block is an output item."""

    def __init__(
        self,
        service: Service,
        request: wire.ResponsesRequest,
        context: ReplyContext,
        translation: Translation,
        store: ResponseStore,
    ) -> None:
        super().__init__(service, request, _new_id(context.request_id))
        self._tools, self._inputs, self._store = translation.tools, translation.inputs, store
        self._response = wire.ResponseObject(
            id=self.id,
            created_at=int(time.time()),
            model=context.model,
            **{name: getattr(request, name) for name in _REPEATED},
        )
        self._response.store = self._inputs is not None
        self._encodes_reasoning = "reasoning.encrypted_content" in request.include
        self._tokenizer, self._names = service.tokenizer, token_namer(service, None)
        self._logprobs: list[ChatTokenLogprobs] = []
        self._sent_logprobs = 0
        self._sequence = itertools.count()

    def opening(self) -> bytes:
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)
        return self._take_events()

    def keep_alive(self) -> bytes:
        """Codex's idle timeout counts only events, and not comments."""
        short = msgspec.structs.replace(
            self._response,
            output=[],
            instructions=None,
            tools=[],
            metadata={},
            text=wire.TextConfig(),
        )
        self._emit("response.in_progress", response=short)
        return self._take_events()

    def failing(self, failure: Failure) -> bytes:
        """Codex reads the first event, and OpenAI's SDKs raise an exception at the second."""
        code, response = error_code(failure), self._response
        response.status, response.store = "failed", False
        response.error = wire.ResponseError(code, failure.message)
        self._emit("response.failed", response=response)
        detail = error_body(failure).error
        self._emit("error", code=code, message=detail.message, param=detail.param, error=detail)
        return self._take_events()

    def _emit(self, name: str, /, **fields: object) -> None:
        super()._emit(name, sequence_number=next(self._sequence), **fields)

    def _read(self, delta: Delta) -> None:
        if delta.logprobs:
            self._logprobs += describe_tokens(delta.logprobs, self._names, self._tokenizer)
        super()._read(delta)

    def _on_open(self, block: Block) -> None:
        self._item = item = self._new_item(block)
        item.status = "in_progress"
        self._place: dict[str, object] = {"item_id": item.id, "output_index": block.index}
        self._emit("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            self._place["content_index"] = 0
            part = items.OutputText("") if block.kind == "text" else items.ReasoningText("")
            self._emit("response.content_part.added", **self._place, part=part)

    def _new_item(self, block: Block) -> items.OutputItem:
        serial = secrets.token_hex(16)
        if block.kind == "reasoning":
            return items.ReasoningItem(id=f"rs_{serial}")
        if block.kind == "text":
            return items.MessageItem(id=f"msg_{serial}", role="assistant", content=[])
        name, namespace, is_custom = self._tools.client_name(block.name)
        call: items.CustomCallItem | items.FunctionCallItem = (
            items.CustomCallItem(id=f"ctc_{serial}", call_id=block.call_id, name=name, input="")
            if is_custom
            else items.FunctionCallItem(
                id=f"fc_{serial}", call_id=block.call_id, name=name, arguments=""
            )
        )
        call.namespace = namespace or msgspec.UNSET
        return call

    def _on_text(self, block: Block, text: str) -> None:
        if block.kind == "text":
            logprobs = self._logprobs[self._sent_logprobs :]
            self._sent_logprobs = len(self._logprobs)
            self._emit("response.output_text.delta", **self._place, delta=text, logprobs=logprobs)
        elif block.kind == "reasoning":
            self._emit("response.reasoning_text.delta", **self._place, delta=text)
        elif isinstance(self._item, items.FunctionCallItem):
            self._emit("response.function_call_arguments.delta", **self._place, delta=text)

    def _on_close(self, block: Block) -> None:
        item, place, text = self._item, self._place, block.text.decode()
        match item:
            case items.MessageItem():
                answer = items.OutputText(text, logprobs=self._logprobs)
                item.content = [answer]
                self._emit("response.output_text.done", **place, text=text, logprobs=self._logprobs)
                self._emit("response.content_part.done", **place, part=answer)
            case items.ReasoningItem():
                item.content = [items.ReasoningText(text)]
                item.encrypted_content = encode_reasoning(text) if self._encodes_reasoning else None
                self._emit("response.reasoning_text.done", **place, text=text)
                self._emit("response.content_part.done", **place, part=item.content[0])
            case items.FunctionCallItem():
                item.arguments = text
                done = {"name": item.name, "arguments": text}
                self._emit("response.function_call_arguments.done", **place, **done)
            case items.CustomCallItem():  # its text is within JSON, so it is sent once it is whole
                item.input = _custom_input(text)
                self._emit("response.custom_tool_call_input.delta", **place, delta=item.input)
                self._emit("response.custom_tool_call_input.done", **place, input=item.input)
        item.status = "incomplete" if block.is_cut else "completed"
        self._response.output.append(item)
        self._emit("response.output_item.done", output_index=block.index, item=item)

    def _on_finish(self, event: FinishEvent) -> None:
        response, usage = self._response, self._usage
        if event.reason == "length":
            response.status, response.incomplete_details = "incomplete", wire.IncompleteDetails()
        else:
            response.status, response.completed_at = "completed", int(time.time())
        response.usage = wire.ResponseUsage(
            input_tokens=self._prompt_tokens,
            input_tokens_details=wire.InputTokensDetails(usage.cached_tokens),
            output_tokens=usage.completion_tokens,
            output_tokens_details=wire.OutputTokensDetails(usage.reasoning_tokens),
            total_tokens=self._prompt_tokens + usage.completion_tokens,
        )
        if self._inputs is not None:  # first, since the client may continue from it at once
            response.store = self._store.put(response, self._inputs)
        self._emit(f"response.{response.status}", response=response)

    def _body(self) -> wire.ResponseObject:
        return self._response


def _custom_input(arguments: str) -> str:
    """If the model wrote anything but the one argument, the tool gets that, and can complain."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, str])[CUSTOM_INPUT]
    except (msgspec.DecodeError, ValueError, KeyError):
        return arguments
