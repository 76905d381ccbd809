"""The attention kernel, forward and backward, against the plain mathematics."""

import numpy as np
import pytest

from pipetune.model.attention import AttentionConfig, Relative
from tests.backends.cpu.kernels import kit

SEGMENTS = np.array([[1] * 1 + [2] * 16 + [3] * 17 + [0] * 3, [1] * 37], np.int32)
BUCKETS = np.array([0, 0, 1, 2, 3, 4, 5, 6, 6], np.int32)
HEADS = 2


def self_attention(how, seed=None):
    def function(ops, queries, keys, values, *tables):
        terms = {"bias": tables[0]} if len(tables) == 1 else dict(zip(("keys", "queries"), tables))
        relative = Relative(BUCKETS, **terms) if tables else None
        return ops.attend(queries, keys, values, SEGMENTS, SEGMENTS, how, relative, seed)

    return function


def tokens(head_width, *tables):
    return kit.normal(*[(SEGMENTS.size, HEADS * head_width)] * 3, *tables)


@kit.every_target
def test_everything_at_once(target):
    """With the same dropout mask, and a head that is no multiple of a vector."""
    function = self_attention(AttentionConfig(HEADS, 0.3, 0.25, window=5), kit.SEED)
    kit.assert_like_numpy(kit.kernel_ops(target, threads=2), function, tokens(19, (7, 38), (7, 38)))


@pytest.mark.parametrize(
    "head_width", [32, pytest.param(64, marks=pytest.mark.slow), pytest.param(80, marks=pytest.mark.slow)]
)
def test_whole_segments(head_width):
    kit.assert_like_numpy(kit.kernel_ops(), self_attention(AttentionConfig(HEADS, 0.2, 0)), tokens(head_width))


def test_causal_attention_with_a_bias():
    function = self_attention(AttentionConfig(HEADS, 0.5, 0, is_causal=True))
    kit.assert_like_numpy(kit.kernel_ops(), function, tokens(8, (7, HEADS)))


def test_queries_of_other_rows_than_the_keys():
    """No query reads the third segment or the padding, and the last query's segment has no keys."""
    query_segments = np.array([[1, 1, 1, 2], [1, 1, 1, 0]], np.int32)
    is_real = np.array([1] * 7 + [0], np.float32)[:, None]

    def function(ops, *arrays):
        return ops.attend(*arrays, query_segments, SEGMENTS, AttentionConfig(HEADS, 0.2, 0)) * is_real

    kit.assert_like_numpy(kit.kernel_ops(), function, kit.normal((8, 64), *[(SEGMENTS.size, 64)] * 2))


@pytest.mark.parametrize("form", kit.bfloat16_formats())
def test_bfloat16(form):
    function = self_attention(AttentionConfig(HEADS, 0.2, 0.25, window=5), kit.SEED)
    kit.assert_like_numpy(kit.kernel_ops(form=form), function, tokens(19), relative=8e-3)
    with pytest.raises(AssertionError):
        kit.assert_like_numpy(kit.kernel_ops(form=form), function, tokens(19), relative=1e-3)


def test_a_segment_that_is_not_finite_spoils_no_other():
    function = self_attention(AttentionConfig(HEADS, 0.2, 0))
    arrays = tokens(32)
    clean = kit.differentiated(kit.kernel_ops(), function, arrays)
    for array in arrays:
        array[1:17] = np.nan
    for before, after in zip(clean, kit.differentiated(kit.kernel_ops(), function, arrays)):
        assert np.isnan(after[1:17]).all()
        np.testing.assert_array_equal(after[17:], before[17:])
