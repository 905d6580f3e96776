"""Jobs that use every logprobs option, for the tests of each back end."""

from msgspec.structs import replace

from llmkit.engine.request import Request, TokenParams
from llmkit.engine.step import LOGPROBS_MODES
from tests.support.rig import PENALTIES

WIDE_VOCAB = 1100  # more than the `score` kernel selects
LISTED = {"logprobs": 3, "logprob_token_ids": (400, 3, 21)}
FILTERS = {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.01}


def logprob_jobs(max_tokens, vocab_size=WIDE_VOCAB, **shared):
    """Return (prompt, parameters) for each mode, and for listed and for all tokens."""
    base = TokenParams(max_tokens=max_tokens, logprobs=2, **FILTERS, **PENALTIES, **shared)
    options = [{"logprobs_mode": mode, "prompt_logprobs": 1} for mode in LOGPROBS_MODES]
    options += [
        LISTED,
        LISTED | {"logprobs_mode": "processed_logprobs", "logprob_token_ids": (20, 9, 8)},
        {"logprobs": vocab_size, "prompt_logprobs": vocab_size},
        {"logprobs_mode": "processed_logprobs", "top_k": 0, "top_p": 1.0, "min_p": 0.0},
        {"logprobs_mode": "processed_logprobs", "temperature": 0.0},
        {"logprobs": None},
    ]
    return [
        ([20, 21, 20, 30 + seed], replace(base, seed=seed, **each))
        for seed, each in enumerate(options)
    ]


def run_inline(model, jobs, *, together=True, **sizes):
    """Run jobs on an `InlineModel`, and return the outputs of each."""
    requests = [Request(str(index), *job) for index, job in enumerate(jobs)]
    model.run(*([requests] if together else ([each] for each in requests)), **sizes)
    return [[out for out in model.outputs if out.request_id == each.id] for each in requests]
