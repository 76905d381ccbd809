"""How relevant each of some documents is to a query, by a cross-encoder or by an embedder."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.readers.cells import name_key
from pipetune.data_utils.schemas.rows import Split
from pipetune.tasks.task import EmbedsTexts, Inference
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed

_PROBABILITY = "prob_"
_RELEVANT_CLASSES = frozenset({"relevant", "entailment", "match", "duplicate", "equivalent", "true", "yes"})
_SECOND_OF_TWO = frozenset({"1", "label1"})  # and not "positive", which is a sentiment


class Relevance(NamedTuple):
    """The scores of a query's documents, in their order. Higher is more relevant."""

    scores: np.ndarray
    cut: int  # how many of the texts or pairs were too long
    are_logits: bool  # as opposed to probabilities or similarities


def relevant_column(row: Mapping[str, Any]) -> str:
    """Returns the column of a classifier's predictions that has the probability of a match."""
    classes = [column[len(_PROBABILITY) :] for column in row if column.startswith(_PROBABILITY)]
    known = _RELEVANT_CLASSES | _SECOND_OF_TWO if len(classes) == 2 else _RELEVANT_CLASSES
    matching = [name for name in classes if name_key(name) in known]
    if len(matching) != 1:
        gives = (
            f"the classes {listed(classes)}, none of which plainly means a match" if classes else "no score for a pair"
        )
        raise UserError(f"This model cannot rank: it has {gives}. Load a cross-encoder or an embedder, or use predict.")
    return _PROBABILITY + matching[0]


def relevance_scores(inference: Inference, query: str, documents: Sequence[str], engine: InferenceEngine) -> Relevance:
    if isinstance(inference, EmbedsTexts):
        asked = inference.embeddings([query], engine, "query")
        found = inference.embeddings(documents, engine, "document")
        similarities = inference.similarities(asked.vectors, found.vectors)[0]
        return Relevance(similarities, int(asked.is_cut.sum() + found.is_cut.sum()), are_logits=False)
    if inference.text_count == 1 or inference.gives_offsets:
        raise UserError("This model cannot rank, since it does not score pairs. Load a cross-encoder or an embedder.")
    ids = list(map(str, range(len(documents))))
    answers = inference.answers(Split("The documents", ids, [[query] * len(documents), list(documents)], None), engine)
    are_logits = isinstance(answers.rows[0]["prediction"], float)
    column = "prediction" if are_logits else relevant_column(answers.rows[0])
    return Relevance(np.array([row[column] for row in answers.rows]), answers.cut, are_logits)
