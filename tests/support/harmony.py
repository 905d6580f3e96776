"""A tokenizer and a small chat template in the harmony format."""

from llmkit.frontend.chat.harmony.markers import MARKERS
from llmkit.frontend.tokenization.tokenizer import Tokenizer

# It has the limits of gpt-oss's template: it shows one call of a message, names a result after the
# latest call, fails on a call with both content and thinking, and joins values to text unconverted.
TEMPLATE = (
    "{% set latest = namespace(name='') %}"
    "<|start|>system<|message|>effort {{ reasoning_effort | default('medium') }}"
    "{% for t in tools or () %}{{ ' tool ' + t.function.name + t.function.description }}"
    "{% for p in (t.function.parameters or {}).get('properties', {}).values() if p.enum %}"
    "{{ ' default ' + p.default }}{% endfor %}{% endfor %}<|end|>"
    "{% for m in messages %}"
    "{% if m.role == 'assistant' %}"
    "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    "{% set thought = m.thinking or (m.tool_calls and m.content) %}"
    "{% if thought %}<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>"
    "{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set latest.name = f.name %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% else %}<|start|>{{ 'functions.' + latest.name if m.role == 'tool' else m.role }}"
    "{{ '<|message|>' + m.content }}<|end|>{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def harmony_tokenizer(tiny_model):
    from transformers import PreTrainedTokenizerFast

    pretrained = PreTrainedTokenizerFast.from_pretrained(tiny_model)
    pretrained.add_tokens(list(MARKERS), special_tokens=True)
    pretrained.chat_template = TEMPLATE
    return Tokenizer(pretrained)
