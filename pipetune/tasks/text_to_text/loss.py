"""Cross-entropy and the count of right next tokens, summed over a micro-batch."""

from __future__ import annotations

from typing import Mapping

from pipetune.model.ops import Array, Ops
from pipetune.model.scope import flatten
from pipetune.tasks.task import loss_sums


def token_loss(ops: Ops, outputs: Mapping[str, Array], targets: Array, weights: Array) -> dict[str, Array]:
    """Logits are [rows, length, vocabulary], and targets and weights [rows, length]."""
    logits, labels = flatten(ops, outputs["logits"]), ops.reshape(ops.astype(targets, "int32"), [-1])
    is_correct = ops.equal(ops.argmax(logits, 1), labels)
    return loss_sums(ops, ops.reshape(weights, [-1]), ops.cross_entropy(logits, labels), is_correct)
