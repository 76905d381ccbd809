"""What a route declares. The server and its OpenAPI document are both made from these."""

from __future__ import annotations

from typing import Any, Awaitable, Callable, List, Literal, NamedTuple, Optional, Sequence

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import Annotated

from pipetune.serving.http.service import Result, Service

TRUNCATED_HEADER = "X-Truncated-Inputs"
UNFINISHED_HEADER = "X-Truncated-Outputs"

# Without `fail_fast`, a list of a million numbers would make a million errors.
Texts = Annotated[List[str], Field(fail_fast=True)]


class Body(BaseModel):
    """A request's JSON. A field's description completes "It must be", which is what a wrong value is told."""

    model_config = ConfigDict(extra="forbid", strict=True)


class TruncatingBody(Body):
    """A request with text-embeddings-inference's fields for long texts."""

    truncate: Optional[bool] = Field(  # noqa: UP045
        None, description="true, or false to have an input that does not fit the model refused"
    )
    truncation_direction: Literal["right", "Right"] = Field(
        "right", description='"right", since the model decides how a long text is read'
    )

    @property
    def may_truncate(self) -> bool:
        return self.truncate is not False


class Reply(NamedTuple):
    """What a handler gives: JSON values, and the results that they were made from."""

    content: Any
    results: Sequence[Result] = ()


class Route(NamedTuple):
    """A path with one kind of request. Without a `body` it takes GET, and with one POST."""

    path: str
    summary: str
    handler: Callable[[Service, Any], Awaitable[Reply]]
    reply: Any  # the type of the content
    body: type[Body] | None = None
    example: dict[str, Any] | None = None  # of the body
    media_type: str = "application/json"

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"
