"""Controls who can reach the server: API keys, TLS, and warnings about the address."""

import hashlib
import hmac
import ipaddress
import itertools
import os
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path

from llmkit.config.server import AccessConfig
from llmkit.errors import ConfigError
from llmkit.protocol.common.errors import UnauthorizedError

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "container")


def tls_context(config: AccessConfig) -> ssl.SSLContext | None:
    """Returns the TLS settings of the `--ssl-*` flags, or None if there is no certificate."""
    if not config.ssl_certfile:
        return None
    files = {
        "--ssl-certfile": config.ssl_certfile,
        "--ssl-keyfile": config.ssl_keyfile,
        "--ssl-ca-certs": config.ssl_ca_certs,
    }
    for flag, path in files.items():
        if path and not os.access(path, os.R_OK):
            # The message omits the value, which may be the key itself.
            raise ConfigError(f"{flag} must be the path of a file that can be read.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    need = "--ssl-certfile and --ssl-keyfile must be a PEM certificate and its unencrypted key"
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password=lambda: "")
        if config.ssl_ca_certs:
            need = "--ssl-ca-certs must hold PEM certificates"
            context.load_verify_locations(config.ssl_ca_certs)
        if config.ssl_ciphers:
            need = "--ssl-ciphers must name a cipher that OpenSSL has"
            context.set_ciphers(config.ssl_ciphers)
    except OSError as error:
        raise ConfigError(f"{need}: {error}.") from None
    return context


def address_warning(address: str, config: AccessConfig, *, in_container: bool) -> str | None:
    """Returns a warning if the bound address is unreachable, or is open to all without a key."""
    bound = ipaddress.ip_address(address)
    if (getattr(bound, "ipv4_mapped", None) or bound).is_loopback:
        if in_container:
            return (
                f"Listening on {address}, which cannot be reached from outside this container. "
                "To publish the port, add --host 0.0.0.0."
            )
    elif not config.api_key and config.ssl_cert_reqs != ssl.CERT_REQUIRED:
        return (
            f"Listening on {address} without a key: anyone who can reach the port can use the "
            "model. Set --api-key or VLLM_API_KEY."
        )
    return None


def is_container() -> bool:
    marked = any(Path(path).exists() for path in _CONTAINER_FILES)
    return marked or any(map(os.environ.get, _CONTAINER_VARIABLES))


class ApiKeys:
    """The API keys that the server accepts."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises `UnauthorizedError` unless OpenAI's header or Anthropic's has one of the keys.

        It always compares every digest, so its timing reveals neither a key nor a key's length.
        """
        if not self._digests:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        pairs = itertools.product((_digest(offer.strip()) for offer in offers), self._digests)
        if not sum(itertools.starmap(hmac.compare_digest, pairs)):
            raise UnauthorizedError(
                "Send one of this server's keys, as Authorization: Bearer KEY or as X-Api-Key: KEY."
            )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
