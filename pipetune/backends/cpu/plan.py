"""This back end's plan."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pipetune.backends.plan import Plan


@dataclass(frozen=True)
class CpuPlan(Plan):
    """A layout on threads, with micro-batches of free shape."""

    fused: bool = False  # whether it runs as kernels, or as plain NumPy
    # For a loss that couples the examples: the tokens of each replica that keep their activations until it is known.
    held_tokens: int | None = None

    @property
    def features(self) -> list[str]:
        return ["fused kernels"] if self.fused else []

    def resuming(self, stored: Plan, *, keeps_layout: bool, keeps_precision: bool) -> Plan:
        """What `precision: auto` chose on one CPU holds on any other."""
        if keeps_layout:
            assert isinstance(stored, CpuPlan)
            return replace(stored, fused=self.fused)
        return replace(self, precision=stored.precision) if keeps_precision else self
