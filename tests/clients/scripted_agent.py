"""A server whose model reasons at length, calls one tool, and answers once it sees the result."""

import json
from contextlib import contextmanager

from tests.support.scripted import build_scripted
from tests.support.servers import serve

RESULT, ANSWER = "sunny-41", "It is sunny."
REASONING = [f" step{number}" for number in range(120)]
CRASH_STEP = 60  # after the longest prompt's prefill, and before the reasoning ends

# As Qwen3.5's does, it rejects a later system message, and drops the reasoning of earlier turns.
TEMPLATE = """
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- for tool in tools or () %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('Only one.') }}{% endif %}
{{- '<|im_start|>' + m.role + '\\n' }}
{%- if m.reasoning and loop.index0 > last.user %}<think>{{ m.reasoning }}</think>{% endif %}
{{- '' + m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' }}
{%- set turn = namespace(result=none) %}
{%- for m in messages %}
{%- if m.role == 'assistant' %}{% set turn.result = none %}{% endif %}
{%- if m.role == 'tool' %}{% set turn.result = m.content %}{% endif %}
{%- endfor %}
{%- if turn.result is not none %}{{ '<|seen|>' if 'RESULT' in turn.result else '<|unseen|>' }}
{%- endif %}
""".replace("RESULT", RESULT).strip()


@contextmanager
def serve_agent(folder, tiny_model, tool, arguments, *flags):
    """Its worker crashes in the middle of the first reply."""
    call = json.dumps({"name": tool, "arguments": arguments})
    script = [
        "<think>",
        *REASONING,
        "</think>",
        "<tool_call>",
        f"\n{call[:-9]}",
        f"{call[-9:]}\n",
        "</tool_call>",
    ]
    special = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|seen|>", "<|unseen|>"]
    answers = [["<|seen|>", ANSWER[:6], ANSWER[6:]], ["<|unseen|>", "The result is missing."]]
    sizes = {"hidden_size": 144, "num_hidden_layers": 1, "max_position_embeddings": 2**17}
    build_scripted(folder, tiny_model, script, special, answers, **sizes)
    with serve(
        folder,
        *("--served-model-name", "agent", "--chat-template", TEMPLATE, "--api-key", "secret"),
        *(
            "--enable-auto-tool-choice",
            "--tool-call-parser",
            "hermes",
            "--reasoning-parser",
            "qwen3",
        ),
        *("--kv-cache-memory-bytes", "256M", "--no-spare-workers"),
        *("--inject-fault", f"segfault:step={CRASH_STEP}", *flags),
    ) as server:
        server.http.headers["x-api-key"] = "secret"
        yield server
        assert "Traceback" not in server.log.partition("SIGSEGV")[0], server.log
        assert len(server.http.get("/status").json()["incidents"]) == 1, server.log
