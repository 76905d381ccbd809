"""`/predict`: labels as text-embeddings-inference gives them, and the other tasks as transformers' pipelines do.

huggingface_hub's `InferenceClient` posts the same requests to `/`.
"""

# pydantic evaluates these annotations.
# ruff: noqa: UP006, UP007, UP045

from __future__ import annotations

from functools import partial
from typing import Any, List, Literal, Optional, Sequence, Union

from pydantic import Field, PositiveInt
from typing_extensions import Annotated, TypedDict

from pipetune.serving.http.refusals import Refusal
from pipetune.serving.http.route import Body, Reply, Route, Texts, TruncatingBody
from pipetune.serving.http.service import Input, Result, Service

_TextOrPair = Annotated[List[str], Field(min_length=1, max_length=2, fail_fast=True)]
_Batch = Annotated[List[_TextOrPair], Field(fail_fast=True)]
_PROBABILITY = "prob_"  # before a label's name, in a row of predictions
_PARAMETERS = "an object of the pipeline's parameters"


class ClassifyingParameters(Body):
    """What `InferenceClient.text_classification` may add."""

    top_k: Optional[PositiveInt] = Field(default=None, description="the number of labels to give, above 0")
    function_to_apply: Optional[Literal["none"]] = Field(
        default=None, description='"none" for logits, or left out for the probabilities of the model'
    )


class ClassifyingBody(TruncatingBody):
    """Texts or pairs to classify or to score."""

    inputs: Union[str, _TextOrPair, _Batch] = Field(
        description='a text, one pair as ["a", "b"], or a batch as [["a"], ["b"]] or [["a", "b"], ["c", "d"]]'
    )
    raw_scores: bool = Field(False, description="true for logits, or false for probabilities")
    parameters: Optional[ClassifyingParameters] = Field(default=None, description=_PARAMETERS)


class TaggingParameters(Body):
    """What `InferenceClient.token_classification` may add."""

    aggregation_strategy: Optional[Literal["simple", "first"]] = Field(
        default=None, description='"simple" or "first", which both give whole entities as the model decodes them'
    )
    ignore_labels: Optional[Texts] = Field(default=None, description="a list of the entity types to leave out")


class TaggingBody(TruncatingBody):
    """Texts to find entities in."""

    inputs: Union[str, Texts, _Batch] = Field(description="a text or a list of texts")
    parameters: Optional[TaggingParameters] = Field(default=None, description=_PARAMETERS)


class Question(Body):
    """A question, and the text that may hold its answer."""

    question: str
    context: str


class AnsweringParameters(Body):
    """What `InferenceClient.question_answering` may add."""

    top_k: Optional[int] = Field(default=None, ge=1, le=1, description="1, since only the best answer is given")


class AnsweringBody(TruncatingBody):
    """Questions to answer."""

    inputs: Union[Question, Annotated[List[Question], Field(fail_fast=True)], _TextOrPair, _Batch] = Field(
        description='{"question": "...", "context": "..."} or a list of those'
    )
    parameters: Optional[AnsweringParameters] = Field(default=None, description=_PARAMETERS)


class GeneratingParameters(Body):
    """Empty, since the server's own options set the length and the search."""


class GeneratingBody(TruncatingBody):
    """Source texts."""

    inputs: Union[str, Texts, _Batch] = Field(description="a text or a list of texts")
    parameters: Optional[GeneratingParameters] = Field(default=None, description=_PARAMETERS)
    stream: Optional[Literal[False]] = Field(default=None, description="false, since a reply comes whole")


class Label(TypedDict):
    """A label and its score. `predicted` is the model's decision, by its thresholds where it has any."""

    label: str
    score: float
    predicted: bool


class Entity(TypedDict):
    """An entity. Its offsets count Unicode code points."""

    entity_group: str
    score: float
    word: str
    start: int
    end: int


class Answer(TypedDict):
    """A part of the context. No answer is an empty text from 0 to 0."""

    answer: str
    score: float
    start: int
    end: int


class Generated(TypedDict):
    """What the model wrote."""

    generated_text: str


class GeneratedForAnyPipeline(Generated):
    """The same text under the key of each pipeline that a T5 can serve."""

    summary_text: str
    translation_text: str


def _rows(inputs: Any, *, flat_list_is_one_row: bool) -> tuple[list[tuple[str, ...]], bool]:
    """Returns the texts of each input, and whether they came as a batch."""
    is_flat_list = isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], str)
    is_batch = isinstance(inputs, list) and not (is_flat_list and flat_list_is_one_row)
    rows: list[tuple[str, ...]] = []
    for each in inputs if is_batch else [inputs]:
        if isinstance(each, Question):
            rows.append((each.question, each.context))
        elif isinstance(each, str):
            rows.append((each,))
        else:
            rows.append(tuple(each))
    return rows, is_batch


