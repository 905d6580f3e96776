"""Compares the time to the first token for one image, over HTTP, with transformers in process.

    python -m benchmarks.images

Each round has a new JPEG. Both sides decode and resize it within their time, and take turns.
transformers runs in the faster of bfloat16 and float32, and llmkit with its defaults.
"""

import argparse
import base64
import functools
import io
import statistics
import time

import numpy as np
from PIL import Image

from benchmarks.embeddings import own_process
from tests.support.servers import Server, serve

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ("What is in this picture?", "Which colour is the most common?")


def picture(seed: int, width: int, height: int) -> bytes:
    patches = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(patches).resize((width, height)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def llmkit_seconds(server: Server, jpeg: bytes, question: str) -> float:
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"model": MODEL, "messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    began = time.perf_counter()
    server.http.post("/v1/chat/completions", json=body).raise_for_status()
    return time.perf_counter() - began


@functools.cache
def _load(dtype: str):
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import (
        Idefics3ImageProcessorPil,
    )

    images, tokenizer = (
        each.from_pretrained(MODEL) for each in (Idefics3ImageProcessorPil, AutoTokenizer)
    )
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    return model, Idefics3Processor(images, tokenizer, image_seq_len=64)


def transformers_seconds(dtype: str, jpeg: bytes, **options) -> float:
    model, processor = _load(dtype)
    text = f"<|im_start|>User:<image>{QUESTIONS[0]}<end_of_utterance>\nAssistant:"
    began = time.perf_counter()
    images = [Image.open(io.BytesIO(jpeg))]
    inputs = processor(text=text, images=images, return_tensors="pt", **options)
    model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768), metavar=("W", "H"))
    arguments = parser.parse_args()
    with serve(MODEL, "--no-spare-workers") as server, own_process() as peer:

        def theirs(dtype: str, jpeg: bytes, **options) -> float:
            return peer.submit(transformers_seconds, dtype, jpeg, **options).result()

        llmkit_seconds(server, small := picture(2**30, 512, 64), QUESTIONS[0])
        trials = {
            dtype: min(theirs(dtype, small, do_image_splitting=False) for _ in range(3))
            for dtype in ("bfloat16", "float32")
        }
        dtype, rounds = min(trials, key=trials.get), []
        for seed in range(arguments.rounds):
            jpeg = picture(seed, *arguments.size)
            other = theirs(dtype, jpeg)
            time.sleep(0.3)  # until its threads have stopped spinning
            rounds.append([other, *(llmkit_seconds(server, jpeg, each) for each in QUESTIONS)])
    other, first, second = map(statistics.median, zip(*rounds, strict=True))
    print(f"Seconds to the first token, median of {len(rounds)} rounds")
    print(f"transformers in {dtype:<10}{other:8.3f}")
    print(f"llmkit, first question    {first:8.3f}  {other / first:.2f} times as fast")
    print(f"llmkit, second question   {second:8.3f}  {first / second:.0f} times as fast again")


if __name__ == "__main__":
    main()
