"""The CPU that kernels are compiled for, and the sizes that follow from its registers."""

from __future__ import annotations

import ctypes
import functools
import platform
import sys
from dataclasses import dataclass

import llvmlite.binding

_AT_HWCAP2 = 26
_HWCAP2_BF16 = 1 << 14


@dataclass(frozen=True)
class Target:
    """A CPU, by LLVM's names."""

    name: str
    features: str  # such as +avx2,-avx512f

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @functools.cached_property
    def lanes(self) -> int:
        """The number of floats in a vector."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @functools.cached_property
    def tile_vectors(self) -> int:
        """The vectors in a row of a tile. Six rows take three quarters of the registers: 24 of 32, or 12 of 16."""
        return 2 if self.has("sse2") and not self.has("avx512f") else 4

    @property
    def tile_columns(self) -> int:
        return self.lanes * self.tile_vectors

    @property
    def multiplies_bytes(self) -> bool:
        """Returns whether it has VNNI, which the int8 matmul needs."""
        return self.has("avx512vnni") or (self.lanes == 8 and self.has("avxvnni"))


@functools.lru_cache(maxsize=None)
def this_cpu() -> Target:
    try:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system. The name then implies them
        features = ""
    # On ARM, LLVM does not look for bfloat16.
    if (sys.platform, platform.machine()) == ("linux", "aarch64") and ctypes.CDLL(None).getauxval(
        _AT_HWCAP2
    ) & _HWCAP2_BF16:
        features = ",".join(filter(None, [features, "+bf16"]))
    return Target(llvmlite.binding.get_host_cpu_name(), features)
