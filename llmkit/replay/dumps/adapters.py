"""Finds the adapters of a dump's requests, which it names by their content."""

from pathlib import Path

from llmkit.checkpoint.download import fetch_adapter
from llmkit.checkpoint.lora.adapter import Adapter
from llmkit.checkpoint.lora.reader import read_adapter
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import ModelConfig
from llmkit.config.lora import parse_lora_modules
from llmkit.config.replay import Overrides
from llmkit.engine.recovery.dumps.format import Manifest
from llmkit.errors import ConfigError, DumpError, ModelError


def find_adapters(
    manifest: Manifest, overrides: Overrides, model: ModelConfig, checkpoint: Checkpoint
) -> dict[str, Adapter]:
    """Return the adapter to run for each recorded digest, and each of those for its own digest."""
    records = dict.fromkeys(each.adapter for each in manifest.requests if each.adapter)
    lora = manifest.limits and manifest.limits.lora
    if not (records and lora):
        if overrides.lora_modules:
            raise ConfigError("No request in this dump has an adapter: drop --lora-modules.")
        return {}
    given = {
        each.name: read_adapter(each.name, fetch_adapter(each.path, model), checkpoint, lora)
        for each in parse_lora_modules(overrides.lora_modules)
    }
    found = {adapter.record.digest: adapter for adapter in given.values()}
    for record in records:
        if record.digest in found:
            continue
        try:
            if not Path(record.folder).is_absolute():
                raise ModelError("The dump does not say where it was.")
            adapter = read_adapter(record.name, Path(record.folder), checkpoint, lora)
        except ModelError as error:
            if record.name not in given:
                raise DumpError(
                    f"The adapter {record.name!r} cannot be opened. {error} Give its place with "
                    "--lora-modules NAME=PATH."
                ) from None
            adapter = given[record.name]
        if adapter.record.digest != record.digest or overrides.allow_other_weights:
            adapter = given.get(record.name, adapter)
        if adapter.record.digest != record.digest and not overrides.allow_other_weights:
            raise DumpError(
                f"The adapter in {adapter.record.folder} is not the recorded {record.name!r}. Name "
                "the right one with --lora-modules NAME=PATH, or insist with --allow-other-weights."
            )
        found[record.digest] = found[adapter.record.digest] = adapter
    return found
