"""Removes what the tests, and the processes that they start, would inherit from the caller."""

import os
import signal
import urllib.request

# rich and typer choose colours and widths by these.
_TERMINAL_VARIABLES = (
    "COLUMNS",
    "LINES",
    "TERMINAL_WIDTH",
    "NO_COLOR",
    "FORCE_COLOR",
    "PY_COLORS",
    "GITHUB_ACTIONS",
    "TTY_COMPATIBLE",
    "TTY_INTERACTIVE",
)
# These belong to the caller's own servers, which no test may reach.
_SERVICE_VARIABLES = (
    "VLLM_API_KEY",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "OPENAI_API_KEY",
    "RAY_ADDRESS",
)
_LOOPBACK = "localhost,127.0.0.1,::1"


def reset_inherited_state():
    # A script's background job starts with SIGINT ignored, and passes that on to its children.
    # A handler is not passed on, so with one here they start with the default action.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.umask(0o022)  # a stricter one would hide a file that llmkit fails to make private
    for name in list(os.environ):
        if name in _TERMINAL_VARIABLES + _SERVICE_VARIABLES or name.startswith("LMCACHE_"):
            del os.environ[name]
    # A proxy stays in use for downloads of real models, but not for the tests' own servers.
    if proxies := urllib.request.getproxies():
        direct = proxies.get("no", "")
        if direct != "*":
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},{_LOOPBACK}".lstrip(",")
