"""How far one model's predictions are from another's, for every task, and how far is too far."""

from __future__ import annotations

from typing import Any, Hashable, Mapping, NamedTuple, Sequence

import numpy as np

_MOST_CHANGED_SHARE = 0.02  # of the answers. One may always change, since any rounding can tip a near tie
_MOST_CHANGED_SPANS = 0.05  # the same for entities and extracted answers, where moving one word counts in full
_MOST_PROBABILITY_SHIFT = 0.02  # on average. On few texts this shows a drift that has not yet changed an answer
_NUMBER_TOLERANCE = 0.25  # a score that moves by more than this many standard deviations is another answer
_NEAR_TIE = 0.01  # a class that changes while no probability moves by more was a toss-up
_TOSS_UP_SPREAD = 0.5  # the same limit in standard deviations
_LEAST_MEAN_COSINE = 0.99  # between a text's two vectors

Row = Mapping[str, Any]


class Change(NamedTuple):
    """The difference between two sets of predictions for the same texts."""

    changed: float  # an answer that is replaced counts 1, and a label or entity that is only added or lost a half
    answers: float
    probability_shift: float = 0  # the mean over the rows of the largest change in a class's probability
    toss_ups: float = 0  # the part of `changed` that the first model had no opinion on
    most_share: float = _MOST_CHANGED_SHARE

    @property
    def is_tolerable(self) -> bool:
        is_few = self.changed - self.toss_ups <= max(1, self.most_share * self.answers)
        return is_few and self.probability_shift <= _MOST_PROBABILITY_SHIFT

    @property
    def limits(self) -> str:
        share = f"{self.most_share:.0%} of the answers"
        return f"{share} and {_MOST_PROBABILITY_SHIFT} in probability" if self.probability_shift else share

    def __str__(self) -> str:
        share = f"{self.changed / max(1, self.answers):.1%} of the answers change"
        return f"{share}, and probabilities by {self.probability_shift:.3f}" if self.probability_shift else share


class VectorChange(NamedTuple):
    """The difference between two embedders' vectors for the same texts."""

    mean_cosine: float

    @property
    def is_tolerable(self) -> bool:
        return self.mean_cosine >= _LEAST_MEAN_COSINE

    @property
    def limits(self) -> str:
        return f"a mean cosine of {_LEAST_MEAN_COSINE}"

    def __str__(self) -> str:
        return f"the vectors have a mean cosine of {self.mean_cosine:.4f} with the source's"


def _unit_vectors(rows: Sequence[Row]) -> np.ndarray:
    vectors = np.array([row["embedding"] for row in rows])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _answers(row: Row) -> set[Hashable]:
    if "entities" in row:
        return {(entity["label"], entity["start"], entity["end"]) for entity in row["entities"]}
    return set(row["prediction"]) if isinstance(row["prediction"], list) else {row["prediction"]}


def _numbers(rows: Sequence[Row]) -> np.ndarray:
    if "rank" in rows[0] and "document" in rows[0]:
        return np.array([row["score"] for row in sorted(rows, key=lambda row: (row["query"], row["document"]))])
    return np.array([row["prediction"] for row in rows])


def _probabilities(rows: Sequence[Row]) -> np.ndarray:
    return np.array([[value for name, value in row.items() if name.startswith("prob_")] for row in rows])


def change_between(before: Sequence[Row], after: Sequence[Row]) -> Change | VectorChange:
    """Compares rows of `predict`: classes, sets of labels or entities, extracted answers, numbers, or vectors."""
    if "embedding" in before[0]:
        return VectorChange(float((_unit_vectors(before) * _unit_vectors(after)).sum(1).mean()))
    if "rank" in before[0] or isinstance(before[0].get("prediction"), float):
        expected = _numbers(before)
        has_moved = np.abs(_numbers(after) - expected) > _NUMBER_TOLERANCE * expected.std()
        return Change(float(has_moved.sum()), len(before))
    pairs = [(_answers(old), _answers(new)) for old, new in zip(before, after)]
    changed = np.array([len(old ^ new) / 2 for old, new in pairs])
    answers = sum(len(old) + len(new) for old, new in pairs) / 2
    if "entities" in before[0] or "start" in before[0]:
        return Change(float(changed.sum()), answers, most_share=_MOST_CHANGED_SPANS)
    probabilities = _probabilities(before)
    shifts = np.abs(_probabilities(after) - probabilities).max(axis=1, initial=0)
    # A model whose probabilities hardly vary may still be right, so a shift must be small beside their spread too.
    is_toss_up = shifts < min(_NEAR_TIE, _TOSS_UP_SPREAD * probabilities.std(axis=0).max(initial=0))
    return Change(float(changed.sum()), answers, float(shifts.mean()), float(changed[is_toss_up].sum()))
