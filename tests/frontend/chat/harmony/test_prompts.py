"""Recognising a harmony model, and rendering the histories that clients send."""

import re

import pytest

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import ConfigError
from llmkit.frontend.chat.harmony.detection import with_harmony_parsers, with_harmony_stops
from llmkit.frontend.chat.template import ChatOptions, ChatRenderer
from tests.support.harmony import harmony_tokenizer

USER = {"role": "user", "content": "Oslo?"}


@pytest.fixture(scope="module")
def harmony(tiny_model):
    return harmony_tokenizer(tiny_model)


@pytest.fixture(scope="module")
def render(harmony):
    renderer = ChatRenderer(harmony, FrontendConfig())
    return lambda messages, **options: renderer.render(messages, ChatOptions(**options))


def calling(*names, **fields):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return {"role": "assistant", "content": None, "tool_calls": calls} | fields


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"of {call_id}"}


def test_only_the_current_turn_keeps_its_reasoning(render):
    answer = {"role": "assistant", "content": "Sunny.", "reasoning": "stale"}
    earlier = [USER, calling("f", reasoning_content="stale"), result("f"), answer]
    now = [USER, calling("f", reasoning="one"), result("f"), calling("g", thinking="two")]
    prompt = render([*earlier, *now, result("g")])
    assert re.findall(r"analysis<\|message\|>(\w+)", prompt) == ["one", "two"]
    assert "Sunny." in prompt


def test_a_call_may_have_both_reasoning_and_text(render):
    prompt = render([USER, calling("f", reasoning="Hm.", content="I look."), result("f")])
    assert "analysis<|message|>Hm.\nI look.<|end|>" in prompt


@pytest.mark.parametrize("calls", [[calling("f", "g")], [calling("f"), calling("g")]])
@pytest.mark.parametrize("ids", ["fg", "gf", "xy"])
def test_each_call_is_followed_by_its_own_result(render, calls, ids):
    prompt = render([USER, *calls, *map(result, ids)])
    pairs = re.findall(r"to=functions\.(\w).*?<\|start\|>functions\.(\w).*?of (\w)", prompt)
    assert pairs == list(zip("fg", "fg", sorted(ids), strict=True))


def test_a_raw_reply_may_be_sent_back(render):
    raw = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi."
    prompts = [render([USER, {"role": "assistant", "content": c}, USER]) for c in (raw, "Hi.")]
    assert prompts[0] == prompts[1]


def test_a_tool_needs_no_description_and_may_have_any_default(render):
    parameters = {"properties": {"days": {"enum": [1, 7], "default": 7}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    assert re.search("default:? 7", render([USER], tools=[tool]))
    assert parameters["properties"]["days"]["default"] == 7


@pytest.mark.parametrize(
    ("given", "shown"), [("none", "low"), ("minimal", "low"), ("high", "high"), ("max", "high")]
)
def test_the_effort_is_one_that_the_model_knows(render, given, shown):
    assert f" {shown}" in render([USER], template_kwargs={"reasoning_effort": given})


def test_the_parsers_need_no_flags_and_others_are_refused(harmony, byte_level):
    config = with_harmony_parsers(FrontendConfig(), harmony)
    assert (config.tool_call_parser, config.reasoning_parser) == ("openai", "openai_gptoss")
    assert with_harmony_parsers(config, harmony) == config
    assert with_harmony_parsers(FrontendConfig(), byte_level) == FrontendConfig()
    with pytest.raises(ConfigError, match="--reasoning-parser qwen3 cannot read"):
        with_harmony_parsers(FrontendConfig(reasoning_parser="qwen3"), harmony)
    with pytest.raises(ConfigError, match="--tool-call-parser openai reads the harmony"):
        with_harmony_parsers(FrontendConfig(tool_call_parser="openai"), byte_level)


def test_call_and_return_stop_a_reply_and_end_does_not(harmony, byte_level):
    end, call, return_ = (harmony.added_ids[f"<|{name}|>"] for name in ("end", "call", "return"))
    assert with_harmony_stops({2, end}, harmony) == {2, call, return_}
    assert with_harmony_stops({2}, byte_level) == {2}
