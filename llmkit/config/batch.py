"""The options for running a file of requests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

import msgspec

from llmkit.config.lora import NamedAdapter
from llmkit.config.options import Option, Section, flag_name
from llmkit.config.server import Name
from llmkit.errors import ConfigError


class FilesConfig(Section, frozen=True, kw_only=True):
    """Files"""

    input_file: Annotated[Name | None, Option("The file of requests.", aliases=("-i",))] = None
    output_file: Annotated[
        Name | None,
        Option("The file for the answers. Run the same command again to resume.", aliases=("-o",)),
    ] = None
    served_model_name: Annotated[
        list[Name],
        Option("The names that a batch line may use; replies carry the first. Default: MODEL."),
    ] = msgspec.field(default_factory=list)

    def paths(self) -> tuple[Path, Path]:
        return _path("-i", self.input_file), _path("-o", self.output_file)


class VllmBatchConfig(Section, frozen=True, kw_only=True):
    """Flags of vllm run-batch that llmkit lacks"""

    enable_metrics: Annotated[bool, Option("Refused: a batch serves no metrics.")] = False
    host: Annotated[str | None, Option("No effect.", aliases=("--url",))] = None
    port: Annotated[int | None, Option("No effect.")] = None
    output_tmp_dir: Annotated[str | None, Option("No effect.")] = None
    enable_log_requests: Annotated[bool, Option("No effect.")] = False

    def __post_init__(self) -> None:
        if self.enable_metrics:
            raise ConfigError(
                "llmkit cannot honour --enable-metrics (a batch opens no port). Start it without."
            )

    def notices(self) -> list[str]:
        """Return a warning for each flag that was given and has no effect."""
        reasons = {
            "--host has no effect: a batch opens no port.": self.host,
            "--port has no effect: a batch opens no port.": self.port is not None,
            "--output-tmp-dir has no effect: rows go straight to -o.": self.output_tmp_dir,
            "--enable-log-requests has no effect: -o records each one.": self.enable_log_requests,
        }
        return [notice for notice, given in reasons.items() if given]


class RowOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Defaults from the command line for each row. A row's own values override them."""

    prompt_column: str = "prompt"
    system: str | None = None
    raw: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    lora_name: str | None = None

    @property
    def sampling(self) -> dict[str, float | None]:
        return {"max_tokens": self.max_tokens, "temperature": self.temperature, "top_p": self.top_p}

    @property
    def pooling(self) -> dict[str, int | None]:
        return {
            "dimensions": self.dimensions,
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
        }

    def with_adapter(self, adapters: Sequence[NamedAdapter]) -> Self:
        """Returns these options with the adapter for prompts that cannot name one themselves."""
        names = [adapter.name for adapter in adapters]
        listed = ", ".join(map(repr, names)) or "none"
        if self.lora_name is None and len(names) > 1:
            raise ConfigError(f"--lora-modules has {listed}. Choose one with --lora-name.")
        if self.lora_name not in (None, *names):
            raise ConfigError(
                f"--lora-name is {self.lora_name!r}, and --lora-modules has {listed}."
            )
        return msgspec.structs.replace(self, lora_name=self.lora_name or next(iter(names), None))

    def check_for(self, *, is_pooling: bool) -> None:
        """Refuses an option that is for the other kind of model."""
        generating = {**self.sampling, "system": self.system, "raw": self.raw or None}
        kind = "generates text" if is_pooling else "gives vectors"
        for name, value in (generating if is_pooling else self.pooling).items():
            if value is not None:
                raise ConfigError(
                    f"{flag_name(name)} is for a model that {kind}, and this one does not. Drop it."
                )


def _path(flag: str, text: str | None) -> Path:
    if text is None:
        raise ConfigError(f"{flag} is missing: a batch needs both -i IN and -o OUT.")
    if "://" in text:  # the error omits the URL, since a signed URL is a secret
        remedy = "Download the file first" if flag == "-i" else "Upload the file afterwards"
        raise ConfigError(f"{flag} takes a path, and a URL is not supported. {remedy}.")
    if text == "-":
        raise ConfigError(f"{flag} needs a file, since a stream could not be resumed.")
    return Path(text).expanduser()
