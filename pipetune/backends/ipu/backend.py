"""The `ipu` back end. It finds the Poplar SDK, and sets the flags that the SDK reads once, as TensorFlow loads."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, Mapping

from pipetune.backends import caches
from pipetune.backends.backend import Backend, Capabilities
from pipetune.backends.cluster import Cluster
from pipetune.backends.engine import Engine, Job
from pipetune.backends.ipu import layout, memory
from pipetune.backends.ipu.plan import IpuPlan
from pipetune.backends.plan import Plan, Workload
from pipetune.keras_extensions.tensorflow_start import import_tensorflow, prepare_environment
from pipetune.options.training import Options
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError

_PRECISIONS = "float16", "mixed_float16", "float32"
_FLAGS = "TF_POPLAR_FLAGS"
_CACHE_FLAG, _EMULATOR_FLAG = "--executable_cache_path", "--use_ipu_model"

HOW_TO_ENABLE = (
    "Source the Poplar SDK's `enable` script, install its tensorflow, keras and ipu_tensorflow_addons wheels under "
    "Python 3.8, and then install pipetune there (docs/ipu.md)."
)


def sdk_is_installed() -> bool:
    """Without importing TensorFlow. Graphcore's build has this package, and a stock one has not."""
    tensorflow = importlib.util.find_spec("tensorflow")
    folders = (tensorflow.submodule_search_locations or []) if tensorflow else []
    is_graphcores = any(Path(folder, "python", "ipu").is_dir() for folder in folders)
    return is_graphcores or importlib.util.find_spec("ipu_tensorflow_addons") is not None


def _flags() -> dict[str, str]:
    return {word.partition("=")[0]: word for word in os.environ.get(_FLAGS, "").split()}


def _set_flags(options: Options) -> None:
    flags, ipu = _flags(), options.ipu_config
    if ipu.use_ipu_model:
        flags[_EMULATOR_FLAG] = _EMULATOR_FLAG
    elif ipu.executable_cache_path or _CACHE_FLAG not in flags:
        folder = Path(os.path.expanduser(ipu.executable_cache_path or caches.cache_folder("executables"))).resolve()
        if len(str(folder).split()) > 1:
            raise UserError(
                f"{_FLAGS} cannot hold {folder}. Give --ipu-config.executable-cache-path a path without spaces."
            )
        if ipu.executable_cache_path:
            folder.mkdir(parents=True, exist_ok=True)
        if ipu.executable_cache_path or caches.private_cache_folder("executables"):
            flags[_CACHE_FLAG] = f"{_CACHE_FLAG}={folder}"
    wanted = " ".join(flags.values())
    if flags != _flags() and "tensorflow" in sys.modules and (ipu.use_ipu_model or ipu.executable_cache_path):
        raise UserError(
            f"TensorFlow is already loaded, so it is too late for {_FLAGS}. Export {_FLAGS}='{wanted}' first."
        )
    os.environ[_FLAGS] = wanted


def cache_folder() -> str:
    return _flags().get(_CACHE_FLAG, "").partition("=")[2]


class IpuBackend(Backend):
    """A Keras functional model under the SDK's `IPUStrategy`, with the depth and the learning rates compiled in."""

    name = "ipu"
    capabilities = Capabilities(_PRECISIONS, compiles_without_data=False, varies_depth=False)

    def is_available(self, options: Options) -> bool:
        return sdk_is_installed()

    def prepare(self, options: Options) -> Mapping[str, Any]:
        if not options.dry_run:
            if not sdk_is_installed():
                raise UserError(
                    f"--backend ipu needs Graphcore's Poplar SDK, which this Python cannot find. {HOW_TO_ENABLE} "
                    "Without it, --dry-run checks the layout and --backend cpu runs the same recipe."
                )
            prepare_environment()
            _set_flags(options)
        emulator_value = _flags().get(_EMULATOR_FLAG, "=false").partition("=")[2]
        return {} if emulator_value in ("false", "0") else {"ipu_config.use_ipu_model": True}

    def plan(self, options: Options, workload: Workload, cluster: Cluster) -> Plan:
        # The same options and data give the same plan on any machine, so none needs restoring.
        return layout.plan_layout(options, workload, cluster)

    def estimates(self, plan: Plan, options: Options, workload: Workload) -> tuple[dict[str, list[str]], str]:
        assert isinstance(plan, IpuPlan)
        needs, chip = memory.least_bytes_per_ipu(plan, options), wording.size(memory.CHIP_BYTES)
        rows = [[device, f"{wording.size(need)} of {chip}"] for device, need in enumerate(needs)]
        return {}, wording.table(["IPU", "memory, at least (code and temporaries come on top)"], rows)

    def start(self, plan: Plan, job: Job, cluster: Cluster) -> Engine:
        assert isinstance(plan, IpuPlan)
        import_tensorflow()
        from pipetune.backends.ipu.engine import IpuEngine

        return IpuEngine(plan, job, cluster)
