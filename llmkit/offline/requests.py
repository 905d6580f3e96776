"""Turns an input row of any kind into an OpenAI request."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from llmkit.checkpoint.spec import PoolingSpec
from llmkit.config.batch import RowOptions
from llmkit.engine.request import derive_seed
from llmkit.errors import RequestError
from llmkit.frontend.inputs.defaults import SAMPLING_KEYS
from llmkit.protocol.common.json_shape import MAX_NESTING
from llmkit.protocol.common.parsing import parse_body
from llmkit.protocol.openai.pooling import wire
from llmkit.protocol.openai.pooling.routes import POOLING_ROUTES, check_route
from llmkit.protocol.openai.requests import ChatRequest, CompletionRequest
from llmkit.util.records import Record

RowRequest = ChatRequest | CompletionRequest | wire.PoolingBase
Body = dict[str, Any]

_ROUTES: dict[str, type[RowRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    **{path: route.request for path, route in POOLING_ROUTES.items()},
}
# In a plain row, these columns are not request fields: "priority" may be the user's own data.
_DATA = {"prompt", "model", "priority", "request_id", "stream", "stream_options", "stream_interval"}
_FIELDS = sorted({*ChatRequest.__struct_fields__, *CompletionRequest.__struct_fields__} - _DATA)
_COUNTS = ("n", "max_tokens", "max_completion_tokens", "min_tokens")
_INTEGERS = dict.fromkeys(_COUNTS, (0, 10**9)) | {
    "top_k": (-1, 10**9),
    "seed": (-(2**63), 2**64 - 1),
}
_TEXTS = {"stop", "cache_salt", "chat_template", "guided_regex", "guided_grammar"}
_JSON_LIST = re.compile(r'\s*\[\s*"')
_PYTHON_LIST = re.compile(r"\s*\['.*'\]\s*")  # as pandas writes a column of lists


class NotBatchableError(RequestError):
    """A line asks for a route, or a way of replying, that a batch does not have."""


class RequestBuilder(msgspec.Struct, frozen=True, kw_only=True):
    """Builds each row's request from the row's fields and the command's flags."""

    options: RowOptions
    is_batch: bool
    needs_custom_id: bool = False
    seed: int
    has_chat_template: bool
    longest_answer: int
    pooling: PoolingSpec | None = None

    def make(self, number: int, record: Record) -> RowRequest:
        if self.is_batch:
            kind, body = self._from_batch_line(record)
        elif self.pooling:
            kind, body = self._to_pool(record, self.pooling)
        else:
            kind, body = self._from_plain(record)
        own = {name: value for name, value in body.items() if value is not None}
        # The engine's seed would depend on the order of arrival.
        if not self.pooling and own.get("seed", -1) == -1:
            own["seed"] = derive_seed(self.seed, -number)
        defaults = {"model": self.options.lora_name} | self.options.sampling | self.options.pooling
        request = parse_body(_as_json(defaults | own), kind)
        if not isinstance(request, wire.PoolingBase) and (request.stream or request.stream_options):
            raise NotBatchableError("A batch cannot stream: drop stream and stream_options.")
        return request

    def _from_batch_line(self, record: Record) -> tuple[type[RowRequest], Body]:
        if not isinstance(body := record.require("body"), dict):
            raise record.error("'body' must be a JSON object")
        if self.needs_custom_id:
            record.require("custom_id")
        if str(record.get("method") or "POST").strip().upper() != "POST":
            raise NotBatchableError("method must be POST.", "method")
        if (url := record.text("url").strip()) not in _ROUTES:
            raise NotBatchableError(
                f"url must be one of {', '.join(_ROUTES)}, not {url[:200]!r}.", "url"
            )
        check_route(self.pooling, url)
        return _ROUTES[url], body

    def _to_pool(self, record: Record, spec: PoolingSpec) -> tuple[type[RowRequest], Body]:
        """No other column is a request field here: `dimensions` may be the user's own data."""
        column = self.options.prompt_column
        kind = wire.EmbeddingRequest if spec.task == "embed" else wire.ClassifyRequest
        if column == "prompt" and (messages := record.get("messages")) is not None:
            return kind, {"messages": _read(record, "messages", messages)}
        if spec.task == "classify" and spec.size == 1:
            return wire.ScoreRequest, {
                "queries": record.text("query"),
                "documents": record.text(column),
            }
        return kind, {"input": record.text(column)}

    def _from_plain(self, record: Record) -> tuple[type[RowRequest], Body]:
        options = self.options
        body = {
            name: _read(record, name, value)
            for name, value in record.among(_FIELDS).items()
            if name in _TEXTS or record.get(name) is not None  # white space alone can be a stop
        }
        system = options.system if record.get("system") is None else record.text("system")
        messages = body.pop("messages", None)
        if messages is None or options.prompt_column != "prompt":
            prompt = record.text(options.prompt_column)
            if system is None and (options.raw or not self.has_chat_template):
                # The route's own default is 16 tokens.
                length = body.get("max_completion_tokens") or options.max_tokens
                body.setdefault("max_tokens", length or self.longest_answer)
                return CompletionRequest, body | {"prompt": prompt}
            messages = [{"role": "user", "content": prompt}]
        if options.raw:
            raise record.error("'messages' and 'system' need the chat template, which --raw omits")
        if system is not None and isinstance(messages, list) and not _has_system(messages):
            messages = [{"role": "system", "content": system}, *messages]
        return ChatRequest, body | {"messages": messages}


def _read(record: Record, name: str, value: object) -> Any:
    """Converts a field to its type in a request, since every cell of a table is text."""
    if name in _INTEGERS:
        return record.integer(name, *_INTEGERS[name])
    if name in SAMPLING_KEYS:
        return record.number(name)
    if not isinstance(value, str):
        return value
    if name == "stop" and _PYTHON_LIST.fullmatch(value):
        raise record.error("""'stop' looks like a Python list; write it as JSON, as in ["a"]""")
    if name not in _TEXTS or (name == "stop" and _JSON_LIST.match(value)):
        word = value.strip()
        with suppress(ValueError, RecursionError):
            return json.loads(word.lower() if word.isalpha() else word)  # a spreadsheet's TRUE
    return value


def _as_json(body: Body) -> bytearray:
    try:
        return bytearray(json.dumps(body).encode())
    except RecursionError:
        raise RequestError(f"The body nests arrays and objects over {MAX_NESTING} deep.") from None


def _has_system(messages: list[Any]) -> bool:
    roles = (message.get("role") for message in messages if isinstance(message, dict))
    return any(role in ("system", "developer") for role in roles)
