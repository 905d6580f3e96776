"""The HTTP server's options."""

import logging
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from llmkit.config.lora import LoraModulesConfig
from llmkit.config.options import Option, Section, flag_name, parse_count
from llmkit.errors import ConfigError

Name = Annotated[str, Meta(min_length=1)]


class ServerConfig(Section, frozen=True, kw_only=True):
    """Server"""

    host: Annotated[Name, Option("The address to listen on. 0.0.0.0 is every interface.")] = (
        "127.0.0.1"
    )
    port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)], Option("The port to listen on. 0 picks a free one.")
    ] = 8000
    uds: Annotated[
        Name | None, Option("A Unix socket to listen on, in place of host and port.")
    ] = None
    root_path: Annotated[
        str, Option("The path under which a proxy offers the server, such as /llm.")
    ] = ""
    served_model_name: Annotated[
        list[Name],
        Option("The names that requests may use; replies carry the first. Default: MODEL."),
    ] = msgspec.field(default_factory=list)
    shutdown_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=1e9)],
        Option("Seconds that open requests get to finish after SIGTERM; 0 aborts them."),
    ] = 0.0
    client_timeout: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)],
        Option("Seconds that a client has to send a request, or may leave a reply unread."),
    ] = 60.0
    max_unsent_output_bytes: Annotated[
        Annotated[int, Meta(ge=1)],
        Option(
            "The maximum memory of output that is not yet sent, over all replies. Above it, the "
            "reply that holds the most fails.",
            parse=parse_count,
        ),
    ] = 2 * 2**30
    max_stored_response_bytes: Annotated[
        Annotated[int, Meta(ge=0)],
        Option(
            "The maximum memory of the conversations that /v1/responses stores. 0 stores none.",
            parse=parse_count,
        ),
    ] = 2**28
    enable_tokenizer_info_endpoint: Annotated[bool, Option("Serve /tokenizer_info.")] = False
    enable_request_id_headers: Annotated[
        bool, Option("Give every reply an X-Request-Id header.")
    ] = False
    disable_fastapi_docs: Annotated[bool, Option("Do not serve /openapi.json.")] = False

    def __post_init__(self) -> None:
        inner = self.root_path.strip("/")
        msgspec.structs.force_setattr(self, "root_path", f"/{inner}" if inner else "")


class AccessConfig(Section, frozen=True, kw_only=True):
    """Keys, TLS and CORS"""

    api_key: Annotated[
        list[str] | None,
        Option(
            "Require one of these keys on every route except the probes and /metrics. Default: "
            "VLLM_API_KEY.",
            secret=True,
        ),
    ] = None
    ssl_certfile: Annotated[Name | None, Option("Serve HTTPS with this PEM certificate.")] = None
    ssl_keyfile: Annotated[
        Name | None, Option("The certificate's private key, if it is in a separate file.")
    ] = None
    ssl_ca_certs: Annotated[
        Name | None, Option("The authorities that may sign clients' certificates.")
    ] = None
    ssl_cert_reqs: Annotated[
        Annotated[int, Meta(ge=0, le=2)],
        Option("A client's certificate is 0: not asked for, 1: optional, 2: required."),
    ] = 0
    ssl_ciphers: Annotated[Name | None, Option("An OpenSSL cipher list for TLS 1.2.")] = None
    allowed_origins: Annotated[
        list[Name], Option("The web origins whose pages may call the server. Default: none.")
    ] = msgspec.field(default_factory=list)
    allowed_methods: Annotated[
        list[Name], Option("The HTTP methods that allowed origins may use. Default: *.")
    ] = msgspec.field(default_factory=lambda: ["*"])
    allowed_headers: Annotated[
        list[Name], Option("The headers that allowed origins may send. Default: *.")
    ] = msgspec.field(default_factory=lambda: ["*"])
    allow_credentials: Annotated[bool, Option("Let allowed origins send cookies.")] = False

    def __post_init__(self) -> None:
        if self.api_key == []:
            raise ConfigError("--api-key has no key. Give one, or leave the option out.")
        if self.api_key:
            msgspec.structs.force_setattr(self, "api_key", list(map(_clean_key, self.api_key)))
        for name in ("allowed_origins", "allowed_methods", "allowed_headers"):
            msgspec.structs.force_setattr(self, name, _unpack(name, getattr(self, name)))
        more_tls = self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers
        if more_tls and not self.ssl_certfile:
            raise ConfigError("The --ssl-* flags need --ssl-certfile.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs, to check certificates with.")


class LogConfig(Section, frozen=True, kw_only=True):
    """Logs"""

    log_level: Annotated[
        Literal["CRITICAL", "ERROR", "WARNING", "INFO", "DEBUG", "NOTSET"],
        Option("The lowest level of llmkit's own lines that is logged.", parse=str.upper),
    ] = "INFO"
    log_format: Annotated[Literal["text", "json"], Option("json writes one object a line.")] = (
        "text"
    )
    enable_log_requests: Annotated[
        bool, Option("Log each request's id and parameters, and how it ended. Never its text.")
    ] = False
    disable_log_stats: Annotated[bool, Option("Do not log the statistics line.")] = False
    log_stats_interval: Annotated[
        Annotated[float, Meta(ge=0.01, le=86_400)], Option("Seconds between statistics lines.")
    ] = 10.0
    disable_uvicorn_access_log: Annotated[bool, Option("Do not log each HTTP request.")] = False
    disable_access_log_for_endpoints: Annotated[
        str, Option("Paths to leave out of the access log, such as /health,/metrics.")
    ] = ""
    uvicorn_log_level: Annotated[
        Literal["critical", "error", "warning", "info", "debug", "trace"],
        Option("How much the HTTP layer logs."),
    ] = "info"

    @property
    def level(self) -> int:
        # A logger at NOTSET would take the root's level, and not log everything.
        return logging.getLevelNamesMapping()[self.log_level] or logging.DEBUG


class ServerSetup(NamedTuple):
    """All the options of the HTTP server."""

    http: ServerConfig
    access: AccessConfig
    logs: LogConfig
    modules: LoraModulesConfig = LoraModulesConfig()


def _clean_key(key: str) -> str:
    key = key.strip()  # a secret that was made with `echo` ends in a newline
    if not key:
        raise ConfigError(
            "A key in --api-key or VLLM_API_KEY is empty. Was a variable unset? "
            "To serve with no key, leave out the option and unset VLLM_API_KEY."
        )
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("A key in --api-key or VLLM_API_KEY is not printable ASCII.")
    return key


def _unpack(name: str, values: list[str]) -> list[str]:
    """Expand a single value that is a JSON array, which is how vLLM takes these lists."""
    if len(values) != 1 or not values[0].lstrip().startswith("["):
        return values
    try:
        return msgspec.json.decode(values[0], type=list[str])
    except (msgspec.DecodeError, UnicodeError):
        flag = flag_name(name)
        raise ConfigError(f"""{flag} takes values, or a JSON list such as '["*"]'.""") from None
