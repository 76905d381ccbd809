"""Finds the Poplar SDK, and sets the flags that it reads once, as TensorFlow loads."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path

from pipetune.backends import caches
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError

_FLAGS = "TF_POPLAR_FLAGS"
_CACHE_FLAG = "--executable_cache_path"
_EMULATOR_FLAG = "--use_ipu_model"

HOW_TO_ENABLE = (
    "Source the Poplar SDK's `enable` script, install its tensorflow, keras and ipu_tensorflow_addons wheels under "
    "Python 3.8, and then install pipetune there (docs/ipu.md)."
)


def sdk_is_installed() -> bool:
    """Looks for a package that only Graphcore's TensorFlow has, without importing TensorFlow."""
    tensorflow = importlib.util.find_spec("tensorflow")
    folders = (tensorflow.submodule_search_locations or []) if tensorflow else []
    is_graphcores = any(Path(folder, "python", "ipu").is_dir() for folder in folders)
    return is_graphcores or importlib.util.find_spec("ipu_tensorflow_addons") is not None


def _flags() -> dict[str, str]:
    return {word.partition("=")[0]: word for word in os.environ.get(_FLAGS, "").split()}


def set_flags(options: Options) -> None:
    """Adds the emulator or the cache of executables to the flags that the user has exported."""
    flags = _flags()
    ipu = options.ipu_config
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
    """Returns the folder in which the SDK keeps executables, or an empty string if it keeps none."""
    return _flags().get(_CACHE_FLAG, "").partition("=")[2]


def uses_emulator() -> bool:
    """Returns whether the flags ask for the SDK's emulator in place of IPUs."""
    value = _flags().get(_EMULATOR_FLAG, "=false").partition("=")[2]
    return value not in ("false", "0")
