"""The devices that a layout is planned for, and the TPUs and GPUs that can be named in their absence."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from pipetune.utilities import wording

MB = 2**20
GB = 2**30
# JAX is told to take this share of a card. The rest is for CUDA's context, cuBLAS, cuDNN and NCCL.
GPU_MEMORY_FRACTION = 0.9
# Rough speeds of a training step. They only decide whether one more shape is worth its compilation.
_TYPICAL_TERAFLOPS = {"tpu": 100.0, "gpu": 100.0, "cpu": 0.1}


@dataclass(frozen=True)
class Hardware:
    """The devices of one process. All of a run's processes must have the same."""

    platform: str  # tpu, gpu or cpu
    devices: int
    memory: int  # bytes on each device
    has_bfloat16: bool = True
    is_absent: bool = False
    topology: str | None = None  # of an absent machine that the user has named
    teraflops: float | None = None  # in a training step, where the kind of device is known

    @property
    def flops_per_second(self) -> float:
        return 1e12 * (self.teraflops or _TYPICAL_TERAFLOPS[self.platform])

    @property
    def unit(self) -> str:
        return {"tpu": "TPU core", "gpu": "GPU", "cpu": "CPU device"}[self.platform]

    @property
    def description(self) -> str:
        return wording.counted(self.devices, self.unit)


class Slice(NamedTuple):
    """A TPU machine as libtpu names it."""

    chips: str
    devices: int
    gigabytes: float  # that programs may use on each device
    chip_config: str = "default"  # under megacore, a chip's two cores are one device
    chips_per_host: tuple[int, int, int] = (2, 2, 1)


SLICES = {
    "v2-8": Slice("v2:2x2", 8, 7.48),
    "v3-8": Slice("v3:2x2", 8, 15.48),
    "v4-8": Slice("v4:2x2x1", 4, 30.75, "megacore"),
    "v5e-1": Slice("v5e:1x1", 1, 15.75, chips_per_host=(1, 1, 1)),
    "v5e-4": Slice("v5e:2x2", 4, 15.75),
    "v5e-8": Slice("v5e:2x4", 8, 15.75),
    "v5p-8": Slice("v5:2x2x1", 4, 95, "megacore"),
    "v6e-1": Slice("v6e:1x1", 1, 31.25, chips_per_host=(1, 1, 1)),
    "v6e-4": Slice("v6e:2x2", 4, 31.25),
    "v6e-8": Slice("v6e:2x4", 8, 31.25),
}
ASSUMED_TOPOLOGY = "v5e-8"
ASSUMED_GPUS = Hardware("gpu", 8, 16 * GB, is_absent=True)


def absent_tpu(topology: str) -> Hardware:
    chosen = SLICES[topology]
    return Hardware("tpu", chosen.devices, int(chosen.gigabytes * GB), is_absent=True, topology=topology)


class Card(NamedTuple):
    """What XLA's compiler needs to know about an NVIDIA GPU. The figures are those of NVIDIA's data sheets."""

    name: str
    compute_capability: tuple[int, int]
    megabytes: int
    multiprocessors: int
    cores_per_multiprocessor: int
    threads_per_multiprocessor: int
    shared_kilobytes: int  # of a multiprocessor
    l2_megabytes: int
    gigabytes_per_second: int
    gigahertz: float
    peak_teraflops: int  # of dense matmuls in half precision


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 81008, 132, 128, 2048, 228, 50, 3352, 1.98, 989),
    "a100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 40326, 108, 64, 2048, 164, 40, 1555, 1.41, 312),
    "l4": Card("NVIDIA L4", (8, 9), 22478, 58, 128, 1536, 100, 48, 300, 2.04, 121),
    "t4": Card("Tesla T4", (7, 5), 14912, 40, 64, 1024, 64, 4, 320, 1.59, 65),
}
AMPERE = (8, 0)  # the first compute capability with bfloat16, and with cuDNN's flash attention
_SHARE_OF_PEAK = 0.35  # that a training step reaches


def card_and_count(topology: str) -> tuple[Card, int]:
    """Returns the kind and the number of the cards in a topology such as `h100` or `h100x4`."""
    name, _, count = topology.partition("x")
    return CARDS[name], int(count or 1)


def gpus(count: int, memory: int, compute_capability: tuple[int, int]) -> Hardware:
    """Describes cards of any kind. Their speed is taken from the newest of `CARDS` that is no newer than they are."""
    older = [card for card in CARDS.values() if card.compute_capability <= compute_capability]
    nearest = max(older, key=lambda card: card.compute_capability, default=CARDS["t4"])
    teraflops = _SHARE_OF_PEAK * nearest.peak_teraflops
    return Hardware("gpu", count, memory, has_bfloat16=compute_capability >= AMPERE, teraflops=teraflops)


def absent_gpus(topology: str) -> Hardware:
    card, count = card_and_count(topology)
    memory = int(GPU_MEMORY_FRACTION * card.megabytes * MB)
    return replace(gpus(count, memory, card.compute_capability), is_absent=True, topology=topology)
