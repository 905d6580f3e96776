"""The syntax of `--inject-fault`: `KIND[:KEY=VALUE,...]`, with `;` between several faults."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from llmkit.errors import ConfigError

Index = Annotated[int, Meta(ge=0, lt=2**31)]

_SYNTAX = (
    "Write segfault, illegal-access, wild-write, raise, hang, nan, bit-flip or oom, then any of "
    "step, token, rank, layer, rows, probability and at, as in segfault:step=20,rank=1."
)


class Fault(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An injected fault, which fires in every step that meets all of its conditions."""

    kind: Literal[
        "segfault", "illegal-access", "wild-write", "raise", "hang", "nan", "bit-flip", "oom"
    ]
    step: Index | None = None  # steps count from 0, and go on counting across restarts
    token: tuple[Index, ...] = ()  # the step computes all of these token ids, written as 7+9
    rows: Index = 0  # the step has at least this many tokens
    probability: Annotated[float, Meta(gt=0, le=1)] = 1.0
    rank: Index = 0
    layer: Index | None = None  # by default, the rank's first layer
    at: Literal["attention", "collective", "weights", "encoder"] = "attention"

    def __post_init__(self) -> None:
        if self.at == "weights" and self.kind != "bit-flip":
            raise ValueError("only bit-flip can have at=weights")
        if self.at == "encoder" and (
            self.token or self.layer is not None or self.kind == "wild-write"
        ):
            raise ValueError("at=encoder goes with no token, no layer and no wild-write")


def parse_faults(text: str | None) -> list[Fault]:
    return [] if text is None else [_parse_fault(part.strip()) for part in text.split(";")]


def _parse_fault(text: str) -> Fault:
    kind, _, conditions = text.partition(":")
    fields: dict[str, object] = {"kind": kind.strip()}
    for condition in conditions.split(",") if conditions else []:
        key, _, value = (part.strip() for part in condition.partition("="))
        if key in fields:
            raise ConfigError(f"--inject-fault {text!r} gives {key} twice. {_SYNTAX}")
        fields[key] = value.split("+") if key == "token" else value
    try:
        return msgspec.convert(fields, Fault, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"--inject-fault cannot be {text!r}: {error}. {_SYNTAX}") from None
