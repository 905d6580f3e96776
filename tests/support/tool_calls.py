"""Writes tool calls as each model's chat template does, and reads them back as a client does."""

import itertools
import json

import pytest

from llmkit.frontend.chat.parsers.formats import CALL_FORMATS
from llmkit.frontend.chat.parsers.message import MessageParser, ReplyFormat

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "loud": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "place": {"$ref": "#/$defs/Place"},
    "size": {"enum": ["1", "2"]},
}
SCHEMAS = {"say": {"properties": PROPERTIES, "$defs": {"Place": {"type": "object"}}}, "wait": {}}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def hermes(calls):
    bodies = [dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def llama(calls):
    return "; ".join(dumps({"name": name, "parameters": arguments}) for name, arguments in calls)


def qwen(calls):
    def one(name, arguments):
        bare = {k: dumps(v) if isinstance(v, dict | list) else v for k, v in arguments.items()}
        body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in bare.items())
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"

    return "\n".join(one(*call) for call in calls)


def glm(calls, gap="\n"):
    def one(name, arguments):
        bare = {k: v if isinstance(v, str) else dumps(v) for k, v in arguments.items()}
        tags = [f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>" for k, v in bare.items()]
        return gap.join([f"<tool_call>{name}", *tags, "</tool_call>"])

    return gap.join(one(*call) for call in calls)


def mistral_list(calls):
    return "[TOOL_CALLS]" + dumps(
        [{"name": n, "arguments": a, "id": "abc123XYZ"} for n, a in calls]
    )


def mistral(calls, call_id=""):
    return "".join(f"[TOOL_CALLS]{n}{call_id}[ARGS]{dumps(a)}" for n, a in calls)


def seed(calls):
    def one(name, arguments):
        body = "".join(f"<parameter={k}>{v}</parameter>\n" for k, v in arguments.items())
        return f"<seed:tool_call>\n<function={name}>\n{body}</function>\n</seed:tool_call>"

    return "\n".join(one(*call) for call in calls)


def minimax(calls):
    def one(name, arguments):
        bare = {k: v if isinstance(v, str) else dumps(v) for k, v in arguments.items()}
        body = "".join(f'<parameter name="{k}">{v}</parameter>\n' for k, v in bare.items())
        return f'<invoke name="{name}">\n{body}</invoke>\n'

    return f"<minimax:tool_call>\n{''.join(one(*call) for call in calls)}</minimax:tool_call>"


def kimi(calls):
    body = "".join(
        f"<|tool_call_begin|>functions.{name}:{i}"
        f"<|tool_call_argument_begin|>{dumps(arguments)}<|tool_call_end|>"
        for i, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{body}<|tool_calls_section_end|>"


def deepseek(bodies, gap=""):
    calls = gap.join(
        f"<\uff5ctool▁call▁begin\uff5c>{body}<\uff5ctool▁call▁end\uff5c>" for body in bodies
    )
    return f"<\uff5ctool▁calls▁begin\uff5c>{calls}<\uff5ctool▁calls▁end\uff5c>"


def deepseek_v3(calls):
    return deepseek(
        [f"function<\uff5ctool▁sep\uff5c>{n}\n```json\n{dumps(a)}\n```" for n, a in calls], "\n"
    )


def deepseek_v31(calls):
    return deepseek(
        [f"{name}<\uff5ctool▁sep\uff5c>{dumps(arguments)}" for name, arguments in calls]
    )


def pythonic(calls, spell=repr):
    def one(name, arguments):
        return f"{name}({', '.join(f'{k}={spell(v)}' for k, v in arguments.items())})"

    return f"[{', '.join(one(*call) for call in calls)}]"


def gemma_value(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    if not isinstance(value, dict):
        return dumps(value)
    # The template leaves every key bare, but an arbitrary key can be read back only in delimiters.
    keys = [key if key.isidentifier() else gemma_value(key) for key in value]
    members = (f"{k}:{gemma_value(v)}" for k, v in zip(keys, value.values(), strict=True))
    return "{" + ",".join(members) + "}"


def gemma(calls):
    return "".join(f"<|tool_call>call:{n}{gemma_value(a)}<tool_call|>" for n, a in calls)


# Each writes calls as its models' chat templates do.
FORMATS = {
    "hermes": ("hermes", hermes),
    "llama": ("llama3_json", llama),
    "llama-tagged": ("llama3_json", lambda calls: "<|python_tag|>" + llama(calls)),
    "qwen": ("qwen3_coder", qwen),
    "glm-4.5": ("glm45", glm),
    "glm-4.7": ("glm45", lambda calls: glm(calls, "")),
    "mistral-list": ("mistral", mistral_list),
    "mistral": ("mistral", mistral),
    "mistral-ids": ("mistral", lambda calls: mistral(calls, "[CALL_ID]abc123XYZ")),
    "seed": ("seed_oss", seed),
    "minimax": ("minimax_m2", minimax),
    "kimi": ("kimi_k2", kimi),
    "deepseek-v3": ("deepseek_v3", deepseek_v3),
    "deepseek-v3.1": ("deepseek_v31", deepseek_v31),
    "gemma": ("gemma4", gemma),
    "pythonic": ("pythonic", pythonic),
    "pythonic-json": ("pythonic", lambda calls: pythonic(calls, json.dumps)),
}
each_format = pytest.mark.parametrize(("parser", "write"), FORMATS.values(), ids=FORMATS)


def layout_of(parser=None, **fields):
    return ReplyFormat(calls=CALL_FORMATS.get(parser), schemas=SCHEMAS, **fields)


def parse(pieces, reply_format):
    """(reasoning, content, calls, whether they are whole), gathered as a client would."""
    parser = MessageParser(reply_format)
    parts = [*map(parser.add, pieces[:-1]), parser.add(pieces[-1], last=True)]
    calls = []
    for piece in itertools.chain.from_iterable(part.calls for part in parts):
        if piece.id:
            calls.append((piece.name, ""))
        assert piece.index == len(calls) - 1
        calls[-1] = (calls[-1][0], calls[-1][1] + piece.arguments)
    reasoning, content = ("".join(getattr(p, k) for p in parts) for k in ("reasoning", "content"))
    return reasoning, content, calls, parser.made_calls


def read(text, reply_format):
    whole = parse([text], reply_format)
    assert parse([*text, ""], reply_format) == whole
    return whole
