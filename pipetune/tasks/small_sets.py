"""The recipe for a new head that reads every token, on a small training set.

Under the recipe of large sets, such a head makes too few updates to learn: on 90 sentences of WikiGold, DistilBERT then
reached an F1 of 0, against 0.61 with this one. A model that already has a head keeps the usual recipe.
"""

from __future__ import annotations

from typing import Any

from pipetune.options.training import Options
from pipetune.utilities.wording import counted

# With fewer windows, the run's usual ten epochs of 32 make fewer than 500 updates.
_FEWEST_OF_A_LARGE_SET = 1600
_FEWEST_FOR_BATCHES_OF_16 = 256
_BASE_WIDTH = 768
_BASE_LEARNING_RATE = 1e-4
_HIGHEST_LEARNING_RATE = 5e-4
_HEAD_FACTOR = 10
_RATES = "optimizer_opts.learning_rate"

# A score on fewer entities or questions has a standard error of about 0.05 or more.
_FEWEST_TO_CHOOSE_AN_EPOCH = 100


def is_small(windows: int) -> bool:
    """Returns whether a training set of so many windows needs a recipe of its own."""
    return windows < _FEWEST_OF_A_LARGE_SET


def _rounded(learning_rate: float) -> float:
    return float(f"{learning_rate:.2g}")


def _learning_rates(options: Options, width: int) -> dict[str, float]:
    """Narrower models get higher learning rates, as they do on large sets."""
    given = options.optimizer_opts.learning_rate
    usual = _rounded(min(_HIGHEST_LEARNING_RATE, _BASE_LEARNING_RATE * (_BASE_WIDTH / width) ** 2))
    peak = given.max_learning_rate or usual
    head = given.head_learning_rate or max(peak, _rounded(_HEAD_FACTOR * min(peak, usual)))
    return {f"{_RATES}.max_learning_rate": peak, f"{_RATES}.head_learning_rate": head}


def small_set_options(options: Options, windows: int, width: int) -> dict[str, Any]:
    """Returns a smaller batch and higher learning rates, by dotted name. Options that were given keep their values."""
    chosen: dict[str, Any] = {}
    batch = options.global_batch
    if not (batch.size or batch.micro_batch_size or batch.grad_acc_steps_per_replica):
        chosen["global_batch.size"] = 16 if windows >= _FEWEST_FOR_BATCHES_OF_16 else 8
    if not options.lora.rank:  # adapters have a high learning rate already
        chosen.update(_learning_rates(options, width))
    return chosen


def why_last_weights(windows: int, validated: int, noun: str, plural: str) -> str:
    """Returns the reason, if a small set's `validated` entities or questions should not choose among the epochs."""
    if not is_small(windows) or validated >= _FEWEST_TO_CHOOSE_AN_EPOCH:
        return ""
    return f"validation has {counted(validated, noun, plural)}, which is too few to choose an epoch by"
