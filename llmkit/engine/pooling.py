"""Which options and requests a pooling model takes."""

import logging

from llmkit.checkpoint.spec import Checkpoint, ModelSpec
from llmkit.config.engine import EngineConfig
from llmkit.config.options import flag_name
from llmkit.config.tiers import plan_tiers
from llmkit.engine.request import Request
from llmkit.errors import ConfigError, RequestError

log = logging.getLogger(__name__)

_CACHE_SIZES = ("kv_cache_memory_bytes", "num_gpu_blocks_override", "gpu_memory_utilization")


def check_pooling_options(config: EngineConfig, checkpoint: Checkpoint) -> None:
    """Refuse the options that cannot work with a pooling model."""
    spec = checkpoint.spec
    if spec.pooling and config.speculation.resolve():
        raise ConfigError("A pooling model generates no tokens: drop --speculative-config.")
    if checkpoint.draft and checkpoint.draft.spec.pooling:
        raise ConfigError("The draft model is a pooling model: choose one that generates.")
    if not (spec.pooling and spec.needs_whole_prompts):
        return
    model = "An encoder" if spec.encoder else f"A model with {spec.pooling.method} pooling"
    whole = f"{model} computes each prompt whole, in one step"
    if config.scheduler.long_prefill_token_threshold:
        raise ConfigError(f"{whole}: drop --long-prefill-token-threshold.")
    if plan_tiers(config.tiers):
        raise ConfigError(f"{whole}, and reuses no KV cache: drop the options of the KV tiers.")
    for name in _CACHE_SIZES if spec.encoder else ():
        if getattr(config.cache, name):
            log.warning("%s has no effect: an encoder has no KV cache.", flag_name(name))


def check_request_kind(spec: ModelSpec, request: Request) -> None:
    """Raise RequestError unless the model can do what the request asks for."""
    params = request.params
    if not spec.pooling:
        if params.pooling:
            raise RequestError(
                "This model generates text, and returns no vectors. Serve it with --runner pooling."
            )
    elif not params.pooling:
        raise RequestError("This is a pooling model, which cannot generate or score tokens.")
    elif params.max_tokens or params.prompt_logprobs is not None or params.logprobs is not None:
        raise RequestError("A pooling request has no max_tokens and no logprobs.")
    elif params.pooling == "tokens" and spec.pooling.task != "embed":
        raise RequestError("This model classifies whole inputs, and has no vector for each token.")
    elif not request.prompt_len:
        raise RequestError("A pooling request needs at least one token.")
    elif not 0 <= params.second_segment <= request.prompt_len:
        raise RequestError("The second text of a pair must begin within the input.")
