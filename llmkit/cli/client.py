"""Sends the requests of `llmkit chat` and `llmkit complete`, and prints their streamed replies."""

import json
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import httpx

from llmkit.bench.load.events import Chunk, ChunkReader, StreamError, error_message
from llmkit.bench.load.http import describe_network_error
from llmkit.bench.load.messages import Endpoint
from llmkit.bench.load.stream import hide_secrets
from llmkit.bench.serve.target import key_headers, proxy_for
from llmkit.cli.terminal import write_text
from llmkit.config.client import ClientConfig
from llmkit.errors import ConfigError, LLMKitError
from llmkit.util.server_probe import ProbeReply, as_os_error
from llmkit.util.text import printable

_TIMEOUT = httpx.Timeout(600, connect=10)  # a long prompt in a long queue is silent for minutes
_MAX_ERROR_LENGTH = 1000


class ReplyError(LLMKitError):
    """The server could not be reached, refused a request, or did not finish its reply."""


class _ReplyPrinter(ChunkReader):
    """Prints a reply as it arrives, with its reasoning between <think> and </think>."""

    def __init__(self) -> None:
        super().__init__()
        self.answer = ""
        self._sent_at = time.perf_counter()
        self._first_text_at: float | None = None
        self._tokens: int | None = None
        self._is_reasoning = False

    def on_chunk(self, chunk: Chunk, now: float) -> None:
        if chunk.usage:
            self._tokens = chunk.usage.completion_tokens
        if not chunk.choices:
            return
        delta = chunk.choices[0].delta
        reasoning = (delta.reasoning or delta.reasoning_content) if delta else None
        if reasoning:
            self._write(reasoning, now, is_reasoning=True)
        if text := delta.content if delta else chunk.choices[0].text:
            self._write(text, now, is_reasoning=False)
            self.answer += text

    def end_line(self) -> None:
        if self._first_text_at is not None or self.finish_reason:
            write_text("\n</think>\n" if self._is_reasoning else "\n")

    def print_stats(self) -> None:
        """Print vLLM's two lines. The rate includes the wait for the first token."""
        seconds = time.perf_counter() - self._sent_at
        if self._first_text_at is not None:
            print(f"TTFT: {(self._first_text_at - self._sent_at) * 1000:.2f} ms")
        if (tokens := self._tokens) is None:
            print("TPS:  unknown, because the server reported no usage")
        else:
            print(f"TPS:  {tokens / seconds:.2f} tokens/s ({tokens} tokens in {seconds:.2f}s)")

    def _write(self, text: str, now: float, *, is_reasoning: bool) -> None:
        self._first_text_at = self._first_text_at or now
        if is_reasoning != self._is_reasoning:
            write_text("<think>\n" if is_reasoning else "\n</think>\n")
            self._is_reasoning = is_reasoning
        write_text(printable(text))


class ApiClient:
    """A connection to one model of a server with the OpenAI API."""

    def __init__(self, http: httpx.Client, endpoint: Endpoint, config: ClientConfig) -> None:
        self._http, self._endpoint, self._stats = http, endpoint, config.stats
        self.model = config.model_name or self._first_model()

    def print_reply(self, route: str, fields: Mapping[str, object]) -> str:
        """Stream a reply to stdout, and return its text without the reasoning."""
        body = {"model": self.model, "stream": True, **fields}
        if self._stats:
            body["stream_options"] = {"include_usage": True}
        printer = _ReplyPrinter()
        with self._request("POST", route, json.dumps(body)) as response:
            try:
                for data in response.iter_bytes():
                    printer.feed(data, time.perf_counter())
                printer.close(time.perf_counter())
            finally:
                printer.end_line()
        if self._stats:
            printer.print_stats()
        return printer.answer

    def _first_model(self) -> str:
        with self._request("GET", "models") as response:
            cards = ProbeReply(response.status_code, response.read()).model_cards()
        if not cards:
            raise ConfigError(f"{self._endpoint.url} lists no model: name one with --model-name.")
        return str(cards[0]["id"])

    @contextmanager
    def _request(
        self, method: str, route: str, body: str | None = None
    ) -> Iterator[httpx.Response]:
        """Yield a successful response, and turn each way to fail into an error for the user."""
        url, response = self._endpoint.url, None
        try:
            with self._http.stream(method, route, content=body) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except StreamError as error:
            raise ReplyError(f"The reply is incomplete. {self._quote(str(error))}.") from None
        except httpx.HTTPError as error:
            cause = as_os_error(error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise ConfigError(
                    f"The certificate of {url} is not trusted ({cause.verify_message}). "
                    "Name its authority in SSL_CERT_FILE."
                ) from None
            problem = describe_network_error(cause).rstrip(".")
            if response is not None:
                raise ReplyError(
                    f"The reply is incomplete. The connection failed ({problem})."
                ) from None
            raise ReplyError(
                f"{url} does not answer ({problem}). Start the server, or correct --url."
            ) from None

    def _refusal(self, response: httpx.Response) -> LLMKitError:
        url, status = self._endpoint.url, response.status_code
        problem = f"HTTP {status}: {self._quote(error_message(response.read()))}"
        if status == 401:
            return ConfigError(f"{url} wants a key ({problem}). Set --api-key or OPENAI_API_KEY.")
        if status == 404:
            return ConfigError(
                f"{url} answered {problem}. Check --model-name, and that --url ends in /v1."
            )
        return ReplyError(f"{url} answered {problem}.")

    def _quote(self, message: str) -> str:
        return hide_secrets(message, self._endpoint)[:_MAX_ERROR_LENGTH].rstrip(".")


@contextmanager
def connect(config: ClientConfig) -> Iterator[ApiClient]:
    """Find the model to ask, and print its name."""
    url = _parse_url(config.url)
    shown = str(url.copy_with(userinfo=b"")).rstrip("/")
    endpoint = Endpoint(url=shown, headers=key_headers(config.api_key), proxy=proxy_for(shown))
    with httpx.Client(
        base_url=url,
        headers={"User-Agent": "llmkit", "Content-Type": "application/json"} | endpoint.headers,
        proxy=endpoint.proxy,
        verify=ssl.create_default_context(),
        timeout=_TIMEOUT,
        # The server may close an idle connection just as the next message is sent.
        limits=httpx.Limits(max_keepalive_connections=0),
        trust_env=False,
    ) as http:
        client = ApiClient(http, endpoint, config)
        write_text(f"Using model: {printable(client.model)}\n")
        yield client


def _parse_url(text: str) -> httpx.URL:
    """The error omits the URL, since it may hold a password."""
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text)
        is_plain = url.host and not url.query and not url.fragment
        if url.scheme in ("http", "https") and is_plain and 0 < (url.port or 80) < 2**16:
            return url
    raise ConfigError("--url must be a server's base URL, such as http://localhost:8000/v1.")
