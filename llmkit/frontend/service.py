"""`Service`: the engine with its tokenizer. Every API, batch files and `LLM` submit jobs to it."""

import asyncio
import itertools
import logging
import os
from array import array
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    nullcontext,
)
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from llmkit.checkpoint import location, open_models
from llmkit.checkpoint.download import fetch_tokenizer
from llmkit.checkpoint.lora.adapter import Adapter
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import DumpConfig, EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.config.lora import NamedAdapter
from llmkit.config.pooling import parse_pooler_config
from llmkit.engine.engine import Engine
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.stats import StartupProgress
from llmkit.frontend.adapters import AdapterRegistry
from llmkit.frontend.chat.harmony.detection import with_harmony_parsers, with_harmony_stops
from llmkit.frontend.chat.template import load_chat_template, processor_template
from llmkit.frontend.checks import check_integer
from llmkit.frontend.constraints.constraint_set import ConstraintSet, ConstraintSetBuilder
from llmkit.frontend.constraints.guide import Guide
from llmkit.frontend.constraints.params import Reasoning
from llmkit.frontend.generation import Choice, Generation
from llmkit.frontend.images.placeholders import Placeholders
from llmkit.frontend.images.reader import ImageReader
from llmkit.frontend.images.support import TEXT_ONLY, ImageSupport, find_image_support
from llmkit.frontend.inputs.defaults import Defaults, load_defaults
from llmkit.frontend.inputs.planner import RequestPlanner
from llmkit.frontend.inputs.prompts import Prompt, PromptEncoder
from llmkit.frontend.inputs.request_ids import RequestIds
from llmkit.frontend.pooling.collector import VectorCollector
from llmkit.frontend.pooling.inputs import PoolingInput, PoolingTokenizer
from llmkit.frontend.pooling.score_template import find_score_template
from llmkit.frontend.pooling.tasks import tasks_of
from llmkit.frontend.sampling import SamplingParams
from llmkit.frontend.tokenization.tokenizer import Tokenizer, load_tokenizer
from llmkit.util.paths import dump_folder
from llmkit.util.progress import ProgressBar, print_status

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Setup(msgspec.Struct, frozen=True):
    """The options, the local paths of the files that they name, and the adapters."""

    engine: EngineConfig
    frontend: FrontendConfig
    checkpoint: Checkpoint
    tokenizer_folder: Path
    defaults: Defaults
    adapters: AdapterRegistry
    images: ImageSupport | str = TEXT_ONLY  # or why they are refused


def prepare(
    engine: EngineConfig, frontend: FrontendConfig, adapters: Sequence[NamedAdapter] = ()
) -> Setup:
    """Downloads the files that are missing, and reads the adapters.

    It blocks, so call it where Ctrl-C can interrupt it.
    """
    if frontend.chat_template is not None:  # from here on it is the template, and never a path
        template = load_chat_template(frontend.chat_template)
        frontend = msgspec.structs.replace(frontend, chat_template=template)
    if frontend.max_images == 0:  # the vision encoder would only take memory
        model = msgspec.structs.replace(engine.model, language_model_only=True)
        engine = msgspec.structs.replace(engine, model=model)
    checkpoint = open_models(engine)
    images = find_image_support(engine.model, frontend, checkpoint)
    if frontend.tokenizer not in (None, engine.model.model):
        source = msgspec.structs.replace(engine.model, model=frontend.tokenizer, revision=None)
        tokenizer_folder = fetch_tokenizer(source)
    else:
        tokenizer_folder = location.tokenizer_folder(checkpoint.location)
    defaults = load_defaults(frontend, location.generation_folder(checkpoint.location))
    registry = AdapterRegistry(engine, checkpoint, adapters)
    return Setup(engine, frontend, checkpoint, tokenizer_folder, defaults, registry, images)


class Job(msgspec.Struct, frozen=True):
    """Prompts that succeed or fail together. Their choices are numbered in order, `n` for each."""

    name: str  # the caller's id for the job, which appears in logs and dumps
    prompts: Sequence[Prompt]
    params: SamplingParams
    cache_salt: str = ""
    priority: int = 0  # lower goes first
    reasoning: Reasoning | None = None
    marker_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser
    adapter: Adapter | None = None

    def __post_init__(self) -> None:
        check_integer("priority", self.priority, -(2**63), 2**63 - 1)


