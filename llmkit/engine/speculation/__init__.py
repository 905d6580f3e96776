"""Speculative decoding. A draft token is accepted only if it equals the model's own sample."""

from llmkit.checkpoint.footprint import parameter_count
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.speculation import SpeculationConfig
from llmkit.engine.speculation.draft import DraftHeadProposer, DraftModelProposer
from llmkit.engine.speculation.ngram import NgramProposer
from llmkit.engine.speculation.proposer import Proposer


def open_proposer(config: SpeculationConfig, checkpoint: Checkpoint) -> Proposer | None:
    """Create the configured proposer, or return None if speculative decoding is off."""
    if not (plan := config.resolve()):
        return None
    if plan.method == "ngram":
        lengths = range(plan.prompt_lookup_min, plan.prompt_lookup_max + 1)
        return NgramProposer(plan.num_speculative_tokens, lengths)
    assert checkpoint.draft, "open_models has opened it"
    draft, target = (
        parameter_count(spec, shard_of(spec, 0, 1), active=True)
        for spec in (checkpoint.draft.spec, checkpoint.spec)
    )
    kind = DraftHeadProposer if checkpoint.draft_head else DraftModelProposer
    return kind(plan.num_speculative_tokens, draft / target)
