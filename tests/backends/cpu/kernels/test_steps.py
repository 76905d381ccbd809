"""Threads, and the cache of machine code."""

import time

import numpy as np

from pipetune.backends.cpu.kernels import compiling
from tests.backends.cpu.kernels import kit


def test_no_result_depends_on_the_threads_or_on_when_they_join():
    def function(ops, x, matrix, bias):
        return ops.linear(x, matrix, bias)

    arrays = kit.normal((200, 190), (260, 190), (260,))
    expected = kit.differentiated(kit.kernel_ops(), function, arrays)
    ops = kit.kernel_ops()
    for turn in range(12):
        ops.threads = 1 + turn % 4
        time.sleep(0.01 * (turn % 3))  # in which the helpers may leave
        for actual, wanted in zip(kit.differentiated(ops, function, arrays), expected):
            np.testing.assert_array_equal(actual, wanted)


def test_machine_code_is_reused_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    compiled = []

    def load():
        return compiling.cached("kernel", lambda: compiled.append(1) or b"machine code")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [load(), load()] == [b"machine code"] * 2
    assert len(compiled) == 1
    (stored,) = (tmp_path / "pipetune/kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    assert load() == b"machine code"
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))  # no folder can be made there
    assert load() == b"machine code"
    assert len(compiled) == 3
