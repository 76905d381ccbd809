"""Imports JAX for one platform, with the settings that must precede its start."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import re
from pathlib import Path
from typing import Any

from pipetune.backends import caches
from pipetune.backends.forks import claim_framework
from pipetune.utilities.errors import UserError
from pipetune.utilities.native import collector_paused

log = logging.getLogger(__name__)

_CPU_DEVICES = 8  # JAX fixes their number for the life of the process, and idle ones cost nothing
_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def cpu_devices_asked_for() -> int | None:
    flag = re.search(r"xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    asked = os.environ.get("JAX_NUM_CPU_DEVICES") or (flag and flag[1])
    return int(asked) if asked else None


def _cache_folder(given: str | None) -> str | None:
    """Returns where JAX may keep compiled programs, which it loads as machine code. A bucket has its own rules."""
    if not given:
        folder = caches.private_cache_folder("xla")
        return str(folder) if folder else None
    if "://" not in given:
        try:
            caches.check_private(Path(given))
        except OSError as error:
            caches.warn_of_unused_cache(str(error), "JAX_COMPILATION_CACHE_DIR")
            return _cache_folder(None)
    return given


def import_jax(platform: str, cpu_devices: int = 1) -> Any:
    """JAX would otherwise start every platform that is installed: it would take the GPUs, and look for a TPU."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0" if log.isEnabledFor(logging.DEBUG) else "3")  # XLA's too
    if importlib.util.find_spec("jax") is None:
        raise UserError("JAX is not installed. Under Python 3.11 or later: pip install jax")
    claim_framework("JAX")
    with collector_paused():
        import jax

    jax.config.update("jax_platforms", _PLATFORMS[platform])
    if not cpu_devices_asked_for():
        with contextlib.suppress(RuntimeError):  # it has started already
            jax.config.update("jax_num_cpu_devices", max(_CPU_DEVICES, cpu_devices))
    jax.config.update("jax_compilation_cache_dir", _cache_folder(jax.config.jax_compilation_cache_dir))
    return jax
