"""How threads share a computation: it is a table of steps, each a kernel with its arguments and a number of tasks.

A step says how much of the table must be finished before it begins. Every thread takes tasks until there are none, and
waits only for tasks that others have begun. So one thread alone finishes the table, and a helper may join late. Nothing
holds the interpreter's lock meanwhile. No result depends on which thread did a task, or on how many threads there are.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import os
from typing import Callable, NamedTuple

import numpy as np

from pipetune.backends.cpu.arrays import Memory
from pipetune.backends.cpu.kernels.compiling import CONTEXT_VALUES, Kernel, address_of, call_kernel
from pipetune.backends.cpu.kernels.language import FLOAT, INT32, INT64, VOID, Code, Pointer, Value, Variable
from pipetune.backends.cpu.kernels.target import Target
from pipetune.utilities.arithmetic import round_up

_KERNEL, _TASKS, _LENGTH, _AFTER, _CLAIMED, _FINISHED = range(6)  # the first words of a step
ARGUMENTS = 8  # where its arguments begin
# The words of a team's mailbox. `_POSTED` numbers the table that helpers may join, and is 0 between tables.
_POSTED, _JOINED, _INSIDE, _GONE, _TABLE, _WORDS, _THREADS, _SCRATCH, _SCRATCH_BYTES = range(9)
_MAILBOX_BYTES = 128
_PAGE_BYTES = 4096
_SPINS_PER_YIELD = 2048
_SPINS_BEFORE_LEAVING = 100 * _SPINS_PER_YIELD  # a few milliseconds
_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (1 + CONTEXT_VALUES))


class WorkItem(NamedTuple):
    """The part of a step that one call of its kernel does."""

    number: Value
    scratch_address: Value

    @property
    def scratch(self) -> Pointer:
        """Memory that only this thread uses."""
        return self.scratch_address.as_address(FLOAT)


def real(number: float) -> int:
    """Returns the word that stands for a kernel's `Real` argument."""
    return int(np.float32(number).view(np.int32))


def step_words(kernel: Kernel, target: Target, tasks: int, arguments: list[int], after: int = 0) -> list[int]:
    """Returns one step of a table, which waits for those in the table's first `after` words. It fills cache lines."""
    length = ARGUMENTS + round_up(len(arguments), ARGUMENTS)
    words = [address_of(kernel, target), tasks, length, after, *[0] * (length - _CLAIMED)]
    words[ARGUMENTS : ARGUMENTS + len(arguments)] = arguments
    return words


def _add(counter: Pointer, amount: int = 1) -> Value:
    """Adds atomically, and returns the value from before."""
    return Value(counter.code, counter.code.builder.atomic_rmw("add", counter.raw, INT64(amount), "seq_cst"))


def _read(counter: Pointer) -> Value:
    return Value(counter.code, counter.code.builder.load_atomic(counter.raw, "seq_cst", 8))


def _spin(code: Code, spins: Variable) -> None:
    spins.value += 1
    if code.target.has("sse2"):
        code.call("llvm.x86.sse2.pause", VOID)
    elif code.target.has("neon"):
        code.call("llvm.aarch64.isb", VOID, INT32(15))
    with code.when((spins.value % _SPINS_PER_YIELD).equals(0)):  # the awaited thread may need this core
        code.call(_YIELD, INT32)


def _wait_while(code: Code, condition: Callable[[], Value]) -> None:
    spins = Variable(code.integer(0))
    with code.as_long_as(condition):
        _spin(code, spins)


def _work(code: Code, mailbox: Pointer, thread: Value) -> None:
    scratch = mailbox[_SCRATCH] + thread * mailbox[_SCRATCH_BYTES]
    table = mailbox[_TABLE].as_address(INT64)
    place = Variable(code.integer(0))
    finished = Variable(code.integer(0))
    with code.as_long_as(lambda: place.value < mailbox[_WORDS]):
        step = table + place.value
        tasks = step[_TASKS]
        place.value += step[_LENGTH]
        with code.as_long_as(lambda: finished.value < step[_AFTER]):
            earlier = table + finished.value
            _wait_while(code, lambda: _read(earlier + _FINISHED) < earlier[_TASKS])
            finished.value += earlier[_LENGTH]
        with code.when(tasks > 0):
            task = Variable(_add(step + _CLAIMED))
            with code.as_long_as(lambda: task.value < tasks):
                call_kernel(code, step[_KERNEL], step + ARGUMENTS, task.value, scratch)
                _add(step + _FINISHED)
                task.value = _add(step + _CLAIMED)


class _Posting(NamedTuple):
    mailbox: Value
    number: Value


def _lead(code: Code, posting: _Posting) -> None:
    """Offers a table to the helpers, works through it, and waits until they have all left it."""
    mailbox = posting.mailbox.as_address(INT64)
    mailbox[_JOINED] = code.integer(1)
    code.builder.store_atomic(posting.number.raw, (mailbox + _POSTED).raw, "seq_cst", 8)
    _work(code, mailbox, code.integer(0))
    code.builder.store_atomic(INT64(0), (mailbox + _POSTED).raw, "seq_cst", 8)
    _wait_while(code, lambda: _read(mailbox + _INSIDE) > 0)


def _help(code: Code, posting: _Posting) -> None:
    """Joins each table that is offered, and returns when none has needed it for a while."""
    mailbox = posting.mailbox.as_address(INT64)
    seen = Variable(code.integer(0))
    spins = Variable(code.integer(0))
    with code.as_long_as(lambda: spins.value < _SPINS_BEFORE_LEAVING):
        posted = _read(mailbox + _POSTED)
        with code.when(posted > seen.value):
            seen.value = posted
            _add(mailbox + _INSIDE)
            with code.when(_read(mailbox + _POSTED).equals(posted)):
                thread = _add(mailbox + _JOINED)
                with code.when(thread < mailbox[_THREADS]):
                    _work(code, mailbox, thread)
                    spins.value = code.integer(0)
            _add(mailbox + _INSIDE, -1)
        _spin(code, spins)
    _add(mailbox + _GONE)


class Team:
    """Runs tables on the calling thread, with helper threads that come and go. One thread at a time may call it."""

    def __init__(self, target: Target) -> None:
        self._lead = _SIGNATURE(address_of(Kernel(_lead), target))
        self._help = _SIGNATURE(address_of(Kernel(_help), target))
        self._mailbox = Memory(_MAILBOX_BYTES, make=np.zeros)
        self._words = self._mailbox.bytes.view(np.int64)
        self._scratch = Memory(0)
        self._tables = 0
        self._helpers = 0  # that were ever started

    def run(self, table: np.ndarray, address: int, threads: int, scratch_bytes: int) -> None:
        """Returns once all the steps of the table at `address` are done. That uses the table up."""
        scratch_bytes = round_up(scratch_bytes, _PAGE_BYTES)
        if self._scratch.size < threads * scratch_bytes:
            self._scratch = Memory(threads * scratch_bytes)
        for _ in range(threads - 1 - self._helpers + int(self._words[_GONE])):
            with contextlib.suppress(RuntimeError):  # Python is shutting down, or the system has no more threads
                _thread.start_new_thread(self._run_helper, ())  # which, unlike `threading`, does not wait for it
                self._helpers += 1
        self._tables += 1
        self._words[_TABLE : _SCRATCH_BYTES + 1] = address, len(table), threads, self._scratch.address, scratch_bytes
        self._lead(0, self._mailbox.address, self._tables if threads > 1 else 0, 0, 0, 0, 0)

    def _run_helper(self) -> None:
        self._help(0, self._mailbox.address, 0, 0, 0, 0, 0)
