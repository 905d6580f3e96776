"""Typer command classes that accept vLLM's flag syntax, and group their help by section."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from llmkit.cli.arguments import Flag, normalise, refuse_stray_values

JSON_METAVAR = "JSON"
OFF_METAVAR = "OFF"  # marks a switch that is off unless given, so help leaves out its --no- form
_UNBREAKABLE = "\N{NON-BREAKING HYPHEN}"


class VllmStyleCommand(TyperCommand):
    """A command that rewrites vLLM's flag syntax before Typer parses it."""

    more_help: tuple[tuple[str, str], ...] = ()  # help rows for flags that `rewrite` consumes

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags: dict[str, Flag] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperOption):
                flags |= _flags_of(parameter)
        return super().parse_args(ctx, self.rewrite(args, flags))

    def rewrite(self, args: list[str], flags: dict[str, Flag]) -> list[str]:
        words = normalise(args, flags)
        match [each for each in self.params if isinstance(each, TyperArgument)]:
            case []:
                refuse_stray_values(words, 0, "the command")
            case [only] if only.nargs == 1:
                refuse_stray_values(words, 1, f"{only.metavar}")
        return words

    def format_options(self, ctx: Any, formatter: Any) -> None:
        panels: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": [*self.more_help]}
        for parameter in self.get_params(ctx):
            is_option = isinstance(parameter, TyperOption)
            title = getattr(parameter, "rich_help_panel", None) or "Options"
            if row := _help_row(parameter, ctx):
                panels.setdefault(title if is_option else "Arguments", []).append(row)
        for title, rows in panels.items():
            if rows:
                _write_section(formatter, title, rows)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.get_params(ctx) if isinstance(each, TyperArgument)]
        names = [f"{each.metavar}" if each.required else f"[{each.metavar}]" for each in arguments]
        return ["[OPTIONS]", *names]

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Write the epilog without wrapping it, so that an example can be copied."""
        formatter.write(f"\n{self.epilog}\n")


class CommandGroup(TyperGroup):
    """A group of commands whose help shows summaries and examples in full."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write each command's whole summary, which Typer would cut to one line."""
        rows = [(name, command.help or "") for name, command in self.commands.items()]
        _write_section(formatter, "Commands", rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write(f"\n{self.epilog}\n")


class ForwardingCommand(TyperCommand):
    """A command that parses none of its arguments, and leaves them all in `context.args`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args


def _write_section(formatter: Any, title: str, rows: list[tuple[str, str]]) -> None:
    """Write a help section without breaking lines at hyphens, so that flags can be copied."""
    with formatter.section(title):
        formatter.write_dl([(name, text.replace("-", _UNBREAKABLE)) for name, text in rows])
    formatter.buffer[:] = [piece.replace(_UNBREAKABLE, "-") for piece in formatter.buffer]


def _help_row(parameter: Any, context: Any) -> tuple[str, str] | None:
    """Return a parameter's names and help, without the types and ranges that Typer would add."""
    if (row := parameter.get_help_record(context)) is None:
        return None
    if isinstance(parameter, TyperArgument):
        return f"{parameter.metavar}", parameter.help or ""
    names = row[0].partition(" / ")[0] if parameter.metavar == OFF_METAVAR else row[0]
    return names, parameter.help or ""


def _flags_of(option: TyperOption) -> dict[str, Flag]:
    if option.is_flag:
        return {name: Flag(name, "nothing") for name in (*option.opts, *option.secondary_opts)}
    name = next(name for name in option.opts if name.startswith("--"))
    if option.metavar == JSON_METAVAR:
        return dict.fromkeys(option.opts, Flag(name, "json"))
    return dict.fromkeys(option.opts, Flag(name, "many" if option.multiple else "one"))
