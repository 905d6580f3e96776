import asyncio
import copy
import math
import os
import signal

import pytest
from msgspec.structs import replace

from llmkit import (
    AsyncEngineArgs,
    AsyncLLM,
    ConfigError,
    EngineError,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    TokensPrompt,
)
from tests.support.rig import until

SMALL = {"kv_cache_memory_bytes": "16M", "max_model_len": 2000, "spare_workers": False}
SCORED = SamplingParams(n=2, seed=1, max_tokens=30, ignore_eos=True, logprobs=2, prompt_logprobs=1)
LONG = SamplingParams(n=8, seed=1, max_tokens=1990, ignore_eos=True, logit_bias={497: -100})


@pytest.fixture(scope="module")
def engine(tiny_model):
    arguments = AsyncEngineArgs(model=tiny_model, inject_fault="nan:token=497+498+499", **SMALL)
    arguments.logprobs_mode, arguments.max_logprobs = "processed_logprobs", -1
    opened = AsyncLLM.from_engine_args(copy.deepcopy(arguments))
    yield opened
    opened.shutdown()


def in_service(engine, work):
    async def run(service):
        return work(service.engine)

    return engine._background.call(run)


def load_of(engine):
    return in_service(engine, lambda inner: inner.stats().running + inner.stats().waiting)


async def collect(stream):
    return [output async for output in stream]


def run(engine, params, kind="FINAL_ONLY", prompt="the rain"):
    params = replace(params, output_kind=RequestOutputKind[kind])
    return asyncio.run(collect(engine.generate(prompt, params, "id")))


def test_every_kind_of_output_has_the_same_content(engine):
    [whole] = run(engine, SCORED)
    assert whole.finished and [len(each.token_ids) for each in whole.outputs] == [30, 30]
    growing, deltas = run(engine, SCORED, "CUMULATIVE"), run(engine, SCORED, "DELTA")
    assert growing[-1] == whole
    for outputs in (growing, deltas):
        assert [each.finished for each in outputs] == [False] * (len(outputs) - 1) + [True]
    for output in growing:
        count = sum(len(each.token_ids) for each in output.outputs)
        assert count == output.metrics.num_generation_tokens
    assert [each.prompt_logprobs for each in deltas if each.prompt_logprobs] == [
        whole.prompt_logprobs
    ]
    for wanted in whole.outputs:
        parts = [each for output in deltas for each in output.outputs if each.index == wanted.index]
        assert "".join(part.text for part in parts) == wanted.text
        assert [id_ for part in parts for id_ in part.token_ids] == wanted.token_ids
        assert [at for part in parts for at in part.logprobs] == wanted.logprobs
        last = parts[-1]
        assert (last.cumulative_logprob, last.finish_reason) == (
            wanted.cumulative_logprob,
            "length",
        )


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_an_abort_ends_only_its_stream(engine, kind):
    async def main():
        params = replace(LONG, output_kind=kind)
        reading = asyncio.create_task(collect(engine.generate("a", params, "doomed")))
        await until(lambda: load_of(engine))
        other = asyncio.create_task(collect(engine.generate("the rain", SCORED, "id")))
        await asyncio.sleep(0)
        await engine.abort(["doomed", "unknown"])
        return await reading, await other

    (*earlier, last), other = asyncio.run(main())
    assert last.finished and not any(output.finished for output in earlier)
    assert [each.finish_reason for each in last.outputs] == ["abort"] * 8
    assert other[-1] == run(engine, SCORED)[0]
    assert load_of(engine) == 0


def test_an_abort_right_after_the_start(engine):
    async def main():
        params = replace(LONG, prompt_logprobs=0)
        reading = asyncio.create_task(collect(engine.generate([5] * 1500, params, "early")))
        await asyncio.sleep(0)
        await engine.abort("early")
        return await reading

    last = asyncio.run(main())[-1]
    assert last.finished and {each.finish_reason for each in last.outputs} == {"abort"}


def test_an_abort_releases_the_text_held_for_a_stop_string(engine):
    [token] = engine.get_tokenizer().encode("a")
    params = replace(LONG, allowed_token_ids=[token], stop="a" * 1000 + "b")

    async def main():
        stream = engine.generate("a", params, "held")
        await anext(stream)
        await engine.abort("held")
        return (await collect(stream))[-1].outputs[0]

    choice = asyncio.run(main())
    assert choice.token_ids and choice.text == "a" * len(choice.token_ids)


