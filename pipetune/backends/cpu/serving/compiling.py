"""Compiles the kernels for a CPU, keeps their machine code on disk, and runs tables of steps with it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import threading
from pathlib import Path
from typing import Any, Sequence

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from pipetune.backends.caches import private_cache_folder
from pipetune.backends.cpu.serving import attention, products, rowwise, steps
from pipetune.backends.cpu.serving.code import Code
from pipetune.backends.cpu.serving.steps import Kernel, Step
from pipetune.backends.cpu.serving.target import Target
from pipetune.utilities import arithmetic
from pipetune.utilities.scratch import scratch_folder

_RUN = "run_steps"
_DIGEST_BYTES = 32
_COMPILING = threading.Lock()


def _kernels(target: Target) -> list[Kernel]:
    for_bytes = [products.int8_product, rowwise.quantise] if target.multiplies_bytes else []
    return [products.float_product, rowwise.layer_norm, rowwise.take_rows, attention.attend, *for_bytes]


def machine_code(target: Target, machine: Any) -> bytes:
    module = ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for kernel in _kernels(target):
        code = Code(ir.Function(module, steps.KERNEL_TYPE, kernel.__name__), target)
        steps.write_kernel(code, kernel)
        code.builder.ret_void()
    code = Code(ir.Function(module, steps.RUN_TYPE, _RUN), target)
    steps.write_run_steps(code)
    code.builder.ret_void()

    parsed, tuning = llvm.parse_assembly(str(module)), llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False  # the kernels see to those
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


def _cached_machine_code(target: Target, machine: Any) -> bytes:
    """A file that is damaged, or a folder that cannot be written or trusted, only costs the compilation."""
    cache = private_cache_folder("kernels")
    if cache is None:
        return machine_code(target, machine)
    sources = [path.read_bytes() for path in [*sorted(Path(__file__).parent.glob("*.py")), Path(arithmetic.__file__)]]
    key = hashlib.sha256(b"".join([*sources, f"{target} {machine.triple} {llvmlite.__version__}".encode()]))
    path = cache / key.hexdigest()[:32]
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    compiled = machine_code(target, machine)
    # Several workers may start at once.
    with contextlib.suppress(OSError), scratch_folder(cache) as folder:
        written = folder / path.name
        written.write_bytes(hashlib.sha256(compiled).digest() + compiled)
        written.chmod(0o600)
        written.replace(path)
    return compiled


class Kernels:
    """The machine code for one CPU, loaded into this process."""

    def __init__(self, target: Target) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        family = llvm.Target.from_triple(llvm.get_process_triple())
        machine = family.create_target_machine(target.name, target.features, jit=True)
        compiled = _cached_machine_code(target, machine)
        self.target, self._loader = target, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._loader.add_object_file(llvm.ObjectFileRef.from_data(compiled))
        self._loader.finalize_object()
        self._addresses = {kernel: self._loader.get_function_address(kernel.__name__) for kernel in _kernels(target)}
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self._run = signature(self._loader.get_function_address(_RUN))

    def table(self, planned: Sequence[Step]) -> np.ndarray:
        return steps.table_of(planned, self._addresses)

    def run(self, table: np.ndarray, thread: int = 0) -> None:
        """Returns once all the steps are done. A table runs once."""
        self._run(table.ctypes.data, len(table), thread)


_kernels_for = functools.lru_cache(maxsize=None)(Kernels)


def kernels_for(target: Target) -> Kernels:
    with _COMPILING:
        return _kernels_for(target)
