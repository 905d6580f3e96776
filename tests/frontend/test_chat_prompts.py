import asyncio
import json
import threading

import pytest

from llmkit import LLM
from llmkit.config.frontend import FrontendConfig
from llmkit.config.options import build_section
from llmkit.errors import ConfigError, RequestError
from llmkit.frontend.chat.template import ChatOptions, ChatRenderer, load_chat_template
from llmkit.frontend.inputs.prompts import PromptEncoder, Truncation, text_and_offsets

TEMPLATE = (
    "{% for m in messages %}\n{% generation %}é{{ m.content }}{% endgeneration %}\n{% endfor %}"
)
AS_JSON = "{{ messages | tojson }}"
PARTS = [{"type": "text", "text": "a"}, {"type": "input_text", "text": "b"}]
LOOP = "{% for part in m.content %}<{{ part.text }}>{% endfor %}"


@pytest.fixture
def render(byte_level):
    def call(template, messages, variables=None, **config):
        options = ChatOptions(template=template, template_kwargs=variables or {})
        return ChatRenderer(byte_level, FrontendConfig(**config)).render(messages, options)

    return call


@pytest.mark.parametrize(
    ("body", "chosen", "expected"),
    [
        ("{{ m.content }}", "auto", "a\nb|c|"),
        ("{{ '' + m.content }}", "auto", "a\nb|c|"),
        (LOOP, "auto", "<a><b>|<c>|"),
        (
            "{% if m.content is string %}{{ m.content }}{% else %}" + LOOP + "{% endif %}",
            "auto",
            "<a><b>|c|",
        ),
        ("{{ m.content is string }}", "string", "True|True|"),
        ("{{ m.content | length }}", "openai", "2|1|"),
    ],
)
def test_content_takes_the_form_that_the_template_reads(render, body, chosen, expected):
    messages = [{"role": "user", "content": PARTS}, {"role": "user", "content": "c"}]
    template = "{% for m in messages %}" + body + "|{% endfor %}"
    assert render(template, messages, chat_template_content_format=chosen) == expected


def test_history_has_the_shape_that_templates_expect(render):
    call = {"id": "call_1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": "a", "tool_calls": []},
        {
            "role": "assistant",
            "content": None,
            "reasoning": "r",
            "tool_calls": [call],
            "audio": None,
        },
        {"role": "tool", "content": "2", "tool_call_id": "call_1"},
    ]
    system, assistant, tool = json.loads(render(AS_JSON, messages, tool_call_parser="mistral"))
    [read] = assistant.pop("tool_calls")
    assert system == {"role": "system", "content": "a"}
    assert (assistant["content"], assistant["reasoning_content"]) == ("", "r")
    assert "audio" not in assistant
    assert read["function"] == {"name": "f", "arguments": {"a": 1}}
    assert read["id"] == tool["tool_call_id"] and read["id"].isalnum() and len(read["id"]) == 9


def test_a_requests_variables_win_over_the_defaults(render):
    hello, defaults = [{"role": "user", "content": ""}], {"a": 1, "b": 1}
    assert render("{{ a }}{{ b }}", hello, {"b": 2}, default_chat_template_kwargs=defaults) == "12"
    with pytest.raises(ConfigError, match="cannot set tokenize"):
        render(AS_JSON, hello, default_chat_template_kwargs={"tokenize": True})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_template_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "t.jinja").write_text(TEMPLATE, encoding, newline=newline)
    assert load_chat_template(str(path)) == load_chat_template(TEMPLATE) == TEMPLATE


def test_a_template_is_taken_out_of_a_json_file(tmp_path):
    (path := tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert load_chat_template(str(path)) == TEMPLATE


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (None, "No such file"),
        (b"", "not a Jinja template"),
        (b"{{ a }}\n{% for %}", "error on line 2"),
        (TEMPLATE.encode("cp1252"), "not UTF-8"),
        (b"{{ a }}\0", "holds a NUL"),
    ],
)
def test_a_bad_template_file_is_refused_with_its_cause(tmp_path, data, complaint):
    if data is not None:
        (tmp_path / "t.jinja").write_bytes(data)
    with pytest.raises(ConfigError, match=complaint):
        load_chat_template(str(tmp_path / "t.jinja"))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_is_truncated_as_transformers_truncates_it(tokenizer, side, monkeypatch):
    text, encoder = "ab a é b " * 500, PromptEncoder(tokenizer, FrontendConfig(), 1000, 20)
    with pytest.raises(RequestError, match="cannot fit"):
        asyncio.run(encoder.encode([text]))
    [prompt] = asyncio.run(encoder.encode([text], truncation=Truncation(7, side)))
    monkeypatch.setattr(tokenizer.pretrained, "truncation_side", side)
    assert prompt.token_ids == tokenizer.pretrained.encode(text, truncation=True, max_length=7)


