"""How much each class counts in training: by the rows that are drawn, and by weights in the loss."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from pipetune.data_utils.batching.order import BalancedSampler, Sampler, ShuffleSampler
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.options.training import Options
from pipetune.tasks.classification import labels as labelling
from pipetune.utilities.errors import UserError


def balanced_phases(options: Options) -> list[bool]:
    return [options.data.balanced_sampling, *(phase.balanced_sampling for phase in options.later_phases)]


def samplers(options: Options, labels: LabelSpace, phases: Sequence[Split]) -> list[Sampler]:
    """One for each phase. Rows are numbered straight through the phases."""
    found: list[Sampler] = []
    for start, split, balanced in zip(np.cumsum([0, *map(len, phases)]), phases, balanced_phases(options)):
        rows = np.arange(start, start + len(split))
        if not balanced:
            found.append(ShuffleSampler(rows))
            continue
        if labels.problem != "single_label" or split.targets is None:
            raise UserError(f"balanced_sampling needs one class per row, but this is {labels.problem}. Remove it.")
        found.append(BalancedSampler([rows[split.targets == index] for index in np.unique(split.targets)]))
    return found


def class_weights(options: Options, labels: LabelSpace, targets: np.ndarray | None) -> np.ndarray | None:
    """Those of `data.class_weights`, if it is set. `targets` are those of all phases."""
    wanted = options.data.class_weights
    return labelling.class_weights(wanted, labels, targets) if wanted and targets is not None else None
