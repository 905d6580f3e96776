"""The settings of a model's image processor, and those that `mm_processor_kwargs` may change."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from llmkit.checkpoint.vision import read_processor_settings
from llmkit.checkpoint.vision_spec import VisionKind
from llmkit.errors import RequestError
from llmkit.frontend.checks import invalid_value, short_repr

logger = logging.getLogger(__name__)

FIELD = "mm_processor_kwargs"

_Pixels = Annotated[int, Meta(ge=1, le=2**24)]


class _Edge(msgspec.Struct, forbid_unknown_fields=True):
    longest_edge: Annotated[int, Meta(ge=1, le=4096)]


class _Areas(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Qwen's limits on the number of pixels, despite their names."""

    shortest_edge: _Pixels | None = None
    longest_edge: _Pixels | None = None


# The bounds limit the memory that one image can take.
_TYPES: dict[VisionKind, dict[str, Any]] = {
    "idefics3": {"size": _Edge, "do_image_splitting": bool},
    "gemma3": {
        "do_pan_and_scan": bool,
        "pan_and_scan_min_crop_size": Annotated[int, Meta(ge=1, le=2**16)],
        "pan_and_scan_max_num_crops": Annotated[int, Meta(ge=1, le=16)],
        "pan_and_scan_min_ratio_to_activate": Annotated[float, Meta(ge=0, le=2**16)],
    },
    "qwen3_vl": {"size": _Areas, "min_pixels": _Pixels, "max_pixels": _Pixels},
    "gemma4": {"max_soft_tokens": Literal[70, 140, 280, 560, 1120]},
}
_FOR_OTHER_MEDIA = {
    *("videos_kwargs", "fps", "num_frames", "min_frames", "max_frames", "do_sample_frames"),
    *("audio_kwargs", "use_audio_in_video"),
}
# transformers' processor passes these on every call, whatever the model's file says.
_GEMMA_3_DEFAULTS = {
    "do_pan_and_scan": False,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


def model_settings(kind: VisionKind, folder: Path) -> dict[str, Any]:
    _, settings = read_processor_settings(folder)
    return settings | _GEMMA_3_DEFAULTS if kind == "gemma3" else settings


def read_overrides(kind: VisionKind, given: object) -> dict[str, Any]:
    """Checks `mm_processor_kwargs`, and returns the settings that it replaces."""
    nested = given.get("images_kwargs") or {} if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(nested, Mapping):
        raise invalid_value(FIELD, "an object of settings", given)
    overrides = {}
    for key, value in {**given, **nested}.items():
        if key in _FOR_OTHER_MEDIA:
            _warn_of_unused(key)
        elif key != "images_kwargs" and value is not None:
            overrides[key] = _read_value(kind, key, value)
    if kind == "qwen3_vl":  # these two keys win over `size`, and a model's file may have either
        size = overrides.pop("size", {})
        names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        return {names[key]: value for key, value in size.items()} | overrides
    return overrides


def _read_value(kind: VisionKind, key: str, value: object) -> Any:
    if key not in _TYPES[kind]:
        raise RequestError(
            f"{FIELD} cannot set {short_repr(key)}. For this model it can set "
            f"{', '.join(_TYPES[kind])}.",
            FIELD,
        )
    try:
        return msgspec.to_builtins(msgspec.convert(value, _TYPES[kind][key], strict=False))
    except msgspec.ValidationError as error:
        raise RequestError(f"{FIELD} has a bad {key}: {str(error)[:200]}.", FIELD) from None


@functools.cache
def _warn_of_unused(key: str) -> None:
    logger.warning("%s in %s has no effect: llmkit refuses audio and video.", key, FIELD)
