"""Inputs get the ids that transformers gives them. No worker runs here."""

import asyncio
import functools
import itertools
from types import SimpleNamespace

import pytest

from llmkit.checkpoint.spec import PoolingSpec
from llmkit.config.frontend import FrontendConfig
from llmkit.errors import ConfigError, PromptTooLongError, RequestError
from llmkit.frontend.pooling import plan
from llmkit.frontend.pooling.inputs import PoolingTokenizer
from llmkit.frontend.pooling.params import PoolingParams, TokenizeOptions
from llmkit.frontend.pooling.score_template import find_score_template
from llmkit.frontend.thread_pools import pool_for
from llmkit.frontend.tokenization.tokenizer import Tokenizer
from tests.support.checkpoints import _build_tokenizer
from tests.support.encoders import _build_encoder_tokenizer

NAMES = ("query", "documents")
CUT = TokenizeOptions(truncate_prompt_tokens=-1)
TEMPLATE = (
    "{{ instruction | default('Judge') }}: "
    "{{ (messages | selectattr('role', 'eq', 'query') | first).content }} | "
    "{{ (messages | selectattr('role', 'eq', 'document') | first).content }}. Answer:"
)


@functools.cache
def tokenizer(is_bert=True):
    return Tokenizer(_build_encoder_tokenizer(is_bert))


def pooling_tokenizer(is_bert=True, length=16):
    return PoolingTokenizer(tokenizer(is_bert), None, len(tokenizer(is_bert).pretrained), length)


def ids_of(inputs):
    return [each.token_ids for each in inputs]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("is_bert", [True, False])
def test_texts_and_pairs_are_cut_and_typed_as_in_transformers(is_bert, side):
    reference = _build_encoder_tokenizer(is_bert)
    reference.truncation_side = side
    options = TokenizeOptions(truncate_prompt_tokens=-1, truncation_side=side)
    texts = ["abcdefghijklmnopqrst"[:count] for count in (0, 1, 5, 6, 7, 8, 13, 14, 15, 20)]
    expected = reference(texts, truncation=True, max_length=16)["input_ids"]
    assert ids_of(pooling_tokenizer(is_bert).singles("input", texts, options)) == expected

    queries, documents = map(list, zip(*itertools.product(texts, texts), strict=True))
    expected = reference(queries, documents, truncation=True, max_length=16)
    pairs = list(pooling_tokenizer(is_bert).pairs(NAMES, queries, documents, options))
    assert ids_of(pairs) == expected["input_ids"]
    starts = [types.index(1) for types in expected["token_type_ids"]] if is_bert else [0] * 100
    assert [each.second_segment for each in pairs] == starts


def test_an_input_that_is_too_long_is_named_with_its_length():
    with pytest.raises(PromptTooLongError, match=r"input\[1\] has 17 tokens.* 16\."):
        list(pooling_tokenizer().singles("input", ["a" * 14, "a" * 15], TokenizeOptions()))
    with pytest.raises(PromptTooLongError, match=r"documents\[0\] has 17 tokens with its query"):
        list(pooling_tokenizer().pairs(NAMES, ["a" * 7], ["a" * 7], TokenizeOptions()))
    with pytest.raises(PromptTooLongError, match=r"input\[0\] has at least 32770 tokens"):
        list(pooling_tokenizer().singles("input", ["a " * 10**6], TokenizeOptions()))


@pytest.mark.parametrize("options", [CUT, TokenizeOptions()])
def test_text_behind_much_white_space_is_not_lost(options):
    [found] = ids_of(pooling_tokenizer().singles("input", ["a" + " " * 100_000 + "b"], options))
    assert found == tokenizer().pretrained.encode("a b")


def test_a_query_and_a_document_have_limits_of_their_own():
    options = TokenizeOptions(max_tokens_per_query=2, max_tokens_per_doc=3)
    found = ids_of(pooling_tokenizer().pairs(NAMES, ["a b c d"], ["e f g h " * 9, "i"], options))
    assert found == tokenizer().pretrained(["a b"] * 2, ["e f g", "i"])["input_ids"]


def test_lower_case_spares_special_tokens():
    lowering = Tokenizer(_build_encoder_tokenizer(True))
    lowering.lower_all_text()
    assert lowering.encode_batch(["Ab [SEP]"]) == tokenizer().encode_batch(["ab [SEP]"])
    assert lowering.encode_batch(["Ab"]) != tokenizer().encode_batch(["Ab"])


def decoder_tokenizer(template=None, family="llama", length=400, labels=(), is_original=False):
    pretrained = _build_tokenizer(512)
    pretrained.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    pretrained.add_tokens(list(labels))
    pretrained.chat_template = template or pretrained.chat_template
    tokens = pretrained.convert_tokens_to_ids(list(labels))
    head = SimpleNamespace(label_tokens=tokens, is_qwen3_reranker=is_original)
    wrapped, spec = (
        Tokenizer(pretrained),
        SimpleNamespace(family=family, encoder=None, pooling=head),
    )
    found = find_score_template(wrapped, FrontendConfig(chat_template=template), spec)
    return wrapped, PoolingTokenizer(wrapped, found, len(pretrained), length)


