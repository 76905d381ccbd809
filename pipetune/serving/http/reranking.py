"""`/rerank`, in the form of text-embeddings-inference and in that of Cohere."""

# pydantic evaluates these annotations.
# ruff: noqa: UP006, UP007, UP045

from __future__ import annotations

import uuid
from typing import List, Optional, Sequence, Union

import numpy as np
from pydantic import Field, PositiveInt
from typing_extensions import Annotated, NotRequired, TypedDict

from pipetune.serving.http.refusals import Refusal
from pipetune.serving.http.route import Body, Reply, Route, Texts, TruncatingBody
from pipetune.serving.http.service import Input, Result, Service
from pipetune.serving.relevance import relevant_column
from pipetune.utilities.errors import UserError

LOGIT_COLUMN = "prediction"  # of a cross-encoder with one output
_QUERY = "Where is my parcel?"
_DOCUMENTS = ["We accept all major cards.", "Parcels arrive within three days."]
_RAW_SCORES = "true for a cross-encoder's logits, or false for their sigmoid, from 0 to 1"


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
    max_tokens_per_doc: Optional[PositiveInt] = Field(
        None, description="no less than the model's length, since the server's options decide how much is read"
    )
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


def score_column(service: Service) -> str | None:
    """Returns the column of predictions that tells how well two texts match, if the model has one."""
    if service.model.task not in ("classification", "ranking") or service.model.inference.text_count == 1:
        return None
    if isinstance(service.sample_row["prediction"], float):
        return LOGIT_COLUMN
    try:
        return relevant_column(service.sample_row)
    except UserError:
        return None


async def _scores(
    service: Service, query: str, texts: Sequence[str], may_truncate: bool
) -> tuple[np.ndarray, list[Result]]:
    """Returns the scores of `Predictor.rank`, and the results that they came from."""
    if service.embedder is None:
        results = await service.results([Input((query, text)) for text in texts], may_truncate=may_truncate)
        column = str(score_column(service))
        return np.array([result.row[column] for result in results]), results
    (asked,) = await service.results([Input((query,), "query")], may_truncate=may_truncate)
    results = await service.results([Input((text,), "document") for text in texts], may_truncate=may_truncate)
    (scores,) = service.embedder.similarities(np.array([asked.values]), np.array([each.values for each in results]))
    return scores, [result._replace(is_cut=result.is_cut or asked.is_cut) for result in results]


def _best_first(service: Service, scores: np.ndarray, *, raw_scores: bool) -> list[tuple[int, float]]:
    """Returns each index with its score. The order is that of the raw scores, since a sigmoid can make ties."""
    order = np.argsort(-scores, kind="stable")
    if not raw_scores and score_column(service) == LOGIT_COLUMN:
        scores = np.exp(-np.logaddexp(0, -scores))
    return list(zip(order.tolist(), scores[order].tolist()))


async def _rerank(service: Service, body: RerankingBody) -> Reply:
    scores, results = await _scores(service, body.query, body.texts, body.may_truncate)
    ranks: list[Rank] = []
    for index, score in _best_first(service, scores, raw_scores=body.raw_scores):
        ranks.append({"index": index, "score": score})
        if body.return_text:
            ranks[-1]["text"] = body.texts[index]
    return Reply(ranks, results)


async def _rerank_as_cohere(service: Service, body: CohereBody) -> Reply:
    length = service.model.inference.workload.max_length
    if (body.max_tokens_per_doc or length) < length:
        message = (
            f"`max_tokens_per_doc` is below the {length} that the model reads. Leave it out, or shorten the texts."
        )
        raise Refusal(422, message)
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    scores, results = await _scores(service, body.query, texts, may_truncate=True)
    ranks: list[CohereResult] = []
    for index, score in _best_first(service, scores, raw_scores=body.raw_scores)[: body.top_n]:
        ranks.append({"index": index, "relevance_score": score})
        if body.return_documents:
            ranks[-1]["document"] = {"text": texts[index]}
    return Reply({"id": str(uuid.uuid4()), "results": ranks}, results)


def routes() -> list[Route]:
    """Returns the routes of a model that can rank."""
    summary = "Order documents by their relevance to a query"
    plain = Route("/rerank", summary, _rerank, List[Rank], RerankingBody, {"query": _QUERY, "texts": _DOCUMENTS})
    example = {"query": _QUERY, "documents": _DOCUMENTS}
    cohere = Route("/rerank", summary, _rerank_as_cohere, CohereReply, CohereBody, example)
    return [plain, cohere, cohere._replace(path="/v1/rerank"), cohere._replace(path="/v2/rerank")]