class Service:
    """Turns jobs into engine requests. Use it only on the event loop on which it was opened."""

    def __init__(
        self,
        setup: Setup,
        engine: Engine,
        tokenizer: Tokenizer,
        constraints_builder: ConstraintSetBuilder,
        images: ImageReader | str,
    ) -> None:
        vocab_size = setup.checkpoint.spec.vocab_size
        self.config = setup.frontend
        self.engine = engine
        self.tokenizer = tokenizer
        self.adapters = setup.adapters
        self.defaults = setup.defaults.within(engine.max_model_len)
        self._images = images
        self.encoder = PromptEncoder(
            tokenizer, setup.frontend, vocab_size, engine.max_model_len, images
        )
        self.pooling = setup.checkpoint.spec.pooling
        pooler = parse_pooler_config(setup.engine.model.pooler_config)
        self.pools_tokens = pooler.pooling_type == "ALL"  # on /pooling, unless a request chooses
        self.pooling_tokenizer = _pooling_tokenizer(setup, tokenizer, engine.max_model_len)
        self._planner = RequestPlanner(
            vocab_size=vocab_size,
            max_model_len=engine.max_model_len,
            max_logprobs=setup.frontend.max_logprobs,
            eos_token_ids=constraints_builder.eos_ids,
            seed=setup.engine.model.seed,
            logprobs_mode=setup.frontend.logprobs_mode,
        )
        self._constraints_builder = constraints_builder
        self._ids = RequestIds()

    async def generate(self, job: Job) -> Generation:
        """Submits a job, and returns the object that collects its output."""
        return (await self.generate_each([job]))[0]

    async def generate_each(
        self,
        jobs: Sequence[Job],
        around: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> list[Generation]:
        """Submit every job or none. Each then succeeds or fails on its own.

        The work on job i runs inside `around(i)`, which can add the index to a refusal.
        """
        made: dict[tuple[int, Reasoning | None], ConstraintSet | None] = {}
        parts, generations = [], []
        for index, job in enumerate(jobs):
            if (key := (id(job.params), job.reasoning)) not in made:  # jobs often share params
                with around(index):
                    made[key] = await self._make_constraints(job)
        for index, job in enumerate(jobs):
            with around(index):
                plans = self._planner.plan(
                    [len(each.token_ids) for each in job.prompts], job.params
                )
            parts.append((job, plans, made[id(job.params), job.reasoning]))
        with ExitStack() as undo:
            for index, part in enumerate(parts):
                with around(index):
                    generations.append(undo.enter_context(self._submit(*part)))
            undo.pop_all()
        return generations

    def pool(
        self,
        name: str,
        inputs: Sequence[PoolingInput],
        *,
        per_token: bool = False,
        cache_salt: str = "",
        priority: int = 0,
        adapters: Sequence[Adapter | None] = (None,),
    ) -> VectorCollector:
        """Submits every input to a pooling model or none, and returns what collects the vectors.

        The inputs take the `adapters` in turn, so a single one applies to all.
        """
        check_integer("priority", priority, -(2**63), 2**63 - 1)
        ids = self._ids.propose(name, len(inputs))
        pooling: Literal["tokens", "prompt"] = "tokens" if per_token else "prompt"
        params = {
            second: TokenParams(max_tokens=0, pooling=pooling, second_segment=second)
            for second in {each.second_segment for each in inputs}
        }
        requests = [
            Request(
                id_,
                each.token_ids,
                params[each.second_segment],
                cache_salt,
                priority=priority,
                adapter=adapter,
            )
            for id_, each, adapter in zip(ids, inputs, itertools.cycle(adapters))
        ]
        collector = VectorCollector(ids, self.engine.abort)
        self.engine.submit(requests, collector.receive)
        self._ids.claim(requests)
        return collector

    def forget_images(self) -> None:
        """Has later requests decode and encode their images again."""
        if isinstance(self._images, ImageReader):
            self._images.cache.clear()
        self.engine.reset_encoder_cache()

    async def _make_constraints(self, job: Job) -> ConstraintSet | None:
        if constraints := await self._constraints_builder.make(job.params, job.reasoning):
            Guide.check_start(constraints)
        return constraints

    def _submit(
        self, job: Job, plans: list[list[TokenParams]], constraints: ConstraintSet | None
    ) -> Generation:
        ids = self._ids.propose(job.name, len(job.prompts) * job.params.n)
        eos_token_ids = self._constraints_builder.eos_ids
        choices: dict[str, Choice] = {}
        requests = []
        for prompt, of_prompt in zip(job.prompts, plans, strict=True):
            tokens = array("i", prompt.token_ids)  # an array, so each choice copies it quickly
            for plan in of_prompt:
                index = len(choices)
                requests.append(
                    Request(
                        ids[index],
                        tokens,
                        constraints.adapt(plan) if constraints else plan,
                        job.cache_salt,
                        priority=job.priority,
                        constraint=Guide(constraints) if constraints else None,
                        adapter=job.adapter,
                        crops=prompt.crops,
                    )
                )
                choice = Choice(
                    index, prompt, job.params, self.tokenizer, eos_token_ids, job.marker_ids
                )
                choices[ids[index]] = choice
        generation = Generation(choices, self.engine.abort)
        self.engine.submit(requests, generation.receive, job.params.n)
        for request in requests:
            choices[request.id].report = request.report
        self._ids.claim(requests)
        return generation


def _pooling_tokenizer(setup: Setup, tokenizer: Tokenizer, length: int) -> PoolingTokenizer | None:
    spec, template = setup.checkpoint.spec, None
    if spec.pooling is None:
        return None
    if spec.pooling.lower_case:
        tokenizer.lower_all_text()
    if spec.pooling.task == "classify" and "score" in tasks_of(spec.pooling):
        template = find_score_template(tokenizer, setup.frontend, spec)
    return PoolingTokenizer(tokenizer, template, spec.vocab_size, length)


def _image_reader(setup: Setup, tokenizer: Tokenizer, length: int) -> ImageReader | str:
    if isinstance(support := setup.images, str):
        return support
    if not (placeholders := Placeholders(support.vision, tokenizer)).is_usable:
        reason = "the tokenizer lacks this model's image tokens"
        logger.warning("Images will be refused: %s.", reason)
        return reason
    return ImageReader(support, placeholders, setup.frontend, length)


@asynccontextmanager
async def open_service(
    setup: Setup, meanwhile: Callable[[], object] = lambda: None
) -> AsyncIterator[Service]:
    """Start the workers, and while they load, load the tokenizer and call `meanwhile`."""

    def load() -> tuple[FrontendConfig, Tokenizer, ConstraintSetBuilder]:
        trusted = setup.engine.model.trust_remote_code
        folder, template = setup.tokenizer_folder, setup.frontend.chat_template
        if template is None and isinstance(setup.images, ImageSupport):
            template = processor_template(folder)
        tokenizer = load_tokenizer(folder, trust_remote_code=trusted, chat_template=template)
        if not tokenizer.has_chat_template and setup.checkpoint.spec.pooling is None:
            tokenizer.pretrained.chat_template = processor_template(folder)
        frontend = with_harmony_parsers(setup.frontend, tokenizer)
        meanwhile()  # in the same thread, because two threads that import can deadlock
        vocab_size = setup.checkpoint.spec.vocab_size
        listed = {*setup.checkpoint.eos_token_ids, *setup.defaults.eos_token_ids}
        named = with_harmony_stops(
            {*listed, *tokenizer.stop_ids, tokenizer.eos_token_id}, tokenizer
        )
        eos_ids = frozenset(id_ for id_ in named if id_ is not None and 0 <= id_ < vocab_size)
        return frontend, tokenizer, ConstraintSetBuilder(tokenizer, vocab_size, eos_ids)

    async with AsyncExitStack() as stack:
        with ProgressBar() as bar:

            def on_progress(progress: StartupProgress) -> None:
                bar.show(progress.phase.capitalize(), progress.done, progress.total)

            engine = Engine(setup.engine, setup.checkpoint, on_progress)
            stack.push_async_callback(engine.close)
            frontend, tokenizer, constraints_builder = await _start_while_loading(engine, load)
            stack.callback(constraints_builder.close)
        _show_dump_folder(setup.engine.dumps)
        resolved = msgspec.structs.replace(setup, frontend=frontend)
        # Its process starts only now, so that it takes no core from the workers while they load.
        images = _image_reader(setup, tokenizer, engine.max_model_len)
        if isinstance(images, ImageReader):
            stack.callback(images.close)
        yield Service(resolved, engine, tokenizer, constraints_builder, images)


def _show_dump_folder(config: DumpConfig) -> None:
    """Prints where dumps go. The engine logs this at INFO, which a script hides by default."""
    if not config.max_dumps or logger.isEnabledFor(logging.INFO):
        return
    if os.access(folder := dump_folder(config.dump_dir), os.W_OK):  # if not, the engine has warned
        print_status(f"Dumps of incidents go to {folder}")


async def _start_while_loading(engine: Engine, load: Callable[[], T]) -> T:
    """Starts the engine while `load` runs in a thread, and raises the first error of either."""
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(engine.start())
            loading = tasks.create_task(asyncio.to_thread(load))
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    return loading.result()
