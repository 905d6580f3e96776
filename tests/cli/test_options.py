"""A new section gets its flags, in all of vLLM's spellings, with no change to the CLI's code."""

import shlex
from typing import Annotated, Any

import msgspec
import pytest
import typer

from llmkit import ConfigError
from llmkit.cli.command import VllmStyleCommand
from llmkit.cli.options import with_options
from llmkit.config.options import Option, Section, build_section


class Future(Section, frozen=True, kw_only=True):
    """Future"""

    rank_count: Annotated[int, Option("Ranks.", aliases=("-tp",))] = 1
    timeout: Annotated[float | None, Option("Seconds.")] = None
    dump_dir: Annotated[str, Option("A folder.")] = "dumps"
    use_spare: Annotated[bool, Option("A switch.")] = True
    api_key: Annotated[list[str] | None, Option("Keys.", secret=True)] = None
    patch: Annotated[dict[str, Any], Option("JSON.")] = msgspec.field(default_factory=dict)


def parse(line):
    app, built = typer.Typer(), []

    @app.command(cls=VllmStyleCommand)
    @with_options(Future)
    def command(options):
        built.append(build_section(Future, options))

    app(shlex.split(line), standalone_mode=False)
    return built[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--rank_count 2", {"rank_count": 2}),
        ("-tp 2 --timeout -1.5", {"rank_count": 2, "timeout": -1.5}),
        ("-tp=2 -tp 3", {"rank_count": 3}),
        ("--dump_dir=a_b.c=d", {"dump_dir": "a_b.c=d"}),
        ("--dump-dir '--odd_one out'", {"dump_dir": "--odd_one out"}),
        ("--rank 2 --no_use --pat.a=1", {"rank_count": 2, "use_spare": False, "patch": {"a": 1}}),
        ("--patch None", {}),
        ("--no_use_spare", {"use_spare": False}),
        ("--api-key a b_c -tp 2 --api-key d", {"api_key": ["a", "b_c", "d"], "rank_count": 2}),
        ("""--patch '{"a": 1}' --patch.b_c.d 0.5""", {"patch": {"a": 1, "b_c": {"d": 0.5}}}),
        (
            "--patch.a=text --patch.b+ x,y --patch.b+ 3",
            {"patch": {"a": "text", "b": ["x", "y", 3]}},
        ),
    ],
)
def test_spellings(line, expected):
    assert parse(line) == Future(**expected)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--rank-cont 2", "Did you mean --rank-count"),
        ("-t 2", "no option -t"),
        ("-pp 2", "no option -pp"),
        ("--api-keys=secret", r"no option --api-keys\. "),
        ("--dump-dir", "needs a value"),
        ("--dump-dir --use-spare", "needs a value"),
        ("--timeout.a 1", "no dotted keys"),
        ("--timeout soon", "--timeout cannot be 'soon'"),
        ("--patch {a}", "JSON object"),
        ("--patch.a 1 --patch.a.b 2", "both a value and keys"),
        ("--patch.a 1 --patch.a+ 2", "not a list"),
    ],
)
def test_mistakes(line, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse(line)
