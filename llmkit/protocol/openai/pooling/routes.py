"""The pooling routes, for the server and for batch files, and which routes a model serves."""

from typing import NamedTuple

from llmkit.checkpoint.spec import PoolingSpec
from llmkit.errors import RequestError
from llmkit.frontend.pooling.tasks import Task, describe_model, tasks_of
from llmkit.protocol.openai.pooling import wire


class PoolingRoute(NamedTuple):
    """A route, and the tasks of which a model needs one to serve it."""

    tasks: tuple[Task, ...]
    summary: str
    request: type[wire.PoolingBase]
    reply: type


_SCORE = PoolingRoute(("score",), "Score pairs of texts", wire.ScoreRequest, wire.ScoreResponse)
_RERANK = PoolingRoute(
    ("score",), "Order documents by their relevance", wire.RerankRequest, wire.RerankResponse
)
POOLING_ROUTES = {
    "/v1/embeddings": PoolingRoute(
        ("embed",), "Embed texts", wire.EmbeddingRequest, wire.EmbeddingResponse
    ),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _RERANK),
    **dict.fromkeys(("/score", "/v1/score"), _SCORE),
    "/classify": PoolingRoute(
        ("classify",), "Classify texts", wire.ClassifyRequest, wire.ClassifyResponse
    ),
    "/pooling": PoolingRoute(
        ("embed", "classify"),
        "A vector for each text, or for each token",
        wire.PoolingRequest,
        wire.PoolingResponse,
    ),
}
_GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")


def check_route(spec: PoolingSpec | None, path: str) -> None:
    """Refuses a route that needs another kind of model, and names those that this one serves."""
    if path not in (POOLING_ROUTES if spec is None else (*POOLING_ROUTES, *_GENERATING)):
        return
    tasks = set(tasks_of(spec))
    served = [name for name, route in POOLING_ROUTES.items() if tasks.intersection(route.tasks)]
    if path not in served:
        hint = " To get vectors from it, start it with --runner pooling." * (spec is None)
        if spec and spec.can_generate and path in _GENERATING:
            hint = " To generate with it, start it with --runner generate."
        raise RequestError(
            f"This is {describe_model(spec)}, which cannot serve {path}. "
            f"It serves {', '.join(served or _GENERATING)}.{hint}"
        )
