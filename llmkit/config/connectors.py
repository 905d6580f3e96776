"""Maps vLLM's --kv-transfer-config, and LMCache's settings, onto llmkit's tiers.

Messages name settings and never repeat their values, since any of them may hold a password.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Meta

from llmkit.config.options import parse_bool
from llmkit.errors import ConfigError

Role = Literal["kv_both", "kv_producer", "kv_consumer"]
Gibibytes = Annotated[float, Meta(ge=0, le=2**30)]
TierSetting = Literal["memory", "folder", "folder_size", "url"]
T = TypeVar("T")

_LMCACHE = ("LMCacheConnector", "LMCacheConnectorV1", "LMCacheConnectorV1Dynamic")
_CONNECTORS = (*_LMCACHE, "LMCacheMPConnector", "OffloadingConnector", "SimpleCPUOffloadConnector")
_LMCACHE_MEMORY_GIB = 5.0
_SIMPLE_OFFLOAD_MEMORY_GIB = 8.0
_OWN_TRANSPORT = (
    "engine_id",
    "kv_buffer_device",
    "kv_buffer_size",
    "kv_rank",
    "kv_parallel_size",
    "kv_ip",
    "kv_port",
    "kv_connector_module_path",
    "enable_permute_local_kv",
)
_REFUSED_SWITCHES = {
    "enable_blending": "blending changes a model's output",
    "enable_pd": "servers exchange blocks only through a folder or Redis",
    "enable_xpyd": "servers exchange blocks only through a folder or Redis",
    "enable_nixl": "servers exchange blocks only through a folder or Redis",
    "enable_p2p": "servers exchange blocks only through a folder or Redis",
}
_REASONS = {
    "chunk_size": "llmkit stores blocks of --block-size tokens",
    "mp.host": "llmkit needs no LMCache server",
    "mp.port": "llmkit needs no LMCache server",
}


class Setting(NamedTuple):
    """A connector's setting, with the name under which the user gave it."""

    source: str  # the name to use in messages
    value: Any

    def read(self, kind: Any, expected: str) -> Any:
        """Convert the value to `kind`, or raise ConfigError saying that it must be `expected`."""
        value = self.value
        if kind is bool and isinstance(value, str):
            value = parse_bool(value)
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError:
            raise ConfigError(f"{self.source} must be {expected}.") from None


class ConnectorSettings:
    """The tier settings that a connector's configuration asks for, and notices on ignored ones."""

    def __init__(self) -> None:
        self.role: Role = "kv_both"
        self.settings: dict[TierSetting, Setting] = {}
        self.default_memory: float | None = None
        self.folder_needs_size = False  # LMCache uses no folder unless it is given a size
        self.notices: list[str] = []

    def ignore(self, source: str, reason: str) -> None:
        self.notices.append(f"{source} has no effect: {reason}.")

    def choose(self, key: TierSetting, flag: str, given: T | None) -> T | None:
        """Return a setting's value. `given`, from llmkit's own flag, overrides the connector's."""
        setting = self.settings.get(key)
        if given is not None:
            if setting and setting.value != given:
                self.ignore(setting.source, f"{flag} takes its place")
            setting = self.settings[key] = Setting(flag, given)
        chosen: Any = setting.value if setting else self.default_memory if key == "memory" else None
        return chosen  # type: ignore[no-any-return]

    def source(self, key: TierSetting) -> str:
        return self.settings[key].source


