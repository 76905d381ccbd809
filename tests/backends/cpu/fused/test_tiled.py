"""The tiled matrix product, against NumPy's. Small whole numbers make both exact."""

import ctypes
import itertools
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

from pipetune.backends.cpu.fused import tiled
from pipetune.utilities.arithmetic import ceil_div
from tests import kit

BOOLEAN_PAIRS = list(itertools.product([False, True], repeat=2))


def at_the_edge(values, *, end):
    """A copy beside a page that may not be touched, so that reading past it kills the process."""
    pages = ceil_div(values.nbytes, mmap.PAGESIZE)
    room = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(room.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
        )
    start = mmap.PAGESIZE + end * (pages * mmap.PAGESIZE - values.nbytes)
    copy = np.ndarray(values.shape, np.float32, room, start)
    copy[...] = values
    return copy


def check(multiply, height, depth, width, transpose_a, transpose_b):
    random = np.random.RandomState(height + depth)
    shapes = (height, depth), (depth, width), (height, width)
    a, b, before = (random.randint(-4, 5, shape).astype(np.float32) for shape in shapes)
    for accumulate, end in BOOLEAN_PAIRS:
        sides = [at_the_edge(m.T if transpose else m, end=end) for m, transpose in ((a, transpose_a), (b, transpose_b))]
        out = at_the_edge(before if accumulate else before * np.nan, end=end)
        multiply(sides[0], transpose_a, sides[1], transpose_b, accumulate, out)
        np.testing.assert_array_equal(out, a @ b + accumulate * before)


@pytest.mark.parametrize("transposes", BOOLEAN_PAIRS)
@pytest.mark.parametrize("shape", [(1, 16, 64), (5, 48, 128), (6, 256, 64), (13, 400, 192), (1111, 768, 128)])
def test_whole_and_ragged_tiles_and_blocks(shape, transposes):
    check(tiled.product, *shape, *transposes)


@pytest.mark.parametrize("tokens", [1, 2, 7, 255, 257, 601])
def test_a_weights_gradient_over_any_number_of_tokens(tokens):
    check(tiled.product, 128, tokens, 64, True, False)


@pytest.mark.slow
@pytest.mark.skipif(tiled.LANES == 8, reason="the other tests have run these tiles")
def test_the_tiles_of_avx2(tmp_path):
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    code = (
        "from tests.backends.cpu.fused.test_tiled import *; assert tiled.LANES == 8; "
        "[check(tiled.product, 263, 280, 48, *transposes) for transposes in BOOLEAN_PAIRS]; "
        "check(tiled.product, 128, 7, 16, True, False)"
    )
    root = kit.ROOT
    subprocess.run([sys.executable, "-c", code], env={**os.environ, **narrow}, cwd=root, check=True)
