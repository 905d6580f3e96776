import json

import numpy as np
import pytest

from llmkit import ConfigError, RequestError, SamplingParams
from llmkit.config.frontend import FrontendConfig
from llmkit.engine.request import TokenLogprobs
from llmkit.frontend.inputs.defaults import load_defaults
from llmkit.frontend.inputs.planner import RequestPlanner
from llmkit.frontend.logprobs import by_token_id, top_alternatives
from llmkit.protocol.openai.completions import completion_logprobs


def planner(seed=0):
    eos = frozenset({2, 99})
    return RequestPlanner(
        vocab_size=10, max_model_len=50, max_logprobs=20, eos_token_ids=eos, seed=seed
    )


@pytest.mark.parametrize("name", SamplingParams.__struct_fields__)
@pytest.mark.parametrize(
    "value",
    [float("nan"), float("-inf"), 10**5000, -(2**70), object(), b"a", [None], {"a": 1}, 1j],
    ids=lambda value: type(value).__name__,
)
def test_every_field_refuses_nonsense_by_name(name, value):
    with pytest.raises(RequestError, match=name) as refused:
        SamplingParams(**{name: value})
    assert refused.value.param == name


@pytest.mark.parametrize(
    "fields",
    [
        {"n": True},
        {"seed": False},
        {"max_tokens": 2.0},
        {"temperature": None},
        {"ignore_eos": 1},
        {"stop": "\udfff"},
        {"stop": "a", "detokenize": False},
        {"logit_bias": {1: float("inf")}},
    ],
    ids=ascii,
)
def test_near_misses_are_refused(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        SamplingParams(**fields)


def test_numpy_values_become_plain_ones():
    params = SamplingParams(top_k=np.int64(3), top_p=np.float32(0.5), stop_token_ids=np.arange(2))
    assert json.dumps([params.top_k, params.top_p, params.stop_token_ids]) == "[3, 0.5, [0, 1]]"


def test_a_clone_shares_nothing_and_is_checked_again():
    params = SamplingParams(stop=["a"])
    params.clone().stop.append("b")
    assert params.stop == ["a"]
    params.top_p = 7
    with pytest.raises(RequestError, match="top_p"):
        params.clone()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logprobs": -2}, "logprobs"),
        ({"logprob_token_ids": [1] * 257}, "logprob_token_ids"),
        ({"logprob_token_ids": [1], "max_tokens": 0}, "logprob_token_ids"),
        ({"logprob_token_ids": [1], "logprobs": 2}, "logprobs"),
        ({"logprobs": -1, "max_tokens": None}, "logprobs"),
        ({"logprobs": -1, "max_tokens": 65, "n": 2}, "logprobs"),
        ({"prompt_logprobs": -1, "n": 2}, "prompt_logprobs"),
    ],
)
def test_logprobs_are_bounded(fields, param):
    unlimited = RequestPlanner(
        vocab_size=2**17, max_model_len=4096, max_logprobs=-1, eos_token_ids=frozenset(), seed=0
    )
    most = SamplingParams(logprobs=-1, prompt_logprobs=-1, max_tokens=128)
    [[plan]] = unlimited.plan([129], most)
    assert (plan.logprobs, plan.prompt_logprobs) == (2**17, 2**17)
    with pytest.raises(RequestError, match=param) as refused:
        unlimited.plan([129], SamplingParams(**fields))
    assert refused.value.param == param


def test_listed_and_all_tokens_are_never_cut_short():
    top = TokenLogprobs(7, -3.0, 9, [1, 2], [-0.5, -1.5])
    listed = TokenLogprobs(7, -3.0, 9, [1, 2], [-0.5, -1.5], [4, 6])
    assert [len(list(top_alternatives(top, count))) for count in (0, 1, -1)] == [0, 1, 2]
    ranks = {token: each.rank for token, each in by_token_id(listed, None, 0).items()}
    assert ranks == {7: 9, 1: 4, 2: 6}


def test_a_plan_is_safe_for_float32_and_the_vocabulary():
    params = SamplingParams(
        temperature=1e-9, top_p=1e-300, top_k=10**9, logprobs=20, logit_bias={3: -1e300}, seed=-2
    )
    [[plan]] = planner().plan([40], params)
    assert (plan.temperature, plan.top_k, plan.logprobs) == (0.01, 0, 10)
    assert (plan.logit_bias, plan.seed, plan.max_tokens) == ({3: -100}, 2**64 - 2, 10)
    assert plan.stop_token_ids == {2}
    assert np.float32(plan.top_p) > 0


def test_unseeded_requests_follow_from_the_global_seed():
    def seeds(source):
        return [plan.seed for each in source.plan([1] * 3, SamplingParams(n=2)) for plan in each]

    assert seeds(planner(1)) == seeds(planner(1))
    assert len({*seeds(planner(1)), *seeds(planner(2))}) == 12


def test_tokens_that_read_the_same_do_not_hide_the_best():
    entry = TokenLogprobs(7, float("-inf"), 9, [1, 2], [-0.5, -1.5])
    written = completion_logprobs([7], [entry], [0], 2, lambda _: "\ufffd")
    assert (written.token_logprobs, written.top_logprobs) == ([-9999.0], [{"\ufffd": -0.5}])


@pytest.fixture
def folder(tmp_path):
    values = {"temperature": 0.6, "top_k": None, "max_new_tokens": 30, "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(values))
    return tmp_path


def test_the_models_defaults_fill_only_what_is_left_out(folder):
    defaults = load_defaults(FrontendConfig(), folder)
    assert defaults.fill(temperature=None) == SamplingParams(temperature=0.6, max_tokens=30)
    given = {"temperature": 0, "max_tokens": 99}
    assert defaults.fill(**given) == SamplingParams(**given)
    assert defaults.within(20).fill().max_tokens == 20


def test_vllm_means_no_defaults(folder):
    defaults = load_defaults(FrontendConfig(generation_config="vllm"), folder)
    assert defaults.fill() == SamplingParams(max_tokens=None)


def test_a_length_that_the_operator_sets_is_a_cap(folder):
    override = FrontendConfig(override_generation_config={"max_new_tokens": 5, "top_p": 0.5})
    expected = SamplingParams(temperature=0.6, top_p=0.5, max_tokens=5)
    assert load_defaults(override, folder).fill(max_tokens=99) == expected
    explicit = FrontendConfig(generation_config=str(folder))
    assert load_defaults(explicit, folder / "elsewhere").fill(max_tokens=99).max_tokens == 30


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"override_generation_config": {"num_beams": 2}}, "cannot set 'num_beams'"),
        ({"override_generation_config": {"top_p": 2}}, "override-generation-config, top_p must"),
        ({"generation_config": "no-such-folder"}, "Cannot read no-such-folder"),
    ],
)
def test_bad_defaults_fail_at_the_start(folder, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load_defaults(FrontendConfig(**options), folder)
