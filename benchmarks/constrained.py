"""The speed of decoding under a JSON schema, as a share of the speed without one."""

import argparse
import statistics
import time

from llmkit import LLM, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import REAL_MODEL

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "about": {"type": "string"},
    },
    "required": ["name", "age", "role", "about"],
    "additionalProperties": False,
}
# This output cannot end early, so runs with and without the schema compute the same steps.
PEOPLE = StructuredOutputsParams(json={"type": "array", "items": PERSON, "minItems": 100})


def measure(
    llm: LLM, streams: int, tokens: int, constraint: StructuredOutputsParams | None
) -> float:
    """Generate, and return the tokens per second."""
    params = [
        SamplingParams(seed=seed, max_tokens=tokens, ignore_eos=True, structured_outputs=constraint)
        for seed in range(streams)
    ]
    began = time.perf_counter()
    outputs = llm.generate(["People, as JSON: "] * streams, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    assert all(len(output.outputs[0].token_ids) == tokens for output in outputs)
    return streams * tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    with LLM(options.model, max_model_len=options.tokens + 64, spare_workers=False) as llm:
        measure(llm, 1, 4, None)
        first, again = (1 / measure(llm, 1, 1, PEOPLE) for _ in range(2))
        print(f"Compiling the schema: {1000 * (first - again):.0f} ms")
        for streams in options.streams:
            rounds = [
                [measure(llm, streams, options.tokens, constraint) for constraint in (None, PEOPLE)]
                for _ in range(options.rounds)
            ]
            free, bound = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{streams} streams: {free:.0f} tokens/s free, {bound:.0f} constrained, "
                f"{bound / free:.0%} (target: 90%)"
            )


if __name__ == "__main__":
    main()
