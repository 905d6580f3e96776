"""`Logprob`, which both `LLM` and the APIs return. Pickles refer to it by this module's path."""

import msgspec


class Logprob(msgspec.Struct, frozen=True, gc=False):
    """A token's log probability at one position, or what `--logprobs-mode` asks for."""

    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str | None


PromptLogprobs = list[dict[int, Logprob] | None]  # the first token has none
