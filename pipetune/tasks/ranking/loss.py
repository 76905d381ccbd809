"""CEDR's pairwise loss, summed over a micro-batch."""

from __future__ import annotations

from typing import Mapping

from pipetune.model.ops import Array, Ops
from pipetune.tasks.task import loss_sums


def pairwise_loss(ops: Ops, outputs: Mapping[str, Array], negatives: Array, weights: Array) -> dict[str, Array]:
    """At a relevant candidate's slot, `negatives` [rows, slots] has the other one's index into all slots."""
    scores = outputs["logits"][..., 0]
    margins = scores - ops.take(ops.reshape(scores, [-1]), ops.astype(negatives, "int32"))
    return loss_sums(ops, weights, ops.sigmoid(-margins), margins > 0)  # 1 - softmax, with no logarithm
