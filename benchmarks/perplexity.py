"""Measures a model's perplexity on a text, as `llama-perplexity -c 512` does.

    python -m benchmarks.perplexity MODEL TEXT_FILE [--chunks 16] [-q int8] [--kv-cache-dtype fp8]

The text is cut into chunks of 512 tokens, and the second half of each is scored.
"""

import argparse
import math
import statistics
from pathlib import Path

from llmkit import LLM, SamplingParams
from llmkit.checkpoint.download import fetch_tokenizer
from llmkit.config.engine import ModelConfig
from llmkit.frontend.tokenization.tokenizer import load_tokenizer

CHUNK = 512


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("-q", "--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()
    folder = fetch_tokenizer(ModelConfig(model=args.model))
    tokenizer = load_tokenizer(folder, trust_remote_code=False)
    ids = tokenizer.encode(args.text.read_text(), add_special_tokens=True)
    opening = ids[: tokenizer.opening_len]  # a BOS replaces each chunk's first token
    starts = range(0, len(ids) - CHUNK + 1, CHUNK)[: args.chunks]
    chunks = [opening + ids[start + len(opening) : start + CHUNK] for start in starts]
    options = {"quantization": args.quantization, "kv_cache_dtype": args.kv_cache_dtype}
    with LLM(args.model, **options, max_model_len=2 * CHUNK, spare_workers=False) as llm:
        outputs = llm.generate(chunks, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [
        output.prompt_logprobs[at][chunk[at]].logprob
        for chunk, output in zip(chunks, outputs, strict=True)
        for at in range(CHUNK // 2 + 1, CHUNK)
    ]
    print(f"{math.exp(-statistics.fmean(logprobs)):.4f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
