"""Decides which tokens to guess ahead. A guess stands only where it equals the model's sample."""

from llmkit.checkpoint.footprint import parameter_count
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.speculation import SpeculationConfig
from llmkit.engine.speculation.draft import DraftGuesser
from llmkit.engine.speculation.ngram import LookupGuesser
from llmkit.engine.speculation.proposer import Guesser


def open_guesser(config: SpeculationConfig, checkpoint: Checkpoint) -> Guesser | None:
    if not (plan := config.resolve()):
        return None
    if plan.method == "ngram":
        lengths = range(plan.prompt_lookup_min, plan.prompt_lookup_max + 1)
        return LookupGuesser(plan.num_speculative_tokens, lengths)
    assert checkpoint.draft, "open_models has opened it"
    draft, target = (
        parameter_count(spec, shard_of(spec, 0, 1), active=True)
        for spec in (checkpoint.draft.spec, checkpoint.spec)
    )
    return DraftGuesser(plan.num_speculative_tokens, draft / target)
