"""The one table of back ends."""

from __future__ import annotations

import logging

from pipetune.backends.backend import Backend
from pipetune.backends.cpu.backend import CpuBackend
from pipetune.backends.ipu.backend import IpuBackend
from pipetune.backends.xla.backend import GpuBackend, TpuBackend, XlaCpuBackend
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

# `backend: auto` takes the first that is available.
BACKENDS: dict[str, Backend] = {"ipu": IpuBackend(), "tpu": TpuBackend(), "gpu": GpuBackend(), "cpu": CpuBackend()}


def select_backend(options: Options) -> Backend:
    """Returns the back end for these options. Hardware that was asked for is never swapped for other hardware."""
    available = (backend for backend in BACKENDS.values() if backend.is_available(options))
    backend = next(available) if options.backend == "auto" else BACKENDS[options.backend]
    if backend.name == "cpu" and options.uses_xla_on_cpu:
        backend = XlaCpuBackend()
        if not options.xla:
            log.info("A CPU runs %s through XLA, as with --xla. float32 is usually faster there", options.precision)
    precisions = backend.capabilities.precisions
    if options.precision not in ("auto", *precisions):
        lacking, choices = options.precision.replace("mixed_", ""), f"{', '.join(precisions[:-1])} or {precisions[-1]}"
        raise UserError(f"The {backend.name} back end has no {lacking}. Use --precision {choices}.")
    return backend
