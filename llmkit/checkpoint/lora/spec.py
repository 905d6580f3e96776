"""Which modules of a model an adapter may change, and the room that workers reserve for them."""

from collections.abc import Iterable, Iterator

import msgspec

from llmkit.checkpoint.encoders import encoder_linears
from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.families import layers_of
from llmkit.checkpoint.spec import DTYPE_BYTES, DType, ModelSpec
from llmkit.checkpoint.sublayers import LinearShape
from llmkit.config.lora import LoraConfig
from llmkit.errors import ConfigError

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

# vLLM's names for the modules that it fuses, which --lora-target-modules may use.
_FUSED_NAMES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj", "query", "key", "value"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


class LoraSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The adapters that a worker has room for. Dumps store it."""

    slots: int  # each holds one adapter
    max_rank: int
    dtype: DType
    targets: tuple[str, ...] = ()  # the last parts of modules' names; none means all modules

    def allows(self, module: str) -> bool:
        return not self.targets or any(_matches(module, each) for each in self.targets)


def plan_lora(config: LoraConfig, spec: ModelSpec, max_seqs: int | None = None) -> LoraSpec | None:
    """Check the options against the model. Returns None without --enable-lora."""
    if not config.enable_lora:
        return None
    if spec.family == FALLBACK:
        raise ConfigError("A model that transformers runs takes no adapters. Drop --enable-lora.")
    targets, modules = sorted({*(config.lora_target_modules or ())}), adaptable_modules(spec)
    for target in targets:
        if not any(_matches(module, target) for module in modules):
            known = dict.fromkeys(module.rpartition(".")[2] for module in modules)
            raise ConfigError(
                f"--lora-target-modules names {target!r}, and this model has {', '.join(known)}."
            )
    return LoraSpec(
        slots=min(config.max_loras, max_seqs or config.max_loras),
        max_rank=config.max_lora_rank,
        dtype=spec.dtype if config.lora_dtype == "auto" else config.lora_dtype,
        targets=tuple(targets),
    )


def adaptable_modules(spec: ModelSpec) -> dict[str, LinearShape]:
    """The shape of each module that an adapter may change. An embedding's inputs are the tokens."""
    return dict(_modules(spec, range(spec.num_layers)))


def slot_bytes(lora: LoraSpec, spec: ModelSpec, layers: range) -> int:
    """The memory of all slots on a rank that has these layers, as if nothing were sharded."""
    shapes = (shape for name, shape in _modules(spec, layers) if lora.allows(name))
    width = sum(shape.parts * shape.inputs + shape.outputs for shape in shapes)
    return lora.slots * lora.max_rank * width * DTYPE_BYTES[lora.dtype]


def _modules(spec: ModelSpec, layers: Iterable[int]) -> Iterator[tuple[str, LinearShape]]:
    if spec.encoder:
        for index in layers:
            for name, shape in encoder_linears(spec).items():
                yield f"encoder.layer.{index}.{name}", shape
        return
    yield EMBEDDING, LinearShape(spec.vocab_size, spec.hidden_size)
    if width := spec.num_layers * spec.per_layer_size:
        yield "model.per_layer_model_projection", LinearShape(spec.hidden_size, width)
    for index, layer in layers_of(spec, layers).items():
        for sublayer in layer.sublayers:
            for name, shape in sublayer.linears(spec).items():
                yield f"model.layers.{index}.{name}", shape
    if not spec.pooling:
        yield HEAD, LinearShape(spec.hidden_size, spec.vocab_size)


def _matches(module: str, target: str) -> bool:
    names = (target, *_FUSED_NAMES.get(target, ()))
    return any(f".{module}".endswith(f".{each}") for each in names)
