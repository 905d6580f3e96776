"""Typer command classes that accept vLLM's flag syntax, and group their help by section."""

from collections.abc import Collection
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from llmkit.cli.arguments import Flag, normalise, refuse_stray_values
from llmkit.cli.help_search import HelpRow, keyword_of, search_help

JSON_METAVAR = "JSON"
OFF_METAVAR = "OFF"  # marks a switch that is off unless given, so help leaves out its --no- form
_UNBREAKABLE = "\N{NON-BREAKING HYPHEN}"


class VllmStyleCommand(TyperCommand):
    """A command that rewrites vLLM's flag syntax before Typer parses it."""

    more_help: tuple[HelpRow, ...] = ()  # help rows for flags that `rewrite` consumes

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # shell completion, where the line is unfinished
            return super().parse_args(ctx, args)
        flags: dict[str, Flag] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperOption):
                flags |= _flags_of(parameter)
        words = self.rewrite(args, flags)
        if (keyword := keyword_of(words)) is not None:
            found = search_help(keyword, self._panels(ctx), self.unsupported_help(flags))
            formatter = ctx.make_formatter()
            _write_sections(formatter, found)
            print(formatter.getvalue(), end="")
            raise typer.Exit
        return super().parse_args(ctx, words)

    def unsupported_help(self, own: Collection[str]) -> list[HelpRow]:
        """Return a help row for each flag of vLLM's that the command knows but lacks."""
        return []

    def rewrite(self, args: list[str], flags: dict[str, Flag]) -> list[str]:
        words = normalise(args, flags)
        match [each for each in self.params if isinstance(each, TyperArgument)]:
            case []:
                refuse_stray_values(words, 0, "the command")
            case [only] if only.nargs == 1:
                refuse_stray_values(words, 1, f"{only.metavar}")
        return words

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, self._panels(ctx))

    def _panels(self, ctx: Any) -> dict[str, list[HelpRow]]:
        panels: dict[str, list[HelpRow]] = {"Arguments": [], "Options": [*self.more_help]}
        for parameter in self.get_params(ctx):
            is_option = isinstance(parameter, TyperOption)
            title = getattr(parameter, "rich_help_panel", None) or "Options"
            if row := _help_row(parameter, ctx):
                panels.setdefault(title if is_option else "Arguments", []).append(row)
        return {title: rows for title, rows in panels.items() if rows}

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
        _write_sections(formatter, {"Commands": rows})

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write(f"\n{self.epilog}\n")


class ForwardingCommand(TyperCommand):
    """A command that parses none of its arguments, and leaves them all in `context.args`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args


def _write_sections(formatter: Any, sections: dict[str, list[HelpRow]]) -> None:
    """Write help sections without breaking lines at hyphens, so that flags can be copied."""
    for title, rows in sections.items():
        with formatter.section(title):
            formatter.write_dl([(name, text.replace("-", _UNBREAKABLE)) for name, text in rows])
    formatter.buffer[:] = [piece.replace(_UNBREAKABLE, "-") for piece in formatter.buffer]


def _help_row(parameter: Any, context: Any) -> HelpRow | None:
    """Return a parameter's names and help, without the types and ranges that Typer would add."""
    if (row := parameter.get_help_record(context)) is None:
        return None
    if isinstance(parameter, TyperArgument):
        return f"{parameter.metavar}", parameter.help or ""
    if "--help" in parameter.opts:
        return f"{row[0]}[=KEYWORD]", "Show this help, or the sections or flags that match KEYWORD."
    names = row[0].partition(" / ")[0] if parameter.metavar == OFF_METAVAR else row[0]
    return names, parameter.help or ""


def _flags_of(option: TyperOption) -> dict[str, Flag]:
    if option.is_flag:
        return {name: Flag(name, "nothing") for name in (*option.opts, *option.secondary_opts)}
    name = next(name for name in option.opts if name.startswith("--"))
    if option.metavar == JSON_METAVAR:
        return dict.fromkeys(option.opts, Flag(name, "json"))
    return dict.fromkeys(option.opts, Flag(name, "many" if option.multiple else "one"))
