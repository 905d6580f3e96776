"""The engine's options, grouped in sections. Their names and meanings are vLLM's."""

import logging
import re
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from llmkit.config.faults import parse_faults
from llmkit.config.lora import LoraConfig
from llmkit.config.options import Option, Section, Sections, flag_name, parse_count
from llmkit.config.pooling import parse_pooler_config
from llmkit.config.speculation import SpeculationConfig
from llmkit.config.tiers import TierConfig
from llmkit.errors import ConfigError

logger = logging.getLogger(__name__)

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
KernelsName = Literal["auto", "cpu", "triton", "reference"]
QuantizationName = Literal[
    "int8",
    "int4",
    "fp8",
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "moe_wna16",
    "compressed-tensors",
    "modelopt",
    "modelopt_fp4",
    "mxfp4",
    "gguf",
]
LONGEST_THAT_FITS = -1

_QUANTIZATION_SYNONYMS = {"auto_awq": "awq", "auto_gptq": "gptq", "fp8_per_channel": "fp8"}
# vLLM's other readers of the same safetensors files.
_SAFETENSORS_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer")


def _parse_length(text: str) -> int:
    return LONGEST_THAT_FITS if text == "auto" else parse_count(text)


def _parse_limit(text: str) -> int | None:
    return None if text == "None" else parse_count(text)


def _parse_load_format(text: str) -> str:
    if text in _SAFETENSORS_LOADERS:
        logger.warning("--load-format %s means safetensors: llmkit has one reader for them.", text)
        return "safetensors"
    return "auto" if text == "hf" else text


def _parse_quantization(text: str) -> str:
    text = _QUANTIZATION_SYNONYMS.get(text, text)
    if text not in get_args(QuantizationName):
        raise ValueError("choose from " + ", ".join(get_args(QuantizationName)))
    return text


def check_ray_address(address: str, source: str) -> None:
    """Check the format of a Ray address. The error omits it, since a URL may hold a password."""
    found = re.fullmatch(r"auto|local|(?:\w[\w.-]*|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", address)
    if not found or not 0 < int(found[1] or 1) < 2**16:
        raise ConfigError(
            f"{source} must be the head's host:port, as `ray start` prints it, or auto or local. "
            "A ray:// or http:// address cannot be used: run llmkit on a node of the cluster."
        )


class ModelConfig(Section, frozen=True, kw_only=True):
    """Model"""

    model: Annotated[
        str, Option("A Hugging Face model id, a folder, a GGUF file, or owner/name:Q4_K_M.")
    ]
    revision: Annotated[str | None, Option("The branch, tag or commit of a hub model.")] = None
    download_dir: Annotated[
        str | None, Option("Where hub models are kept. Default: the Hugging Face cache.")
    ] = None
    hf_token: Annotated[
        str | None, Option("The hub token. Default: HF_TOKEN or the saved login.", secret=True)
    ] = None
    trust_remote_code: Annotated[bool, Option("Allow the code that ships with a model to run.")] = (
        False
    )
    load_format: Annotated[
        Literal["auto", "safetensors", "gguf", "dummy"],
        Option(
            "Where weights come from. dummy makes random ones, for benchmarks. hf means auto, and "
            f"{', '.join(_SAFETENSORS_LOADERS)} mean safetensors.",
            parse=_parse_load_format,
        ),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        Option(
            "The type of weights and KV cache. auto keeps float16 and an encoder's own type, "
            "and is bfloat16 otherwise."
        ),
    ] = "auto"
    quantization: Annotated[
        QuantizationName | None,
        Option(
            "int8, int4 and fp8 quantize a model as it loads. For a quantized checkpoint, the name "
            "must match its format, which is detected without this flag. auto_awq, auto_gptq and "
            "fp8_per_channel mean awq, gptq and fp8.",
            aliases=("-q",),
            parse=_parse_quantization,
        ),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3", "bfloat16", "float16", "float32"],
        Option(
            "fp8 halves the KV cache, with the checkpoint's scales if it has any. auto is fp8 if "
            "the checkpoint asks for it, and --dtype otherwise."
        ),
    ] = "auto"
    max_model_len: Annotated[
        Annotated[int, Meta(ge=-1, lt=2**31)] | None,
        Option(
            "The maximum length of prompt plus output, in tokens. auto or -1 is the longest that "
            "fits. Default: the model's own.",
            parse=_parse_length,
        ),
    ] = None
    hf_overrides: Annotated[
        dict[str, Any], Option("Values that override those in config.json.")
    ] = msgspec.field(default_factory=dict)
    model_impl: Annotated[
        Literal["auto", "llmkit", "vllm", "transformers"],
        Option(
            "Which implementation runs the model. auto prefers llmkit's own, and vllm is a "
            "synonym for llmkit."
        ),
    ] = "auto"
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        Option("Whether the model generates, or returns vectors. auto follows its files."),
    ] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"],
        Option("Serve the model as an embedding model, or as a classifier or reranker."),
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any], Option("Overrides the model's pooling: pooling_type and use_activation.")
    ] = msgspec.field(default_factory=dict)
    language_model_only: Annotated[
        bool, Option("Do not load a model's vision encoder, and refuse images.")
    ] = False
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)],
        Option("The seed for dummy weights, and for requests that have no seed."),
    ] = 0

    def __post_init__(self) -> None:
        if self.max_model_len in (0, 1):
            raise ConfigError("--max-model-len must be at least 2, or auto.")
        parse_pooler_config(self.pooler_config)
        if self.runner == "generate" and self.convert in ("embed", "classify"):
            raise ConfigError(f"--convert {self.convert} pools: drop it, or --runner generate.")


