"""Sends a failed step's requests to any OpenAI-compatible server, all at once."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

import httpx

from llmkit.errors import ConfigError, EngineError
from llmkit.replay.dumps.advice import suggested_repeats
from llmkit.replay.dumps.step_edit import RecordedSpan
from llmkit.replay.report import ReplayReport, failure_count_prefix
from llmkit.util.plural import counted
from llmkit.util.server_probe import ServerProbe

_OUTPUT_TOKENS = 16  # enough for the requests to share the server's decode steps
_DEFAULT_TIMEOUT = 600.0
_PROBE_TIMEOUT = 10.0


async def replay_against(
    url: str,
    spans: Sequence[RecordedSpan],
    report: ReplayReport,
    *,
    model: str | None,
    repeat: int,
    timeout: float | None,
) -> ReplayReport:
    """Send the spans' requests to the server `repeat` times, and record the verdict in `report`."""
    wait_seconds = timeout or _DEFAULT_TIMEOUT
    async with _client(url) as client:
        probe = ServerProbe(client, _PROBE_TIMEOUT)
        card = await _find_model(probe, client.base_url.host, model)
        bodies = [_body(span, card) for span in spans]
        problems: list[str] = []
        while report.runs < repeat:
            report.runs += 1
            found = await _send_all(client, probe, bodies, wait_seconds)
            report.failures += bool(found)
            problems = problems or found
            if found and not (await probe.get_optional("/v1/models")).json_object():
                report.notes.append("The server no longer answers.")
                break
    times = failure_count_prefix(report)
    if problems:
        report.verdict, report.cause, report.rank = "reproduced", problems[0], None
        more = f" ({counted(len(problems) - 1, 'more failure')})" if len(problems) > 1 else ""
        report.summary = f"{times}{problems[0]}{more}."
        report.advice = ["The server's own log has the cause."]
    else:
        report.verdict = "clean"
        report.summary = f"{times}the server answered {counted(len(spans), 'request')}."
        rare = "A rare fault, or one that needs exactly the same batch, takes more tries"
        report.advice = [f"{rare}: --repeat {suggested_repeats(repeat)}"]
    if any(span.record.crops for span in spans):
        report.notes.append("Images were not sent, only the tokens that stand for them.")
    report.notes.append("The server forms its own batches, and no checksum can be compared.")
    return report


def _client(url: str) -> httpx.AsyncClient:
    try:
        base = httpx.URL(url.rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL:
        base = httpx.URL()
    if base.scheme not in ("http", "https") or not base.host or not 0 < (base.port or 80) < 2**16:
        raise ConfigError("--against takes a URL, such as http://127.0.0.1:8000.")
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    return httpx.AsyncClient(
        base_url=base,
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=None,
        verify=httpx.create_ssl_context(),  # reads SSL_CERT_FILE, even where proxies do not apply
        limits=httpx.Limits(max_connections=None),
        trust_env=base.host not in ("localhost", "127.0.0.1", "::1"),
    )


async def _find_model(probe: ServerProbe, host: str, name: str | None) -> dict[str, Any]:
    try:
        reply = await probe.get("/v1/models")
    except OSError as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise EngineError(
            f"{host} cannot be reached ({cause}). Check the URL, and that the "
            "server is up. For a certificate of your own, set SSL_CERT_FILE."
        ) from None
    cards = reply.model_cards() if reply.status == 200 else []
    if not cards:
        raise EngineError(
            f"{host} lists no model at /v1/models. Check the URL, "
            "and set OPENAI_API_KEY if it wants a key."
        )
    return next((card for card in cards if name in (None, card["id"])), {"id": name})


def _body(span: RecordedSpan, card: dict[str, Any]) -> dict[str, Any]:
    params, longest = span.record.params, card.get("max_model_len")
    room = longest - span.end if isinstance(longest, int) else _OUTPUT_TOKENS
    body = {
        "model": span.record.adapter.name if span.record.adapter else card["id"],
        "prompt": span.tokens[: span.end],
        "max_tokens": max(min(_OUTPUT_TOKENS, room), 1),
        "temperature": params.temperature,
        "seed": params.seed % 2**63,
    }
    # Send only the fields that the request set, since a server may not know all of them.
    unset = type(params)(max_tokens=0)
    names = ("top_k", "top_p", "min_p", "logit_bias", "logprobs", "prompt_logprobs")
    penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    for name in (*names, *penalties, "logprob_token_ids"):
        if getattr(params, name) != getattr(unset, name):
            body[name] = getattr(params, name)
    return body


async def _send_all(
    client: httpx.AsyncClient, probe: ServerProbe, bodies: list[dict[str, Any]], wait_seconds: float
) -> list[str]:
    """Send the requests concurrently, and return a description of each failure.

    An llmkit server hides a worker's failure from its clients, so its incidents are checked too.
    """
    before = await _incidents(probe)
    posts = [asyncio.create_task(client.post("v1/completions", json=body)) for body in bodies]
    await _cancel_when_stalled(posts, wait_seconds)
    replies = await asyncio.gather(*posts, return_exceptions=True)
    problems = [cause for id_, cause in (await _incidents(probe)).items() if id_ not in before]
    refusals: list[str] = []
    for reply in replies:
        if isinstance(reply, asyncio.CancelledError):
            problems.append(f"a request got no answer in {wait_seconds:g} s")
        elif isinstance(reply, httpx.HTTPError):
            problems.append(f"the connection broke ({type(reply).__name__})")
        elif isinstance(reply, BaseException):
            raise reply
        elif not reply.is_success:
            answer = f"the server answered {reply.status_code}: {reply.text[:300]}"
            (problems if reply.is_server_error else refusals).append(answer)
    if refusals and not problems:
        raise EngineError(f"The step could not be sent: {refusals[0]}")
    return problems


async def _cancel_when_stalled(posts: list[asyncio.Task[httpx.Response]], seconds: float) -> None:
    """Cancel the unanswered requests once no answer has arrived for `seconds`.

    Each answer restarts the timer, because a server that works through a long queue has not hung.
    """
    waiting = set(posts)
    while waiting:
        done, waiting = await asyncio.wait(waiting, timeout=seconds, return_when="FIRST_COMPLETED")
        if not done:
            break
    for post in waiting:
        post.cancel()


async def _incidents(probe: ServerProbe) -> dict[str, str]:
    status = await probe.get_optional("/status")
    return {incident.id: incident.cause for incident in status.incidents()}
