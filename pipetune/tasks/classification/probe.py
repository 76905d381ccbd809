"""A linear probe: the head that is best for an encoder as it is, found in seconds since the problem is convex.

Targets are in any form that the loss takes. `class_weights` are [classes], or None.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace

# Half of this times the squared change of the weights is added to the sum of the rows' losses, not to their mean. So
# more rows are trusted further.
_PENALTY = 3.0
_MOST_STEPS = 100


class Head(NamedTuple):
    """The last layer, in the order of its parameters."""

    weight: np.ndarray  # [outputs, width]
    bias: np.ndarray  # [outputs]

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + self.bias


def _weighted_answers(
    labels: LabelSpace, targets: np.ndarray, class_weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Two of float32 [rows, outputs]: the weight in the loss of each answer, and of all answers that compete there."""
    is_index = targets.ndim == 1
    shares = (targets[:, None] == np.arange(len(labels.names))).astype(np.float32) if is_index else targets
    weights = np.ones(len(labels.names), np.float32) if class_weights is None else class_weights.astype(np.float32)
    if labels.problem == "multi_label":
        return weights * shares, weights * shares + (1 - shares)
    of_rows = weights[shares.argmax(1), None]
    return of_rows * shares, of_rows


def prior_bias(labels: LabelSpace, targets: np.ndarray, class_weights: np.ndarray | None) -> np.ndarray:
    """The logits of a model that knows how common each answer is. Half a row more of each keeps them finite."""
    if labels.problem == "regression":
        return targets.mean(keepdims=True, dtype=np.float64).astype(np.float32)
    totals = targets.sum(0, dtype=np.float64) if targets.ndim == 2 else np.bincount(targets, None, len(labels.names))
    weighted = (totals + 0.5) * (1 if class_weights is None else class_weights)
    others = len(targets) - totals + 0.5 if labels.problem == "multi_label" else weighted.mean()
    return np.log(weighted / others).astype(np.float32)


def from_priors(
    labels: LabelSpace, features: np.ndarray, targets: np.ndarray, class_weights: np.ndarray | None
) -> Head:
    """`fit_head`, from a head that knows only the priors."""
    bias = prior_bias(labels, targets, class_weights)
    priors = Head(np.zeros((len(bias), features.shape[1]), np.float32), bias)
    return fit_head(labels, features, targets, class_weights, priors)


def fit_head(
    labels: LabelSpace, features: np.ndarray, targets: np.ndarray, class_weights: np.ndarray | None, start: Head
) -> Head:
    """The head that fits the targets from `features` [rows, width], and stays near `start`."""
    from scipy import optimize, special
    from threadpoolctl import threadpool_limits

    if labels.problem != "regression":
        answers, totals = _weighted_answers(labels, targets, class_weights)

    def loss_and_gradient(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if labels.problem == "regression":
            errors = logits - targets[:, None]
            return np.square(errors) / 2, errors
        if labels.problem == "multi_label":
            return totals * np.logaddexp(0, logits) - answers * logits, totals * special.expit(logits) - answers
        logs = special.log_softmax(logits, axis=1)
        return -answers * logs, totals * np.exp(logs) - answers

    # With centred features the bias is independent of the weights, and L-BFGS needs far fewer steps.
    centre = features.mean(0)
    inputs = np.concatenate([features - centre, np.ones((len(features), 1), np.float32)], axis=1)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = flat.reshape(len(start.bias), -1)
        losses, gradient = loss_and_gradient(first_logits + inputs @ change.T.astype(np.float32))
        total = losses.sum(dtype=np.float64) + _PENALTY / 2 * (flat @ flat)
        return total, (gradient.T @ inputs + _PENALTY * change).ravel()

    with threadpool_limits(1):  # the order of a sum, and so the result, would follow the number of cores
        first_logits = start.logits(features).astype(np.float32)
        zeros = np.zeros(len(start.bias) * inputs.shape[1])
        found = optimize.minimize(objective, zeros, jac=True, method="L-BFGS-B", options={"maxiter": _MOST_STEPS})
        change = found.x.reshape(len(start.bias), -1)
        weight, bias = start.weight + change[:, :-1], start.bias + change[:, -1] - change[:, :-1] @ centre
    return Head(weight.astype(np.float32), bias.astype(np.float32))