def read_connector(transfer: dict[str, Any], *, lmcache: bool) -> ConnectorSettings:
    """Translate --kv-transfer-config into tier settings.

    With `lmcache`, LMCache's settings are read even if no connector is named.
    """
    requested, given = ConnectorSettings(), _settings(transfer, "{} in --kv-transfer-config")
    connector = _take(given, "kv_connector", str, "a name")
    if connector and connector not in _CONNECTORS:
        named = connector if re.fullmatch(r"\w+", connector) else "such connector"
        raise ConfigError(
            f"--kv-transfer-config: llmkit has no {named}. It maps LMCacheConnectorV1, "
            "LMCacheMPConnector, OffloadingConnector and SimpleCPUOffloadConnector onto its tiers; "
            "to share blocks between servers, use --kv-cache-dir or --kv-remote-url."
        )
    requested.role = _take(given, "kv_role", Role, " or ".join(get_args(Role))) or "kv_both"
    extra = _settings(
        _take(given, "kv_connector_extra_config", dict[str, Any], "an object") or {},
        "{} in kv_connector_extra_config",
    )
    policy = Literal["recompute", "fail"]
    if _take(given, "kv_load_failure_policy", policy, "recompute or fail") == "fail":
        requested.ignore(
            "kv_load_failure_policy", "a block that cannot be loaded is computed again"
        )
    for name, setting in given.items():
        if name not in _OWN_TRANSPORT:
            raise ConfigError(f"--kv-transfer-config has no key {name!r}.")
        requested.ignore(setting.source, "llmkit moves blocks with its own code")
    if connector == "OffloadingConnector":
        _map_offloading(extra, requested)
    elif connector == "SimpleCPUOffloadConnector":
        _map_simple_offload(extra, requested)
    elif connector or lmcache:
        names = [name for name in extra if name.startswith("lmcache.")]
        overrides = {name.removeprefix("lmcache."): extra.pop(name) for name in names}
        _map_lmcache(_read_lmcache(requested) | overrides, requested)
    for setting in extra.values():
        requested.ignore(setting.source, "llmkit's tiers have no such setting")
    return requested


def _settings(values: dict[str, Any], source: str) -> dict[str, Setting]:
    return {
        name: Setting(source.replace("{}", name, 1), value)
        for name, value in values.items()
        if value not in (None, "", "None", "null")
    }


def _take(settings: dict[str, Setting], name: str, kind: Any, expected: str) -> Any:
    return settings.pop(name).read(kind, expected) if name in settings else None


def _map_offloading(extra: dict[str, Setting], requested: ConnectorSettings) -> None:
    if size := extra.pop("cpu_bytes_to_use", None):
        requested.settings["memory"] = _in_gibibytes(size)
    if tiers := _take(extra, "secondary_tiers", list[dict[str, Any]], "a list of objects"):
        _map_secondary_tiers(tiers, requested)


def _map_secondary_tiers(tiers: list[dict[str, Any]], requested: ConnectorSettings) -> None:
    """Map one file system tier onto llmkit's folder tier, and refuse any other."""
    tier = _settings(tiers[0], "{} in secondary_tiers")
    kind = _take(tier, "type", str, "a name")
    mode = _take(tier, "access_mode", str, "a name") or "readwrite"
    if len(tiers) > 1 or kind != "fs" or mode != "readwrite":
        raise ConfigError(
            "llmkit cannot honour secondary_tiers in kv_connector_extra_config, other than one "
            "tier of type fs that is both read and written: use --kv-cache-dir or --kv-remote-url."
        )
    if not (root := tier.pop("root_dir", None)):
        raise ConfigError("The tier in secondary_tiers needs a root_dir.")
    requested.settings["folder"] = Setting(root.source, root.read(str, "a folder"))
    requested.notices.append(
        "secondary_tiers maps onto llmkit's folder tier, which --kv-cache-dir-size limits. "
        "The stored format is llmkit's own, so entries are not shared with vLLM."
    )
    for setting in tier.values():
        requested.ignore(setting.source, "llmkit's tiers have no such setting")


