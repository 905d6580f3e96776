"""Parses a request body within the limits on its JSON, and names the field in each error."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from llmkit.errors import RequestError
from llmkit.frontend.inputs.planner import MAX_CHOICES, check_choice_count
from llmkit.frontend.sampling import MAX_LISTED_TOKENS, check_listed_count
from llmkit.protocol.openai.errors import BodyTooLargeError
from llmkit.protocol.openai.requests import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    ModelRequest,
    TokenizeRequest,
)

R = TypeVar("R", bound=ModelRequest)

# These are checked before parsing, which holds the GIL, for seconds if the JSON is large.
MAX_NESTING = 128  # of JSON arrays and objects
MAX_CONTAINERS = 2**17  # arrays and objects in one body
MAX_VALUES = 2**21

_LARGE_BODY_BYTES = 2**16  # a smaller one is parsed in a millisecond or two
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')  # as opposed to the token ids of one prompt

# Fields of OpenAI's or vLLM's API that llmkit does not support, each with the values that have no
# effect. Any other value is refused, because ignoring it would silently change the result.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "reasoning_effort": (),
    "repetition_detection": (),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
}


def parse_body(body: bytes | bytearray, kind: type[R]) -> R:
    """Checks a body against the limits, and parses it as a request of type `kind`."""
    document = bytes(body)
    check_body(document)
    request = parse_request(document, kind)
    if isinstance(request, ChatRequest | TokenizeRequest):
        check_arguments(request.messages or ())
    return request


def parse_request(body: bytes, kind: type[R]) -> R:
    """Parses a body. A null counts as omitted, and a field that neither API defines is ignored."""
    if len(body) > _LARGE_BODY_BYTES and issubclass(kind, GenerationRequest):
        _refuse_too_many(body, kind)
    fields = {name: value for name, value in _read_object(body).items() if value is not None}
    if issubclass(kind, GenerationRequest):  # `/tokenize` accepts any chat request's body
        _refuse_unsupported(fields, kind)
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _explain(error) from None


def _read_object(body: bytes) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        if field := _find_unreadable_field(body):
            raise RequestError(
                f"{field} holds a value that JSON cannot carry: NaN, infinity or broken Unicode.",
                field,
            ) from None
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise RequestError("The body must be a JSON object.")
    return document


def _find_unreadable_field(body: bytes) -> str | None:
    """Finds the field that holds NaN, infinity or broken Unicode. Python's parser accepts these."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return None
    for name, value in document.items() if isinstance(document, dict) else ():
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            return str(name) if name.isidentifier() else None
    return None


def _refuse_unsupported(fields: dict[str, Any], kind: type[R]) -> None:
    asked = [
        name
        for name, value in fields.items()
        if name in _UNSUPPORTED
        and name not in kind.__struct_fields__
        and value not in _UNSUPPORTED[name]
    ]
    if asked:
        raise RequestError(
            f"llmkit does not support {', '.join(asked)} on this route. Send the request without.",
            asked[0],
        )


class _LongFields(msgspec.Struct):
    """The fields whose length is limited, as JSON text, and `n`."""

    logit_bias: msgspec.Raw = msgspec.Raw()
    stop_token_ids: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    n: int | None = None


def _refuse_too_many(body: bytes, kind: type[R]) -> None:
    """Applies the frontend's limits on counts without parsing the items, which holds the GIL."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):  # reported later
        fields = msgspec.json.decode(body, type=_LongFields)
        if (ids := bytes(fields.stop_token_ids)).startswith(b"["):
            check_listed_count("stop_token_ids", _count_items(ids))
        if (biases := bytes(fields.logit_bias)).startswith(b"{"):
            # A repeated key counts once, so parse enough of the start to be sure.
            start = biases[:_LARGE_BODY_BYTES].rpartition(b",")[0]
            if start and len(msgspec.json.decode(start + b"}")) > MAX_LISTED_TOKENS:
                check_listed_count("logit_bias", _count_items(biases))
        if kind is CompletionRequest and _LIST_OF_PROMPTS.match(prompts := bytes(fields.prompt)):
            count = _count_items(prompts)
            if count > MAX_CHOICES:
                check_choice_count(count, max(fields.n or 1, 1))


def _explain(error: msgspec.ValidationError) -> RequestError:
    reason, _, place = str(error).partition(" - at ")
    if found := re.search(r"`\$\.((\w+)[^`]*)`", place):
        return RequestError(f"{found[1]} is not valid: {reason}.", found[2])
    if found := re.search(r"missing required field `(\w+)`", reason):
        return RequestError(f"{found[1]} is required.", found[1])
    return RequestError(f"The body is not valid: {error}.")


_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class JsonShape(NamedTuple):
    """The measures of a JSON document that decide how long it takes to parse."""

    depth: int
    containers: int  # arrays and objects
    commas: int


def shape_of(document: bytes) -> JsonShape:
    """Measures a JSON document without parsing it."""
    structure = _structure_of(document)
    changes = _DEPTH_CHANGES[structure]
    return JsonShape(
        depth=int(np.cumsum(changes, dtype=np.int32).max(initial=0)),
        containers=int(np.count_nonzero(changes == 1)),
        commas=int(np.count_nonzero(structure == ord(","))),
    )


def _count_items(container: bytes) -> int:
    """Counts the items of a JSON array or object that is not empty, without parsing it."""
    structure = _structure_of(container)
    outermost = np.cumsum(_DEPTH_CHANGES[structure], dtype=np.int32) == 1
    return 1 + int(np.count_nonzero(outermost & (structure == ord(","))))


def _structure_of(document: bytes) -> NDArray[np.uint8]:
    """Returns the brackets, braces and commas that are outside strings, and closing quotes."""
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(structure == ord('"'))
    outside: NDArray[np.uint8] = structure[~in_string]
    return outside


def check_body(document: bytes) -> None:
    # Most bodies are too small to reach any limit, and need not be measured.
    if len(document) > MAX_VALUES or sum(map(document.count, b"[{")) > MAX_NESTING:
        shape = shape_of(document)
        if shape.depth > MAX_NESTING:
            raise RequestError(f"The body nests arrays and objects over {MAX_NESTING} deep.")
        _check_counts("A body", [shape])


def check_arguments(messages: Iterable[Mapping[str, Any]]) -> None:
    """Applies the limits to the JSON strings in earlier tool calls, which are parsed later."""
    texts = list(_arguments_in(messages))
    if sum(map(len, texts)) > MAX_CONTAINERS:
        _check_counts("The arguments of tool calls", [shape_of(text.encode()) for text in texts])


def _arguments_in(messages: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for message in messages:
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            match call:
                case {"function": {"arguments": str(text)}}:
                    yield text


def _check_counts(what: str, shapes: list[JsonShape]) -> None:
    containers, commas = sum(s.containers for s in shapes), sum(s.commas for s in shapes)
    if containers > MAX_CONTAINERS or commas >= MAX_VALUES:
        raise BodyTooLargeError(
            f"{what} may hold {MAX_VALUES} values, in {MAX_CONTAINERS} arrays and "
            "objects. Split the request."
        )
