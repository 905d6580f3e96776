"""The declaration of a route, and the OpenAPI document that is generated from the routes."""

import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec

import llmkit
from llmkit.protocol.openai.replies import ErrorResponse


class Route(NamedTuple):
    """A route, declared once for the router, the API key check and the OpenAPI document."""

    methods: str  # with spaces between
    path: str
    # Takes the HTTP request, and the parsed body if there is one. Returns a `Response`, or a reply.
    handler: Callable[..., Awaitable[Any]]
    summary: str
    body: type | None = None
    reply: Any = None  # a type for JSON, or a media type
    switches: tuple[str, ...] = ()  # the names of boolean query parameters
    streams: bool = False
    public: bool = False  # it needs no key
    error: type = ErrorResponse
    listed: bool = True  # in the OpenAPI document


Document = dict[str, Any]


def describe_api(routes: Sequence[Route], root_path: str, *, keyed: bool) -> Document:
    """Returns the OpenAPI document. `keyed` says whether the server requires an API key."""
    routes = [route for route in routes if route.listed]
    named = [kind for route in routes for kind in (route.body, route.reply, route.error)]
    kinds = [kind for kind in named if isinstance(kind, type)]
    references, components = msgspec.json.schema_components(
        kinds,
        schema_hook=lambda kind: {"description": "Any value"},
        ref_template="#/components/schemas/{name}",
    )
    content = {
        kind: {"application/json": {"schema": reference}}
        for kind, reference in zip(kinds, references, strict=True)
    }
    paths: dict[str, Document] = defaultdict(dict)
    for route in routes:
        methods, operation = route.methods.lower().split(), _operation(route, content, keyed)
        paths[route.path.replace(":path}", "}")] |= dict.fromkeys(methods, operation)
    return {
        "openapi": "3.1.0",
        "info": {"title": "llmkit", "version": llmkit.__version__},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, content: dict[type, Document], keyed: bool) -> Document:
    replies = {route.reply: {}} if isinstance(route.reply, str) else content.get(route.reply, {})
    if route.streams:
        replies = replies | {"text/event-stream": {}}
    operation: Document = {
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "query", "schema": {"type": "boolean", "default": False}}
            for name in route.switches
        ]
        + [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)", route.path)
        ],
        "responses": {
            "200": {"description": "Success", "content": replies},
            "default": {"description": "An error", "content": content[route.error]},
        },
        "security": [{"key": []}] if keyed and not route.public else [],
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": content[route.body]}
    return operation
