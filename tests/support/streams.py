"""Reads a streamed completion or chat with little CPU, so that hundreds can be open at once."""

import http.client
import json
from collections import defaultdict
from contextlib import closing
from urllib.parse import urlsplit

from tests.support.servers import PATIENCE


class StreamFailed(Exception):
    pass


def read_stream(url, body, on_tokens=lambda count: None):
    """Each choice's ids, text, logprobs and finish reason, however they were cut into chunks."""
    choices = defaultdict(lambda: {"ids": [], "text": "", "logprobs": [], "finish_reason": None})
    for event in _events(url, body | {"stream": True, "return_token_ids": True}):
        for part in event["choices"]:
            choice, ids = choices[part["index"]], part.get("token_ids") or []
            choice["ids"] += ids
            choice["text"] += part["text"] if "text" in part else part["delta"].get("content") or ""
            logprobs = part.get("logprobs") or {}
            choice["logprobs"] += logprobs.get("token_logprobs", [])
            choice["logprobs"] += [each["logprob"] for each in logprobs.get("content") or []]
            choice["finish_reason"] = part.get("finish_reason")
            if ids:
                on_tokens(len(ids))
    return dict(choices)


def _events(url, body):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)) as connection:
        headers = {"content-type": "application/json"}
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        connection.request("POST", path, json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise StreamFailed(f"{response.status}: {response.read().decode()}")
        for line in response:
            if line.strip() == b"data: [DONE]":
                return
            if line.startswith(b"data: "):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise StreamFailed(event["error"]["message"])
                yield event
    raise StreamFailed("The stream broke off.")
