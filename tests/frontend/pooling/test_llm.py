"""`LLM.embed`, `classify` and `score`, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from llmkit import LLM, GenerationError, PoolingParams, RequestError
from tests.support.encoders import build_classifier, build_embedder, build_reranker

TEXTS = ["The rain in Spain", "a", "stays mainly in the plain, they say."]
QUIET = {"use_tqdm": False}


def load(folder, **options):
    return LLM(folder, dtype="float32", spare_workers=False, **options)


def reference(kind, folder, *texts):
    with torch.no_grad():
        inputs = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
        return kind.from_pretrained(folder)(**inputs)[0][0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_embedder(tmp_path_factory.mktemp("embedder"), is_matryoshka=True)


@pytest.fixture(scope="module")
def llm(folder):
    with load(folder) as loaded:
        yield loaded


def test_embeddings_are_pooled_then_cut_then_normalised(llm, folder):
    params = [PoolingParams(), PoolingParams(dimensions=8), PoolingParams(use_activation=False)]
    outputs = llm.embed(TEXTS, pooling_params=params, **QUIET)
    whole, short, raw = (reference(AutoModel, folder, text).mean(0) for text in TEXTS)
    expected = [whole / whole.norm(), short[:8] / short[:8].norm(), raw]
    for output, vector in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output.outputs.embedding, vector, atol=1e-4)
    assert outputs[0].prompt_token_ids == llm.get_tokenizer().encode(TEXTS[0])
    assert (outputs[1].outputs.hidden_size, outputs[1].finished) == (8, True)
    assert llm.embed([], **QUIET) == []


def test_an_embedding_model_scores_by_cosine(llm):
    first, *others = (np.array(each.outputs.embedding) for each in llm.embed(TEXTS, **QUIET))
    scores = [each.outputs.score for each in llm.score(TEXTS[0], TEXTS[1:], **QUIET)]
    np.testing.assert_allclose(scores, [first @ other for other in others], atol=1e-6)
    pairwise = llm.score(TEXTS[1:], [TEXTS[0]] * 2, **QUIET)
    assert [each.outputs.score for each in pairwise] == scores


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda llm: llm.embed(["a", "a" * 70]), r"prompts\[1\] has 72 tokens"),
        (lambda llm: llm.embed(["a", 5]), "index 1"),
        (lambda llm: llm.embed("a", tokenization_kwargs={"padding": True}), "has 'padding'"),
        (lambda llm: llm.embed("a", pooling_params=[PoolingParams()] * 2), "or 1 for as many"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions=97)), "at most 96"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "data_1 must have one text"),
        (lambda llm: llm.score("a", ["b", None]), r"data_2\[1\] must be text"),
        (lambda llm: llm.generate("a"), "Use LLM.embed or LLM.score"),
        (lambda llm: llm.classify("a"), "an embedding model, which cannot classify"),
    ],
)
def test_a_bad_call_names_its_cause(llm, call, complaint):
    with pytest.raises(RequestError, match=complaint):
        call(llm)


@pytest.mark.full
def test_a_classifier_gives_probabilities(tmp_path):
    with load(build_classifier(tmp_path)) as llm:
        [output] = llm.classify(TEXTS[0], **QUIET)
        with pytest.raises(RequestError, match="3 labels, which cannot score"):
            llm.score("a", "b")
    expected = reference(AutoModelForSequenceClassification, tmp_path, TEXTS[0]).softmax(0)
    np.testing.assert_allclose(output.outputs.probs, expected, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "llama"])
def test_a_reranker_reads_both_texts_together(tmp_path, model_type):
    with load(build_reranker(tmp_path, model_type=model_type)) as llm:
        scores = [each.outputs.score for each in llm.score(TEXTS[0], TEXTS[1:], **QUIET)]
    kind = AutoModelForSequenceClassification
    expected = [reference(kind, tmp_path, TEXTS[0], text).sigmoid().item() for text in TEXTS[1:]]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.full
def test_a_faulty_prompt_fails_alone(llm, folder):
    token = llm.get_tokenizer().convert_tokens_to_ids("~")
    faulty = load(folder, inject_fault=f"raise:token={token}")
    with faulty, pytest.raises(GenerationError) as failure:
        faulty.embed([TEXTS[0], "~", TEXTS[2]], **QUIET)
    first, failed, last = failure.value.outputs
    assert (failed, list(failure.value.errors)) == (None, [1])
    expected = llm.embed(TEXTS[::2], **QUIET)
    assert [first.outputs, last.outputs] == [each.outputs for each in expected]


@pytest.mark.full
def test_a_decoder_scores_a_pair_in_its_template(tmp_path):
    template = "{{ instruction }}: {{ messages[-2].content }} | {{ messages[-1].content }}?"
    with load(build_reranker(tmp_path, model_type="qwen3"), chat_template=template) as llm:
        [output] = llm.score("why", "so", instruction="Rank", **QUIET)
    expected = reference(AutoModelForSequenceClassification, tmp_path, "Rank: why | so?")
    assert output.outputs.score == pytest.approx(expected.sigmoid().item(), abs=1e-4)
