"""`lora_request` in `LLM` and `AsyncLLM`."""

import asyncio
import pickle

import pytest

from llmkit import LLM, AsyncLLM, ConfigError, LoRARequest, ModelError, RequestError, SamplingParams
from tests.support.adapters import build_adapter
from tests.support.encoders import build_classifier, build_embedder

OPTIONS = {"enable_lora": True, "spare_workers": False}
SMALL = {"kv_cache_memory_bytes": "16M"}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
PROMPT = {"prompt_token_ids": list(range(5, 60))}


def lora(model, folder, seed):
    return LoRARequest(f"lora-{seed}", seed, build_adapter(folder / str(seed), model, seed=seed))


def scores(outputs):
    return [each.outputs[0].cumulative_logprob for each in outputs]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, **OPTIONS, **SMALL) as running:
        yield running


def test_each_prompt_may_have_its_own_adapter(llm, tiny_model, tmp_path):
    loras = [lora(tiny_model, tmp_path, 1), None, lora(tiny_model, tmp_path, 2)]
    outputs = llm.generate([PROMPT] * 3, GREEDY, lora_request=loras)
    alone = [llm.generate(PROMPT, GREEDY, lora_request=each)[0] for each in loras]
    assert scores(outputs) == scores(alone)
    assert len(set(scores(outputs))) == 3
    assert [each.lora_request for each in pickle.loads(pickle.dumps(outputs))] == loras
    chats = llm.chat([[{"role": "user", "content": "hi"}]] * 3, GREEDY, False, loras)
    prompts = [{"prompt_token_ids": each.prompt_token_ids} for each in chats]
    assert scores(chats) == scores(llm.generate(prompts, GREEDY, lora_request=loras))


def test_new_weights_under_one_path_are_used_with_no_cache_hit(llm, tiny_model, tmp_path):
    request = lora(tiny_model, tmp_path, 3)
    old, again = (llm.generate(PROMPT, GREEDY, lora_request=request)[0] for _ in range(2))
    build_adapter(request.path, tiny_model, seed=4)
    [new] = llm.generate(PROMPT, GREEDY, lora_request=request)
    assert [each.num_cached_tokens for each in (old, again, new)] == [0, 48, 0]
    expected = llm.generate(PROMPT, GREEDY, lora_request=lora(tiny_model, tmp_path, 4))
    assert scores([old]) != scores([new]) == scores(expected)


def test_bad_arguments_are_refused(llm, tiny_model, tmp_path):
    with pytest.raises(ModelError, match=r"'a' cannot be loaded\. There is no folder"):
        llm.generate("a", lora_request=LoRARequest("a", 1, tmp_path / "none"))
    with pytest.raises(RequestError, match="one object, or 2"):
        llm.generate(["a", "b"], lora_request=[None])
    with pytest.raises(RequestError, match="must be a LoRARequest or None"):
        llm.generate("a", lora_request=["name"])
    with pytest.raises(ConfigError, match=r"lora_modules .* Python has lora_request"):
        LLM(tiny_model, enable_lora=True, lora_modules=["a=b"])


@pytest.mark.full
def test_async_llm_streams_with_adapters_and_keeps_few(llm, tiny_model, tmp_path):
    loras = [lora(tiny_model, tmp_path, seed) for seed in range(1, 9)]

    async def use():
        async with AsyncLLM(tiny_model, **OPTIONS, **SMALL) as engine:
            assert await engine.add_lora(loras[0])
            assert await engine.list_loras() == {1}
            last = []
            for each in loras:
                stream = engine.generate(PROMPT, GREEDY, "id", lora_request=each)
                last.append([output async for output in stream][-1])
            assert await engine.list_loras() == {8}
            assert [await engine.remove_lora(8) for _ in range(2)] == [True, False]
            return last

    outputs = asyncio.run(use())
    assert [each.lora_request for each in outputs] == loras
    assert scores(outputs) == scores(llm.generate([PROMPT] * 8, GREEDY, lora_request=loras))


@pytest.mark.full
def test_embeddings_and_their_scores_take_adapters(tmp_path):
    model = build_embedder(tmp_path / "model")
    loras = [lora(model, tmp_path, 1), None, lora(model, tmp_path, 2)]
    with LLM(model, **OPTIONS) as llm:
        vectors = [each.outputs.embedding for each in llm.embed(["rain"] * 3, lora_request=loras)]
        assert vectors == [llm.embed("rain", lora_request=e)[0].outputs.embedding for e in loras]
        found = [each.outputs.score for each in llm.score("a", ["rain"] * 3, lora_request=loras)]
        assert found == [llm.score("a", "rain", lora_request=e)[0].outputs.score for e in loras]
        assert len(set(map(tuple, vectors))) == len(set(found)) == 3


@pytest.mark.full
def test_a_classifier_takes_adapters(tmp_path):
    model = build_classifier(tmp_path / "model")
    with LLM(model, **OPTIONS) as llm:
        adapted, base = llm.classify(["rain"] * 2, lora_request=[lora(model, tmp_path, 1), None])
        assert adapted.outputs.probs != base.outputs.probs == llm.classify("rain")[0].outputs.probs
