"""`/rerank`, in the form of text-embeddings-inference and in that of Cohere."""

# pydantic evaluates these annotations.
# ruff: noqa: UP006, UP007, UP045

from __future__ import annotations

import uuid
from typing import List, Optional, Sequence, Union

import numpy as np
from pydantic import Field, PositiveInt
from typing_extensions import Annotated, NotRequired, TypedDict

from pipetune.serving.http.route import Body, Reply, Route, Texts, TruncatingBody
from pipetune.serving.http.service import Input, Result, Service

_QUERY = "Where is my parcel?"
_DOCUMENTS = ["We accept all major cards.", "Parcels arrive within three days."]
_RAW_SCORES = "true for the model's own scores, or false for their sigmoid, from 0 to 1"


class RerankingBody(TruncatingBody):
    """A query and its candidates, as text-embeddings-inference takes them."""

    query: str = Field(description="a text")
    texts: Texts = Field(description="a list of texts")
    raw_scores: bool = Field(False, description=_RAW_SCORES)
    return_text: bool = Field(False, description="true to have each text in the reply, or false")


class GivenDocument(Body):
    """A candidate as an object, which the first version of Cohere's API allows."""

    text: str


class CohereBody(Body):
    """A query and its candidates, as Cohere takes them."""

    query: str = Field(description="a text")
    documents: Annotated[List[Union[str, GivenDocument]], Field(fail_fast=True)] = Field(
        description='a list of texts, or of {"text": "..."}'
    )
    top_n: Optional[PositiveInt] = Field(None, description="the number of results to give, above 0")
    return_documents: Optional[bool] = Field(None, description="true to have each text in the reply, or false")
    raw_scores: bool = Field(False, description=_RAW_SCORES)
    model: Optional[str] = Field(None, description="any name, since the server has one model")


class Rank(TypedDict):
    """A candidate's place in the request, and its score."""

    index: int
    score: float
    text: NotRequired[str]


class Document(TypedDict):
    """A candidate's text."""

    text: str


class CohereResult(TypedDict):
    """A candidate's place in the request, and its score."""

    index: int
    relevance_score: float
    document: NotRequired[Document]


class CohereReply(TypedDict):
    """The candidates, best first."""

    id: str
    results: List[CohereResult]


def _best_first(results: Sequence[Result], *, raw_scores: bool) -> list[tuple[int, float]]:
    """Returns each index with its score. The order is that of the raw scores, since a sigmoid can make ties."""
    scores = np.array([result.row["prediction"] for result in results])
    order = np.argsort(-scores, kind="stable")
    if not raw_scores:
        scores = np.exp(-np.logaddexp(0, -scores))
    return list(zip(order.tolist(), scores[order].tolist()))


async def _rerank(service: Service, body: RerankingBody) -> Reply:
    inputs = [Input((body.query, text)) for text in body.texts]
    results = await service.results(inputs, may_truncate=body.may_truncate)
    ranks: list[Rank] = []
    for index, score in _best_first(results, raw_scores=body.raw_scores):
        ranks.append({"index": index, "score": score})
        if body.return_text:
            ranks[-1]["text"] = body.texts[index]
    return Reply(ranks, results)


async def _rerank_as_cohere(service: Service, body: CohereBody) -> Reply:
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    results = await service.results([Input((body.query, text)) for text in texts])
    ranks: list[CohereResult] = []
    for index, score in _best_first(results, raw_scores=body.raw_scores)[: body.top_n]:
        ranks.append({"index": index, "relevance_score": score})
        if body.return_documents:
            ranks[-1]["document"] = {"text": texts[index]}
    return Reply({"id": str(uuid.uuid4()), "results": ranks}, results)


def can_rerank(service: Service) -> bool:
    """Tells whether the model gives one score to a pair of texts."""
    inference = service.model.inference
    gives_a_number = service.model.task in ("classification", "ranking") and inference.gives_plain_predictions
    return gives_a_number and inference.text_count != 1


def routes() -> list[Route]:
    """Returns the routes of a cross-encoder."""
    summary = "Order documents by their relevance to a query"
    plain = Route("/rerank", summary, _rerank, List[Rank], RerankingBody, {"query": _QUERY, "texts": _DOCUMENTS})
    example = {"query": _QUERY, "documents": _DOCUMENTS}
    cohere = Route("/rerank", summary, _rerank_as_cohere, CohereReply, CohereBody, example)
    return [plain, cohere, cohere._replace(path="/v1/rerank"), cohere._replace(path="/v2/rerank")]
