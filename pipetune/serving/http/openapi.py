"""Writes the OpenAPI document from the routes that a server has."""

from __future__ import annotations

from typing import Any, Sequence

from pydantic import TypeAdapter

from pipetune.options.serving import ServeOptions
from pipetune.serving.http.describing import HEALTH_PATH
from pipetune.serving.http.refusals import error_shape
from pipetune.serving.http.route import TRUNCATED_HEADER, UNFINISHED_HEADER, Route
from pipetune.utilities.version import __version__

_JSON = "application/json"
_TRUNCATED = {"description": "The indices of the inputs that were cut, if any.", "schema": {"type": "string"}}
_UNFINISHED = {**_TRUNCATED, "description": "The indices of the generated texts that were cut, if any."}


def _refusals(options: ServeOptions) -> dict[int, str]:
    """Returns the meaning of each error status of a POST."""
    return {
        400: "The body is not JSON in UTF-8, or has no inputs.",
        408: f"The body did not arrive within {options.upload_timeout:g} seconds.",
        413: f"The body has more than {options.max_body_bytes:,} bytes.",
        422: f"A field is wrong, the inputs do not suit the model, or there are more than {options.max_inputs:,}.",
        424: "The model's outputs are not finite.",
        429: f"{options.max_concurrent_requests:,} requests are in progress.",
    }


class _Schemas:
    """Makes the JSON schemas of types, and collects the definitions that they refer to."""

    def __init__(self) -> None:
        self.definitions: dict[str, Any] = {}

    def any_of(self, types: Sequence[Any]) -> dict[str, Any]:
        schemas = [TypeAdapter(each).json_schema(ref_template="#/components/schemas/{model}") for each in types]
        for schema in schemas:
            self.definitions.update(schema.pop("$defs", {}))
        return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def _operation(routes: Sequence[Route], options: ServeOptions, schemas: _Schemas, has_key: bool) -> dict[str, Any]:
    """Describes the routes at one path."""
    first = routes[0]
    reply = {"schema": schemas.any_of([route.reply for route in routes])}
    responses: dict[str, Any] = {"200": {"description": "The answer.", "content": {first.media_type: reply}}}
    operation: dict[str, Any] = {"summary": first.summary, "responses": responses}
    refusals = {}
    if first.body:
        body = {"schema": schemas.any_of([route.body for route in routes]), "example": first.example}
        operation["requestBody"] = {"required": True, "content": {_JSON: body}}
        responses["200"]["headers"] = {TRUNCATED_HEADER: _TRUNCATED, UNFINISHED_HEADER: _UNFINISHED}
        refusals = _refusals(options)
    if has_key and first.path != HEALTH_PATH:
        operation["security"] = [{"api_key": []}]
        refusals[401] = "The API key is missing or wrong."
    error = {"schema": schemas.any_of([error_shape(first.path)])}
    for status, meaning in sorted(refusals.items()):
        responses[str(status)] = {"description": meaning, "content": {_JSON: error}}
    return operation


def document(routes: dict[str, list[Route]], options: ServeOptions, *, has_key: bool) -> dict[str, Any]:
    """Returns the document for the routes, which are listed by path."""
    schemas = _Schemas()
    paths = {
        path: {at_path[0].method.lower(): _operation(at_path, options, schemas, has_key)}
        for path, at_path in routes.items()
    }
    components: dict[str, Any] = {"schemas": schemas.definitions}
    if has_key:
        components["securitySchemes"] = {"api_key": {"type": "http", "scheme": "bearer"}}
    info = {"title": f"pipetune: {options.model}", "version": __version__}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": components}
