"""Checks the URL of a Redis server. Errors never quote the URL, since it may hold a password."""

import re
from urllib.parse import parse_qs, urlsplit

from llmkit.errors import ConfigError

_SCHEMES = {
    "redis": "redis",
    "valkey": "redis",
    "rediss": "rediss",
    "valkeys": "rediss",
    "unix": "unix",
}
_OPTIONS = ("db", "username", "password")
_TLS_OPTIONS = (
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_password",
    "ssl_cert_reqs",
    "ssl_check_hostname",
)


def check_redis_url(url: str, source: str) -> str:
    """Check the URL, and return it with redis-py's scheme. Errors name the setting `source`."""
    match = re.fullmatch(r"([a-z][a-z0-9+-]*)://(.*)", url.strip(), re.IGNORECASE)
    if not match or match[1].lower() not in _SCHEMES:
        found = f"llmkit cannot use {match[1]}://" if match else "it is not a URL"
        raise ConfigError(f"{source}: {found}. Use redis://, rediss://, valkey:// or unix://.")
    url = f"{_SCHEMES[match[1].lower()]}://{match[2]}"
    if problem := _find_problem(url):
        raise ConfigError(f"{source}: {problem}. In a password, percent-encode / ? # and brackets.")
    return url


def address_of(url: str) -> str:
    """Return the host and port, or the socket path, of a checked URL. These are safe to log."""
    parts = urlsplit(url)
    return parts.path if parts.scheme == "unix" else parts.netloc.rpartition("@")[2]


def _find_problem(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port
    except ValueError:
        return "its host or port is malformed"
    options = parse_qs(parts.query, keep_blank_values=True)
    known = _OPTIONS + _TLS_OPTIONS * (parts.scheme == "rediss")
    if "#" in url:
        return "it holds a #"
    if not options.keys() <= set(known):
        return f"its options can only be {', '.join(known)}"
    if parts.scheme == "unix":
        # A password with a slash would end up in the path, which is shown.
        if host or not parts.path or parts.netloc.rpartition("@")[2] or "@/" in parts.path:
            return "a socket is written unix:///path"
    elif not host or "," in host:
        return "it must name one host"
    elif not re.fullmatch(r"(/[0-9]{0,9})?", parts.path):
        return "only a database's number may follow the host"
    if not re.fullmatch(r"[0-9]{1,9}", options.get("db", ["0"])[0]):
        return "db must be a number"
    if options.get("ssl_cert_reqs", ["none"])[0] not in ("none", "optional", "required"):
        return "ssl_cert_reqs must be none, optional or required"
    return None
