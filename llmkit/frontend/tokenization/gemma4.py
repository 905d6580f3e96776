"""Recognises Gemma 4's tokenizer, whose published files do not all name its BOS and stop tokens."""

from collections.abc import Mapping

BOS = "<bos>"
# After its tool calls the model does not end its turn. It opens the first result instead.
STOPS = ("<turn|>", "<|tool_response>")


def is_gemma4(added_ids: Mapping[str, int]) -> bool:
    return all(token in added_ids for token in (BOS, "<|turn>", *STOPS))


def with_one_bos(token_ids: list[int], bos_id: int) -> list[int]:
    """Returns the ids with exactly one BOS at the start. Without it the model repeats itself."""
    start = next((i for i, id_ in enumerate(token_ids) if id_ != bos_id), len(token_ids))
    return token_ids if start == 1 else [bos_id, *token_ids[start:]]
