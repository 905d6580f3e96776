"""The declarations of every `--tool-call-parser` and `--reasoning-parser`.

`--tool-call-parser openai` is not here: the `harmony` package parses that format.
"""

from dataclasses import replace

from llmkit.frontend.chat.harmony.markers import ANALYSIS_HEADER, END
from llmkit.frontend.chat.parsers.gemma_arguments import STRING_DELIMITER
from llmkit.frontend.chat.parsers.layout import CallFormat
from llmkit.frontend.chat.parsers.reasoning import ReasoningFormat

_HERMES = CallFormat(
    markers=("<tool_call>", "</tool_call>"),
    call='<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    separator="\n",
)
_LLAMA = CallFormat(
    markers=("<|python_tag|>",),
    hint="<|python_tag|>",
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    separator="; ",
)
_MISTRAL_LIST = CallFormat(
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    lead="[TOOL_CALLS][",
    call='{"name": "NAME", "arguments": ARGUMENTS}',
    separator=", ",
    trail="]",
    optional=("[",),
    ids="short",
)
_MISTRAL = CallFormat(
    markers=_MISTRAL_LIST.markers,
    call="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    optional=("[ARGS]",),
    id_marker="[CALL_ID]",
    ids="short",
    older=_MISTRAL_LIST,
)
_QWEN_CODER = CallFormat(
    markers=("<tool_call>", "</tool_call>"),
    call="<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    arguments="<parameter=KEY>\nVALUE\n</parameter>\n",
    separator="\n",
    optional=("<tool_call>",),
    enforced_as=_HERMES,  # it has the same markers
)
_GLM = CallFormat(
    markers=(*_HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    call="<tool_call>NAME\nARGUMENTS</tool_call>",
    arguments="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    separator="\n",
    enforced_as=_HERMES,
)
_SEED = CallFormat(
    markers=("<seed:tool_call>", "</seed:tool_call>"),
    call="<seed:tool_call>\n<function=NAME>\nARGUMENTS</function>\n</seed:tool_call>",
    arguments="<parameter=KEY>VALUE</parameter>\n",
    separator="\n",
    optional=("<seed:tool_call>",),
)
_MINIMAX = CallFormat(
    markers=("<minimax:tool_call>", "</minimax:tool_call>"),
    lead="<minimax:tool_call>\n",
    call='<invoke name="NAME">\nARGUMENTS</invoke>\n',
    arguments='<parameter name="KEY">VALUE</parameter>\n',
    trail="</minimax:tool_call>",
    optional=("<minimax:tool_call>",),
)
_KIMI = CallFormat(
    markers=(
        *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ),
    lead="<|tool_calls_section_begin|>",
    call=(
        "<|tool_call_begin|>functions.NAME:INDEX"
        "<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>"
    ),
    trail="<|tool_calls_section_end|>",
    optional=("<|tool_calls_section_begin|>", "functions."),
    ids="numbered",
)
# DeepSeek's markers have full-width bars.
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _SEP, _CALL_END = (
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("calls▁begin", "calls▁end", "call▁begin", "sep", "call▁end")
)
_DEEPSEEK_V31 = CallFormat(
    markers=(_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _SEP, _CALL_END),
    lead=_CALLS_BEGIN,
    call=f"{_CALL_BEGIN}NAME{_SEP}ARGUMENTS{_CALL_END}",
    trail=_CALLS_END,
    optional=(_CALLS_BEGIN,),
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    call=f"{_CALL_BEGIN}function{_SEP}NAME\n```json\nARGUMENTS\n```{_CALL_END}",
    separator="\n",
)
_PYTHONIC = CallFormat(
    lead="[",
    call="NAME(ARGUMENTS)",
    arguments="python",
    separator=", ",
    trail="]",
    enforced_as=CallFormat(lead="[", call="NAME(**ARGUMENTS)", separator=", ", trail="]"),
)
_GEMMA = CallFormat(
    markers=("<|tool_call>", "<tool_call|>", STRING_DELIMITER),
    call="<|tool_call>call:NAMEARGUMENTS<tool_call|>",
    arguments="gemma",
    optional=("call:",),
)

CALL_FORMATS = {
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v31": _DEEPSEEK_V31,
    "gemma4": _GEMMA,
    "glm45": _GLM,
    "glm47": _GLM,
    "hermes": _HERMES,
    "kimi_k2": _KIMI,
    "llama3_json": _LLAMA,
    "minimax_m2": _MINIMAX,
    "mistral": _MISTRAL,
    "pythonic": _PYTHONIC,
    "qwen3_coder": _QWEN_CODER,
    "qwen3_json": _HERMES,
    "qwen3_xml": _QWEN_CODER,
    "seed_oss": _SEED,
}
DEFAULT_CALL_FORMAT = _LLAMA  # for a server with no parser, since it needs no marker

REASONING_FORMATS = {
    "deepseek_r1": ReasoningFormat(always=True),
    "deepseek_v3": ReasoningFormat(off_by_default=True),
    "gemma4": ReasoningFormat(start="<|channel>", label="thought", end="<channel|>", repeats=True),
    "glm45": ReasoningFormat(starts_on_new_line=True),
    "glm47": ReasoningFormat(starts_on_new_line=True),
    "kimi_k2": ReasoningFormat(always=True),
    "minimax_m2": ReasoningFormat(always=True),
    "openai_gptoss": ReasoningFormat(start=ANALYSIS_HEADER, end=END),  # for --reasoning-config
    "qwen3": ReasoningFormat(),
    "seed_oss": ReasoningFormat(start="<seed:think>", end="</seed:think>", always=True),
}
