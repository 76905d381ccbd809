"""JAX's CUDA plug-in: whether it is installed, why it may not start, and its compiler without a card."""

from __future__ import annotations

import importlib.util
from typing import Any

from pipetune.backends import machine
from pipetune.backends.jax_start import import_jax
from pipetune.backends.xla.hardware import AMPERE, MB, Card, card_and_count
from pipetune.utilities.errors import UserError
from pipetune.utilities.native import native_noise_hidden

PLUG_INS = {12: "jax_cuda12_plugin", 13: "jax_cuda13_plugin"}  # by CUDA's version
_HOPPER = (9, 0)


def installed_versions() -> list[int]:
    """Returns the versions of CUDA for which JAX has a plug-in here."""
    return [version for version, module in PLUG_INS.items() if importlib.util.find_spec(module)]


def advice() -> str:
    """Returns what to try when JAX cannot start CUDA on a machine that has a card."""
    versions = installed_versions()
    if not versions:
        return machine.GPU_ADVICE
    if len(versions) > 1:
        return (
            "The plug-ins for CUDA 12 and 13 are both installed, and their libraries overwrite each other. Install "
            "either pipetune[cuda12] or pipetune[cuda13] in a new environment"
        )
    libraries = "Check that nvidia-smi works, and unset LD_LIBRARY_PATH if it names another CUDA"
    if versions == [12]:
        return f"CUDA 12 needs driver 525 or later. {libraries}"
    return (
        "CUDA 13 needs driver 580 or later and a T4 or a newer card; for older ones, install pipetune[cuda12] in a new "
        f"environment. {libraries}"
    )


def _target_config(card: Card) -> str:
    """Returns the card as XLA's `GpuTargetConfigProto`, in protobuf's text format."""
    major, minor = card.compute_capability
    extension = "feature_extension: ACCELERATED_FEATURES" if card.compute_capability >= _HOPPER else ""
    shared_bytes = 1024 * card.shared_kilobytes
    reserved_bytes = 1024 if card.compute_capability >= AMPERE else 0  # CUDA keeps these of each block's
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
            device_memory_size: {card.megabytes * MB}
            memory_bandwidth: {card.gigabytes_per_second * 10**9}
            l2_cache_size: {card.l2_megabytes * MB}
            clock_rate_ghz: {card.gigahertz}
            core_count: {card.multiprocessors}
            fpus_per_core: {card.cores_per_multiprocessor}
            threads_per_core_limit: {card.threads_per_multiprocessor}
            shared_memory_per_core: {shared_bytes}
            shared_memory_per_block_optin: {shared_bytes - reserved_bytes}
            shared_memory_per_block: 49152
            threads_per_block_limit: 1024
            threads_per_warp: 32
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """


def absent_devices(topology: str) -> list[Any]:
    """Returns devices that programs can be compiled for, and not run on."""
    if not installed_versions():
        raise UserError(
            "Compiling for a GPU needs XLA's compiler, which is in JAX's CUDA plug-in. The extra pipetune[gpu] brings "
            "it. This installs the compiler alone, on Linux: pip install 'jax[cuda13-local]' nvidia-cuda-nvcc"
        )
    import_jax("cpu")
    from jax.experimental import topologies

    card, count = card_and_count(topology)
    with native_noise_hidden():
        described = topologies.get_topology_desc(
            platform="cuda", target_config=_target_config(card), topology=f"1x1x{count}"
        )
    return list(described.devices)
