"""Serve language models, and survive the failure of a worker."""

import importlib
from typing import TYPE_CHECKING

from llmkit.errors import (
    ConfigError,
    EngineError,
    LLMKitError,
    ModelError,
    RequestError,
    UnavailableError,
)

if TYPE_CHECKING:
    from llmkit.frontend.async_llm import AsyncEngineArgs, AsyncLLM
    from llmkit.frontend.constraints.params import StructuredOutputsParams
    from llmkit.frontend.llm import LLM
    from llmkit.frontend.lora_request import LoRARequest
    from llmkit.frontend.outputs import CompletionOutput, GenerationError, RequestOutput
    from llmkit.frontend.pooling.outputs import (
        ClassificationRequestOutput,
        EmbeddingRequestOutput,
        ScoringRequestOutput,
    )
    from llmkit.frontend.pooling.params import PoolingParams
    from llmkit.frontend.prompt_types import TextPrompt, TokensPrompt
    from llmkit.frontend.sampling import RequestOutputKind, SamplingParams
    from llmkit.protocol.responses import Logprob

    __version__: str

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingRequestOutput",
    "EngineError",
    "GenerationError",
    "LLMKitError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnavailableError",
    "__version__",
]

# Imported on first use, so that `llmkit --help` and the workers do not pay for them.
_HOMES = {
    "LLM": "llmkit.frontend.llm",
    "AsyncEngineArgs": "llmkit.frontend.async_llm",
    "AsyncLLM": "llmkit.frontend.async_llm",
    "ClassificationRequestOutput": "llmkit.frontend.pooling.outputs",
    "CompletionOutput": "llmkit.frontend.outputs",
    "EmbeddingRequestOutput": "llmkit.frontend.pooling.outputs",
    "GenerationError": "llmkit.frontend.outputs",
    "LoRARequest": "llmkit.frontend.lora_request",
    "Logprob": "llmkit.protocol.responses",
    "PoolingParams": "llmkit.frontend.pooling.params",
    "RequestOutput": "llmkit.frontend.outputs",
    "RequestOutputKind": "llmkit.frontend.sampling",
    "SamplingParams": "llmkit.frontend.sampling",
    "ScoringRequestOutput": "llmkit.frontend.pooling.outputs",
    "StructuredOutputsParams": "llmkit.frontend.constraints.params",
    "TextPrompt": "llmkit.frontend.prompt_types",
    "TokensPrompt": "llmkit.frontend.prompt_types",
}

if not TYPE_CHECKING:  # a visible __getattr__ would make every misspelt import type-check

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("llmkit")
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'llmkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
