"""llmkit's native model families. Every module in this package declares one, as `FAMILY`.

The host imports these modules, so they must not import torch.
"""

import functools
import importlib
import pkgutil
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llmkit.checkpoint import vision_spec
from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.family import Family
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention
from llmkit.errors import ModelError

# A decoder that was saved with no head lacks the prefix of its modules.
_HEADLESS_RENAMES = {r"^(?=(embed_tokens|layers|norm)\.)": "model."}


@functools.cache
def all_families() -> Mapping[str, Family[Any]]:
    """Import every module of this package, and return the families by name."""
    families: dict[str, Family[Any]] = {}
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        family = importlib.import_module(module.name).FAMILY
        for other in families.values():
            if family.name == other.name or set(family.architectures) & set(other.architectures):
                raise RuntimeError(
                    f"{module.name} repeats the name or an architecture of {other.name!r}."
                )
        families[family.name] = family
    return families


def family_of(spec: ModelSpec) -> Family[Any]:
    """The native family of a model. A spec from a dump may name one that does not exist here."""
    if spec.family not in all_families():
        raise ModelError(f"This llmkit has no model family {spec.family!r}: upgrade it.")
    return all_families()[spec.family]


def tensor_renames(spec: ModelSpec) -> Mapping[str, str]:
    """The patterns that turn the stored names of a model's tensors into Llama's."""
    return {**family_of(spec).tensor_renames, **_HEADLESS_RENAMES}


def unused_tensors(spec: ModelSpec) -> list[str]:
    """The patterns of the renamed tensors that the model does not read."""
    skipped = [] if spec.vision else [f"^{re.escape(vision_spec.PREFIX)}"]
    return [*family_of(spec).unused_tensors(spec), *skipped]


def layers_of(spec: ModelSpec, indices: Iterable[int] | None = None) -> dict[int, LayerSpec]:
    """Describe the decoder layers at `indices`, or all of them. An encoder has none."""
    indices = range(spec.num_layers) if indices is None else indices
    if spec.family == FALLBACK:  # only the KV cache is sized from this; see `spec.parameters`
        return dict.fromkeys(indices, LayerSpec(SelfAttention(), DenseMLP()))
    layer = family_of(spec).layer
    return {index: layer(spec, index) for index in indices} if layer else {}
