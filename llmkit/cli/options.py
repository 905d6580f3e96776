"""Builds a command's Typer parameters from config sections."""

import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec
import typer

from llmkit.cli.command import JSON_METAVAR, OFF_METAVAR
from llmkit.config.options import Field, Section, fields_of
from llmkit.errors import ConfigError

CommandFunction = Callable[..., None]
Options = Mapping[str, object]  # the options that were set, as `build_section` takes them

_METAVARS = {int: "N", float: "X"}
_MODEL_ARGUMENT = "model_argument"


def with_options(
    *sections: type[Section], model_argument: bool = False, **defaults: object
) -> Callable[[CommandFunction], CommandFunction]:
    """Give a command a flag for each field of `sections`, collected in its first parameter.

    Typer only gathers text. The sections convert and check it, as they do for `LLM(...)`.
    `defaults` replace the sections' own defaults for this command. A required model may also be
    given as a positional argument, and `model_argument` allows that for an optional model.
    """
    fields = {field.name: field for section in sections for field in fields_of(section)}
    fields |= {name: fields[name]._replace(default=value) for name, value in defaults.items()}
    needs_model = "model" in fields and fields["model"].default is msgspec.NODEFAULT
    takes_model = needs_model or model_argument

    def decorate(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            given = {name: _read(field, values.pop(name)) for name, field in fields.items()}
            if takes_model:
                given["model"] = _pick_model(values.pop(_MODEL_ARGUMENT), given["model"])
            if needs_model and not given["model"]:
                raise ConfigError(
                    "Name a model right after the command: a Hugging Face id, or a folder."
                )
            chosen = {name: value for name, value in given.items() if value is not None}
            command(defaults | chosen, **values)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]
        if takes_model:
            argument = typer.Argument(metavar="MODEL", help=fields["model"].option.help)
            parameters.append(_parameter(_MODEL_ARGUMENT, str, argument))
        for section in sections:
            parameters += [_flag(fields[each.name], section.__doc__) for each in fields_of(section)]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


def _pick_model(argument: str | None, flag: object) -> object:
    if argument and flag and argument != flag:
        raise ConfigError(f"The model is named twice: {argument!r}, and --model {flag!r}.")
    return argument or flag


def _read(field: Field, value: Any) -> object:
    return json.loads(value) if value is not None and _is_json(field) else value


def _flag(field: Field, panel: str | None) -> inspect.Parameter:
    kind = _bare(field.type)
    name = f"{field.flag}/--no-{field.flag[2:]}" if kind is bool else field.flag
    option = typer.Option(
        name,
        *field.option.aliases,
        help=_help(field),
        metavar=_metavar(field),
        show_default=False,
        rich_help_panel=panel,
        autocompletion=(lambda: choices) if (choices := _choices(field)) else None,
    )
    return _parameter(
        field.name, bool if kind is bool else list[str] if _is_list(field) else str, option
    )


def _parameter(name: str, kind: Any, info: object) -> inspect.Parameter:
    annotation = Annotated[kind | None, info]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _help(field: Field) -> str:
    if field.name == "model" and field.default is msgspec.NODEFAULT:
        return "The same as MODEL."
    sentences = [field.option.help]
    if choices := _choices(field):
        sentences.append(f"One of: {', '.join(choices)}.")
    if field.default is True:
        sentences.append("Default: on.")
    elif type(field.default) is float:
        sentences.append(f"Default: {field.default:g}.")
    elif type(field.default) in (int, str) and field.default != "":
        sentences.append(f"Default: {field.default}.")
    return " ".join(sentences)


def _choices(field: Field) -> list[str]:
    kind = _bare(field.type)
    return list(map(str, typing.get_args(kind))) if typing.get_origin(kind) is Literal else []


def _metavar(field: Field) -> str | None:
    if _bare(field.type) is bool:
        return OFF_METAVAR if field.default is False else None
    if _is_json(field):
        return JSON_METAVAR
    return "TEXT..." if _is_list(field) else _METAVARS.get(_bare(field.type), "TEXT")


def _is_list(field: Field) -> bool:
    return typing.get_origin(_bare(field.type)) in (list, tuple)


def _is_json(field: Field) -> bool:
    kind = _bare(field.type)
    kind = typing.get_origin(kind) or kind
    return isinstance(kind, type) and issubclass(kind, Mapping | msgspec.Struct)


def _bare(kind: Any) -> Any:
    """Return the type without its constraints and without None."""
    if typing.get_origin(kind) in (Annotated, typing.Union, types.UnionType):
        return _bare(next(arg for arg in typing.get_args(kind) if arg is not types.NoneType))
    return kind
