"""Builds a rank's model runner, with its vision encoder and its drafter."""

from typing import cast

from llmkit.engine.limits import Limits
from llmkit.engine.worker.draft_head import DraftHeadRunner
from llmkit.engine.worker.draft_model import DraftModelRunner
from llmkit.engine.worker.images import StagedImages
from llmkit.engine.worker.runner import ModelRunner
from llmkit.kernels.interface import Kernels
from llmkit.models.caches import Allocator, allocate_private
from llmkit.models.decoder import Decoder
from llmkit.models.draft_head import DraftHead
from llmkit.models.interface import Model


def build_runner(
    model: Model,
    draft: Model | None,
    kernels: Kernels,
    limits: Limits,
    *,
    eager: bool,
    allocate: Allocator = allocate_private,
    wrapped: Kernels | None = None,
) -> ModelRunner:
    """`wrapped` are the kernels with fault injection or tracing, which only the model uses."""
    extra = draft.cache_specs if isinstance(draft, DraftHead) else ()
    runner = ModelRunner(
        model, wrapped or kernels, limits, eager=eager, allocate=allocate, extra_layers=extra
    )
    if vision := model.spec.vision:
        runner.images = StagedImages(
            cast(Decoder, model), vision, wrapped or kernels, limits, runner.rope_tables[0]
        )
        runner.rope_tables[0] = runner.images.rope_table
    if isinstance(draft, DraftHead):
        draft.tie(cast(Decoder, model))
        runner.drafter = DraftHeadRunner(draft, kernels, limits, runner, eager)
    elif draft:
        runner.drafter = DraftModelRunner(draft, kernels, limits, runner.history, allocate, eager)
    return runner
