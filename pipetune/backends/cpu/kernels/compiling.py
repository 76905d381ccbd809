"""Compiles each kernel when it is first needed, and keeps its machine code on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
from pathlib import Path
from typing import Annotated, Any, Callable, NamedTuple, get_type_hints

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from pipetune.backends.caches import private_cache_folder
from pipetune.backends.cpu.kernels.language import FLOAT, INT32, INT64, VOID, Code, Matrix, Pointer, Value
from pipetune.backends.cpu.kernels.target import Target
from pipetune.model import dropout
from pipetune.optimization import optimizers
from pipetune.utilities.scratch import scratch_folder

# The types of a kernel's arguments, beside a `Value`, which is an integer, and a `Matrix` of floats.
Floats = Annotated[Pointer, FLOAT]
Integers = Annotated[Pointer, INT64]
Real = Annotated[Value, FLOAT]

CONTEXT_VALUES = 6
FUNCTION_TYPE = ir.FunctionType(VOID, [INT64] * (1 + CONTEXT_VALUES))  # the arguments' address, and the context

_DIGEST_BYTES = 32
_NAME_DIGITS = 32


class Kernel(NamedTuple):
    """A function that writes a kernel, with the settings that are compiled into it.

    It is called as `function(code, context, *arguments, **settings)`. The context is a named tuple of integers that
    differ from call to call. The arguments are read from memory, by their annotations.
    """

    function: Callable[..., None]
    settings: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, function: Callable[..., None], **settings: Any) -> Kernel:
        return cls(function, tuple(settings.items()))


class Arguments:
    """Reads a kernel's arguments in turn. Each takes a word of 64 bits, and a matrix takes two."""

    def __init__(self, words: Pointer) -> None:
        self._words = words

    def read(self, kind: Any) -> Any:
        if kind is Arguments:
            return self
        if kind is Matrix:
            return Matrix(self.read(Floats), self.read(Value))
        word = self._words[0]
        self._words += 1
        if kind is Value:
            return word
        if kind == Real:
            return word.cast("trunc", INT32).bits_as(FLOAT)
        return word.as_address(*kind.__metadata__)


def call_kernel(code: Code, address: Value, arguments: Pointer, *context: Any) -> None:
    """Calls one kernel from another."""
    values = [arguments.as_integer(), *context, *[0] * (CONTEXT_VALUES - len(context))]
    function = code.builder.inttoptr(address.raw, FUNCTION_TYPE.as_pointer())
    code.builder.call(function, [code.integer(value).raw for value in values])


def machine_code(kernel: Kernel, name: str, target: Target, machine: Any) -> bytes:
    """Returns an object file that holds the kernel under that name."""
    module = ir.Module()
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    function = ir.Function(module, FUNCTION_TYPE, name)
    code = Code(function, target)
    settings = dict(kernel.settings)
    hints = get_type_hints(kernel.function, include_extras=True)
    _, context_type, *kinds = (kind for label, kind in hints.items() if label not in (*settings, "return"))
    address, *context = (Value(code, argument) for argument in function.args)
    arguments = Arguments(address.as_address(INT64))
    context = context[: len(context_type._fields)]
    kernel.function(code, context_type(*context), *map(arguments.read, kinds), **settings)
    code.builder.ret_void()

    parsed = llvm.parse_assembly(str(module))
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False  # the kernels see to those
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


@functools.lru_cache(maxsize=None)
def _digest_of_sources() -> str:
    paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(dropout.__file__), Path(optimizers.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def cached(name: str, compile_it: Callable[[], bytes]) -> bytes:
    """Returns machine code. A damaged file, or a folder that cannot be written or trusted, only costs the compiling."""
    cache = private_cache_folder("kernels")
    if cache is None:
        return compile_it()
    with contextlib.suppress(OSError):
        stored = (cache / name).read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    compiled = compile_it()
    # Several workers may start at once.
    with contextlib.suppress(OSError), scratch_folder(cache) as folder:
        written = folder / name
        written.write_bytes(hashlib.sha256(compiled).digest() + compiled)
        written.chmod(0o600)
        written.replace(cache / name)
    return compiled


_addresses: dict[tuple[Kernel, Target], int] = {}
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of its work
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


@functools.lru_cache(maxsize=None)
def _machine_and_loader(target: Target) -> tuple[Any, Any]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    family = llvm.Target.from_triple(llvm.get_process_triple())
    machine = family.create_target_machine(target.name, target.features, jit=True)
    loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    return machine, loader


def address_of(kernel: Kernel, target: Target) -> int:
    """Returns where the kernel's machine code is in this process."""
    if (kernel, target) not in _addresses:
        with _compiling:
            if (kernel, target) not in _addresses:
                _addresses[kernel, target] = _load(kernel, target)
    return _addresses[kernel, target]


def _load(kernel: Kernel, target: Target) -> int:
    machine, loader = _machine_and_loader(target)
    identity = f"{kernel.settings} {target} {machine.triple} {llvmlite.__version__} {_digest_of_sources()}"
    name = f"{kernel.function.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:_NAME_DIGITS]}"
    compiled = cached(name, lambda: machine_code(kernel, name, target, machine))
    loader.add_object_file(llvm.ObjectFileRef.from_data(compiled))
    loader.finalize_object()
    return loader.get_function_address(name)
