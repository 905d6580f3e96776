"""The entry point for pooling: turns a caller's texts into a plan, and vectors into its results.

plan = await plan_vectors(service, "input", texts, [PoolingParams()], TokenizeOptions())
with service.pool("request-1", plan.inputs) as collector:
    await collector.wait()
vectors = [plan.result(index, collector.vectors) for index in range(plan.count)]
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from llmkit.checkpoint.spec import PoolingSpec
from llmkit.errors import RequestError
from llmkit.frontend.inputs.planner import MAX_PROMPT_TOKENS
from llmkit.frontend.pooling.inputs import PoolingInput, PoolingTokenizer
from llmkit.frontend.pooling.params import PoolingParams, TokenizeOptions
from llmkit.frontend.pooling.vectors import Finish, Vector, cosine, finisher
from llmkit.frontend.service import Service
from llmkit.frontend.thread_pools import pool_for


class PoolingPlan(msgspec.Struct, frozen=True):
    """The inputs that the engine must run, and how their vectors become results."""

    inputs: list[PoolingInput]
    finishers: Sequence[Finish]  # one for all results, or one for each
    queries: int = 0  # for cosines: this many inputs come first, and each other one has a result

    @property
    def count(self) -> int:
        return len(self.inputs) - self.queries

    def sources(self, index: int) -> tuple[int, ...]:
        """Returns the indices of the inputs that a result is made from."""
        return (index % self.queries, self.queries + index) if self.queries else (index,)

    def result(self, index: int, vectors: Mapping[int, Vector]) -> Vector:
        finish = self.finishers[index % len(self.finishers)]
        finished = [finish(vectors[source]) for source in self.sources(index)]
        return cosine(*finished) if self.queries else finished[0]


async def plan_vectors(
    service: Service,
    name: str,
    prompts: Sequence[str | Sequence[int]],
    params: Sequence[PoolingParams],
    options: TokenizeOptions,
    *,
    is_rendered: bool = False,
    is_api_request: bool = False,
) -> PoolingPlan:
    """Plans an embedding, or a classifier's output, for each prompt. Errors use `name`.

    `params` has one entry for all prompts, or one for each. `is_rendered` says that the texts came
    from a chat template.
    """
    spec, tokenizer = _parts(service)
    finishers = [finisher(spec, each) for each in params]
    inputs = tokenizer.singles(name, prompts, options, is_rendered=is_rendered)
    return PoolingPlan(await _tokenize(inputs, sum(map(len, prompts)), is_api_request), finishers)


async def plan_scores(
    service: Service,
    names: tuple[str, str],
    queries: Sequence[str],
    documents: Sequence[str],
    params: PoolingParams,
    options: TokenizeOptions,
    *,
    is_api_request: bool = False,
) -> PoolingPlan:
    """Plans a score for each document, against the only query or the one with its index."""
    spec, tokenizer = _parts(service)
    if len(queries) not in (1, len(documents)):
        raise RequestError(
            f"{names[0]} must have one text, or as many as {names[1]}, which has "
            f"{len(documents)}. It has {len(queries)}.",
            names[0],
        )
    _check_template_options(tokenizer, options)
    finishers = [finisher(spec, params)]
    size = sum(map(len, queries)) + sum(map(len, documents))
    if spec.task == "classify":
        if tokenizer.template:  # it is rendered and tokenized again for each document
            shared_query = len(queries[0]) if len(queries) == 1 else 0
            size += (shared_query + tokenizer.template.added_size(options)) * len(documents)
        pairs = tokenizer.pairs(names, queries, documents, options)
        return PoolingPlan(await _tokenize(pairs, size, is_api_request), finishers)
    inputs = itertools.chain(
        tokenizer.singles(names[0], queries, options, own_limit=options.max_tokens_per_query),
        tokenizer.singles(names[1], documents, options, own_limit=options.max_tokens_per_doc),
    )
    return PoolingPlan(await _tokenize(inputs, size, is_api_request), finishers, len(queries))


def _parts(service: Service) -> tuple[PoolingSpec, PoolingTokenizer]:
    # Each caller has checked the model's tasks.
    assert service.pooling and service.pooling_tokenizer
    return service.pooling, service.pooling_tokenizer


def _check_template_options(tokenizer: PoolingTokenizer, options: TokenizeOptions) -> None:
    template = tokenizer.template
    if options.chat_template_kwargs and not template:
        raise RequestError(
            "chat_template_kwargs needs a score template, and this model has none.",
            "chat_template_kwargs",
        )
    if options.instruction is not None and not (template and template.shows_instruction()):
        raise RequestError(
            "instruction needs a score template that shows it, and this model has none.",
            "instruction",
        )


async def _tokenize(
    inputs: Iterable[PoolingInput], size: int, is_api_request: bool
) -> list[PoolingInput]:
    def work() -> list[PoolingInput]:
        taken, tokens = [], 0
        for each in inputs:
            taken.append(each)
            tokens += len(each.token_ids)
            if is_api_request and tokens > MAX_PROMPT_TOKENS:
                raise RequestError(
                    f"A request's inputs may have {MAX_PROMPT_TOKENS} tokens together. Split it."
                )
        return taken

    return await pool_for(size).run(work)
