"""The flags that vLLM has and llmkit lacks. An llmkit option of the same name takes precedence."""

from llmkit.config.vllm_flags.notices import NOTICES
from llmkit.config.vllm_flags.refusals import REFUSALS

GROUPS = (*NOTICES, *REFUSALS)
BY_NAME = {flag.name: (flag, group) for group in GROUPS for flag in group.flags}
