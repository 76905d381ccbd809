"""From logits to decisions: a temperature that makes probabilities honest, and a threshold for each of many labels."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.tasks.classification import metrics
from pipetune.tasks.classification.probe import Head

FEWEST_ROWS = 20  # of validation. Fewer would fit their own noise
_LOG_TEMPERATURES = np.log([0.1, 10])
# The log of the temperature has a normal prior. Without one, rows that are all right would drive it to zero.
_PRIOR_DEVIATION = 0.5
# Only mistakes tell how often a model is wrong. With so many, the temperature goes half of the way to its best value.
_MISTAKES_TO_TRUST = 5
_THRESHOLD_LOGITS = np.linspace(-4, 3, 71)
_SOFTNESS = 0.25  # a logit this near to a threshold counts in part, so that no single row decides
_ROWS_TO_TRUST = 30  # a label with so many rows gets half its own best threshold, and half the common one


def _summed_loss(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray) -> float:
    from scipy.special import log_softmax

    if labels.problem == "multi_label":
        return (np.logaddexp(0, logits) - targets * logits).sum()
    if targets.ndim == 2:
        return -(targets * log_softmax(logits, axis=1)).sum()
    return metrics.row_losses(labels, targets, logits).sum()


def _mistakes(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray) -> float:
    """Counts the wrong decisions. With soft targets a decision is wrong in part."""
    if labels.problem == "multi_label":
        return float(np.where(logits > 0, 1 - targets, targets).sum())
    decisions = logits.argmax(1)
    right = targets[np.arange(len(targets)), decisions] if targets.ndim == 2 else targets == decisions
    return float(len(targets) - right.sum())


def temperature(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray) -> float:
    """What to divide the logits by, for the least loss. `targets` may be soft."""
    from scipy import optimize

    def cost(log_temperature: float) -> float:
        scaled = logits.astype(np.float64) / np.exp(log_temperature)
        return _summed_loss(labels, targets, scaled) + (log_temperature / _PRIOR_DEVIATION) ** 2 / 2

    best = optimize.minimize_scalar(cost, bounds=_LOG_TEMPERATURES, method="bounded").x
    return float(f"{np.exp(best):.4g}")


def _thresholds(targets: np.ndarray, logits: np.ndarray) -> tuple[float, ...]:
    """The threshold with the best micro F1, moved towards each label's own best as far as its rows justify."""
    from scipy.special import expit

    positives = targets.sum(0, dtype=np.float64)
    hits, chosen = np.zeros((2, len(_THRESHOLD_LOGITS), logits.shape[1]))
    for index, threshold in enumerate(_THRESHOLD_LOGITS):
        decisions = expit((logits - threshold) / _SOFTNESS)
        hits[index], chosen[index] = (decisions * targets).sum(0), decisions.sum(0)
    common = _THRESHOLD_LOGITS[(hits.sum(1) / (chosen + positives).sum(1)).argmax()]
    per_label = _THRESHOLD_LOGITS[(hits / np.maximum(chosen + positives, 1)).argmax(0)]
    trust = positives / (positives + _ROWS_TO_TRUST)
    return tuple(expit(trust * per_label + (1 - trust) * common).round(4).tolist())


def calibrated(
    labels: LabelSpace, targets: np.ndarray, logits: np.ndarray, soft_targets: np.ndarray | None = None
) -> LabelSpace:
    """`labels`, with what is fitted on these rows. The temperature follows any `soft_targets`, not their verdicts."""
    followed = targets if soft_targets is None else soft_targets
    mistakes = _mistakes(labels, followed, logits)
    trust = mistakes / (mistakes + _MISTAKES_TO_TRUST)
    divisor = float(f"{temperature(labels, followed, logits) ** trust:.4g}")
    has_thresholds = labels.problem == "multi_label" and targets.any()
    thresholds = _thresholds(targets, logits / divisor) if has_thresholds else None
    return replace(labels, temperature=divisor, thresholds=thresholds)


def _threshold_logits(fitted: LabelSpace) -> np.ndarray:
    thresholds = np.array(fitted.thresholds or [0.5] * len(fitted.names))
    return np.log(thresholds / (1 - thresholds))


def applied(fitted: LabelSpace, logits: np.ndarray) -> np.ndarray:
    """Returns logits that make the fitted decisions by the plain rule: the largest wins, or all above zero apply."""
    return (logits / fitted.temperature - _threshold_logits(fitted)).astype(np.float32)


def undone(fitted: LabelSpace, logits: np.ndarray) -> np.ndarray:
    """Reverses `applied`."""
    return ((logits + _threshold_logits(fitted)) * fitted.temperature).astype(np.float32)


def folded(fitted: LabelSpace, head: Head) -> Head:
    """Returns the head whose logits are those of `applied`, so that any runtime decides as the run does."""
    return Head((head.weight / fitted.temperature).astype(np.float32), applied(fitted, head.bias))
