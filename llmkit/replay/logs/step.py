"""Reads the step that vLLM 0.9 and later print when the engine fails.

The text is neither Python nor JSON: ids come with and without quotes, and `false` beside `None`.
"""

import re
from collections.abc import Iterable

from llmkit.replay.logs.crash import LogRequest

STEP_END = "total_num_scheduled_tokens="
_LONGEST_PROMPT = 2000

_DOCKER_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z ")  # put in every 16 KiB
_ID = r"""['"]?([^,'"]{1,300})['"]?"""
_NUMBER = r"(\d{1,9})(?!\d)"
_ONE_REQUEST = re.compile(rf"req_id={_ID},")
_COMPUTED = re.compile(rf",num_computed_tokens={_NUMBER}[,)]")
_PROMPT_LENGTH = re.compile(rf"prompt_token_ids_len={_NUMBER},")
_CACHED_IDS = re.compile(r"CachedRequestData\(req_ids=\[([^\]]*)")
_CACHED_COMPUTED = re.compile(r",num_computed_tokens=\[([\d,]*)")
_SCHEDULED = re.compile(r"[,(]num_scheduled_tokens={([^}]*)")
_COUNT = re.compile(rf"{_ID}:{_NUMBER}")
_TOTAL = re.compile(STEP_END + _NUMBER + "[,)]")
_PROMPT = re.compile(r"""equest (\S{1,300}?)(?: details)?: prompt: (['"].*)""")
_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1)[^\\])*)""")


def read_step(text: str) -> tuple[list[LogRequest], list[str]]:
    """Return the step's requests, and notes on whatever is missing from the logged text."""
    text = "".join(_DOCKER_TIME.sub("", text).split())  # wrapping adds and drops spaces
    contexts, prompt_lengths = _read_contexts(text)
    scheduled = _read_scheduled(text)
    total = _TOTAL.search(text)
    requests = [
        LogRequest(name, computed, scheduled[name], new)
        for name, (computed, new) in contexts.items()
        if name in scheduled
    ]
    if total and int(total[1]) == sum(request.scheduled_tokens for request in requests):
        return requests, [] if requests else ["The logged step is empty."]
    if not contexts:
        return [], ["The logged step is cut short or altered, and names no request in full."]
    requests += [
        LogRequest(name, computed, max(prompt_lengths.get(name, 0) - computed, 1), new)
        for name, (computed, new) in contexts.items()
        if name not in scheduled
    ]
    note = "The logged step is cut short or altered, so requests may be missing."
    if estimated := len(contexts.keys() - scheduled.keys()):
        note += (
            f" The scheduled tokens of {estimated} are estimates: the rest of a new prompt, or 1."
        )
    return requests, [note]


def _read_contexts(text: str) -> tuple[dict[str, tuple[int, bool]], dict[str, int]]:
    contexts, prompt_lengths = {}, {}
    parts = re.split(r"(New|Cached)RequestData\(", text)
    for kind, body in zip(parts[1::2], parts[2::2], strict=True):
        if (name := _ONE_REQUEST.match(body)) and (computed := _COMPUTED.search(body)):
            contexts[name[1]] = (int(computed[1]), kind == "New")
            if length := _PROMPT_LENGTH.search(body):
                prompt_lengths[name[1]] = int(length[1])
    # From 0.9.2 on, one record holds all the running requests, as columns.
    if (ids := _CACHED_IDS.search(text)) and (column := _CACHED_COMPUTED.search(text, ids.end())):
        counts = column[1].split(",")
        if column.end() == len(text):
            counts.pop()  # it may have lost digits
        for quoted, count in zip(ids[1].split(","), counts, strict=False):
            if 0 < len(count) < 10:
                contexts[quoted.strip("'\"")[:300]] = (int(count), False)
    return contexts, prompt_lengths


def _read_scheduled(text: str) -> dict[str, int]:
    if not (found := _SCHEDULED.search(text)):
        return {}
    entries = found[1].split(",")
    if found.end() == len(text):
        entries.pop()
    return {count[1]: int(count[2]) for count in map(_COUNT.fullmatch, entries) if count}


def find_prompts(texts: Iterable[str], requests: Iterable[LogRequest]) -> dict[str, str]:
    """Return these requests' prompts from vLLM's request log, with their escapes unchanged."""
    names = [request.id for request in requests]
    # Newer engines add a suffix to the id under which the request was logged.
    owners = {name.rpartition("-")[0]: name for name in names} | {name: name for name in names}
    prompts = {}
    for text in texts:
        for found in _PROMPT.finditer(text):
            if found[1] in owners and (quoted := _QUOTED.match(found[2][:_LONGEST_PROMPT])):
                prompts[owners[found[1]]] = quoted[2]
    return prompts
