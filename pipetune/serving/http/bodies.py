"""Receives a request's body within the limits, and checks its JSON."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any, Sequence, get_args

import pydantic
import pydantic_core
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from pipetune.serving.http.refusals import Refusal, too_many_inputs
from pipetune.serving.http.route import Body, Route
from pipetune.utilities.wording import quoted

_TEXTS_OF_A_PAIR = 2
_MOST_ERRORS_READ = 1000  # listing those of 100,000 unknown fields would hold up the event loop


class Upload:
    """The incoming half of one request."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self.is_complete = False

    async def _next_chunk(self) -> bytes:
        message = await self._receive()
        self.is_complete = not message.get("more_body")
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        return message.get("body", b"")

    async def read(self, stated_length: str | None, most_bytes: int, seconds: float) -> bytearray:
        """Returns the whole body, or raises a `Refusal` as soon as it is too large or too slow."""
        body = bytearray()

        async def read_chunks() -> None:
            while not self.is_complete and len(body) <= most_bytes:
                body.extend(await self._next_chunk())

        is_too_large = int(stated_length or 0) > most_bytes
        if not is_too_large:
            try:
                await asyncio.wait_for(read_chunks(), seconds)
            except asyncio.TimeoutError:
                message = (
                    f"The body did not arrive within {seconds:g} seconds. Check Content-Length, and send it again or "
                    "raise the server's --upload-timeout."
                )
                raise Refusal(408, message) from None
        if is_too_large or len(body) > most_bytes:
            raise Refusal(
                413,
                f"The body has more than {most_bytes:,} bytes. Send it in several requests, or raise the server's "
                "--max-body-bytes.",
            )
        return body

    async def discard_rest(self) -> None:
        """Reads on after an early reply. Closing on a client that is still sending would lose it that reply."""
        with contextlib.suppress(ClientDisconnect):
            while not self.is_complete:
                await self._next_chunk()

    async def disconnection(self) -> None:
        """Returns when the caller has gone. The body must have been read."""
        await self._receive()


def parse(data: bytes | bytearray, routes: Sequence[Route], max_inputs: int) -> tuple[Route, Body]:
    """Returns the route, of those at one path, whose required fields the body has, and the checked body."""
    values = _json_object(data, routes[0])
    for value in values.values():  # before the time is spent to check each item
        if isinstance(value, list) and len(value) > max(max_inputs, _TEXTS_OF_A_PAIR):
            raise too_many_inputs(len(value), max_inputs)
    route = next((route for route in routes if _required_fields(route) <= values.keys()), routes[0])
    assert route.body
    try:
        return route, route.body.model_validate(values)
    except pydantic.ValidationError as failure:
        raise Refusal(422, f"{_problem(failure, route.body)} {_example(route)}") from None


def _required_fields(route: Route) -> set[str]:
    assert route.body
    return {name for name, field in route.body.model_fields.items() if field.is_required()}


def _example(route: Route) -> str:
    return f"An example of a body: {pydantic_core.to_json(route.example).decode()}"


def _json_object(data: bytes | bytearray, route: Route) -> dict[str, Any]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Refusal(400, f"The body is not valid UTF-8, at byte {error.start:,}. Encode it as UTF-8.") from None
    try:
        values = pydantic_core.from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}. {_example(route)}") from None
    if not isinstance(values, dict):
        raise Refusal(422, f"The body must be a JSON object. {_example(route)}")
    return values


def _problem(failure: pydantic.ValidationError, body: type[Body]) -> str:
    """Words the first error. Those of a union's members say less than the field's description does."""
    if failure.error_count() > _MOST_ERRORS_READ:
        return "The body has many fields that this route does not take."
    error = failure.errors(include_url=False, include_input=False)[0]
    name = str(error["loc"][0])
    if name == "parameters" and name in body.model_fields and len(error["loc"]) > 1:
        body = get_args(body.model_fields[name].annotation)[0]
        name = str(error["loc"][1])
    if not body.model_fields:  # the parameters of generation
        return (
            f"The parameter {quoted(name)} is not supported. Leave it out. The server's --max-target-length and "
            "--num-beams apply to every request."
        )
    if name not in body.model_fields:
        known = ", ".join(body.model_fields)
        return f"The field {quoted(name)} is not supported here. Leave it out. The supported fields are {known}."
    state = "missing" if error["type"] == "missing" and len(error["loc"]) == 1 else "not valid"
    return f"`{name}` is {state}. It must be {body.model_fields[name].description}."
