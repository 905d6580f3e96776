"""Warm-up: runs every path that a rank will use, so that a broken one fails before serving."""

from collections.abc import Collection

import msgspec
import numpy as np
import torch

from llmkit.checkpoint.vision_spec import VisionSpec
from llmkit.engine.limits import Limits
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.step import Step
from llmkit.engine.worker.runner import ModelRunner
from llmkit.errors import ConfigError, EngineError
from llmkit.kernels.interface import Kernels
from llmkit.models.decoder import Decoder

_PARAMS = TokenParams(
    max_tokens=1, temperature=1.0, top_k=2, top_p=0.5, repetition_penalty=1.1, logprobs=1
)


def exercise_collectives(kernels: Kernels, model: Decoder, limits: Limits) -> None:
    """Run the collectives at their largest sizes, since a library may set up transports lazily."""
    spec, widths, device = model.spec, model.shard.vocab_widths, kernels.device
    totals = [
        torch.ones((rows, spec.hidden_size), dtype=kernels.activation_dtype, device=device)
        for rows in (limits.max_tokens, 1)
    ]
    own = torch.full((kernels.head_rows, len(model.shard.vocab.kept)), 2.0, device=device)
    logits = torch.ones((kernels.head_rows, spec.vocab_size), device=device)
    try:
        for total in totals:
            kernels.all_reduce(total)
        kernels.all_gather(own, widths, logits)
    except RuntimeError as error:
        if "/dev/shm" not in str(error):
            raise
        raise ConfigError(
            "/dev/shm is too small for the ranks to talk. Give the container more, as with "
            "--shm-size=8g or a memory-backed volume, or set NCCL_SHM_DISABLE=1."
        ) from error
    if any((total != len(widths)).any() for total in totals) or (logits != 2).any():
        raise EngineError("A collective gave a wrong result. Check the links between the devices.")


def run_one_request(runner: ModelRunner, limits: Limits) -> None:
    """Run a step in the padding slot and block, since another worker may be using the rest."""
    step = _first_step(limits, [Request("warm-up", [0], _PARAMS)])
    blocks = np.full_like(step.blocks, limits.num_blocks)
    step = msgspec.structs.replace(step, slots=step.slots * 0 + limits.max_seqs, blocks=blocks)
    if runner.drafter:
        runner.drafter.runner.launch(step).result()
    states = np.array([-1] if limits.snapshots else [], np.int32)  # just before the snapshots
    checks = {
        "checked_blocks": blocks,
        "checked_lengths": np.ones_like(blocks),
        "checked_states": states,
    }
    runner.launch(msgspec.structs.replace(step, **checks)).result()


def run_encoder(
    runner: ModelRunner, limits: Limits, vision: VisionSpec, row_counts: Collection[int]
) -> None:
    """Encode crops that have about these numbers of tokens, and of patches."""
    assert runner.images
    most = min(vision.most_tokens, limits.max_model_len)
    sizes = {-(-rows // each) for rows in row_counts for each in (1, vision.merge**2)}
    for tokens in {min(size, most) for size in sizes}:
        runner.images.warm_up(tokens)


def run_worst_step(runner: ModelRunner, limits: Limits, vocab_size: int) -> None:
    """Run a step with the most tokens allowed, all with logits and top log probabilities."""
    params = msgspec.structs.replace(_PARAMS, prompt_logprobs=min(20, vocab_size))
    length = min(-(-limits.max_tokens // limits.max_seqs), limits.max_model_len - 1)
    requests = [Request(str(index), [0] * length, params) for index in range(limits.max_seqs)]
    runner.launch(_first_step(msgspec.structs.replace(limits, max_span=length), requests)).result()


def _first_step(limits: Limits, requests: list[Request]) -> Step:
    scheduler = Scheduler(limits, b"", compare_checksums=False)
    for request in requests:
        scheduler.add(request)
    step = scheduler.schedule()
    assert step, "an empty cache has room for the first request"
    return msgspec.structs.replace(step, id=-1)
