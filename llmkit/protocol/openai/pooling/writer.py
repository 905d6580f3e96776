"""Writes the reply of each pooling route."""

import base64
import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from llmkit.checkpoint.spec import PoolingSpec
from llmkit.frontend.pooling.collector import VectorCollector
from llmkit.frontend.pooling.plan import PoolingPlan
from llmkit.frontend.pooling.vectors import Vector, best_label
from llmkit.frontend.thread_pools import pool_for
from llmkit.protocol.openai.pooling import wire

_MAX_VALUES_ON_THE_LOOP = 2**15  # a few milliseconds of formatting
_VALUES_PER_RESULT = 128  # finishing a vector costs as much as formatting that many values
_VALUES_PER_CHARACTER = 8  # formatting 8 values costs as much as tokenizing one character
_ID_PREFIXES: dict[type, str] = {
    wire.EmbeddingRequest: "embd",
    wire.PoolingRequest: "pooling",
    wire.ClassifyRequest: "classify",
    wire.ScoreRequest: "score",
    wire.RerankRequest: "score",
}


def reply_id(request: wire.PoolingBase, request_id: str) -> str:
    return f"{_ID_PREFIXES[type(request)]}-{request_id}"


def document_texts(request: wire.RerankRequest) -> list[str]:
    given = [request.documents] if isinstance(request.documents, str) else request.documents
    return [each if isinstance(each, str) else each.text for each in given]


class PendingVectors(msgspec.Struct, frozen=True):
    """A pooling request that is running."""

    id: str
    model: str
    request: wire.PoolingBase
    spec: PoolingSpec
    plan: PoolingPlan
    collector: VectorCollector
    prompt_tokens: int
    values: int  # in all of its vectors

    async def whole_body(self) -> bytes:
        """Waits for the reply, and returns its JSON, or nothing after an abort.

        If any input fails, the others are aborted, and its `EngineError` is raised.
        """
        with self.collector as collector:
            await collector.wait()
        if collector.aborted:
            return b""
        vectors, cost = collector.vectors, self.values + _VALUES_PER_RESULT * self.plan.count
        if cost <= _MAX_VALUES_ON_THE_LOOP:
            return self._encode(vectors)
        return await pool_for(cost // _VALUES_PER_CHARACTER).run(lambda: self._encode(vectors))

    def _encode(self, vectors: Mapping[int, Vector]) -> bytes:
        results = (self.plan.result(index, vectors) for index in range(self.plan.count))
        return msgspec.json.encode(self._reply(enumerate(results)))

    def _reply(self, results: Iterator[tuple[int, Vector]]) -> object:
        request, usage = self.request, wire.PoolingUsage(self.prompt_tokens, self.prompt_tokens)
        head: dict[str, Any] = {"id": self.id, "model": self.model, "usage": usage}
        if isinstance(request, wire.RerankRequest):
            return wire.RerankResponse(**head, results=_ranked(request, results))
        head["created"] = int(time.time())
        if isinstance(request, wire.PoolingRequest):
            pooled = [wire.PoolingData(index=i, data=_written(request, v)) for i, v in results]
            return wire.PoolingResponse(**head, data=pooled)
        if isinstance(request, wire.EmbeddingRequest):
            data = [wire.EmbeddingData(index=i, embedding=_written(request, v)) for i, v in results]
            return wire.EmbeddingResponse(**head, data=data)
        if isinstance(request, wire.ClassifyRequest):
            return wire.ClassifyResponse(**head, data=[self._classes(*each) for each in results])
        scores = [wire.ScoreData(index=index, score=score.item()) for index, score in results]
        return wire.ScoreResponse(**head, data=scores)

    def _classes(self, index: int, probs: Vector) -> wire.ClassifyData:
        label = best_label(self.spec, probs)
        return wire.ClassifyData(
            index=index, label=label, probs=probs.tolist(), num_classes=len(probs)
        )


def _written(request: wire.EmbeddingRequest, vector: Vector) -> Any:
    if request.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4", copy=False).tobytes()).decode()
    # Encoded at once, because a list of floats takes more memory than its JSON.
    return msgspec.Raw(msgspec.json.encode(vector.tolist()))


def _ranked(
    request: wire.RerankRequest, results: Iterator[tuple[int, Vector]]
) -> list[wire.RerankResult]:
    texts = document_texts(request)
    ranked = [
        wire.RerankResult(
            index=index,
            document=wire.RerankDocument(texts[index]) if request.return_documents else None,
            relevance_score=score.item(),
        )
        for index, score in results
    ]
    ranked.sort(key=lambda result: -result.relevance_score)  # ties keep the request's order
    return ranked[: request.top_n or None]
