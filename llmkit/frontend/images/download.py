"""Fetches images from the hosts of `--allowed-media-domains`.

Errors name the host and no more, because the rest of a URL may be a secret.
"""

import asyncio
import functools
import ssl
from collections.abc import Collection
from contextlib import aclosing

import httpx

import llmkit
from llmkit.frontend.images.inputs import ImageInput

TIMEOUT = 10  # seconds for one image, redirects included
_MAX_REDIRECTS = 5
# Without compression, the limit on the bytes received also bounds their memory.
_HEADERS = {"accept-encoding": "identity", "user-agent": f"llmkit/{llmkit.__version__}"}

_tls_context = functools.cache(ssl.create_default_context)


async def download(image: ImageInput, allowed: Collection[str], most_bytes: int) -> bytes:
    """Returns the body at the image's URL, or over `most_bytes` of it if it is longer."""
    try:
        url = httpx.URL(str(image.source))
        _check(image, url, allowed, "is on")
        tls = await asyncio.to_thread(_tls_context)
        # Unlike a client, a transport logs no URL, keeps no cookie, and reads no proxy or .netrc.
        async with asyncio.timeout(TIMEOUT), httpx.AsyncHTTPTransport(verify=tls) as transport:
            for _ in range(_MAX_REDIRECTS + 1):
                request = httpx.Request("GET", url, headers=_HEADERS)
                async with aclosing(await transport.handle_async_request(request)) as response:
                    if not response.has_redirect_location:
                        return await _read_body(image, response, most_bytes)
                url = url.join(response.headers["location"])
                _check(image, url, allowed, "redirects to")
        reason = f"it redirects over {_MAX_REDIRECTS} times"
    except TimeoutError:
        reason = f"it takes over {TIMEOUT} s"
    except (httpx.InvalidURL, UnicodeError):
        reason = "its URL is not valid"
    except httpx.HTTPError as error:
        reason = f"the connection failed ({type(error).__name__})"
    raise image.refusal(f"cannot be fetched: {reason}.")


def _check(image: ImageInput, url: httpx.URL, allowed: Collection[str], verb: str) -> None:
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise image.refusal(f"{verb} an address that is not a valid http or https URL.")
    port = url.port or (443 if url.scheme == "https" else 80)
    if {url.host, f"{url.host}:{port}"}.isdisjoint(host.lower() for host in allowed):
        raise image.refusal(
            f"{verb} {url.host[:255]!r}, which --allowed-media-domains does not list. "
            "Add it there, or send a data URL."
        )
    if url.userinfo:
        raise image.refusal(f"{verb} a URL with a user name, which llmkit does not send.")


async def _read_body(image: ImageInput, response: httpx.Response, most_bytes: int) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise image.refusal(f"cannot be fetched: its server answers {response.status_code}.")
    body = bytearray()
    async for piece in response.aiter_raw():
        body += piece
        if len(body) > most_bytes:
            break
    return bytes(body)
