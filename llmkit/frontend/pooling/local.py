"""Runs the pooling calls of `LLM`: reads their arguments, and builds their outputs."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from llmkit.checkpoint.lora.adapter import Adapter
from llmkit.errors import EngineError, RequestError
from llmkit.frontend.background import BackgroundService
from llmkit.frontend.checks import check_list, check_text, invalid_value
from llmkit.frontend.outputs import GenerationError
from llmkit.frontend.pooling.collector import VectorCollector
from llmkit.frontend.pooling.outputs import PoolingRequestOutput
from llmkit.frontend.pooling.params import PoolingParams, TokenizeOptions
from llmkit.frontend.pooling.plan import PoolingPlan
from llmkit.frontend.service import Service
from llmkit.util.progress import show_count

T = TypeVar("T")
R = TypeVar("R", bound=PoolingRequestOutput[Any])

_TEXT_OPTIONS = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")
_PAIR_OPTIONS = (*_TEXT_OPTIONS, "max_tokens_per_query", "max_tokens_per_doc")


def read_params(given: object, count: int) -> list[PoolingParams]:
    """Returns one object for all prompts, or one for each."""
    if given is None or isinstance(given, PoolingParams):
        return [given or PoolingParams()]
    rule = f"one PoolingParams, or {count} for as many prompts"
    items = check_list("pooling_params", given, "PoolingParams, or one for all prompts")
    params = [each for each in items if isinstance(each, PoolingParams)]
    if not len(params) == len(items) == count:
        raise invalid_value("pooling_params", rule, given)
    return params


def read_options(given: object, *, for_pairs: bool = False, **more: Any) -> TokenizeOptions:
    """Reads `tokenization_kwargs`."""
    if not isinstance(values := {} if given is None else given, Mapping):
        raise invalid_value("tokenization_kwargs", "a mapping", given)
    known = _PAIR_OPTIONS if for_pairs else _TEXT_OPTIONS
    if unknown := [key for key in values if key not in known]:
        raise RequestError(
            f"tokenization_kwargs has {unknown[0]!r}, and takes only {', '.join(known)}.",
            "tokenization_kwargs",
        )
    return TokenizeOptions(**values, **more)


def read_texts(name: str, given: object) -> list[str]:
    """Returns one side of the pairs."""
    texts = [given] if isinstance(given, str) else check_list(name, given, "texts")
    return [check_text(f"{name}[{index}]", text) for index, text in enumerate(texts)]


def run_plan(
    background: BackgroundService,
    name: str,
    plan: PoolingPlan,
    adapters: Sequence[Adapter | None],
    kind: Callable[[str, T, list[int], int], R],
    wrap: Callable[[list[float]], T],
    show: bool,
) -> list[R]:
    """Runs a plan, and returns a `kind` for each result. An input that fails affects no other."""
    if not plan.count:
        return []
    with show_count("Pooling", len(plan.inputs)) if show else nullcontext() as on_progress:
        collector = background.call(
            lambda service: _collect(service, name, plan, adapters, on_progress)
        )
    outputs: list[R | None] = []
    errors: dict[int, EngineError] = {}
    for index in range(plan.count):
        sources = plan.sources(index)
        if failed := [collector.errors[each] for each in sources if each in collector.errors]:
            errors[index] = failed[0]
            outputs.append(None)
            continue
        value = wrap(plan.result(index, collector.vectors).tolist())
        ids = [token for each in sources for token in plan.inputs[each].token_ids]
        cached = sum(collector.cached_tokens[each] for each in sources)
        outputs.append(kind(collector.request_ids[sources[-1]], value, ids, cached))
    if errors:
        raise GenerationError(outputs, errors)
    return [output for output in outputs if output]


async def _collect(
    service: Service,
    name: str,
    plan: PoolingPlan,
    adapters: Sequence[Adapter | None],
    on_progress: Callable[[int], None] | None,
) -> VectorCollector:
    with service.pool(name, plan.inputs, adapters=adapters) as collector:
        if on_progress:
            ended = itertools.count(1)
            collector.on_output = lambda _: on_progress(next(ended))
        await collector.wait(for_all=True)
    return collector
