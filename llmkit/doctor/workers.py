"""Checks that run a small synthetic model on real workers."""

import asyncio

from llmkit.checkpoint.spec import Checkpoint, DType, ModelSpec
from llmkit.config.doctor import DoctorConfig
from llmkit.config.engine import EngineConfig
from llmkit.doctor.check import Check
from llmkit.engine.request import TokenParams
from llmkit.errors import LLMKitError
from llmkit.replay.dumps.session import ReplaySession
from llmkit.replay.dumps.setup import ReplaySetup
from llmkit.replay.dumps.synthetic import make_dump, make_spans
from llmkit.replay.report import RequestShape

_DTYPES: tuple[DType, ...] = ("bfloat16", "float16", "float32")
_VOCAB = 1001
# The step has a decode beyond the first softmax segment, a later prefill chunk and a new prompt.
_SHAPES = [RequestShape("decode", 300, 1), RequestShape("chunk", 20, 37), RequestShape("new", 0, 5)]
_PARAMS = TokenParams(
    max_tokens=1, temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.1, logprobs=3
)


def check_kernels(config: DoctorConfig) -> Check:
    """Compare each kernel with the reference kernels, in each dtype."""
    for dtype in _DTYPES:
        problem, where = asyncio.run(_run(config, dtype, 1))
        if problem:
            remedy = (
                "Serve with --kernels reference, and report this output."
                if where
                else "No worker could start. Check --device, --kernels and PyTorch's installation."
            )
            return Check("kernels", "failed", f"in {dtype}: {problem}", remedy)
    return Check(
        "kernels", "ok", f"each agrees with the reference in {', '.join(_DTYPES)} ({where})"
    )


def check_collective(config: DoctorConfig) -> Check:
    """Run a step on several tensor-parallel ranks, to check that they can communicate."""
    ranks = config.tensor_parallel_size or 2
    if ranks == 1:
        return Check("collective", "skipped", "one rank has none")
    problem, _ = asyncio.run(_run(config, "bfloat16", ranks))
    if problem:
        remedy = "Check that loopback is up and open, and that there is a device for each rank."
        return Check("collective", "failed", problem, remedy)
    return Check("collective", "ok", f"{ranks} ranks summed and gathered correctly")


async def _run(config: DoctorConfig, dtype: DType, ranks: int) -> tuple[str, str]:
    """Run one step, and return the error and the kernels' build. Either is "" if there is none."""
    spec = ModelSpec(
        family="llama",
        dtype=dtype,
        vocab_size=_VOCAB,
        hidden_size=200,
        intermediate_size=328,
        num_layers=2,
        num_heads=3 * max(ranks, 2),
        num_kv_heads=max(ranks, 2),
        head_dim=64,
        max_positions=512,
        norm_eps=1e-5,
    )
    checkpoint = Checkpoint(folder="", spec=spec, weights={}, eos_token_ids=())
    dump = make_dump(make_spans(_SHAPES, _VOCAB, _PARAMS), checkpoint, "")
    chosen = {"device": config.device, "kernels": config.kernels, "tensor_parallel_size": ranks}
    engine = EngineConfig.from_options({"model": "", "load_timeout": 60, **chosen})
    setup = ReplaySetup(engine, checkpoint, dump.manifest.limits)
    async with ReplaySession(setup, lambda *_: None, trace=ranks == 1) as session:
        try:
            cause = (await session.run(dump)).cause
        except LLMKitError as error:
            return str(error), ""
    ready = session.launcher.ready.get(0)
    return cause.text if cause else "", ready.build if ready else ""
