"""The routes that tell about the server and its model."""

# pydantic evaluates these annotations.
# ruff: noqa: UP006

from __future__ import annotations

import re
import time
from functools import partial
from typing import Any, Dict, List, Literal

import prometheus_client
from typing_extensions import TypedDict

from pipetune.serving.http.reranking import LOGIT_COLUMN, score_column
from pipetune.serving.http.route import Reply, Route
from pipetune.serving.http.service import Service
from pipetune.utilities.version import __version__

HEALTH_PATH = "/health"


class Health(TypedDict):
    """The model is loaded, and the server is taking requests."""

    status: Literal["ok"]


class Info(TypedDict):
    """The model and the limits. It has text-embeddings-inference's fields, and `task` and `max_body_bytes`."""

    model_id: str
    served_model_name: str
    model_dtype: str
    model_type: Dict[str, Dict[str, Any]]
    task: str
    max_input_length: int
    max_batch_tokens: int
    max_client_batch_size: int
    max_concurrent_requests: int
    max_body_bytes: int
    auto_truncate: bool
    tokenization_workers: int
    version: str


class ListedModel(TypedDict):
    """A model, as OpenAI lists it. `created` is when the server started."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(TypedDict):
    """The server's one model."""

    object: Literal["list"]
    data: List[ListedModel]


def _model_type(service: Service) -> dict[str, dict[str, Any]]:
    """text-embeddings-inference knows three types. Any model whose route is `/predict` counts as a classifier."""
    if service.embedder:
        return {"embedding": {"pooling": service.embedder.pooling, "dimensions": service.embedder.dimensions}}
    labels = {
        "id2label": {str(index): name for index, name in enumerate(service.label_names)},
        "label2id": {name: index for index, name in enumerate(service.label_names)},
    }
    return {"reranker" if score_column(service) == LOGIT_COLUMN else "classifier": labels}


async def _health(service: Service, body: None) -> Reply:
    return Reply({"status": "ok"})


async def _info(service: Service, body: None) -> Reply:
    options = service.options
    precision = re.search(r"int8|b?float\d+", service.model.place)  # that of another tool's graph is not known
    info: Info = {
        "model_id": options.model,
        "served_model_name": options.model,
        "model_dtype": precision[0] if precision else "unknown",
        "model_type": _model_type(service),
        "task": service.model.task,
        "max_input_length": service.model.inference.workload.max_length,
        "max_batch_tokens": service.max_batch_tokens,
        "max_client_batch_size": options.max_inputs,
        "max_concurrent_requests": options.max_concurrent_requests,
        "max_body_bytes": options.max_body_bytes,
        "auto_truncate": True,
        "tokenization_workers": service.counting_threads,
        "version": __version__,
    }
    return Reply(info)


async def _models(service: Service, body: None, *, started: int) -> Reply:
    model: ListedModel = {"id": service.options.model, "object": "model", "created": started, "owned_by": "pipetune"}
    return Reply({"object": "list", "data": [model]})


async def _metrics(service: Service, body: None) -> Reply:
    return Reply(prometheus_client.generate_latest(service.metrics.registry))


def routes() -> list[Route]:
    """Returns the routes that every model has."""
    return [
        Route(HEALTH_PATH, "Check that the server is up", _health, Health),
        Route("/info", "Describe the model and the limits", _info, Info),
        Route("/v1/models", "List the model", partial(_models, started=int(time.time())), ModelList),
        Route("/metrics", "Give Prometheus metrics", _metrics, str, media_type="text/plain; version=0.0.4"),
    ]
