"""What this machine has, found from local facts and without a framework."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Iterator

import psutil

from pipetune.utilities.arithmetic import ceil_div

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_GPU_DEVICE_FILES = "/dev/nvidiactl", "/dev/nvidia0", "/dev/dxg"  # the last under Windows' Linux
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE, _TPU_CHIPS = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # PCI ids, v2 to 7x

GPU_ADVICE = "Install JAX's CUDA plug-in, which the extra pipetune[gpu] brings: pip install 'jax[cuda13]'"
TPU_ADVICE = "Install JAX's TPU plug-in, which the extra pipetune[tpu] brings: pip install 'jax[tpu]'"


@dataclass(frozen=True)
class Machine:
    """The cores and memory that this process may use."""

    cores: int
    memory: int  # bytes


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of all above it, any of which may set a limit. Versions 1 and 2."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            # In a container, the mount's root is often the container's own group, whatever its path is outside.
            path = PurePosixPath(group)
            yield from (_GROUPS / controllers / str(folder).lstrip("/") for folder in (path, *path.parents))


def _numbers(*files: Path) -> list[int]:
    """All that these files hold. None if they are missing or say that there is no limit: `max`, or -1."""
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for file in files for word in file.read_text().split()]
        return numbers if min(numbers) > 0 else []
    return []


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [
        _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        for group in _control_groups("cpu")
    ]
    return min([allowed, *(ceil_div(*quota) for quota in quotas if quota)])


def _memory() -> int:
    files = [group / name for group in _control_groups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for file in files for limit in _numbers(file))])


def this_machine() -> Machine:
    return Machine(_cores(), _memory())


def _jax_may_use(*platforms: str) -> bool:
    """Returns whether the user's JAX_PLATFORMS, if there is one, lists any of these."""
    listed = os.environ.get("JAX_PLATFORMS", "").replace(",", " ").split()
    return not listed or any(platform in listed for platform in platforms)


def has_gpu() -> bool:
    """Returns whether NVIDIA's driver is here, and its cards are not all hidden. JAX says which can be used."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not hidden and _jax_may_use("cuda", "gpu") and any(map(os.path.exists, _GPU_DEVICE_FILES))


def has_tpu() -> bool:
    """Looks for a TPU on the PCI bus, since TPU libraries would ask the cloud's metadata server."""
    return _jax_may_use("tpu") and any(
        vendor.read_text().strip() == _GOOGLE and vendor.with_name("device").read_text().strip() in _TPU_CHIPS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def unused_accelerator() -> str:
    """A note for a run that `backend: auto` has put on the CPU, if the machine has better."""
    if has_gpu():
        return f"This machine's GPU is not used. {GPU_ADVICE}"
    return f"This machine's TPU is not used. {TPU_ADVICE}" if has_tpu() else ""