def decoder(*args, **kwargs):
    wrapped, pooling = decoder_tokenizer(*args, **kwargs)

    def prompt(query, document, **options):
        [ids] = ids_of(pooling.pairs(NAMES, [query], [document], TokenizeOptions(**options)))
        return wrapped.decode(ids)

    return prompt


def test_a_score_template_keeps_its_end_when_the_document_is_cut():
    prompt = decoder(TEMPLATE, length=40)
    assert prompt("why", "so", instruction="Rank") == "Rank: why | so. Answer:"
    cut = prompt("why", "7" * 5000, truncate_prompt_tokens=-1)
    assert cut.startswith("Judge: why | 7777") and cut.endswith("7777. Answer:")
    assert prompt("12345", "6789", max_tokens_per_query=2, max_tokens_per_doc=1) == (
        "Judge: 12 | 6. Answer:"
    )
    with pytest.raises(RequestError, match="Shorten the query"):
        prompt("7" * 50, "so", truncate_prompt_tokens=-1)
    with pytest.raises(ConfigError, match="'query' and 'document'"):
        decoder("{{ messages[0].content }}")


@pytest.mark.parametrize("shown", [{"is_original": True}, {"labels": ("no", "yes")}])
def test_qwen3_reranker_gets_its_prompt_once(shown):
    prompt = decoder(family="qwen3", **shown)
    text = prompt("why", "so")
    assert text.startswith("<|im_start|>system\nJudge whether the Document meets")
    assert text.endswith(
        "answer the query\n<Query>: why\n<Document>: so<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert prompt(text[:100], text[100:]) == text


def test_a_template_for_chat_is_not_taken_for_a_score_template():
    assert decoder()("why ", "so") == "why so"


@pytest.mark.parametrize("labels", [(), ("0", "1")])
def test_another_qwen3_classifier_gets_no_prompt(labels, caplog):
    assert decoder(family="qwen3", labels=labels)("why ", "so") == "why so"
    assert "no score template" in caplog.text


@pytest.mark.parametrize("is_original", [True, False])
def test_a_preformatted_pair_is_never_cut(is_original):
    prompt = decoder(family="qwen3", is_original=is_original, length=40)
    query, document = "<|im_start|>why ", "so<|im_end|>"
    assert prompt(query, document, truncate_prompt_tokens=-1) == query + document
    with pytest.raises(RequestError, match="whose end truncation would cut"):
        prompt(query, "7" * 50 + document, truncate_prompt_tokens=-1)
    for field, value in (
        ("instruction", "Rank"),
        ("chat_template_kwargs", {"instruction": "Rank"}),
        ("max_tokens_per_query", 1),
        ("max_tokens_per_doc", 1),
    ):
        with pytest.raises(RequestError, match=f"^{field} cannot apply"):
            prompt(query, document, **{field: value})


@pytest.mark.parametrize("template", [TEMPLATE, None])
@pytest.mark.parametrize("field", ["max_tokens_per_query", "max_tokens_per_doc"])
def test_a_huge_limit_on_one_side_does_not_tokenize_more(template, field, monkeypatch):
    prompt, read, encode = decoder(template, length=40), [], Tokenizer.encode_batch

    def counting(self, texts):
        read.extend(map(len, texts))
        return encode(self, texts)

    monkeypatch.setattr(Tokenizer, "encode_batch", counting)
    pair = ("why", "7" * 10**5) if field == "max_tokens_per_doc" else ("7" * 10**5, "so")
    with pytest.raises(PromptTooLongError, match="has at least"):
        prompt(*pair, **{field: 2**31 - 1})
    assert max(read) <= 2**16


@pytest.mark.parametrize(
    "template, options, expected",
    [
        (TEMPLATE, {}, "small"),
        (TEMPLATE, {"instruction": "7" * 4000}, "medium"),
        (TEMPLATE, {"chat_template_kwargs": {"instruction": "7" * 4000}}, "medium"),
        (TEMPLATE + "7" * 4000, {}, "medium"),
    ],
    ids=["plain", "instruction", "kwargs", "template"],
)
def test_what_a_template_adds_to_each_pair_picks_the_pool(template, options, expected, monkeypatch):
    sizes = []
    monkeypatch.setattr(plan, "pool_for", lambda size: sizes.append(size) or pool_for(size))
    service = SimpleNamespace(
        pooling=PoolingSpec(task="classify", method="last", size=1, activation="none"),
        pooling_tokenizer=decoder_tokenizer(template, length=5000)[1],
    )
    pairs = (NAMES, ["why"], ["so"] * 10, PoolingParams(), TokenizeOptions(**options))
    asyncio.run(plan.plan_scores(service, *pairs))
    assert [pool_for(size).name for size in sizes] == [expected]


@pytest.mark.parametrize("keep", [0, 17])
def test_truncation_must_be_within_the_context(keep):
    options = TokenizeOptions(truncate_prompt_tokens=keep)
    with pytest.raises(RequestError, match="from 1 to 16, or -1"):
        list(pooling_tokenizer().singles("input", ["a"], options))
