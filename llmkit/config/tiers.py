"""The options of the KV tiers, and the plan that they resolve to."""

import dataclasses
import importlib
import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from llmkit.config.connectors import ConnectorSettings, Gibibytes, Role, read_connector
from llmkit.config.options import Option, Section
from llmkit.config.redis_url import address_of, check_redis_url
from llmkit.errors import ConfigError

logger = logging.getLogger(__name__)

GIB = 2**30
_FOLDER_GIB = 20
_REMOTE_TTL = 24 * 3600


class TierConfig(Section, frozen=True, kw_only=True):
    """KV tiers"""

    kv_offloading_size: Annotated[
        Gibibytes | None, Option("GiB of host memory for KV blocks, which outlive the workers.")
    ] = None
    kv_offloading_backend: Annotated[
        Literal["native", "lmcache"],
        Option("Both values use llmkit's memory tier. lmcache also reads LMCache's settings."),
    ] = "native"
    kv_cache_dir: Annotated[
        str | None, Option("A folder for KV blocks, which outlive the server.")
    ] = None
    kv_cache_dir_size: Annotated[
        Annotated[float, Meta(gt=0, le=2**30)] | None,
        Option(f"The maximum GiB to keep in --kv-cache-dir. Default: {_FOLDER_GIB}."),
    ] = None
    kv_remote_url: Annotated[
        str | None,
        Option(
            "A Redis or Valkey server for KV blocks: redis://, rediss://, valkey:// or unix://.",
            secret=True,
        ),
    ] = None
    kv_remote_ttl: Annotated[
        Annotated[int, Meta(ge=0, lt=2**31)] | None,
        Option("Seconds that Redis keeps an unused block; 0 is for ever. Default: a day."),
    ] = None
    kv_tier_timeout: Annotated[
        Annotated[float, Meta(gt=0, le=3600)],
        Option("Seconds that a read from a tier may take, before it counts as a miss."),
    ] = 1.0
    kv_transfer_config: Annotated[
        dict[str, Any] | None,
        Option("vLLM's connector and kv_role. LMCache maps onto llmkit's tiers.", secret=True),
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TierPlan:
    """The KV tiers to use, merged from llmkit's flags and any connector's settings."""

    memory_bytes: int = 0
    folder: Path | None = None
    folder_bytes: int = _FOLDER_GIB * GIB
    remote_url: str | None = dataclasses.field(default=None, repr=False)  # may hold a password
    remote_ttl: int = _REMOTE_TTL  # 0 is for ever
    timeout: float = 1.0
    role: Role = "kv_both"
    queue_bytes: int = GIB // 2  # limit on the bytes queued for writing to each shared tier

    @property
    def is_shared(self) -> bool:
        return self.folder is not None or self.remote_url is not None

    def describe(self) -> str:
        parts = [
            self.memory_bytes and f"{self.memory_bytes / GIB:.3g} GiB of memory",
            self.folder and f"{self.folder_bytes / GIB:.3g} GiB in {self.folder}",
            self.remote_url and f"Redis at {address_of(self.remote_url)}",
        ]
        return f"{', '.join(str(part) for part in parts if part)}, as {self.role}"


def plan_tiers(config: TierConfig) -> TierPlan | None:
    """Resolve the options to a plan, or to None if no tier is configured.

    It logs a notice for each ignored setting, so call it only once.
    """
    offloads_to_lmcache = config.kv_offloading_backend == "lmcache"
    requested = read_connector(
        config.kv_transfer_config or {},
        lmcache=offloads_to_lmcache and bool(config.kv_offloading_size),
    )
    if offloads_to_lmcache and not config.kv_offloading_size:
        requested.ignore("--kv-offloading-backend", "it needs --kv-offloading-size")
    folder, folder_bytes = _plan_folder(config, requested)
    plan = TierPlan(
        memory_bytes=_plan_memory(config, requested),
        folder=folder,
        folder_bytes=folder_bytes,
        remote_url=_plan_remote(config, requested),
        remote_ttl=_REMOTE_TTL if config.kv_remote_ttl is None else config.kv_remote_ttl,
        timeout=config.kv_tier_timeout,
        role=requested.role,
    )
    if not plan.is_shared:
        if plan.role != "kv_both":
            raise ConfigError(
                f"A {plan.role} needs a tier that it shares with another server: "
                "add --kv-cache-dir or --kv-remote-url."
            )
        if config.kv_tier_timeout != TierConfig().kv_tier_timeout:
            requested.ignore("--kv-tier-timeout", "it needs --kv-cache-dir or --kv-remote-url")
    has_tier = plan.is_shared or plan.memory_bytes > 0
    if config.kv_transfer_config and not has_tier:
        requested.ignore("--kv-transfer-config", "no tier has any room")
    for notice in requested.notices:
        logger.warning("%s", notice)
    return plan if has_tier else None


def _plan_memory(config: TierConfig, requested: ConnectorSettings) -> int:
    size = requested.choose("memory", "--kv-offloading-size", config.kv_offloading_size)
    if not size:
        return 0
    from llmkit.util.machine import host_memory  # psutil would slow --help

    free, _ = host_memory()
    if size * GIB <= free:
        return int(size * GIB)
    requested.notices.append(
        f"The KV memory tier is cut from {size:g} to {free / 2 / GIB:.1f} GiB, "
        "which is half of the free memory."
    )
    return max(free // 2, 1)


def _plan_folder(config: TierConfig, requested: ConnectorSettings) -> tuple[Path | None, int]:
    folder = requested.choose("folder", "--kv-cache-dir", config.kv_cache_dir or None)
    size = requested.choose("folder_size", "--kv-cache-dir-size", config.kv_cache_dir_size)
    if folder is None and size:
        requested.ignore(requested.source("folder_size"), "no folder is named")
    elif folder and requested.folder_needs_size and not size and not config.kv_cache_dir:
        requested.ignore(requested.source("folder"), "max_local_disk_size is 0")
        folder = None
    try:
        path = Path(folder).expanduser().absolute() if folder else None
    except RuntimeError:
        raise ConfigError(f"{requested.source('folder')} names an unknown user's home.") from None
    return path, int((size or _FOLDER_GIB) * GIB)


def _plan_remote(config: TierConfig, requested: ConnectorSettings) -> str | None:
    url = requested.choose("url", "--kv-remote-url", config.kv_remote_url or None)
    if url is None:
        if config.kv_remote_ttl is not None:
            requested.ignore("--kv-remote-ttl", "it needs --kv-remote-url")
        return None
    checked = check_redis_url(url, requested.source("url"))
    try:
        # Imported now, so that the import does not block the event loop later.
        importlib.import_module("redis")
    except ImportError:
        raise ConfigError(
            f"{requested.source('url')} needs the redis package: pip install 'llmkit[redis]'."
        ) from None
    return checked
