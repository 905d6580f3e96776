"""The flags that vLLM has and llmkit lacks. An llmkit option of the same name takes precedence."""

from typing import Literal, NamedTuple

Arity = Literal["nothing", "one", "many", "json", "anything"]


class VllmFlag(NamedTuple):
    """An unsupported vLLM flag, and how to parse its value."""

    name: str
    takes: Arity = "one"
    no_op_values: tuple[object, ...] = ()  # values that ask for what llmkit does anyway
    alias: str | None = None
    # A JSON value with only these keys gets a notice instead of an error.
    tuning_keys: tuple[str, ...] = ()


class FlagGroup(NamedTuple):
    """Unsupported flags that are handled in the same way, for the same reason.

    `notice` is for flags that only tune vLLM, and `refused` for flags that change what is served.
    """

    handling: Literal["notice", "refused"]
    reason: str
    flags: tuple[VllmFlag, ...]


def _value(name: str, *no_op_values: object, alias: str | None = None) -> VllmFlag:
    return VllmFlag(name, "one", no_op_values, alias)


def _switch(name: str, *no_op_values: bool, alias: str | None = None) -> VllmFlag:
    return VllmFlag(name, "nothing", no_op_values or (False,), alias)


def _object(name: str, alias: str | None = None, tuning: tuple[str, ...] = ()) -> VllmFlag:
    return VllmFlag(name, "json", ({},), alias, tuning)


def _anything(name: str, alias: str | None = None) -> VllmFlag:
    """A flag that takes JSON today, but a number or a list of pairs in older scripts."""
    return VllmFlag(name, "anything", (), alias)


def _list(name: str) -> VllmFlag:
    return VllmFlag(name, "many")


def _notice(reason: str, *flags: VllmFlag) -> FlagGroup:
    return FlagGroup("notice", reason, flags)


def _refused(reason: str, *flags: VllmFlag) -> FlagGroup:
    return FlagGroup("refused", reason, flags)


