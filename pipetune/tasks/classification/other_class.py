"""The answer "none of these": an output of the head that wins when a text is like none of the classes.

It is an ordinary row of the head, with the threshold in its bias, so every runtime gives the same answers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.tasks.classification.probe import Head
from pipetune.utilities.analysis import ReportTable

FEWEST_ROWS = 3  # inside the classes, to fit a threshold on
ENOUGH_ROWS = 25  # with fewer, the threshold is rough
_FEWEST_OTHER_ROWS = 5  # held out, before they have a say in the threshold
_EXAMPLES_TO_TRUST = 100  # with so many examples of "other", half of its output is what was learnt from them
_CANDIDATES = 200
_SOFTNESS = 0.25  # a margin this near to a threshold counts in part, so that no single row decides
_ANSWER_RATES_LISTED = (0.99, 0.98, 0.96, 0.94, 0.9, 0.8)


def index_of(labels: LabelSpace) -> int:
    return labels.names.index(str(labels.other))


def margins(index: int, logits: np.ndarray) -> np.ndarray:
    """Returns how far each row's best class is ahead of "other". Below zero, the row is rejected."""
    return np.delete(logits, index, axis=1).max(1) - logits[:, index]


def _lowest_margin(inside: np.ndarray, answer_rate: float) -> float:
    """Returns the margin that this share of new rows can be expected to reach."""
    from scipy import stats

    count = len(inside)
    rank = (1 - answer_rate) * (count + 1)
    if rank >= 1:
        return float(np.interp(rank, np.arange(1, count + 1), np.sort(inside)))
    # The quantile lies below all these rows, so it comes from a normal distribution's prediction interval.
    reach = stats.t.ppf(answer_rate, max(count - 1, 1)) * inside.std(ddof=int(count > 1)) * np.sqrt(1 + 1 / count)
    return float(min(inside.min(), inside.mean() - reach))


def _best_threshold(found: np.ndarray, is_other: np.ndarray, answer_rate: float) -> float:
    """Of the thresholds that answer enough rows, returns the one that best tells the two kinds apart."""
    from scipy.special import expit

    highest = _lowest_margin(found[~is_other], answer_rate)
    if is_other.sum() < _FEWEST_OTHER_ROWS:
        return highest
    candidates = np.linspace(min(found.min(), highest), highest, _CANDIDATES)
    answered = expit((found - candidates[:, None]) / _SOFTNESS)
    separations = answered[:, ~is_other].mean(1) - answered[:, is_other].mean(1)
    return float(candidates[separations.argmax()])


@dataclass(frozen=True)
class OtherOutput:
    """How the logit of "other" is made from those of the trained head, and from the features that it reads."""

    index: int
    trust: float  # the share of it that is the trained logit
    typical: np.ndarray  # [width]; the further that features point this way, the lower the rest of it is
    answer_rate: float
    threshold: float = 0.0

    @classmethod
    def of(
        cls, index: int, head: Head, features: np.ndarray, targets: np.ndarray, examples: int, answer_rate: float
    ) -> OtherOutput:
        """`features` and `targets` are those of training rows inside the classes, and `examples` counts the others.

        A trained head knows only how the classes differ, and not what they share. Adding their mean, on the head's own
        scale, makes a class's margin about its similarity to the text.
        """
        classes = np.unique(targets)
        if len(classes) < 2:
            return cls(index, 1.0, np.zeros(features.shape[1], np.float32), answer_rate)
        means = np.stack([features[targets == each].mean(0) for each in classes])
        mean_offsets = means - means.mean(0)
        weight_offsets = head.weight[classes] - head.weight[classes].mean(0)
        scale = np.linalg.norm(weight_offsets) / max(float(np.linalg.norm(mean_offsets)), 1e-9)
        return cls(index, examples / (examples + _EXAMPLES_TO_TRUST), scale * means.mean(0), answer_rate)

    def _blended(self, outputs: np.ndarray, lowered_by: np.ndarray | float) -> np.ndarray:
        """`outputs` has the classes along its last axis."""
        unlearnt = np.delete(outputs, self.index, axis=-1).mean(-1) - lowered_by
        blended = outputs.copy()
        blended[..., self.index] = self.trust * outputs[..., self.index] + (1 - self.trust) * unlearnt
        return blended

    def applied(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Returns the logits that the `folded` head would give."""
        changed = self._blended(logits, features @ self.typical)
        changed[:, self.index] += self.threshold
        return changed

    def folded(self, head: Head) -> Head:
        bias = self._blended(head.bias, 0.0)
        bias[self.index] += self.threshold
        return Head(np.ascontiguousarray(self._blended(head.weight.T, self.typical).T), bias)

    def fitted(self, logits: np.ndarray, features: np.ndarray, is_other: np.ndarray) -> OtherOutput:
        """Returns it with the threshold that these rows choose. `logits` are those of the trained head."""
        if is_other.all():
            return self
        found = margins(self.index, replace(self, threshold=0.0).applied(logits, features))
        return replace(self, threshold=_best_threshold(found, is_other, self.answer_rate))


def trade_off(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray) -> ReportTable | None:
    """Returns what the saved threshold and some others would do to these rows."""
    index = index_of(labels)
    is_other = targets == index
    if is_other.all():
        return None
    found = margins(index, logits)
    without_other = np.where(np.arange(len(labels.names)) == index, -np.inf, logits)
    is_right = without_other.argmax(1) == targets
    thresholds = [(0.0, "saved")]
    for rate in _ANSWER_RATES_LISTED:
        thresholds.append((float(np.quantile(found[~is_other], 1 - rate)), f"for {rate:.0%} of these rows"))
    rows = []
    for threshold, name in sorted(thresholds):
        is_answered = found >= threshold
        rejected = float(1 - is_answered[is_other].mean()) if is_other.any() else None
        accuracy = float(is_right[is_answered].mean()) if is_answered.any() else None
        rows.append([name, float(is_answered[~is_other].mean()), rejected, accuracy])
    columns = ["threshold", "in scope, answered", "other, rejected", "accuracy of the answers"]
    return ReportTable("Answering against rejecting (--data.answer-rate)", columns, rows)
