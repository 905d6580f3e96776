"""The request fields that all APIs share. Most are vLLM's additions."""

import contextlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from llmkit.errors import RequestError
from llmkit.frontend.sampling import MAX_LISTED_TOKENS, SamplingParams, check_listed_count
from llmkit.protocol.common.json_shape import count_items

MAX_IDENTIFIER_LENGTH = 1024
LARGE_BODY_BYTES = 2**16  # a smaller one is parsed in a millisecond or two

Identifier = Annotated[str, Meta(min_length=1, max_length=MAX_IDENTIFIER_LENGTH)]
# Names are written unescaped between a format's markers.
FunctionName = Annotated[str, Meta(max_length=256, pattern=r'^[^\s<>\[\]{}"\\]+$(?!\n)')]
# Fields that a route lacks, each with the values that have no effect. Any other value is refused,
# because ignoring it would silently change the result.
Unsupported = Mapping[str, tuple[object, ...]]


class ModelRequest(msgspec.Struct, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {}

    model: str | None = None

    @classmethod
    def check_unparsed(cls, body: bytes) -> None:
        """Applies the limits that can spare the parsing of a large body."""

    def check_parsed(self) -> None:
        """Applies the limits whose cost is worth keeping off the event loop."""


class EngineRequest(ModelRequest, frozen=True, kw_only=True):
    """What every route that runs the model takes."""

    request_id: Identifier | None = None
    cache_salt: Identifier | None = None
    priority: int = 0

    def priority_under(self, header: str | None) -> int:
        """Returns the request's priority. The header X-Vllm-Priority overrides the body."""
        if header is None:
            return self.priority
        if not re.fullmatch(r"[-+]?[0-9]{1,18}", header):
            raise RequestError("The header X-Vllm-Priority must be a whole number.", "priority")
        return int(header)


class _LongFields(msgspec.Struct):
    """The fields whose length is limited, as JSON text."""

    logit_bias: msgspec.Raw = msgspec.Raw()
    stop_token_ids: msgspec.Raw = msgspec.Raw()


class SamplingRequest(EngineRequest, frozen=True, kw_only=True):
    """What every route that generates takes. None stands for the model's default, or the API's."""

    unsupported: ClassVar[Unsupported] = {
        "audio": (),
        "best_of": (1,),
        "chat_template": (),
        "documents": ([],),
        "ec_transfer_params": ({},),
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
        "return_prompt_text": (False,),
        "return_token_offsets": (False,),
        "return_weight_versions": (False,),
        "structural_tag": (),
        "suffix": ("",),
        "thinking_token_budget": (),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        "watermarking": (False,),
        "web_search_options": (),
    }

    stream: bool = False
    stream_interval: Annotated[int, Meta(ge=1)] = 1  # it can only raise --stream-interval
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    @classmethod
    def check_unparsed(cls, body: bytes) -> None:
        if len(body) <= LARGE_BODY_BYTES:
            return
        # The parsing that follows reports these errors.
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            fields = msgspec.json.decode(body, type=_LongFields)
            if (ids := bytes(fields.stop_token_ids)).startswith(b"["):
                check_listed_count("stop_token_ids", count_items(ids))
            if (biases := bytes(fields.logit_bias)).startswith(b"{"):
                # A repeated key counts once, so parse enough of the start to be sure.
                start = biases[:LARGE_BODY_BYTES].rpartition(b",")[0]
                if start and len(msgspec.json.decode(start + b"}")) > MAX_LISTED_TOKENS:
                    check_listed_count("logit_bias", count_items(biases))

    def sampling(self) -> dict[str, Any]:
        """Returns the fields that have the same name and meaning in `SamplingParams`."""
        return {name: getattr(self, name) for name in _SAMPLING_FIELDS}


_SAMPLING_FIELDS = [
    name for name in SamplingParams.__struct_fields__ if name in SamplingRequest.__struct_fields__
]

# What the Responses and Messages APIs refuse, unless it is their own: fields of the other APIs.
OTHER_APIS: Unsupported = {
    **dict.fromkeys(("input", "instructions", "max_output_tokens", "reasoning", "text"), ()),
    **dict.fromkeys(("messages", "output_config", "stop_sequences", "system", "thinking"), ()),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex"), ()),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "include_reasoning": (True,),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_tokens": (),
    "n": (1,),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "structured_outputs": (),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
}