class CacheConfig(Section, frozen=True, kw_only=True):
    """KV cache"""

    block_size: Annotated[Count, Option("Tokens in a cache block.")] = 16
    enable_prefix_caching: Annotated[bool, Option("Reuse the cache of shared prefixes.")] = True
    kv_cache_memory_bytes: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Option("The size of each rank's cache, such as 2G.", parse=parse_count),
    ] = None
    num_gpu_blocks_override: Annotated[
        Count | None, Option("The size of the cache in blocks, on any device.")
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Option(
            "The share of the device's memory for weights and cache. "
            "Default: 0.92 of a GPU; on a CPU, a cache of up to 4 GiB.",
            aliases=("--device-memory-utilization",),
        ),
    ] = None
    encoder_cache_bytes: Annotated[
        Annotated[int, Meta(ge=0)],
        Option("Each rank's room for the embeddings of recent images.", parse=parse_count),
    ] = 256 * 2**20


class SchedulerConfig(Section, frozen=True, kw_only=True):
    """Scheduling"""

    max_num_seqs: Annotated[
        Count | None,
        Option("The maximum number of requests in one step. Default: 128 to 1024, by device."),
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None,
        Option(
            "The maximum number of tokens in one step. Default: 2048 to 16384, by device.",
            parse=parse_count,
        ),
    ] = None
    enable_chunked_prefill: Annotated[bool, Option("Split long prompts over steps.")] = True
    long_prefill_token_threshold: Annotated[
        Annotated[int, Meta(ge=0)],
        Option("The maximum number of one request's tokens in a step; 0 is no limit."),
    ] = 0
    async_scheduling: Annotated[bool, Option("Schedule the next step while this one runs.")] = True
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"],
        Option("Serve in order of arrival, or the lowest priority value first."),
    ] = "fcfs"
    max_num_queued_reqs: Annotated[
        Count | None,
        Option(
            "The maximum number of sequences, waiting or running. Further requests get a 503. "
            "None is no limit.",
            parse=_parse_limit,
        ),
    ] = 2**14
    max_num_queued_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Option(
            "The maximum number of prompt tokens in requests that have no output yet. Further "
            "requests get a 503. None is no limit.",
            parse=_parse_limit,
        ),
    ] = 2**26

    def __post_init__(self) -> None:
        if self.long_prefill_token_threshold and not self.enable_chunked_prefill:
            raise ConfigError(
                "--long-prefill-token-threshold splits prompts: drop it, "
                "or drop --no-enable-chunked-prefill."
            )


class DeviceConfig(Section, frozen=True, kw_only=True):
    """Device"""

    device: Annotated[
        str, Option("The PyTorch device. auto is CUDA if there is a GPU, else the CPU.")
    ] = "auto"
    kernels: Annotated[
        KernelsName,
        Option("cpu and triton are tuned and batch-invariant; reference is plain PyTorch."),
    ] = "auto"
    tensor_parallel_size: Annotated[
        Count, Option("Split the model over this many ranks.", aliases=("-tp",))
    ] = 1
    pipeline_parallel_size: Annotated[
        Count, Option("Split the layers over this many pipeline stages.", aliases=("-pp",))
    ] = 1
    cpu_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Option("Compute threads of each rank. Default: a share of the usable cores."),
    ] = None
    enforce_eager: Annotated[
        bool, Option("Call kernels one by one, without CUDA graphs or recorded steps.")
    ] = False
    deterministic: Annotated[
        bool,
        Option(
            "Keep logits batch-invariant. When this is off, cuBLAS and the library's own "
            "all-reduce are used, and tokens after a recovery may differ."
        ),
    ] = True
    cudagraph_metrics: Annotated[bool, Option("Log how steps are padded for CUDA graphs.")] = False

    @property
    def ranks(self) -> int:
        """The number of ranks in one replica. They are numbered stage by stage."""
        return self.tensor_parallel_size * self.pipeline_parallel_size


