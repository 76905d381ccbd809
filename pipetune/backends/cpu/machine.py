"""What this machine has, found without TensorFlow."""

from __future__ import annotations

import contextlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from pipetune.utilities.arithmetic import ceil_div


@dataclass(frozen=True)
class Gpu:
    """One card, as the driver lists it."""

    memory: int  # bytes
    has_bfloat16: bool


@dataclass(frozen=True)
class Machine:
    """The cores, memory and GPUs that this process may use."""

    cores: int
    memory: int  # bytes
    gpus: tuple[Gpu, ...] = ()


def _container_limits(filename: str) -> list[int]:
    """The numbers in a cgroup file; none if there is no limit."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for word in Path("/sys/fs/cgroup", filename).read_text().split()]
    return []


def _cores() -> int:
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    quota = _container_limits("cpu.max")
    return max(1, min(allowed, ceil_div(*quota) if quota else allowed))


def _gpus() -> tuple[Gpu, ...]:
    query = ["nvidia-smi", "--query-gpu=memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
        found = [Gpu(int(mib) * 2**20, float(version) >= 8) for mib, version in (line.split(",") for line in lines)]
    except (OSError, ValueError, subprocess.SubprocessError):
        return ()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return tuple(found)
    return tuple(found[: len([name for name in visible.split(",") if name.strip() not in ("", "-1")])])


def this_machine() -> Machine:
    return Machine(_cores(), min([psutil.virtual_memory().total, *_container_limits("memory.max")]), _gpus())
