"""The prompt that a decoder needs around a query and a document, to score them."""

import logging
from collections.abc import Mapping
from typing import Any

from llmkit.checkpoint.spec import ModelSpec
from llmkit.config.frontend import FrontendConfig
from llmkit.errors import ConfigError, RequestError
from llmkit.frontend.checks import check_text
from llmkit.frontend.pooling.params import TokenizeOptions
from llmkit.frontend.thread_pools import size_of
from llmkit.frontend.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Texts that stand in for the real ones, to find where a template puts them.
_QUERY, _DOCUMENT, _INSTRUCTION = "\ue000query\ue001", "\ue000document\ue001", "\ue000task\ue001"
_QWEN_START = "<|im_start|>"
# The prompt that Qwen3-Reranker was trained with. Some callers write it into their texts.
_QWEN3_RERANKER = (
    "{%- set query, document = messages[-2].content, messages[-1].content -%}"
    "{%- if query.startswith('" + _QWEN_START + "') -%}{{ query }}{{ document }}{%- else -%}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ instruction | default("
    "'Given a web search query, retrieve relevant passages that answer the query') }}\n"
    "<Query>: {{ query }}\n<Document>: {{ document }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}{%- endif -%}"
)


class ScoreTemplate:
    """A chat template that reads messages with the roles `query` and `document`."""

    def __init__(self, tokenizer: Tokenizer, source: str, variables: Mapping[str, Any]) -> None:
        self._pretrained, self._source, self._variables = tokenizer.pretrained, source, variables

    @property
    def is_built_in(self) -> bool:
        return self._source == _QWEN3_RERANKER

    def added_size(self, options: TokenizeOptions) -> int:
        """Estimates how many characters the template and its variables add to each pair."""
        variables = {**self._variables, **options.chat_template_kwargs}
        return size_of(self._source, options.instruction, variables)

    def render(self, query: str, document: str, options: TokenizeOptions) -> str:
        variables = {**self._variables, **options.chat_template_kwargs}
        if options.instruction is not None:
            variables["instruction"] = options.instruction
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        if "instruction" in variables:  # sentence-transformers' templates look for it here
            messages.insert(0, {"role": "system", "content": variables["instruction"]})
        try:
            text = self._pretrained.apply_chat_template(
                messages, chat_template=self._source, tokenize=False, **variables
            )
        except Exception as error:  # a template is a program, and can raise any exception
            reason = " ".join(str(error).split())[:300]
            raise RequestError(f"The score template rejects the pair: {reason}") from error
        return check_text("chat_template_kwargs", text)

    def around_document(self, query: str, options: TokenizeOptions) -> tuple[str, str]:
        """Returns the text before the document, and the text after it."""
        before, _, after = self.render(query, _DOCUMENT, options).rpartition(_DOCUMENT)
        return before, after

    def shows_instruction(self) -> bool:
        options = TokenizeOptions(instruction=_INSTRUCTION)
        return _INSTRUCTION in self.render(_QUERY, _DOCUMENT, options)

    def is_for_pairs(self) -> bool:
        """Whether both texts reach the prompt."""
        try:
            text = self.render(_QUERY, _DOCUMENT, TokenizeOptions())
        except RequestError:
            return False
        return _QUERY in text and _DOCUMENT in text


def find_score_template(
    tokenizer: Tokenizer, config: FrontendConfig, spec: ModelSpec
) -> ScoreTemplate | None:
    """Returns a reranker's template, or None if its tokenizer joins the two texts."""
    variables, own = config.default_chat_template_kwargs, tokenizer.pretrained.chat_template
    # A template for chat prints whatever role it gets, so the model's own must name these two.
    names_roles = isinstance(own, str) and all(
        f'"{role}"' in own or f"'{role}'" in own for role in ("query", "document")
    )
    if config.chat_template is not None or names_roles:
        if (template := ScoreTemplate(tokenizer, own, variables)).is_for_pairs():
            return template
        if config.chat_template is not None:
            raise ConfigError(
                "A reranker's --chat-template must show the messages that have the roles "
                "'query' and 'document'."
            )
    if _is_qwen3_reranker(tokenizer, spec):
        logger.info("Pairs are scored in Qwen3-Reranker's prompt. --chat-template replaces it.")
        return ScoreTemplate(tokenizer, _QWEN3_RERANKER, variables)
    if not spec.encoder:
        logger.warning(
            "This reranker has no score template, so a query and a document are simply joined. "
            "If it was trained with a prompt, give that with --chat-template."
        )
    return None


def is_preformatted(tokenizer: Tokenizer, template: ScoreTemplate | None, query: str) -> bool:
    """Whether the caller has written Qwen's prompt into the pair, and nothing is put around it."""
    is_joined = template is None or template.is_built_in
    return is_joined and query.startswith(_QWEN_START) and _QWEN_START in tokenizer.added_ids


def _is_qwen3_reranker(tokenizer: Tokenizer, spec: ModelSpec) -> bool:
    """Another Qwen3 classifier was trained with another prompt, or with none."""
    if not (spec.pooling and spec.family == "qwen3" and _QWEN_START in tokenizer.added_ids):
        return False
    answers = [tokenizer.decode([token]) for token in spec.pooling.label_tokens]
    return spec.pooling.is_qwen3_reranker or answers == ["no", "yes"]
