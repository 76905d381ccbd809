"""What a run reports of one labelled split: its scores, how sure they are, and whether the model has learnt."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from pipetune.tasks.scorer import Baseline, ScoredRows, Scorer
from pipetune.tasks.task import LOWER_IS_BETTER
from pipetune.utilities.analysis import Resamples, bootstrap

_FEWEST_GROUPS_TO_FAIL = 10  # on fewer, a good model may well do no better than the trivial answer
_SURELY_NO_GUESS = 0.001
_PERHAPS_NO_GUESS = 0.02


def _interval(name: str, scorer: Scorer, outcomes: np.ndarray) -> tuple[float, float] | None:
    from pipetune.tasks.intervals import confidence_interval  # SciPy's import would slow down a dry run

    return confidence_interval(name, scorer, outcomes)


@dataclass(frozen=True)
class Scored:
    """A model's outcomes on some rows. The first of `names` is the leading metric."""

    scorer: Scorer
    outcomes: np.ndarray
    names: Sequence[str]

    def scores(self) -> dict[str, float]:
        return self.scorer.scores(self.outcomes, np.arange(len(self.outcomes)), self.names)

    def intervals(self, *more_names: str) -> dict[str, tuple[float, float]]:
        """Returns the 95% intervals of the first two metrics and of any others, where one can be given."""
        names = dict.fromkeys([*self.names[:2], *more_names])
        found = {name: _interval(name, self.scorer, self.outcomes) for name in names}
        return {name: interval for name, interval in found.items() if interval}

    def resamples(self, chosen_by: str) -> Resamples:
        """Resamples the first two metrics, the one that chose the weights, and those that are quick to compute."""
        ratios = {name: self.scorer.ratio(self.outcomes, name) for name in self.names}
        wanted = dict.fromkeys([*self.names[:2], chosen_by])
        others = [name for name in wanted if ratios[name] is None and self.scorer.can_resample(name)]

        def score(rows: np.ndarray) -> dict[str, float]:
            scores = self.scorer.scores(self.outcomes, rows, others) if others else {}
            for name, ratio in ratios.items():
                if ratio is not None:
                    scores[name] = ratio.numerators[rows].sum() / (ratio.denominators[rows].sum() or 1)
            return scores

        return bootstrap(self.scorer.rows.contents, self.scorer.rows.groups, score)

    def unseen(self) -> Scored | None:
        """Returns the part that the model has not learnt, or None if there is no such row."""
        rows = np.flatnonzero(~self.scorer.rows.is_seen)
        if len(rows) == len(self.outcomes):
            return self
        return Scored(self.scorer.take(rows), self.outcomes[rows], self.names) if len(rows) else None

    def summary(self) -> dict[str, Any]:
        return {"rows": len(self.outcomes), **self.scores(), "intervals": self.intervals()}


@dataclass(frozen=True)
class Learning:
    """A model beside the trivial answer, by the first metric that the trivial answer has."""

    metric: str
    score: float
    trivial: Baseline
    has_failed: bool  # it is no better than the trivial answer, or hardly
    is_shown: bool  # it is better by more than the noise of the rows, as far as that is known

    @classmethod
    def of(cls, scored: Scored) -> Learning:
        scorer = scored.scorer
        trivial = scorer.trivial()
        metric = next(name for name in scored.names if name in trivial.scores)
        assert metric not in LOWER_IS_BETTER
        score = scorer.scores(scored.outcomes, np.arange(len(scored.outcomes)), [metric])[metric]
        to_beat = trivial.scores[metric]
        chance = scorer.chance_of_guessing(scored.outcomes)
        interval = _interval(metric, scorer, scored.outcomes)
        low = interval[0] if interval else score
        is_shown = chance < _SURELY_NO_GUESS or (interval is not None and low > to_beat)
        is_no_better = not _is_ahead(score, low, to_beat) and chance > _PERHAPS_NO_GUESS
        has_failed = is_no_better and trivial.is_fair_test and _could_be_beaten(metric, to_beat, scorer.rows)
        return cls(metric, score, trivial, has_failed, is_shown)


def _is_ahead(score: float, low: float, to_beat: float) -> bool:
    """Half of the way down a 95% interval is about one standard error. A guess is often ahead by less than that."""
    return (score + low) / 2 > to_beat


def _could_be_beaten(metric: str, to_beat: float, rows: ScoredRows) -> bool:
    """Returns whether there are enough rows for a model that gets all of them right to be clearly ahead."""
    groups = int(rows.groups.max()) + 1
    low_if_all_right = 0.025 ** (1 / groups)  # by Clopper and Pearson
    share_to_beat = to_beat / 100 if metric == "bleu" else to_beat
    return groups >= _FEWEST_GROUPS_TO_FAIL and _is_ahead(1, low_if_all_right, share_to_beat)
