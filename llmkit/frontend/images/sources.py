"""Gets an image's bytes from a data URL, a file, a web server or a PIL image."""

import asyncio
import os
import stat
import sys
import threading
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import ConfigError
from llmkit.frontend.images.inputs import ImageInput
from llmkit.frontend.images.messages import ImageData, ImageFile, RawImage, too_many_pixels
from llmkit.frontend.thread_pools import SizedThreadPool

MAX_FILE_BYTES = 32 * 2**20
THREADS = SizedThreadPool("images", 2)

_MAX_PATH_LENGTH = 4096
_ORIENTATION_TAG = 0x0112
# A PIL image loads its file on first use, which is not thread-safe, and prompts may share one.
_PIL_LOCK = threading.Lock()


def allowed_folder(config: FrontendConfig) -> Path | None:
    if not config.allowed_local_media_path:
        return None
    folder = Path(os.path.realpath(Path(config.allowed_local_media_path).expanduser()))
    if not folder.is_dir():
        raise ConfigError(f"--allowed-local-media-path names {folder}, which is not a folder.")
    return folder


async def read_source(image: ImageInput, domains: list[str], folder: Path | None) -> ImageData:
    source = image.source
    if isinstance(source, bytes):
        return _checked(image, source)
    if (pil := sys.modules.get("PIL.Image")) and isinstance(source, pil.Image):
        return await THREADS.run(lambda: _read_pil_image(image, source))
    if not isinstance(source, str):
        given = "nothing" if source is None else f"a value of type {type(source).__name__}"
        raise image.refusal(f"must hold an image's URL, or in Python a PIL image, not {given}.")
    match source[:8].lower().partition(":")[0]:
        case "data":
            return await THREADS.run(lambda: _read_data_url(image, source))
        case "file":  # not in `THREADS`, since a file system can block for long
            return _checked(image, await asyncio.to_thread(_read_file, image, source, folder))
        case "http" | "https":
            from llmkit.frontend.images.download import download  # httpx is slow to import

            return _checked(image, await download(image, domains, MAX_FILE_BYTES))
    raise image.refusal(
        "must have a URL that begins with data:image/png;base64, or with https://, http:// "
        "or file://."
    )


def _checked(image: ImageInput, data: bytes) -> ImageFile:
    if len(data) > MAX_FILE_BYTES:
        raise image.refusal(f"is larger than {MAX_FILE_BYTES // 2**20} MiB. Scale it down.")
    return ImageFile(data)


def _read_data_url(image: ImageInput, url: str) -> ImageFile:
    """The media type is not read: clients often get it wrong, and the content shows the format."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64") or not text.isascii():
        raise image.refusal("must be a data URL in base64, such as data:image/png;base64,iVBOR...")
    return ImageFile(text.encode(), is_base64=True)


def _read_file(image: ImageInput, url: str, folder: Path | None) -> bytes:
    if folder is None:
        raise image.refusal("is a file, which needs --allowed-local-media-path.")
    if (path := _resolve(url)) is None:
        raise image.refusal("must have an absolute path, as in file:///photos/cat.jpg.")
    # This comes first, so that no error tells whether a file outside the folder exists.
    if not path.is_relative_to(folder):
        raise image.refusal("is outside --allowed-local-media-path.")
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise image.refusal("is not a regular file.")
        # The flags cover a file that has just been replaced by a link or a FIFO.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return file.read(MAX_FILE_BYTES + 1) or b""
    except OSError as error:
        raise image.refusal(f"cannot be read: {error.strerror}.") from None


def _resolve(url: str) -> Path | None:
    """Returns the path in a file URL, without links and `..`, or None if it has no valid one."""
    try:
        parts = urlsplit(url)
        name = os.fsdecode(unquote_to_bytes(parts.path))
        is_local = parts.netloc in ("", "localhost") and name.startswith("/") and "\0" not in name
        if not is_local or len(name) > _MAX_PATH_LENGTH:
            return None
        # `realpath` stops at a loop of links, and may then leave a link in its result.
        path = os.path.realpath(name)
        return Path(path) if path == os.path.realpath(path) else None
    except (ValueError, OSError):
        return None


def _read_pil_image(image: ImageInput, given: Any) -> RawImage:
    if reason := too_many_pixels(*given.size):
        raise image.refusal(reason)
    try:
        with _PIL_LOCK:
            orientation = given.getexif().get(_ORIENTATION_TAG)
            # `tobytes` leaves out a palette, and a colour that is marked as transparent.
            is_plain = given.mode not in ("P", "PA") and "transparency" not in given.info
            plain = given if is_plain else given.convert("RGBA")
            turn = orientation if isinstance(orientation, int) else 1
            return RawImage(plain.tobytes(), plain.mode, plain.size, turn)
    except Exception as error:  # its file may be closed or damaged, and Pillow raises many kinds
        raise image.refusal(f"cannot be read: {error!r}.") from error