GROUPS = (
    _notice(
        "llmkit does not use torch.compile, and picks its own CUDA graph sizes",
        _value("--optimization-level", alias="-O"),
        _anything("--compilation-config", "-cc"),
        _list("--cudagraph-capture-sizes"),
        _list("--cuda-graph-sizes"),
        _value("--max-cudagraph-capture-size"),
        _value("--max-seq-len-to-capture"),
        _value("--performance-mode"),
    ),
    _notice(
        "llmkit has its own kernels and collectives",
        _value("--attention-backend", "auto"),
        _anything("--attention-config", "-ac"),
        _anything("--kernel-config"),
        _value("--gdn-prefill-backend"),
        _value("--moe-backend", "auto"),
        _value("--all2all-backend"),
        _switch("--enable-flashinfer-autotune"),
        _switch("--disable-cascade-attn", True),
        _switch("--disable-custom-all-reduce"),
    ),
    _notice(
        "each rank always keeps whole experts", _switch("--enable-expert-parallel", alias="-ep")
    ),
    _notice(
        "llmkit has one scheduler, which recomputes a preempted request",
        _value("--swap-space", 0),
        _value("--preemption-mode", "recompute"),
        _value("--num-scheduler-steps", 1),
        _value("--max-num-partial-prefills"),
        _value("--max-long-partial-prefills"),
        _switch("--use-v2-block-manager"),
        _switch("--disable-hybrid-kv-cache-manager"),
        _value("--mamba-cache-mode"),
        _value("--prefix-caching-hash-algo", "sha256"),
    ),
    _notice(
        "one process serves the API, within limits of its own",
        _value("--api-server-count", 1, alias="-asc"),
        _switch("--disable-frontend-multiprocessing"),
        _value("--h11-max-incomplete-event-size"),
        _value("--h11-max-header-count"),
        _switch("--enable-server-load-tracking", True),
        _switch("--enable-offline-docs"),
    ),
    _notice(
        "llmkit loads weights in one way",
        _value("--safetensors-load-strategy"),
        _value("--max-parallel-loading-workers"),
        _switch("--use-tqdm-on-load", True),
        _list("--ignore-patterns"),
    ),
    _notice(
        "llmkit always constrains output with llguidance",
        _value("--guided-decoding-backend", "auto", "guidance"),
    ),
    _notice(
        "llmkit refuses images, audio and video in any case",
        _anything("--limit-mm-per-prompt"),
        _anything("--mm-processor-kwargs"),
        _anything("--media-io-kwargs"),
        _value("--mm-processor-cache-gb", 0),
        _value("--mm-processor-cache-type"),
        _value("--mm-encoder-tp-mode"),
        _switch("--disable-mm-preprocessor-cache"),
        _switch("--skip-mm-profiling"),
        _value("--allowed-local-media-path"),
        _list("--allowed-media-domains"),
    ),
    _notice(
        "it sizes adapters, which llmkit lacks",
        _value("--max-loras"),
        _value("--max-lora-rank"),
        _value("--max-cpu-loras"),
        _value("--lora-dtype"),
    ),
    _notice(
        "llmkit has no such log, and never logs a request's text",
        _switch("--disable-log-requests", True, False),
        _switch("--disable-log-stats", True),
        _switch("--enable-log-outputs"),
        _value("--max-log-len"),
        _switch("--log-error-stack"),
        _switch("--aggregate-engine-logging"),
        _value("--show-hidden-metrics-for-version"),
    ),
    _refused(
        "one server runs all replicas, and only Ray spans machines",
        _value("--data-parallel-size-local", 1, alias="-dpl"),
        _value("--data-parallel-backend", "mp", alias="-dpb"),
        _value("--data-parallel-address", alias="-dpa"),
        _value("--data-parallel-rpc-port", alias="-dpp"),
        _value("--data-parallel-rank", alias="-dpn"),
        _value("--data-parallel-start-rank", alias="-dpr"),
        _value("--decode-context-parallel-size", 1, alias="-dcp"),
        _switch("--enable-eplb"),
        _value("--nnodes", 1),
        _value("--node-rank", 0),
        _switch("--headless"),
        _switch("--worker-use-ray"),
    ),
    _refused(
        "weights stay on the device, and the KV cache publishes no events",
        _object("--kv-events-config"),
        _value("--cpu-offload-gb", 0),
        _switch("--enable-sleep-mode"),
    ),
    _refused(
        "the KV cache's scales are fixed at load, or outputs would depend on earlier requests",
        _switch("--calculate-kv-scales"),
    ),
    _refused("there are no adapters", _switch("--enable-lora"), _list("--lora-modules")),
    _refused(
        "the model is what its config.json and tokenizer.json say",
        _object("--rope-scaling"),
        _value("--rope-theta"),
        _switch("--disable-sliding-window"),
        _value("--config-format", "auto", "hf"),
        _value("--hf-config-path"),
        _object("--model-loader-extra-config"),
        _value("--tokenizer-mode", "auto", "hf"),
        _value("--tokenizer-revision"),
        _value("--code-revision"),
        _switch("--skip-tokenizer-init"),
    ),
    _refused(
        "llmkit only generates, from text or token ids",
        _value("--task", "auto", "generate"),
        _value("--runner", "auto", "generate"),
        _value("--convert", "auto", "none"),
        _object("--pooler-config"),
        _switch("--enable-prompt-embeds"),
    ),
    _refused(
        "replies have no such variant",
        _value("--logprobs-mode", "raw_logprobs"),
        _value("--response-role", "assistant"),
        _switch("--enable-per-request-metrics"),
        _switch("--exclude-tools-when-tool-choice-none"),
        _object("--structured-outputs-config", tuning=("backend",)),
    ),
    _refused(
        "there are no plug-ins",
        _value("--middleware"),
        _list("--logits-processors"),
        _value("--tool-parser-plugin", ""),
        _value("--reasoning-parser-plugin", ""),
        _value("--tool-server"),
        _value("--worker-cls", "auto"),
        _value("--worker-extension-cls", ""),
        _value("--scheduler-cls"),
        _object("--additional-config"),
    ),
    _refused(
        "the server has no such feature",
        _switch("--grpc"),
        _switch("--enable-ssl-refresh"),
        _value("--otlp-traces-endpoint"),
        _list("--collect-detailed-traces"),
        _object("--profiler-config"),
        _value("--log-config-file"),
    ),
)

BY_NAME = {flag.name: (flag, group) for group in GROUPS for flag in group.flags}