def test_long_prompts_leave_the_threads_to_short_ones(byte_level, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(
        byte_level, "encode", lambda text, **_: [int(text == "a" or release.wait())]
    )
    encoder = PromptEncoder(byte_level, FrontendConfig(), 1000, 10**6)

    async def scenario():
        long = asyncio.gather(*(encoder.encode(["b" * 300_000]) for _ in range(40)))
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(encoder.encode(["a"]), 60)
        finally:
            release.set()
            await long

    assert asyncio.run(scenario())[0].token_ids == [1]


@pytest.mark.parametrize(
    ("content", "tools", "pool"),
    [("a", [], "small"), ("a" * 2**19, [], "large"), ("a", [{"enum": [0] * 2**15}], "large")],
    ids=["short", "long message", "large tools"],
)
def test_a_chat_is_rendered_in_the_pool_for_its_size(byte_level, monkeypatch, content, tools, pool):
    monkeypatch.setattr(ChatRenderer, "render", lambda *_: threading.current_thread().name)
    encoder = PromptEncoder(byte_level, FrontendConfig(), 1000, 10**6)
    messages = [{"role": "user", "content": content}]
    assert pool in asyncio.run(encoder.render(messages, ChatOptions(tools=tools)))


@pytest.mark.parametrize("special", [False, True])
def test_a_long_text_gets_the_ids_that_transformers_gives_it(tokenizer, special):
    text = "ab é<s><|im_end|> 1\n" * 2000
    expected = tokenizer.pretrained.encode(text, add_special_tokens=special)
    assert tokenizer.encode(text, add_special_tokens=special) == expected


def test_options_that_could_do_nothing_are_refused():
    with pytest.raises(ConfigError, match="needs --tool-call-parser"):
        FrontendConfig(enable_auto_tool_choice=True)
    with pytest.raises(ConfigError, match=r"choose from .*hermes, "):
        build_section(FrontendConfig, {"tool_call_parser": "unknown"})
    with pytest.raises(ConfigError, match="LLM makes none"):
        LLM("unread", reasoning_parser="qwen3")


EACH = "{% for m in messages %}CHECK{{ m.role[0] }}:{{ m.content }}|{% endfor %}"
ONLY_FIRST = (
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('first') }}{% endif %}"
)
ALTERNATES = (
    "{% if loop.previtem and loop.previtem.role == m.role %}{{ raise_exception('a') }}{% endif %}"
)
KEEPS_THE_LAST = (
    "s:{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}|"
    + EACH.replace("messages", "messages if m.role != 'system'")
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (EACH, "s:a|s:b|u:c|s:d|"),
        (EACH.replace("CHECK", ONLY_FIRST), "s:a\n\nb|u:c|u:d|"),
        (KEEPS_THE_LAST, "s:a\n\nb|u:c|u:d|"),
        (EACH.replace("CHECK", ONLY_FIRST + ALTERNATES), "s:a\n\nb|u:c\n\nd|"),
    ],
    ids=["any", "only first", "keeps the last", "alternates"],
)
def test_no_system_message_is_lost_or_moved(render, template, expected):
    roles = ["system", "developer", "user", "system"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcd", strict=True)]
    assert render(template.replace("CHECK", ""), messages) == expected


@pytest.mark.parametrize(("asked", "shown"), [("low", "low"), ("medium", "high"), ("max", "high")])
def test_an_effort_that_the_template_rejects_becomes_the_nearest(render, asked, shown):
    template = (
        "{% if reasoning_effort | default('low') not in ('low', 'high') %}{{ raise_exception('') }}"
        "{% endif %}{{ messages[0].content }}{{ reasoning_effort }}"
    )
    assert render(template, [{"role": "user", "content": ""}], {"reasoning_effort": asked}) == shown


def test_what_clients_send_back_is_rendered(render):
    call = {"id": "x", "function": {"name": "f", "arguments": '{"q": "ri'}}
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": None}]
    messages = [
        {"role": "assistant", "content": parts, "refusal": "No.", "tool_calls": [call]},
        {"role": "tool", "content": None, "tool_call_id": "x"},
    ]
    assistant, tool = json.loads(render(AS_JSON, messages, tool_call_parser="kimi_k2"))
    assert (assistant["content"], assistant["reasoning"], tool["content"]) == ("No.", "hm", "")
    assert assistant["tool_calls"][0]["function"]["arguments"] == {"INVALID_JSON": '{"q": "ri'}
    assert assistant["tool_calls"][0]["id"] == tool["tool_call_id"] == "functions.f:0"


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_truncated_text_is_echoed_without_a_bos(tokenizer, side):
    encoder = PromptEncoder(tokenizer, FrontendConfig(), 1000, 100)
    [prompt] = asyncio.run(encoder.encode(["ab " * 9], truncation=Truncation(3, side)))
    text, offsets = text_and_offsets(tokenizer, prompt)
    assert text.strip() and text.strip() in "ab " * 9 and len(offsets) == 3