@pytest.mark.parametrize("how", ["close", "cancel", "cancel at once"])
def test_leaving_a_stream_aborts_its_request(engine, how):
    async def main():
        stream = engine.generate("a", LONG, "left")
        if how != "cancel at once":
            await anext(stream)
        if how == "close":
            await stream.aclose()
            return
        reading = asyncio.create_task(collect(stream))
        await asyncio.sleep(0)
        reading.cancel()
        await asyncio.wait([reading])

    asyncio.run(main())
    run(engine, SamplingParams(max_tokens=1))  # by now, a prompt that was being tokenized is done
    assert load_of(engine) == 0


@pytest.mark.parametrize(
    ("param", "arguments"),
    [
        ("prompt", ("", SCORED, "id")),
        ("prompt", (["a", "b"], SCORED, "id")),
        ("sampling_params", ("a", None, "id")),
        ("request_id", ("a", SCORED, 7)),
        ("logprob_token_ids", ("a", SamplingParams(logprob_token_ids=[503]), "id")),
    ],
)
def test_bad_input_is_refused(engine, param, arguments):
    with pytest.raises(RequestError, match=param):
        asyncio.run(collect(engine.generate(*arguments)))


def test_a_request_that_fails_raises_in_its_stream(engine):
    with pytest.raises(EngineError) as raised:
        run(engine, SCORED, prompt=TokensPrompt(prompt_token_ids=[497, 498, 499]))
    assert raised.value.incident_id


def test_the_logprobs_options_reach_the_worker(engine):
    params = SamplingParams(seed=1, max_tokens=5, allowed_token_ids=[7, 63], ignore_eos=True)
    [whole] = run(engine, replace(params, logprobs=-1, prompt_logprobs=-1))
    assert {len(at) for at in whole.prompt_logprobs[1:] + whole.outputs[0].logprobs} == {503}
    [listed] = run(engine, replace(params, logprob_token_ids=[63, 400, 7]))
    for few, every in zip(listed.outputs[0].logprobs, whole.outputs[0].logprobs, strict=True):
        assert few == {token: every[token] for token in (63, 400, 7)}
        assert math.exp(few[7].logprob) + math.exp(few[63].logprob) == pytest.approx(1)
        assert few[400].logprob == -9999


def test_metrics_count_preemptions(engine):
    async def main():
        stream = engine.generate("a", replace(LONG, n=1), "preempted")
        before = await anext(stream)
        await engine._background.call_async(lambda service: service.engine.reset_prefix_cache(True))
        await engine.abort("preempted")
        return before, (await collect(stream))[-1]

    assert [each.metrics.num_preemptions for each in asyncio.run(main())] == [0, 1]


def test_options_are_checked_as_for_llm(tiny_model):
    with pytest.raises(ConfigError, match="did you mean 'max_model_len'"):
        AsyncLLM.from_engine_args(AsyncEngineArgs(tiny_model, max_model_length=10))


@pytest.mark.full
def test_a_stream_goes_on_through_a_kill(engine):
    params = replace(SCORED, max_tokens=1000, logit_bias={497: -100})

    async def main():
        stream = engine.generate("the rain", params, "id")
        assert not (await anext(stream)).finished
        os.kill(in_service(engine, lambda inner: inner.status().workers[0].pid), signal.SIGKILL)
        return (await collect(stream))[-1]

    assert [asyncio.run(main())] == run(engine, params)
    assert in_service(engine, lambda inner: inner.status().incidents[-1].kind) == "crash"


@pytest.mark.full
def test_a_shutdown_fails_open_streams_and_later_ones(tiny_model):
    async def main():
        async with AsyncLLM(tiny_model, **SMALL) as engine:
            reading = asyncio.create_task(collect(engine.generate("a", LONG, "open")))
            await until(lambda: load_of(engine))
        with pytest.raises(EngineError):
            await reading
        with pytest.raises(EngineError, match="closed"):
            await anext(engine.generate("a", LONG, "late"))
        await engine.abort("open")

    asyncio.run(main())
