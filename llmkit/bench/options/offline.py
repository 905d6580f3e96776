"""The options of `llmkit bench throughput` and `llmkit bench latency`, beside the engine's."""

from typing import Annotated, Literal

from msgspec import Meta

from llmkit.bench.options.adapters import Assignment
from llmkit.bench.options.workload import Length
from llmkit.config.engine import Count
from llmkit.config.options import Option, Section, parse_count
from llmkit.config.server import Name
from llmkit.errors import ConfigError

CountOrZero = Annotated[int, Meta(ge=0, lt=2**31)]


class OfflineConfig(Section, frozen=True, kw_only=True):
    """Benchmark"""

    n: Annotated[Count, Option("Answers to each prompt.")] = 1
    disable_detokenize: Annotated[bool, Option("Leave out turning tokens into text.")] = False
    output_json: Annotated[str | None, Option("A file to save the result in.")] = None
    lora_path: Annotated[
        list[Name] | None,
        Option("Adapters, as folders or Hugging Face ids; each request uses one."),
    ] = None
    lora_assignment: Assignment = "random"

    def __post_init__(self) -> None:
        if self.lora_assignment != "random" and not self.lora_path:
            raise ConfigError("--lora-assignment needs --lora-path.")


class ThroughputConfig(Section, frozen=True, kw_only=True):
    """Benchmark"""

    backend: Annotated[Literal["vllm", "llmkit"], Option("Both are llmkit's engine.")] = "llmkit"
    num_prompts: Annotated[Count, Option("How many prompts.", parse=parse_count)] = 1000
    num_warmups: Annotated[CountOrZero, Option("Other prompts to run first.")] = 0
    async_engine: Annotated[
        bool, Option("The engine is always asynchronous, so this cannot be off.")
    ] = True

    def __post_init__(self) -> None:
        if not self.async_engine:
            raise ConfigError("The engine is always asynchronous: drop --no-async-engine.")


class LatencyConfig(Section, frozen=True, kw_only=True):
    """Benchmark"""

    input_len: Annotated[Length, Option("Tokens in a prompt.", parse=parse_count)] = 32
    output_len: Annotated[Length, Option("Tokens in an answer.", parse=parse_count)] = 128
    batch_size: Annotated[Count, Option("Prompts in a batch.")] = 8
    num_iters_warmup: Annotated[CountOrZero, Option("Batches to run first.")] = 10
    num_iters: Annotated[Count, Option("Batches to time.")] = 30
