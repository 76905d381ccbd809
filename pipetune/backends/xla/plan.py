"""This back end's plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from pipetune.backends.plan import Plan
from pipetune.backends.xla.hardware import Hardware
from pipetune.data_utils.batching.even import EvenBatching

# What is split over a machine's replicas. Under `all`, a block gathers its weights while it runs.
Sharding = Literal["none", "moments", "all"]


@dataclass(frozen=True)
class XlaPlan(Plan):
    """A layout on a mesh of devices, with micro-batches of a few fixed shapes."""

    batching: EvenBatching
    sharding: Sharding = "none"
    hardware: Hardware = Hardware("cpu", 1, 0)  # noqa: RUF009 - it is frozen
    hosts: int = 1
    remedy: str = ""  # what to do if it does not fit

    @property
    def local_replicas(self) -> int:
        return self.batching.replicas // self.hosts

    @property
    def has_float32_residuals(self) -> bool:
        """Returns whether only the layers' branches are in half precision, as under PyTorch's autocast.

        Beside a huge activation, the residual stream would round away what a layer adds to it.
        """
        return self.precision != "float32" and any(block.has_outliers for block in self.blocks)

    @property
    def features(self) -> list[str]:
        sharded = {"none": [], "moments": ["moments sharded"], "all": ["weights and moments sharded"]}[self.sharding]
        return [*(["XLA"] if self.backend == "cpu" else []), *sharded]

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in super().record().items() if name not in ("hardware", "remedy")}
