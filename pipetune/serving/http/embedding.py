"""Vectors, by text-embeddings-inference's `/embed` and by OpenAI's `/v1/embeddings`."""

# pydantic evaluates these annotations.
# ruff: noqa: UP006, UP007, UP045

from __future__ import annotations

import base64
from typing import List, Literal, Optional, Union

import numpy as np
from pydantic import Field, PositiveInt
from typing_extensions import TypedDict

from pipetune.serving.http.refusals import Refusal
from pipetune.serving.http.route import Body, Reply, Route, Texts, TruncatingBody
from pipetune.serving.http.service import Input, Result, Service

_EXAMPLE = "Where is my parcel?"
_DIMENSIONS = "the number of leading dimensions to keep, above 0"
_PROMPT_NAME = '"query" or "document", to put the prefix that the model has for those before each text'
_UNIT_TOLERANCE = 1e-6  # a vector this near to length 1 is left as `Predictor.embed` gives it


class EmbeddingBody(TruncatingBody):
    """Texts to embed, as text-embeddings-inference takes them."""

    inputs: Union[str, Texts] = Field(description="a text or a list of texts")
    normalize: bool = Field(True, description="true for vectors of length 1, or false for the model's own")
    prompt_name: Optional[Literal["query", "document"]] = Field(None, description=_PROMPT_NAME)
    dimensions: Optional[PositiveInt] = Field(None, description=_DIMENSIONS)
    encoding_format: Optional[Literal["float"]] = Field(None, description='"float", since base64 is for /v1/embeddings')


class OpenAIBody(Body):
    """Texts to embed, as OpenAI takes them."""

    input: Union[str, Texts] = Field(
        description="a text or a list of texts, and not token ids (in LangChain, set check_embedding_ctx_length=False)"
    )
    model: Optional[str] = Field(None, description="any name, since the server has one model")
    encoding_format: Optional[Literal["float", "base64"]] = Field(None, description='"float" or "base64"')
    dimensions: Optional[PositiveInt] = Field(None, description=_DIMENSIONS)
    prompt_name: Optional[Literal["query", "document"]] = Field(None, description=_PROMPT_NAME)
    user: Optional[str] = Field(None, description="any name, which is not used")


class OpenAIEmbedding(TypedDict):
    """A vector, as numbers or as the base64 of little-endian float32."""

    object: Literal["embedding"]
    index: int
    embedding: Union[List[float], str]


class Usage(TypedDict):
    """The tokens that the model has read."""

    prompt_tokens: int
    total_tokens: int


class OpenAIReply(TypedDict):
    """The vectors, in the order of the texts."""

    object: Literal["list"]
    data: List[OpenAIEmbedding]
    model: str
    usage: Usage


async def _vectors(
    service: Service, texts: str | list[str], body: EmbeddingBody | OpenAIBody, *, normalize: bool, may_truncate: bool
) -> tuple[np.ndarray, list[Result]]:
    """Returns a row for each text, and the results that they came from."""
    assert service.embedder
    width = service.embedder.dimensions
    if (body.dimensions or 0) > width:
        raise Refusal(422, f"`dimensions` is more than the {width} that this model's vectors have. Give at most that.")
    inputs = [Input((text,), body.prompt_name) for text in ([texts] if isinstance(texts, str) else texts)]
    results = await service.results(inputs, may_truncate=may_truncate)
    vectors = np.array([result.values for result in results], np.float32)[:, : body.dimensions]
    if normalize:
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        np.divide(vectors, lengths, out=vectors, where=(lengths > 0) & (abs(lengths - 1) > _UNIT_TOLERANCE))
    return vectors, results


async def _embed(service: Service, body: EmbeddingBody) -> Reply:
    vectors, results = await _vectors(
        service, body.inputs, body, normalize=body.normalize, may_truncate=body.may_truncate
    )
    return Reply(vectors.tolist(), results)


async def _embed_as_openai(service: Service, body: OpenAIBody) -> Reply:
    vectors, results = await _vectors(service, body.input, body, normalize=True, may_truncate=True)
    data: list[OpenAIEmbedding] = []
    for index, vector in enumerate(vectors):
        if body.encoding_format == "base64":
            embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            embedding = vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    tokens = sum(result.tokens for result in results)
    usage: Usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    reply: OpenAIReply = {"object": "list", "data": data, "model": service.options.model, "usage": usage}
    return Reply(reply, results)


def routes() -> list[Route]:
    """Returns the routes of an embedder. huggingface_hub's `InferenceClient` posts to `/`."""
    plain = Route("/embed", "Embed texts", _embed, List[List[float]], EmbeddingBody, {"inputs": _EXAMPLE})
    openai = Route("/v1/embeddings", "Embed texts", _embed_as_openai, OpenAIReply, OpenAIBody, {"input": _EXAMPLE})
    return [plain, openai, plain._replace(path="/")]
