"""What both offline benchmarks need: an engine to time, and a file for the result."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from llmkit.bench.offline.output import check_writable, write_result
from llmkit.bench.options.offline import OfflineConfig
from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.errors import ConfigError, EngineError
from llmkit.frontend.background import BackgroundService, run_batch
from llmkit.frontend.inputs.prompts import Prompt
from llmkit.frontend.sampling import SamplingParams
from llmkit.frontend.service import Job, Service, Setup, prepare


class BatchTiming(NamedTuple):
    """The duration and token counts of one batch of requests."""

    seconds: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int


class OfflineSession:
    """A running engine on which the offline benchmarks time batches."""

    def __init__(self, setup: Setup, background: BackgroundService, config: OfflineConfig) -> None:
        self.vocab_size = setup.checkpoint.spec.vocab_size
        self.tokenizer = background.service.tokenizer
        self._background, self._config = background, config

    def encode(self, prompts: Sequence[str | Sequence[int]]) -> list[Prompt]:
        return self._background.call(lambda service: service.encoder.encode(prompts))

    def time(
        self,
        prompts: Sequence[Prompt],
        output_lens: Sequence[int],
        on_progress: Callable[[int], None] | None = None,
    ) -> BatchTiming:
        """Run the prompts as one batch, and time it.

        Raises if a request fails or a worker is restarted, since the time is then meaningless.
        """
        pairs = list(zip(prompts, output_lens, strict=True))
        longest = max(len(prompt.token_ids) + length for prompt, length in pairs)
        if longest > (limit := self._background.service.engine.max_model_len):
            raise ConfigError(
                f"A request needs {longest} tokens, and the context holds {limit}. "
                "Shorten the input or the output, or raise --max-model-len."
            )
        jobs = [Job(str(i), [prompt], self._params(n)) for i, (prompt, n) in enumerate(pairs)]
        return self._background.call(lambda service: _time(service, jobs, on_progress))

    def _params(self, output_len: int) -> SamplingParams:
        detokenize = not self._config.disable_detokenize
        return SamplingParams(
            n=self._config.n, max_tokens=output_len, ignore_eos=True, detokenize=detokenize
        )


async def _time(
    service: Service, jobs: list[Job], on_progress: Callable[[int], None] | None
) -> BatchTiming:
    start = time.perf_counter()
    outcomes = await run_batch(service, jobs, on_progress)
    seconds = time.perf_counter() - start
    answers = [outcome for outcome in outcomes if isinstance(outcome, list)]
    if errors := [outcome for outcome in outcomes if isinstance(outcome, EngineError)]:
        raise EngineError(f"{len(errors)} of {len(jobs)} requests failed. The first: {errors[0]}")
    if incidents := service.engine.status().incidents:
        raise EngineError(
            f"The time includes a recovery, and is not reported: {incidents[0].cause} "
            f"See `llmkit replay {incidents[0].id}`."
        )
    return BatchTiming(
        seconds=seconds,
        input_tokens=sum(len(job.prompts[0].token_ids) for job in jobs),
        output_tokens=sum(len(choice.token_ids) for answer in answers for choice in answer),
        cached_tokens=sum(answer[0].choice.cached_tokens for answer in answers),
    )


@contextmanager
def open_session(
    engine: EngineConfig, frontend: FrontendConfig, config: OfflineConfig
) -> Iterator[OfflineSession]:
    check_writable(config.output_json)
    setup = prepare(engine, frontend)
    with closing(BackgroundService(setup)) as background:
        yield OfflineSession(setup, background, config)


def save_offline_result(
    config: OfflineConfig, engine: EngineConfig, result: dict[str, Any]
) -> None:
    """Write the result to `--output-json`, with the model and whether it ran deterministically."""
    setting = {"model_id": engine.model.model, "deterministic": engine.device.deterministic}
    write_result(config.output_json, setting | result)
