"""Error replies, in the shape that each route's clients read."""

from __future__ import annotations

from typing import Any, Literal

from typing_extensions import TypedDict

ErrorType = Literal["Unhealthy", "Backend", "Overloaded", "Validation", "Tokenizer", "Empty"]

_OPENAI_PATHS = ("/v1/embeddings", "/v1/models")
_COHERE_PATHS = ("/v1/rerank", "/v2/rerank")


class Error(TypedDict):
    """An error, as text-embeddings-inference gives it."""

    error: str
    error_type: ErrorType


class OpenAIErrorDetails(TypedDict):
    """What OpenAI's clients put into their exceptions."""

    message: str
    type: ErrorType
    param: None
    code: None


class OpenAIError(TypedDict):
    """An error, as OpenAI's API gives it."""

    error: OpenAIErrorDetails


class CohereError(TypedDict):
    """An error, as Cohere's API gives it."""

    message: str


def error_shape(path: str) -> type:
    """Returns the type of the errors at a path."""
    if path in _OPENAI_PATHS:
        return OpenAIError
    if path in _COHERE_PATHS:
        return CohereError
    return Error


class Refusal(Exception):
    """A request that gets no answer. The message names the cause and a fix, and goes only to the caller."""

    def __init__(
        self, status: int, message: str, error_type: ErrorType = "Validation", headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type
        self.headers = headers or {}

    def body(self, path: str) -> dict[str, Any]:
        """Returns the reply, in the shape of `error_shape(path)`."""
        message = str(self)
        if path in _OPENAI_PATHS:
            return {"error": {"message": message, "type": self.error_type, "param": None, "code": None}}
        if path in _COHERE_PATHS:
            return {"message": message}
        return {"error": message, "error_type": self.error_type}


def too_many_inputs(count: int, limit: int) -> Refusal:
    """Returns the refusal of a request that exceeds --max-inputs."""
    return Refusal(
        422,
        f"The request has {count:,} inputs, and the limit is {limit:,}. Send them in several requests, or raise the "
        "server's --max-inputs.",
    )
