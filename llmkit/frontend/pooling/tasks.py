"""Which tasks a model can do."""

from typing import Literal

from llmkit.checkpoint.spec import PoolingSpec

Task = Literal["generate", "embed", "classify", "score"]


def tasks_of(spec: PoolingSpec | None) -> tuple[Task, ...]:
    if spec is None:
        return ("generate",)
    if spec.task == "embed":
        return ("embed", "score")
    return ("score", "classify") if spec.size == 1 else ("classify",)


def describe_model(spec: PoolingSpec | None) -> str:
    """Names the kind of model, for an error that says what it can do."""
    if spec is None:
        return "a generative model"
    if spec.task == "embed":
        return "an embedding model"
    return "a reranker" if spec.size == 1 else f"a classifier with {spec.size} labels"