async def _results(service: Service, rows: Sequence[tuple[str, ...]], body: TruncatingBody) -> list[Result]:
    wanted = service.model.inference.text_count
    if wanted == 1 and any(len(row) == 2 for row in rows):
        raise Refusal(422, 'This model reads single texts, and ["a", "b"] is one pair. Send a batch as [["a"], ["b"]].')
    if wanted == 2 and any(len(row) == 1 for row in rows):
        raise Refusal(422, 'This model reads pairs. Send one as ["a", "b"], or a batch as [["a", "b"], ["c", "d"]].')
    return await service.results([Input(row) for row in rows], may_truncate=body.may_truncate)


def _labels(result: Result, number_name: str, *, gives_logits: bool) -> list[Label]:
    """Returns every label, best first. A regression or a ranker has one, whose score is the predicted number."""
    prediction = result.row["prediction"]
    if isinstance(prediction, float):
        return [{"label": number_name, "score": prediction, "predicted": True}]
    assert result.values is not None
    columns = [column for column in result.row if column.startswith(_PROBABILITY)]
    names = [column[len(_PROBABILITY) :] for column in columns]
    scores = result.values.tolist() if gives_logits else [result.row[column] for column in columns]
    predicted = set(prediction) if isinstance(prediction, list) else {prediction}
    labels: list[Label] = [
        {"label": name, "score": score, "predicted": name in predicted} for name, score in zip(names, scores)
    ]
    return sorted(labels, key=lambda label: -label["score"])


async def _classify(service: Service, body: ClassifyingBody, *, always_nests: bool = False) -> Reply:
    """`InferenceClient`, which always sends `parameters`, expects a list for each input even if there is one."""
    rows, is_batch = _rows(body.inputs, flat_list_is_one_row=True)
    results = await _results(service, rows, body)
    parameters = body.parameters or ClassifyingParameters()
    gives_logits = body.raw_scores or parameters.function_to_apply == "none"
    number_name = service.label_names[0] if service.label_names else "score"
    content = [_labels(result, number_name, gives_logits=gives_logits)[: parameters.top_k] for result in results]
    nests = is_batch or always_nests or body.parameters is not None
    return Reply(content if nests else content[0], results)


def _entities(result: Result, ignored: set[str]) -> list[Entity]:
    return [
        {
            "entity_group": entity["label"],
            "score": entity["score"],
            "word": entity["text"],
            "start": entity["start"],
            "end": entity["end"],
        }
        for entity in result.row["entities"]
        if entity["label"] not in ignored
    ]


async def _tag(service: Service, body: TaggingBody) -> Reply:
    rows, is_batch = _rows(body.inputs, flat_list_is_one_row=False)
    results = await _results(service, rows, body)
    parameters = body.parameters or TaggingParameters()
    ignored = set(parameters.ignore_labels or ())
    content = [_entities(result, ignored) for result in results]
    return Reply(content if is_batch else content[0], results)


async def _answer(service: Service, body: AnsweringBody) -> Reply:
    rows, is_batch = _rows(body.inputs, flat_list_is_one_row=True)
    results = await _results(service, rows, body)
    content: list[Answer] = [
        {"answer": row["prediction"], "score": row["score"], "start": row["start"] or 0, "end": row["end"] or 0}
        for row in (result.row for result in results)
    ]
    return Reply(content if is_batch else content[0], results)


async def _generate(service: Service, body: GeneratingBody, *, shape: type = Generated) -> Reply:
    rows, _ = _rows(body.inputs, flat_list_is_one_row=False)
    results = await _results(service, rows, body)
    return Reply([dict.fromkeys(shape.__annotations__, result.row["prediction"]) for result in results], results)


def routes(service: Service) -> list[Route]:
    """Returns `/predict` and `/` for the model's task."""
    task = service.model.task
    if task == "token_classification":
        example: dict[str, Any] = {"inputs": "Ada Lovelace lived in London."}
        entities = Union[List[Entity], List[List[Entity]]]
        route = Route("/predict", "Find entities", _tag, entities, TaggingBody, example)
        return [route, route._replace(path="/")]
    if task == "question_answering":
        example = {"inputs": {"question": "Where did Ada live?", "context": "Ada Lovelace lived in London."}}
        route = Route("/predict", "Answer questions", _answer, Union[Answer, List[Answer]], AnsweringBody, example)
        return [route, route._replace(path="/")]
    if task == "text_to_text":
        example = {"inputs": "The house is wonderful."}
        route = Route("/predict", "Generate texts", _generate, List[Generated], GeneratingBody, example)
        handler = partial(_generate, shape=GeneratedForAnyPipeline)
        return [route, route._replace(path="/", handler=handler, reply=List[GeneratedForAnyPipeline])]
    reads_pairs = service.model.inference.text_count == 2
    example = {"inputs": ["Where is my parcel?", "It is on its way."] if reads_pairs else "Where is my parcel?"}
    labels = Union[List[Label], List[List[Label]]]
    route = Route("/predict", "Score each label, best first", _classify, labels, ClassifyingBody, example)
    return [route, route._replace(path="/", handler=partial(_classify, always_nests=True), reply=List[List[Label]])]
