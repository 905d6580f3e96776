"""The options for text, images and sampling, shared by the server, `llmkit run` and `LLM`."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from llmkit.config.media_limits import count_of, parse_limits
from llmkit.config.options import Option, Section
from llmkit.errors import ConfigError

ToolCallParserName = Literal[
    "hermes",
    "deepseek_v3",
    "deepseek_v31",
    "gemma4",
    "glm45",
    "glm47",
    "kimi_k2",
    "llama3_json",
    "minimax_m2",
    "mistral",
    "openai",
    "pythonic",
    "qwen3_coder",
    "qwen3_json",
    "qwen3_xml",
    "seed_oss",
]
ReasoningParserName = Literal[
    "deepseek_r1",
    "deepseek_v3",
    "gemma4",
    "glm45",
    "glm47",
    "kimi_k2",
    "minimax_m2",
    "openai_gptoss",
    "qwen3",
    "seed_oss",
]

# Dumps store a mode as its index here, so a new one goes last.
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]

# These options affect only the API's replies, which `LLM` does not produce.
API_ONLY = (
    "trust_request_chat_template",
    "enable_auto_tool_choice",
    "tool_call_parser",
    "reasoning_parser",
    "enable_prompt_tokens_details",
    "enable_force_include_usage",
    "stream_interval",
    "return_tokens_as_token_ids",
)
IMAGE_OPTIONS = (
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "mm_processor_cache_gb",
    "trust_request_mm_kwargs",
    "allowed_media_domains",
    "allowed_local_media_path",
)


class FrontendConfig(Section, frozen=True, kw_only=True):
    """Text, images and sampling"""

    tokenizer: Annotated[
        str | None, Option("A Hugging Face id or a folder with the tokenizer. Default: the model.")
    ] = None
    generation_config: Annotated[
        str,
        Option(
            "Where sampling defaults come from: auto is the model's generation_config.json, "
            "vllm is none, and anything else is a folder with that file."
        ),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any],
        Option(
            'Sampling defaults that override --generation-config, such as {"temperature": 0.5}.'
        ),
    ] = msgspec.field(default_factory=dict)
    max_logprobs: Annotated[
        Annotated[int, Meta(ge=-1, lt=2**31)],
        Option(
            "The maximum number of logprobs that a request may ask for at each position. "
            "-1 allows the whole vocabulary."
        ),
    ] = 20
    logprobs_mode: Annotated[
        LogprobsMode,
        Option(
            "What logprobs hold: log probabilities or logits, either the model's own (raw) or "
            "after masks, biases, penalties, temperature and filters (processed)."
        ),
    ] = "raw_logprobs"
    chat_template: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Option("A Jinja file, or the template itself. Default: the tokenizer's."),
    ] = None
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"],
        Option("Whether the template gets content as a string, or as OpenAI's list of parts."),
    ] = "auto"
    default_chat_template_kwargs: Annotated[
        dict[str, Any],
        Option(
            'Template variables, such as {"enable_thinking": false}. A request can override them.'
        ),
    ] = msgspec.field(default_factory=dict)
    trust_request_chat_template: Annotated[
        bool, Option("Let a request bring its own chat template.")
    ] = False
    enable_auto_tool_choice: Annotated[
        bool, Option("Let the model decide whether to call a tool. Needs --tool-call-parser.")
    ] = False
    tool_call_parser: Annotated[
        ToolCallParserName | None,
        Option("The format in which the model writes tool calls. Default: openai for gpt-oss."),
    ] = None
    reasoning_parser: Annotated[
        ReasoningParserName | None,
        Option(
            "Report the model's reasoning apart from its answer. "
            "Default: openai_gptoss for gpt-oss."
        ),
    ] = None
    enable_prompt_tokens_details: Annotated[
        bool, Option("Report cached prompt tokens in usage.")
    ] = False
    enable_force_include_usage: Annotated[
        bool, Option("Put usage in every chunk of every stream.")
    ] = False
    stream_interval: Annotated[
        Annotated[int, Meta(ge=1)],
        Option("The minimum number of tokens in a streamed chunk, except the first and the last."),
    ] = 1
    return_tokens_as_token_ids: Annotated[
        bool, Option("In logprobs, write each token as token_id:N, unless a request overrides it.")
    ] = False
    limit_mm_per_prompt: Annotated[
        dict[str, Any] | None,
        Option(
            'The most images in a prompt, such as {"image": 4}. 0 refuses images. Default: 999.',
            parse=parse_limits,
        ),
    ] = msgspec.field(default_factory=dict)
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None,
        Option('Settings for resizing images, such as {"max_pixels": 1000000}.'),
    ] = None
    mm_processor_cache_gb: Annotated[
        Annotated[float, Meta(ge=0, le=2**20)],
        Option("The most GiB of resized images that the host keeps. 0 keeps none."),
    ] = 4.0
    trust_request_mm_kwargs: Annotated[
        bool, Option("Let a request bring its own mm_processor_kwargs.")
    ] = False
    allowed_media_domains: Annotated[
        list[str] | None,
        Option("The hosts from which an image's URL may be fetched. Default: none."),
    ] = None
    allowed_local_media_path: Annotated[
        str | None, Option("The folder in which an image's file:// URL may point. Default: none.")
    ] = ""

    @property
    def max_images(self) -> int:
        return count_of(self.limit_mm_per_prompt or {}, "image")

    def __post_init__(self) -> None:
        for kind in (limits := self.limit_mm_per_prompt or {}):
            count_of(limits, kind)
        if self.enable_auto_tool_choice and self.tool_call_parser is None:
            raise ConfigError("--enable-auto-tool-choice needs --tool-call-parser.")
