"""Decodes an image to upright RGB pixels."""

import base64
import binascii
import io
import re

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from llmkit.frontend.images.messages import ImageData, ImageFile, too_many_pixels

# No other decoder runs. JPEG's also opens MPO, in which phones save several views.
_FORMATS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8",
}
_OTHER_FORMATS = {
    "AVIF": rb"....ftypavi[fs]",
    "HEIC": rb"....ftyp(hei|hev|mif1|msf1)",
    "a video": rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ",
    "audio": rb"RIFF....WAVE|ID3|OggS|fLaC",
    "PDF": rb"%PDF",
    "HTML": rb"(?i)\s*<(!doctype html|html)",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
    "TIFF": rb"II\*\x00|MM\x00\*",
    "BMP": rb"BM....\x00\x00",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "JPEG 2000": rb"....jP  ",
}
_ADVICE = "Send JPEG, PNG, WebP or GIF."

Image.MAX_IMAGE_PIXELS = None  # `open_image` has a lower limit, and its error gives the size


class UnusableImageError(Exception):
    """Its message continues a sentence that begins with the image's place."""


def open_image(given: ImageData) -> Image.Image:
    """Reads an image's header, and checks its format and size."""
    if isinstance(given, ImageFile):
        image = _open_file(_from_base64(given.data) if given.is_base64 else given.data)
    else:
        image = Image.frombytes(given.mode, given.size, given.data)
        image.getexif()[ExifTags.Base.Orientation] = given.orientation
    if reason := too_many_pixels(*image.size):
        raise UnusableImageError(reason)
    return image


def to_rgb(image: Image.Image) -> Image.Image:
    """Decodes the first frame, turns it as its EXIF tag says, and makes transparency white."""
    try:
        image.load()
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UnusableImageError(f"is a damaged {image.format} image: {error}.") from None
    image = _upright(image)
    if image.mode.startswith("I;16"):
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(layer, mask=layer)
    return white


def _from_base64(text: bytes) -> bytes:
    bare = b"".join(text.split()).rstrip(b"=")  # tools wrap lines, and some omit the padding
    try:
        return base64.b64decode(bare + b"=" * (-len(bare) % 4), altchars=b"-_", validate=True)
    except binascii.Error:
        raise UnusableImageError("is not valid base64.") from None


def _open_file(data: bytes) -> Image.Image:
    if name := _recognise(data, _FORMATS):
        try:
            return Image.open(io.BytesIO(data), formats=[name])
        except (UnidentifiedImageError, OSError, ValueError):
            raise UnusableImageError(f"is a damaged {name} image: its header is bad.") from None
    if name := _recognise(data, _OTHER_FORMATS):
        raise UnusableImageError(f"is {name}, which llmkit does not read. {_ADVICE}")
    raise UnusableImageError(f"is {'not an image' if data else 'empty'}. {_ADVICE}")


def _recognise(data: bytes, formats: dict[str, bytes]) -> str | None:
    start = data[:1024]
    return next((name for name, sign in formats.items() if re.match(sign, start, re.DOTALL)), None)


def _upright(image: Image.Image) -> Image.Image:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers show a photo whose metadata is damaged
        return image
    if orientation == 1:
        return image
    # With other tags, `exif_transpose` would write them out again, and fail on a malformed one.
    bare = image.copy()
    bare.info = {key: value for key, value in image.info.items() if key == "transparency"}
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey. Pillow's conversion clips it, which makes nearly all of it white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
