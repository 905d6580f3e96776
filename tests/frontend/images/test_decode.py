"""Files decode to what a viewer shows, and bad ones are refused with a reason."""

import base64
import contextlib
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from llmkit.frontend.images.child.decode import UnusableImageError, open_image, to_rgb
from llmkit.frontend.images.messages import ImageFile
from tests.support.pictures import noise, saved, square

RED, BLUE = square("red"), square("blue")
DEEP = Image.fromarray(np.full((8, 8), 0x8000, np.uint16))
FILES = [saved(noise(24, 16), kind) for kind in ("PNG", "JPEG", "WEBP", "GIF")]


def decode(data, **options):
    return to_rgb(open_image(ImageFile(data, **options)))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(RED, "JPEG"), (255, 0, 0)),
        (saved(RED, "MPO", save_all=True, append_images=[BLUE]), (255, 0, 0)),
        (saved(RED.convert("CMYK"), "JPEG"), (255, 0, 0)),
        (saved(RED, "WEBP", lossless=True), (255, 0, 0)),
        (saved(RED, "GIF", save_all=True, append_images=[BLUE]), (255, 0, 0)),
        (saved(RED.convert("P")), (255, 0, 0)),
        (saved(RED.quantize(), transparency=0), (255, 255, 255)),
        (saved(RED, transparency=(255, 0, 0)), (255, 255, 255)),
        (saved(Image.new("RGBA", (8, 8), (0, 0, 255, 128))), (127, 127, 255)),
        (saved(Image.new("LA", (8, 8), (0, 0))), (255, 255, 255)),
        (saved(Image.new("L", (8, 8), 90)), (90, 90, 90)),
        (saved(Image.new("1", (8, 8), 1)), (255, 255, 255)),
        (saved(DEEP), (128, 128, 128)),
        (saved(DEEP, transparency=0x8000), (255, 255, 255)),
    ],
    ids=lambda _: "",
)
def test_colours(data, colour):
    image = decode(data)
    assert image.mode == "RGB"
    assert image.getpixel((3, 3)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_rotation_tag(kind, tmp_path):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        noise(24, 16).save(path := tmp_path / "photo", kind, exif=exif)
        with Image.open(path) as file:
            expected = ImageOps.exif_transpose(file)
        image = decode(path.read_bytes())
        assert image.size == ((16, 24) if orientation > 4 else (24, 16))
        assert image.tobytes() == expected.tobytes()


def test_base64_may_be_wrapped_or_unpadded():
    for text in (base64.encodebytes(FILES[0]), base64.urlsafe_b64encode(FILES[0]).rstrip(b"=")):
        assert decode(text, is_base64=True).tobytes() == noise(24, 16).tobytes()
    with pytest.raises(UnusableImageError, match="base64"):
        decode(b"not*base64", is_base64=True)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\0\0\0\x18ftypheic", "is HEIC"),
        (b"\0\0\0\x18ftypmp42", "is a video"),
        (b'<?xml version="1.0"?>\n<svg/>', "is SVG"),
        (b"%PDF-1.7", "is PDF"),
        (saved(RED, "TIFF"), "is TIFF"),
        (saved(RED, "BMP"), "is BMP"),
        (saved(RED, "PPM"), "not an image"),
        (b"", "is empty"),
        (FILES[0][:20], "damaged PNG"),
        (FILES[0][:-200], "damaged PNG"),
        (FILES[1][:-100], "damaged JPEG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(data, reason):
    with pytest.raises(UnusableImageError, match=reason):
        decode(data)


def test_too_many_pixels_are_refused_from_the_header():
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + FILES[0][24:29]
    data = FILES[0][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES[0][33:]
    with pytest.raises(UnusableImageError, match="50000 by 50000 pixels"):
        open_image(ImageFile(data))


@settings(max_examples=150)
@given(st.sampled_from(FILES), st.integers(30, 200), st.binary(max_size=4))
def test_a_damaged_file_decodes_or_is_refused(data, place, damage):
    with contextlib.suppress(UnusableImageError):
        assert decode(data[:place] + damage + data[place + 2 :]).mode == "RGB"
