"""The requests and replies of the pooling routes."""

import contextlib
import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from llmkit.errors import RequestError
from llmkit.frontend.inputs.planner import MAX_CHOICES
from llmkit.protocol.common.json_shape import count_items
from llmkit.protocol.common.requests import EngineRequest, Unsupported

MAX_INPUTS = MAX_CHOICES
_COUNTED_FIRST_BYTES = 2**20  # a smaller body is parsed in a few milliseconds
_LIST_FIELDS = ("input", "documents", "queries", "items", "text_1", "text_2", "data_1", "data_2")
_LIST_OF_INPUTS = re.compile(rb'\[\s*["\[]')  # and not of one input's token ids
_UNSUPPORTED: Unsupported = {
    "activation": (),
    "chat_template": (),
    "dimensions": (),
    "embed_dtype": ("float32",),
    "encoding_format": ("float",),
    "endianness": ("native", "little"),
    "instruction": (),
    "max_chunks_per_doc": (),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "normalize": (),
    "padding": ("do_not_pad",),
    "rank_fields": ([], ["text"]),
    "softmax": (),
    "stream": (False,),
    "task": (),
}

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Texts = str | list[str]


def check_input_count(name: str, count: int) -> None:
    if count > MAX_INPUTS:
        raise RequestError(
            f"{name} has {count} inputs, and a request may have {MAX_INPUTS}. Split it.", name
        )


class PoolingBase(EngineRequest, frozen=True, kw_only=True):
    """What every pooling route takes."""

    unsupported: ClassVar[Unsupported] = _UNSUPPORTED

    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    @classmethod
    def check_unparsed(cls, body: bytes) -> None:
        if len(body) <= _COUNTED_FIRST_BYTES:
            return
        # The parsing that follows reports these errors.
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            for name in _LIST_FIELDS:
                if name in cls.__struct_fields__ and name in fields:
                    text = bytes(fields[name])
                    if _LIST_OF_INPUTS.match(text):
                        check_input_count(name, count_items(text))


class ClassifyRequest(PoolingBase, frozen=True, kw_only=True):
    """Texts, token ids or conversations."""

    input: str | list[int | str | list[Any] | dict[str, Any]] | None = None
    messages: list[dict[str, Any] | list[dict[str, Any]]] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template: str | None = None


class EmbeddingRequest(ClassifyRequest, frozen=True, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class PoolingRequest(EmbeddingRequest, frozen=True, kw_only=True):
    task: Literal["embed", "classify", "token_embed"] | None = None


class PairsBase(PoolingBase, frozen=True, kw_only=True):
    """What the routes that score pairs take."""

    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0
    instruction: str | None = None


class ScoreRequest(PairsBase, frozen=True, kw_only=True):
    """Two lists, under any of the pairs of names that vLLM takes."""

    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None


class RerankDocument(msgspec.Struct, frozen=True, gc=False):
    text: str


class RerankRequest(PairsBase, frozen=True, kw_only=True):
    query: str
    documents: str | list[str | RerankDocument]
    top_n: Count = 0  # 0 is all
    return_documents: bool = True


class PoolingUsage(msgspec.Struct, gc=False):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int = 0


class ListReply(msgspec.Struct, kw_only=True):
    """What the replies have besides their `data`."""

    id: str
    object: str = "list"
    created: int
    model: str
    usage: PoolingUsage


class EmbeddingData(msgspec.Struct, kw_only=True, gc=False):
    index: int
    object: str = "embedding"
    embedding: list[float] | str


class EmbeddingResponse(ListReply, kw_only=True):
    data: list[EmbeddingData]


class PoolingData(msgspec.Struct, kw_only=True, gc=False):
    index: int
    object: str = "pooling"
    data: list[float | list[float]] | str


class PoolingResponse(ListReply, kw_only=True):
    data: list[PoolingData]


class ClassifyData(msgspec.Struct, kw_only=True, gc=False):
    index: int
    label: str | None
    probs: list[float]
    num_classes: int


class ClassifyResponse(ListReply, kw_only=True):
    data: list[ClassifyData]


class ScoreData(msgspec.Struct, kw_only=True, gc=False):
    index: int
    object: str = "score"
    score: float


class ScoreResponse(ListReply, kw_only=True):
    data: list[ScoreData]


class RerankResult(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    index: int
    document: RerankDocument | None = None
    relevance_score: float


class RerankResponse(msgspec.Struct, kw_only=True):
    id: str
    model: str
    usage: PoolingUsage
    results: list[RerankResult]