def _map_simple_offload(extra: dict[str, Setting], requested: ConnectorSettings) -> None:
    if _take(extra, "kv_offload_backend", str, "a name") not in (None, "cpu"):
        raise ConfigError(
            "llmkit cannot honour kv_offload_backend other than cpu in kv_connector_extra_config: "
            "use --kv-cache-dir."
        )
    requested.default_memory = _SIMPLE_OFFLOAD_MEMORY_GIB
    total = extra.pop("cpu_bytes_to_use", None)
    if per_rank := extra.pop("cpu_bytes_to_use_per_rank", None):
        requested.notices.append(
            f"{per_rank.source} is the size of llmkit's memory tier for all ranks together. "
            "--kv-offloading-size sets another size."
        )
        if total:
            requested.ignore(total.source, "cpu_bytes_to_use_per_rank takes its place")
    if size := per_rank or total:
        requested.settings["memory"] = _in_gibibytes(size)


def _in_gibibytes(size: Setting) -> Setting:
    count = size.read(Annotated[float, Meta(ge=0, le=2**60)], "a number of bytes")
    return Setting(size.source, count / 2**30)


def _read_lmcache(requested: ConnectorSettings) -> dict[str, Setting]:
    variables = {
        name.removeprefix("LMCACHE_").lower(): Setting(name, value)
        for name, value in sorted(os.environ.items())
        if name.startswith("LMCACHE_") and value not in ("", "None", "null")
    }
    if not (file := variables.pop("config_file", None)):
        return variables
    from llmkit.config.files import read_document  # PyYAML would slow --help

    document = read_document(Path(file.value))
    if not isinstance(document, dict):
        raise ConfigError(f"{file.value}, which LMCACHE_CONFIG_FILE names, must hold a mapping.")
    for setting in variables.values():
        requested.ignore(setting.source, "LMCACHE_CONFIG_FILE is read instead")
    return _settings(document, "{} in " + file.value)


def _map_lmcache(settings: dict[str, Setting], requested: ConnectorSettings) -> None:
    _refuse_lmcache(settings)
    requested.notices.append(
        "LMCache's settings map onto llmkit's own KV tiers. The stored format is llmkit's own, "
        "so entries are not shared with LMCache."
    )
    requested.default_memory = _LMCACHE_MEMORY_GIB
    requested.folder_needs_size = True
    for key, name, kind, expected in (
        ("memory", "max_local_cpu_size", Gibibytes, "a number of GiB"),
        ("folder_size", "max_local_disk_size", Gibibytes, "a number of GiB"),
        ("folder", "local_disk", str, "a folder"),
        ("url", "remote_url", str, "a URL"),
    ):
        if setting := settings.pop(name, None):
            value = setting.read(kind, expected)
            value = _folder_of(setting) if key == "folder" else value
            requested.settings[key] = Setting(setting.source, value)  # type: ignore[index]
    if (switch := settings.pop("local_cpu", None)) and not switch.read(bool, "true or false"):
        if size := requested.settings.get("memory"):
            requested.ignore(size.source, "local_cpu is false")
        requested.settings["memory"] = Setting(switch.source, 0.0)
    if (policy := settings.get("cache_policy")) and str(policy.value).upper() == "LRU":
        del settings["cache_policy"]
    for name, setting in settings.items():
        requested.ignore(setting.source, _REASONS.get(name, "llmkit's tiers have no such setting"))


def _refuse_lmcache(settings: dict[str, Setting]) -> None:
    refusals = [
        f"{switch.source} ({reason})"
        for name, reason in _REFUSED_SWITCHES.items()
        if (switch := settings.pop(name, None)) and switch.read(bool, "true or false")
    ]
    if (serde := settings.pop("remote_serde", None)) and serde.value != "naive":
        refusals.append(
            f"{serde.source} other than naive (cachegen and its like change a model's output)"
        )
    if refusals:
        raise ConfigError(f"llmkit cannot honour {'; '.join(refusals)}. Start it without.")


def _folder_of(setting: Setting) -> str:
    folder: str = setting.read(str, "a folder").removeprefix("file://")
    if not folder or "://" in folder or "," in folder:
        raise ConfigError(f"{setting.source} must be one folder, such as file:///var/cache/kv.")
    return folder
