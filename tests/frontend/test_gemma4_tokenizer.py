"""Gemma 4 gets exactly one BOS, whether or not its tokenizer.json adds one."""

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from llmkit.config.frontend import FrontendConfig
from llmkit.frontend.chat.template import ChatOptions, ChatRenderer
from llmkit.frontend.tokenization.tokenizer import Tokenizer


def build(tiny_model, tokens, adds_bos):
    pretrained = PreTrainedTokenizerFast.from_pretrained(tiny_model)
    pretrained.add_tokens(["<bos>", *tokens], special_tokens=True)
    bos = [("<bos>", pretrained.convert_tokens_to_ids("<bos>"))]
    single = "<bos> $A" if adds_bos else "$A"
    pretrained.backend_tokenizer.post_processor = TemplateProcessing(single, special_tokens=bos)
    return Tokenizer(pretrained)


@pytest.fixture(params=[False, True], ids=["adds-none", "adds-bos"])
def tokenizer(request, tiny_model):
    return build(tiny_model, ["<|turn>", "<turn|>", "<|tool_response>"], request.param)


@pytest.mark.parametrize("text", ["", "hello", "hello " * 6000], ids=["empty", "short", "long"])
@pytest.mark.parametrize("written", ["", "<bos>"])
def test_a_text_prompt_has_one_bos(tokenizer, text, written):
    bos, bare = tokenizer.added_ids["<bos>"], tokenizer.encode(text, add_special_tokens=False)
    assert bos not in bare and tokenizer.opening_len == 1
    assert tokenizer.encode(written + text, add_special_tokens=True) == [bos, *bare]


@pytest.mark.parametrize("written", ["", "<bos>"])
@pytest.mark.parametrize("special", [False, True])
def test_a_chat_has_one_bos(tokenizer, written, special):
    options = ChatOptions(template=written + "<|turn>{{ messages[0].content }}")
    renderer = ChatRenderer(tokenizer, FrontendConfig())
    text = renderer.render([{"role": "user", "content": "hello"}], options)
    ids = tokenizer.encode(text, add_special_tokens=special)
    assert ids[:2] == [tokenizer.added_ids["<bos>"], tokenizer.added_ids["<|turn>"]]


def test_another_tokenizer_is_left_alone(tiny_model):
    other = build(tiny_model, [], adds_bos=False)
    assert (other.opening_len, other.stop_ids) == (0, frozenset())
