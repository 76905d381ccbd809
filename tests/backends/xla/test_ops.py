"""JAX's operations, where they are more than a library call."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipetune.backends.xla.ops import JaxOps
from pipetune.model.attention import AttentionConfig


def dropped(seed, rate=0.5):
    return np.asarray(JaxOps().dropout(jnp.ones([512, 384]), rate, jnp.array(seed, jnp.int32)))


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_the_mean_and_drops_its_share(rate):
    values = dropped([3, -4], rate)
    assert (values.mean(), np.mean(values == 0)) == pytest.approx((1, rate), abs=0.006)


def test_masks_of_neighbouring_seeds_and_places_are_unrelated():
    masks = [dropped(seed).ravel() - 1 for seed in itertools.product([0, 1, 2**30 - 1], range(4))]
    limit = 5.5 / np.sqrt(masks[0].size)  # standard deviations, of which a million are looked at
    spectra = [np.fft.rfft(mask) for mask in masks]
    for spectrum, other in zip(spectra, [spectra[0], *spectra]):
        at_each_shift = np.fft.irfft(spectrum * other.conj()) / masks[0].size
        assert np.abs(at_each_shift[1:] if spectrum is other else at_each_shift).max() < limit


@pytest.mark.slow
def test_layer_norm_of_a_constant_vector_is_finite_in_float16():
    def total(x):
        return JaxOps().layer_norm(x, jnp.ones(8), jnp.zeros(8), 1e-12).sum()

    assert all(np.isfinite(value).all() for value in jax.value_and_grad(total)(jnp.full([2, 8], 3, jnp.float16)))


def test_scores_are_not_rounded_to_bfloat16():
    """The scores are 256 and 257, which bfloat16 cannot tell apart."""
    queries = jnp.array([[16, 1], [16, 1]], jnp.bfloat16)
    keys = jnp.array([[16, 0], [16, 1]], jnp.bfloat16)
    segments = jnp.ones([1, 2], jnp.int32)
    how = AttentionConfig(heads=1, scale=1, dropout=0)
    attended = JaxOps().attend(queries, keys, jnp.eye(2, dtype=jnp.bfloat16), segments, segments, how, None, None)
    assert np.asarray(attended[0], np.float32) == pytest.approx([1 / (1 + np.e), np.e / (1 + np.e)], abs=0.005)
