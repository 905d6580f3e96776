"""`llmkit serve --dry-run`: checks and prints the settings, without the model or a port."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.config.options import Section, fields_of
from llmkit.config.server import ServerSetup
from llmkit.config.tiers import plan_tiers
from llmkit.frontend.chat.template import load_chat_template
from llmkit.frontend.inputs.defaults import load_defaults
from llmkit.server.access import tls_context
from llmkit.util.redaction import Redactor

logger = logging.getLogger(__name__)


def check_without_model(
    engine: EngineConfig, frontend: FrontendConfig, server: ServerSetup
) -> None:
    """Run the checks of a real start that need neither the model, a device nor the network."""
    tls_context(server.access)
    if frontend.chat_template is not None:
        load_chat_template(frontend.chat_template)
    if frontend.generation_config == "auto":  # that file is the model's
        frontend = replace(frontend, generation_config="vllm")
    load_defaults(frontend, Path())
    engine.speculation.log_notices()
    if tiers := plan_tiers(engine.tiers):
        logger.info("KV tiers: %s", tiers.describe())


def print_settings(sections: Iterable[Section]) -> None:
    """Print every option as one JSON object, with secrets replaced."""
    redactor = Redactor()
    settings = {}
    for section in sections:
        for field in fields_of(type(section)):
            value = getattr(section, field.name)
            settings[field.flag[2:]] = (
                redactor.placeholder if field.option.secret and value else value
            )
    print(json.dumps(redactor.options(settings), indent=2))
