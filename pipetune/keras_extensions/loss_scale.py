"""The factor that keeps float16 gradients in range."""

from __future__ import annotations

from dataclasses import dataclass

_FIRST_DYNAMIC_SCALE = 2.0**15
_UPDATES_BEFORE_GROWTH = 2000


@dataclass
class LossScale:
    """A dynamic scale halves after an overflow and doubles after a long run without one."""

    value: float
    dynamic: bool
    clean_updates: int = 0

    @classmethod
    def for_precision(cls, precision: str, fixed: float | None) -> LossScale:
        if precision not in ("float16", "mixed_float16"):
            return cls(1.0, dynamic=False)
        return cls(fixed or _FIRST_DYNAMIC_SCALE, dynamic=fixed is None)

    def record(self, *, overflowed: bool) -> None:
        if not self.dynamic:
            return
        self.clean_updates = 0 if overflowed else self.clean_updates + 1
        if overflowed:
            self.value = max(1.0, self.value / 2)
        elif self.clean_updates >= _UPDATES_BEFORE_GROWTH:
            self.value, self.clean_updates = self.value * 2, 0
