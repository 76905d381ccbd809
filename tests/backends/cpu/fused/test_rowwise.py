"""Dropout and the functions of one value, against SciPy and NumPy."""

import numpy as np
import pytest
import scipy.stats

from pipetune.backends.cpu.fused import rowwise
from pipetune.backends.cpu.fused.compiling import Vector, VectorOut, kernel
from pipetune.backends.cpu.fused.rowwise import Mask, dropout, dropout_masks, exp_of_negative


@kernel
def dropped(values: Vector, mask: Mask, out: VectorOut) -> None:
    dropout(values, mask, 0, out)


def factors(size, rate, seed):
    out = np.empty(size, np.float32)
    dropped(np.ones(size, np.float32), dropout_masks([rate], np.array(seed))[0], out)
    return out


def test_masks_drop_their_share_and_are_unrelated():
    masks = np.array([factors(200_000, 0.1, seed) for seed in ([3, 4], [3, 5], [3, 12], [2, 4], [-3, -4])])
    assert masks.mean(1) == pytest.approx(1, abs=0.003)
    assert (masks == 0).mean(1) == pytest.approx(0.1, abs=0.003)
    shifted = [np.roll(masks[0], by) for by in (1, 2, 128, 768)]
    assert np.corrcoef([*masks, *shifted]) == pytest.approx(np.eye(9), abs=0.01)
    assert (factors(1000, 0, [3, 4]) == 1).all()


def test_gelu_and_its_slope_are_exact_to_float32():
    x = np.concatenate([np.linspace(-12, 12, 100_001), [-1e30, 1e30]]).astype(np.float32)[None]
    wide, derivatives, without_derivatives = x.astype(np.float64), np.empty_like(x), x.copy()
    rowwise.gelu(x, derivatives)
    rowwise.gelu(without_derivatives, derivatives[:0])
    cumulative = scipy.stats.norm.cdf(wide)
    for actual in (x, without_derivatives):
        np.testing.assert_allclose(actual, wide * cumulative, atol=4e-7, rtol=3e-7)
    np.testing.assert_allclose(derivatives, cumulative + wide * scipy.stats.norm.pdf(wide), atol=5e-7)


def test_the_exponential_is_exact_to_float32_and_keeps_a_nan():
    @kernel
    def exponentials(values: VectorOut) -> None:
        for index in range(len(values)):
            values[index] = exp_of_negative(values[index])

    x = np.array([*np.linspace(-40, 0, 10_001), -np.inf, -1e9, np.nan], np.float32)
    expected = np.exp(x.astype(np.float64))
    exponentials(x)
    np.testing.assert_allclose(x, expected, rtol=3e-6)
