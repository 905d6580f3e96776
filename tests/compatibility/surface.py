"""Lists everything that a user's program can depend on, one item a line."""

import enum
import inspect
import typing

import typer
from prometheus_client.parser import text_string_to_metric_families

import llmkit
from llmkit.cli.app import app
from llmkit.cli.bench import app as bench_app
from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.config.vllm_flags import BY_NAME


def python_api():
    for name in set(llmkit.__all__) - {"__version__"}:
        kind = getattr(llmkit, name)
        path = f"{kind.__module__}.{name}"  # a pickle names its classes by this path
        yield f"python {path}"
        for base in kind.__mro__[1:]:
            if base.__name__ in llmkit.__all__ or issubclass(base, Exception):
                yield f"python {path} is a {base.__name__}"
        members = {key: value for key, value in vars(kind).items() if not key.startswith("_")}
        yield from (f"python {path}.{key}" for key in members)
        functions = {
            f"{path}.{key}": getattr(kind, key)
            for key, value in members.items()
            if inspect.isfunction(value) or isinstance(value, classmethod)
        }
        if typing.is_typeddict(kind):
            yield from (f"python {path}[{key}]" for key in kind.__annotations__)
        elif not issubclass(kind, Exception | enum.Enum):
            functions[path] = kind
        for title, function in functions.items():
            for place, parameter in enumerate(inspect.signature(function).parameters.values()):
                is_positional = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
                yield f"python {title}({parameter.name})" + f" at {place}" * is_positional


def flags():
    for prefix, commands in (("", app), ("bench ", bench_app)):
        for name, command in typer.main.get_group(commands).commands.items():
            for parameter in command.params:
                spellings = (*parameter.opts, *parameter.secondary_opts)
                yield from (f"flag {prefix}{name} {each}" for each in spellings if each[0] == "-")
    # A flag of vLLM's is still accepted once it has become an option of every engine command.
    sections = (*EngineConfig.sections().values(), FrontendConfig)
    options = [name for section in sections for name in section.__struct_fields__]
    honoured = [f"--{name.replace('_', '-')}" for name in options]
    yield from (f"flag of vLLM {name}" for name in (*BY_NAME, *honoured))


def http_api(server):
    document = server.http.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in operations)
    for name, schema in document["components"]["schemas"].items():
        yield from (f"json {name}.{key}" for key in schema.get("properties", ()))
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        if family.name.startswith(("vllm:", "llmkit:")):
            yield f"metric {family.name} {family.type}"
            yield from (
                f"metric {family.name} {{{key}}}" for s in family.samples for key in s.labels
            )


def current_surface(server):
    return {*python_api(), *flags(), *http_api(server)}