class ScalingConfig(Section, frozen=True, kw_only=True):
    """Replicas and clusters"""

    data_parallel_size: Annotated[
        Count, Option("Run this many replicas of the model behind one endpoint.", aliases=("-dp",))
    ] = 1
    distributed_executor_backend: Annotated[
        Literal["mp", "uni", "ray"] | None,
        Option(
            "Where workers run. ray uses the nodes of a Ray cluster. mp and uni both use "
            "processes on this machine, which is the default."
        ),
    ] = None
    ray_address: Annotated[
        str | None,
        Option(
            "The Ray cluster's head as host:port, or auto, or local to start one. "
            "Default: RAY_ADDRESS, else the one that `ray start` began here, else local."
        ),
    ] = None
    ray_placement_timeout: Annotated[
        Seconds | None, Option("Seconds to wait for room in the Ray cluster. Default: 300.")
    ] = None

    def __post_init__(self) -> None:
        for name in ("ray_address", "ray_placement_timeout"):
            if getattr(self, name) is not None and self.distributed_executor_backend != "ray":
                raise ConfigError(f"{flag_name(name)} needs --distributed-executor-backend ray.")
        if self.ray_address is not None:
            check_ray_address(self.ray_address, "--ray-address")

    @property
    def placement_timeout(self) -> float:
        return self.ray_placement_timeout or 300.0


class RecoveryConfig(Section, frozen=True, kw_only=True):
    """Recovery"""

    step_timeout: Annotated[
        Seconds, Option("Seconds without progress after which a worker counts as hung.")
    ] = 10.0
    load_timeout: Annotated[
        Seconds, Option("Like --step-timeout, while a worker starts and loads the model.")
    ] = 300.0
    compile_timeout: Annotated[
        Seconds, Option("Like --step-timeout, while a worker compiles kernels.")
    ] = 600.0
    max_restarts: Annotated[
        Annotated[int, Meta(ge=0)],
        Option(
            "Give up after this many restarts that neither produce a token nor narrow the search "
            "for a faulty request."
        ),
    ] = 5
    recovery_queue_timeout: Annotated[
        Seconds, Option("Seconds that a new request waits for a recovery, before it gets a 503.")
    ] = 60.0
    blame_timeout: Annotated[
        Seconds, Option("Seconds to spend isolating the request that causes a repeated failure.")
    ] = 300.0
    blocklist_ttl: Annotated[
        Seconds, Option("Seconds for which the content of an isolated request is refused.")
    ] = 3600.0
    keep_memory: Annotated[
        bool,
        Option(
            "Keep the weights and the KV cache outside the workers, so that a restart neither "
            "loads nor recomputes them."
        ),
    ] = True
    spare_workers: Annotated[
        bool, Option("Keep a standby for each rank, warmed up and ready to take over.")
    ] = True
    audit_rate: Annotated[
        Annotated[float, Meta(ge=0, le=1)],
        Option("The share of requests to compute a second time, to detect silent corruption."),
    ] = 0.0
    inject_fault: Annotated[
        str | None,
        Option("Make a worker fail, for drills: segfault:step=20,rank=1 or nan:token=7."),
    ] = None

    def __post_init__(self) -> None:
        parse_faults(self.inject_fault)


class DumpConfig(Section, frozen=True, kw_only=True):
    """Dumps"""

    dump_dir: Annotated[
        str | None, Option("The folder for dumps. Default: ~/.local/state/llmkit/dumps.")
    ] = None
    max_dumps: Annotated[
        Annotated[int, Meta(ge=0)], Option("The maximum number of dumps to keep; 0 writes none.")
    ] = 50
    max_dump_bytes: Annotated[
        Annotated[int, Meta(ge=1)],
        Option("The maximum total size of the dumps that are kept.", parse=parse_count),
    ] = 2**30


class EngineConfig(Sections, frozen=True, kw_only=True):
    """All the options of an engine."""

    model: ModelConfig
    cache: CacheConfig = CacheConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    device: DeviceConfig = DeviceConfig()
    speculation: SpeculationConfig = SpeculationConfig()
    lora: LoraConfig = LoraConfig()
    tiers: TierConfig = TierConfig()
    scaling: ScalingConfig = ScalingConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    dumps: DumpConfig = DumpConfig()
