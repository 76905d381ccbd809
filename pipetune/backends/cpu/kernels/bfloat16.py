"""Which instructions multiply bfloat16 on a CPU, and whether that is faster than float32."""

from __future__ import annotations

import ctypes
import sys

from pipetune.backends.cpu.kernels.target import Target
from pipetune.backends.cpu.kernels.tiles import AMX, DOT_PRODUCT, MMLA, ROUNDED, Format

_ARCH_PRCTL = 158  # the number of Linux's system call on x86-64
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18


def _may_use_amx() -> bool:
    """Linux lets a process use the tile registers only once it has asked."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*arguments) == 0


def fastest_format(target: Target) -> Format:
    """Returns `ROUNDED` unless the CPU has something faster than float32.

    Intel's `vdpbf16ps` has half the speed of its float32, and Apple's `bfmmla` gains nothing.
    """
    if target.has("amx-bf16") and target.has("avx512f") and _may_use_amx():
        return AMX
    if target.has("avx512bf16") and target.has("sse4a"):  # only AMD has the latter
        return DOT_PRODUCT
    if target.has("neon") and target.has("bf16") and not target.name.startswith("apple"):
        return MMLA
    return ROUNDED
