"""What a run needs from a task to say how good a model is on any selection of held-out rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple, Protocol, Sequence

import numpy as np

from pipetune.data_utils.row_keys import RowKeys, group_numbers


class Ratio(NamedTuple):
    """A score from 0 to 1 that is `numerators.sum() / denominators.sum()`, with one term of each for every row.

    For accuracy every denominator is 1. For F1 a row has its true positives over half the sum of its true and its
    predicted positives.
    """

    numerators: np.ndarray
    denominators: np.ndarray


class Baseline(NamedTuple):
    """The scores of an answer that takes no learning."""

    name: str
    scores: Mapping[str, float]
    is_fair_test: bool = True  # whether the rows hold enough for a good model to beat it


@dataclass(frozen=True)
class ScoredRows:
    """The labelled rows of one split. A ranker's rows are its judged queries."""

    contents: Sequence[object]  # each row's text and label as plain values, to tell whether two runs had the same rows
    groups: np.ndarray  # int [rows]; rows with equal texts, or of one customer or document, have the same number
    is_seen: np.ndarray  # bool [rows]: whether the model has learnt the row's text, or another row of its group

    @classmethod
    def of(cls, contents: Sequence[object], keys: RowKeys, learnt: np.ndarray, *clusters: np.ndarray) -> ScoredRows:
        """`learnt` are the keys that the model has learnt. `clusters` are keys of other ties, such as one article."""
        return cls(contents, keys.group_numbers(*clusters), keys.is_among(learnt))

    def __len__(self) -> int:
        return len(self.groups)

    def take(self, rows: np.ndarray) -> ScoredRows:
        return ScoredRows([self.contents[row] for row in rows], group_numbers(self.groups[rows]), self.is_seen[rows])


class Scorer(Protocol):
    """Scores a model's *outcomes* on one split.

    Outcomes are an array with one entry for each row along its first axis, such as a classifier's logits. Rows of the
    outcomes of several models can be mixed, which is how a choice among those models is cross-fitted.
    """

    rows: ScoredRows

    def take(self, rows: np.ndarray) -> Scorer:
        """Returns a scorer of these rows alone."""

    def scores(self, outcomes: np.ndarray, rows: np.ndarray, names: Sequence[str]) -> dict[str, float]:
        """Returns these metrics over the rows with these numbers, which may repeat."""

    def ratio(self, outcomes: np.ndarray, name: str) -> Ratio | None:
        """Returns the terms of a metric that is a ratio of sums over the rows, and None for any other."""
        return None

    def targets_and_decisions(self, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns a classifier's targets, and its decisions in the same form. Its outcomes are logits."""
        return None

    def ngram_counts(self, outcomes: np.ndarray) -> np.ndarray | None:
        """Returns BLEU's terms [rows, 10]: the two lengths, then four matched and four total counts of n-grams."""
        return None

    def can_resample(self, name: str) -> bool:
        """Returns False for a metric that may be too costly to compute hundreds of times."""
        return True

    def trivial(self) -> Baseline:
        """Returns the baseline that a model must beat to have learnt anything."""

    def chance_of_guessing(self, outcomes: np.ndarray) -> float:
        """Returns a p-value for learning that the leading metric may miss, such as a rare class that is found."""
        return 1.0

    def calibrated(self, outcomes: np.ndarray, fitted_on: np.ndarray) -> np.ndarray:
        """Returns all rows' outcomes under the thresholds and the temperature that the rows `fitted_on` choose."""
        return outcomes

    def details(self, outcomes: np.ndarray) -> dict[str, Any]:
        """Returns what results.json has beside the scores, such as those of each class, if outcomes tell it."""
        return {}
