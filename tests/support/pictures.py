"""Pictures that tests draw, and tiny vision models whose tokenizers can place them."""

import base64
import io
import random
import shutil
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from PIL import Image

from tests.support.checkpoints import _build_tokenizer
from tests.support.vision import IMAGE, VISION_MODELS

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# The tokens from IMAGE on, and what the template writes for an image.
_FAMILIES = {
    "idefics3": (["<image>", "<fake_token_around_image>", "<global-img>"], "<image>"),
    "gemma3": (["<image_soft_token>", "<start_of_image>", "<end_of_image>"], "<start_of_image>"),
    "gemma4": (["<|image|>", "<|image>", "<image|>"], "<|image|>"),
    "qwen": (
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _family(name):
    return _FAMILIES.get(VISION_MODELS[name].model_type, _FAMILIES["qwen"])


def image_tokenizer(name):
    (tokens, marker), tokenizer = _family(name), _build_tokenizer(IMAGE)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", marker)
    return tokenizer


def with_image_tokens(source, folder, name):
    """Copies a model of the `vision_model` fixture, and gives it a tokenizer for images."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    image_tokenizer(name).save_pretrained(folder)
    return folder


def noise(width, height, seed=0):
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(3 * width * height)
    )


def square(colour, side=40):
    return Image.new("RGB", (side, side), colour)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(image):
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    """One message. A string is text, and anything else but a part is an image."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else part
        if isinstance(part, dict)
        else image_part(part)
        for part in parts
    ]
    return {"role": "user", "content": content}


@contextmanager
def web_server(pages):
    """A loopback server. A page is a body, a URL to redirect to, or a function of the handler."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self.headers)
            page = pages.get(self.path.partition("?")[0])
            self.send_response(404 if page is None else 302 if isinstance(page, str) else 200)
            if isinstance(page, str):
                self.send_header("location", page)
            self.end_headers()
            with suppress(ConnectionError):
                if callable(page):
                    page(self)
                elif isinstance(page, bytes):
                    self.wfile.write(page)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.host = [], f"127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
