"""The types of the table of vLLM's flags, and short ways to write its entries."""

from typing import Literal, NamedTuple

Arity = Literal["nothing", "one", "optional", "many", "json", "anything"]


class VllmFlag(NamedTuple):
    """An unsupported vLLM flag, and how to parse its value."""

    name: str
    takes: Arity = "one"
    no_op_values: tuple[object, ...] = ()  # values that ask for what llmkit does anyway
    alias: str | None = None
    # A JSON value with only these keys gets a notice instead of an error.
    tuning_keys: tuple[str, ...] = ()
    off_keys: tuple[str, ...] = ()  # keys that ask for nothing when they are false or empty


class FlagGroup(NamedTuple):
    """Unsupported flags that are handled in the same way, for the same reason.

    `notice` is for flags that only tune vLLM, and `refused` for flags that change what is served.
    """

    handling: Literal["notice", "refused"]
    reason: str
    flags: tuple[VllmFlag, ...]


def value(name: str, *no_op_values: object, alias: str | None = None) -> VllmFlag:
    return VllmFlag(name, "one", no_op_values, alias)


def switch(name: str, *no_op_values: bool, alias: str | None = None) -> VllmFlag:
    return VllmFlag(name, "nothing", no_op_values or (False,), alias)


def toggle(name: str) -> VllmFlag:
    """A switch of which neither setting describes what llmkit does."""
    return VllmFlag(name, "nothing")


def document(name: str, alias: str | None = None) -> VllmFlag:
    return VllmFlag(name, "json", ({},), alias)


def anything(name: str, alias: str | None = None) -> VllmFlag:
    """A flag that takes JSON, but whose value is not checked. Older scripts give other forms."""
    return VllmFlag(name, "anything", (), alias)


def many(name: str) -> VllmFlag:
    return VllmFlag(name, "many")


def notice(reason: str, *flags: VllmFlag) -> FlagGroup:
    return FlagGroup("notice", reason, flags)


def refused(reason: str, *flags: VllmFlag) -> FlagGroup:
    return FlagGroup("refused", reason, flags)
