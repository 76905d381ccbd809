"""Where a run stands, apart from its tensors. Every checkpoint stores it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Mapping

from pipetune.optimization.outfeed import UpdateReport
from pipetune.run.cross_fitting import Merit
from pipetune.utilities.errors import TrainingError

_MOST_BAD_LOSSES = 5
_MOST_SKIPS = 25  # a dynamic loss scale may need 15 to come down


@dataclass
class TrainerState:
    """Counters of the updates so far, and the best validation. The fields' names are those of state.json."""

    update: int = 0  # updates made, which also fixes the position in the data
    examples: int = 0
    skipped_updates: int = 0
    skips_in_a_row: int = 0
    bad_losses_in_a_row: int = 0
    timed_examples: int = 0  # these two leave out compilation, validation and saving
    timed_seconds: float = 0.0
    best_update: int | None = None
    best_score: float | None = None
    best_loss: float | None = None
    validations_since_best: int = 0  # since the score last rose
    candidates: int = 0  # the validations that the best was chosen from
    lacks_outcomes: bool = False  # whether some of those came before format 2, which keeps what cross-fitting needs
    stopped_early: bool = False
    phase_scores: list[dict[str, Any]] = field(default_factory=list)  # at the end of each phase
    metrics_bytes: int = 0  # the length of metrics.jsonl

    def record_update(self, report: UpdateReport, examples: int) -> None:
        self.update += 1
        self.examples += examples
        self.skipped_updates += report.skipped
        self.skips_in_a_row = self.skips_in_a_row + 1 if report.skipped else 0
        self.bad_losses_in_a_row = 0 if math.isfinite(report.loss) else self.bad_losses_in_a_row + 1

    def check_finite(self, precision: str, *, at_end: bool) -> None:
        nothing_learnt = at_end and self.skipped_updates == self.update
        if self.bad_losses_in_a_row < _MOST_BAD_LOSSES and self.skips_in_a_row < _MOST_SKIPS and not nothing_learnt:
            return
        what, count = "gradient", self.skips_in_a_row
        if self.bad_losses_in_a_row:
            what, count = "loss", self.bad_losses_in_a_row
        in_half = ""
        if precision in ("float16", "mixed_float16"):
            in_half = ", lower or unset --optimizer-opts.loss-scaling, or use --precision float32"
        raise TrainingError(
            f"The {what} has not been finite for {count} updates in a row (now at update {self.update}). "
            f"Lower --lr, check the labels for huge values{in_half}."
        )

    def _best_merit(self, metric: str) -> Merit:
        return Merit.of(metric, {"loss": self.best_loss, metric: self.best_score})

    def record_validation(self, metric: str, scores: Mapping[str, float]) -> bool:
        """Returns whether this is the best model so far. A tie goes to the lower loss, and then to the later model."""
        merit = Merit.of(metric, scores)
        best = self._best_merit(metric)
        has_risen = merit.score > best.score or self.best_score is None
        self.validations_since_best = 0 if has_risen else self.validations_since_best + 1
        self.candidates += 1
        if merit < best:
            return False
        self.best_update = self.update
        self.best_score = _if_finite(scores.get(metric))
        self.best_loss = _if_finite(scores.get("loss"))
        return True


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
