"""Decides, before a model loads, whether it takes images, and checks the options for them."""

import logging
from pathlib import Path
from typing import Any

import msgspec

from llmkit.checkpoint.spec import Checkpoint
from llmkit.checkpoint.vision_spec import VisionSpec
from llmkit.config.engine import ModelConfig
from llmkit.config.frontend import IMAGE_OPTIONS, FrontendConfig
from llmkit.config.media_limits import unused_limits
from llmkit.config.options import flag_name
from llmkit.errors import ConfigError, RequestError
from llmkit.frontend.images.settings import FIELD, model_settings, read_overrides
from llmkit.frontend.images.sources import allowed_folder

logger = logging.getLogger(__name__)

TEXT_ONLY = "this model reads only text"


class ImageSupport(msgspec.Struct, frozen=True):
    """How a model's images are read."""

    vision: VisionSpec
    settings: dict[str, Any]  # of the image processor, with --mm-processor-kwargs
    folder: Path | None  # --allowed-local-media-path, without links


def find_image_support(
    model: ModelConfig, config: FrontendConfig, checkpoint: Checkpoint
) -> ImageSupport | str:
    """Returns how images are read, or why they are refused."""
    vision, is_pooling = checkpoint.spec.vision, checkpoint.spec.pooling is not None
    if config.max_images == 0:
        return _refusing("--limit-mm-per-prompt allows none", config, IMAGE_OPTIONS[1:])
    if model.language_model_only:
        return _refusing("--language-model-only is set", config, IMAGE_OPTIONS)
    if vision is None or is_pooling:
        reason = "llmkit embeds and scores only text" if is_pooling else TEXT_ONLY
        return _refusing(reason, config, IMAGE_OPTIONS)
    if unused := unused_limits(config.limit_mm_per_prompt or {}):
        logger.warning(
            "%s in --limit-mm-per-prompt has no effect: llmkit reads only the count of images.",
            ", ".join(unused),
        )
    try:
        overrides = read_overrides(vision.kind, config.mm_processor_kwargs or {})
    except RequestError as error:
        raise ConfigError(str(error).replace(FIELD, flag_name(FIELD))) from None
    settings = model_settings(vision.kind, checkpoint.location) | overrides
    return ImageSupport(vision, settings, allowed_folder(config))


def _refusing(reason: str, config: FrontendConfig, options: tuple[str, ...]) -> str:
    defaults = FrontendConfig()
    for name in options:
        if (value := getattr(config, name)) and value != getattr(defaults, name):
            logger.warning("%s has no effect: %s.", flag_name(name), reason)
    return reason
