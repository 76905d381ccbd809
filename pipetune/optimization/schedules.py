"""Learning-rate schedules, as plain arrays that every back end indexes by update."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from pipetune.options.training import LearningRateOptions

_UP_DOWN_FLOOR = 1e-7  # Graphcore's, so that the first and last updates are not zero


def schedule(name: str, peak: float, updates: int, warmup: int) -> np.ndarray:
    """Returns the learning rate of each update."""
    t = np.arange(updates, dtype=np.float64)
    decaying = max(1, updates - warmup)
    if name == "up_down":
        rising = t / warmup if warmup else np.ones_like(t)
        return np.maximum(peak * np.where(t <= warmup, rising, (updates - t - 1) / decaying), min(_UP_DOWN_FLOOR, peak))
    rising, falling = (t + 1) / max(1, warmup), (updates - t) / decaying
    shapes: dict[str, tuple[Any, Any]] = {
        "cosine": (rising, 0.5 - 0.5 * np.cos(np.pi * falling)),
        "constant": (1.0, 1.0),
        "warmupconstant": (rising, 1.0),
        "warmuplinear": (rising, falling),
        "constantlinear": (1.0, falling),
    }
    return peak * np.where(t < warmup, *shapes[name])


@dataclass(frozen=True)
class LearningRates:
    """The encoder's learning rate at each update of a run. The head's is `head_factor` times that."""

    encoder: np.ndarray  # [updates]
    head_factor: float

    @classmethod
    def for_phases(cls, options: LearningRateOptions, phase_updates: Sequence[int]) -> LearningRates:
        """Each phase gets the whole schedule. `options` must be resolved."""
        peak, head_peak = options.max_learning_rate, options.head_learning_rate
        assert peak and head_peak
        parts = []
        for count in phase_updates:
            warmup = int(options.warmup_frac * count) if options.warmup_updates is None else options.warmup_updates
            parts.append(schedule(options.schedule_name, peak, count, warmup))
        return cls(np.concatenate([np.zeros(0), *parts]), head_peak / peak)
