"""Decides how to constrain and parse a harmony reply.

A reply that has a constraint is made to begin with one message of reasoning. A grammar then applies
to the next message: to all of it if tools may be called, and otherwise to the final channel's body.
"""

import re
from collections.abc import Mapping, Sequence

import msgspec

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import RequestError
from llmkit.frontend.chat.conversation import Conversation, OutputConstraint
from llmkit.frontend.chat.harmony import markers
from llmkit.frontend.chat.harmony.grammar import call_grammar
from llmkit.frontend.chat.harmony.parser import HarmonyFormat
from llmkit.frontend.chat.tools import callable_tools, enforced_schemas, instead_of_calls
from llmkit.frontend.checks import short_repr
from llmkit.frontend.constraints.params import Reasoning, StructuredOutputsParams
from llmkit.frontend.tokenization.tokenizer import Tokenizer

_NAME = re.compile(r"[^\s<{]+")  # any other character would end the name in a header
_MAX_HEADER_TOKENS = 64


class HarmonyPlan(msgspec.Struct, frozen=True):
    """How to parse a reply, and what to enforce."""

    reply_format: HarmonyFormat
    constraint: OutputConstraint
    budget: int | None
    forbids_calls: bool = False  # the model is shown tools that it may not call
    has_call_grammar: bool = False  # the constraint covers the message's header too


def plan_harmony(
    conversation: Conversation, config: FrontendConfig, added_ids: Mapping[str, int]
) -> HarmonyPlan:
    """Plans the tool calls. A grammar is used unless the model is free to write anything."""
    mode, functions = callable_tools(conversation)
    constraint = conversation.constraint
    # The template has no switch for reasoning, so turning it off leaves its message empty.
    is_off = conversation.thinking_switch(config.default_chat_template_kwargs) is False
    budget = 0 if is_off else conversation.thinking_token_budget
    if conversation.continue_final_message and mode in ("required", "named"):
        raise RequestError(
            "tool_choice asks for a call, but this model cannot call a tool in an answer that it "
            "continues. End messages with a user's message or a tool's result.",
            "tool_choice",
        )
    if mode == "none" or conversation.continue_final_message:
        return HarmonyPlan(HarmonyFormat(), constraint, budget, bool(conversation.tools))
    if unfit := [each.name for each in functions if not _NAME.fullmatch(each.name)]:
        raise RequestError(
            f"In tools, this model cannot call {short_repr(unfit[0])}. A name must not be empty, "
            "or have white space, < or {.",
            "tools",
        )
    reply_format = HarmonyFormat(
        schemas={each.name: each.parameters or {} for each in functions},
        parallel=conversation.parallel_tool_calls,
    )
    is_limited = len(functions) < len(conversation.tools) or any(each.strict for each in functions)
    # A budget needs the grammar too, or the model could begin a second message of reasoning.
    if mode == "auto" and not is_limited and constraint.params is None and budget is None:
        return HarmonyPlan(reply_format, constraint, budget)
    otherwise = instead_of_calls(mode, constraint)
    grammar = call_grammar(enforced_schemas(mode, functions), added_ids, otherwise)
    constraint = OutputConstraint("tools", StructuredOutputsParams(grammar=grammar))
    return HarmonyPlan(reply_format, constraint, budget, has_call_grammar=True)


def plan_analysis(
    plan: HarmonyPlan, tokenizer: Tokenizer, prompt: Sequence[int], *, constrained: bool
) -> tuple[HarmonyFormat, Reasoning | None]:
    """Completes the plan's format, and returns the tokens to force around the reasoning."""
    header = _open_header(tokenizer, prompt)
    reply_format = msgspec.structs.replace(
        plan.reply_format, open_header=header, constrained=constrained
    )
    is_answering = header == markers.ROLE + markers.FINAL_HEADER and not plan.has_call_grammar
    if is_answering or not (constrained or plan.forbids_calls or plan.budget is not None):
        return reply_format, None
    if header not in (markers.ROLE, markers.ROLE + markers.ANALYSIS_HEADER):
        raise RequestError(
            "With this model, a structured output, tool_choice or a limit on reasoning needs a "
            f"prompt that ends in {markers.START}{markers.ROLE}. Set add_generation_prompt.",
            "add_generation_prompt",
        )

    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    end = markers.NEXT_MESSAGE + ("" if plan.has_call_grammar else markers.FINAL_HEADER)
    return reply_format, Reasoning(
        start_token_ids=encode(markers.ANALYSIS_HEADER) if header == markers.ROLE else (),
        end_token_ids=encode(end),
        budget=plan.budget,
        forces_markers=True,
        banned_token_ids=tuple(
            tokenizer.added_ids[each] for each in markers.STRUCTURE if each != markers.END
        ),
    )


def _open_header(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    """Returns the header of the message in which the prompt ends, or "" if it ends after one."""
    ids = tokenizer.added_ids
    bounds = {ids[each] for each in (markers.START, markers.END, *markers.STOPS)}
    last = next((i for i in reversed(range(len(prompt))) if prompt[i] in bounds), None)
    if last is None or prompt[last] != ids[markers.START]:
        return ""
    text = "".join(map(tokenizer.token_text, prompt[last + 1 : last + 1 + _MAX_HEADER_TOKENS]))
    header, marker, _ = text.partition(markers.MESSAGE)
    return header + marker
