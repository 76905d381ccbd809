"""Norms, rotary positions, activations and dropout, alone and recorded together, against NumPy."""

import numpy as np
import pytest

from pipetune.backends.cpu.recording.kernel_ops import KernelOps
from pipetune.model.blocks import Block, Parameter
from pipetune.model.scope import activate, flatten, unflatten
from tests.backends.cpu.kernels import kit

ROWS, WIDTH = 37, 150
POSITIONS = np.arange(ROWS, dtype=np.int32)[None] % 11


@kit.every_target
def test_layer_norm(target):
    arrays = kit.normal((ROWS, WIDTH), (WIDTH,), (WIDTH,))
    kit.assert_like_numpy(kit.kernel_ops(target), lambda ops, x, *rest: ops.layer_norm(x + 9, *rest, 1e-3), arrays)


def test_rms_norm():
    arrays = kit.normal((2, ROWS, WIDTH), (WIDTH,))
    kit.assert_like_numpy(kit.kernel_ops(), lambda ops, *arguments: ops.rms_norm(*arguments, 1e-3), arrays)


@kit.every_target
def test_rotary_positions(target):
    arrays = kit.normal((ROWS, WIDTH))
    kit.assert_like_numpy(kit.kernel_ops(target), lambda ops, x: ops.rotate(x, POSITIONS, 3, 100.0), arrays)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_and_its_slope_are_exact_to_float32(approximate):
    x = np.linspace(-12, 12, 10_001).astype(np.float32)[None]
    found, expected = (
        kit.differentiated(ops, lambda ops, x: ops.gelu(x, approximate), [x], np.ones)
        for ops in (kit.kernel_ops(), kit.numpy_ops())
    )
    np.testing.assert_allclose(found, expected, atol=7e-7, rtol=3e-7)
    extremes = kit.kernel_ops().gelu(np.array([[-1e30, 1e30, np.nan]], np.float32), approximate)
    np.testing.assert_array_equal(extremes, np.array([[0, 1e30, np.nan]], np.float32))


def test_the_loss_over_a_vocabulary():
    (logits,) = kit.normal((ROWS, 5003))
    logits = 9 * logits - 100
    labels = np.arange(ROWS, dtype=np.int32) * 138 + 34
    kit.assert_like_numpy(kit.kernel_ops(), lambda ops, x: ops.cross_entropy(x, labels), [logits])
    np.testing.assert_allclose(kit.kernel_ops().log_softmax(logits), kit.numpy_ops().log_softmax(logits), atol=3e-5)


def factors(ops, rate, seed):
    return ops.dropout(np.ones((1000, 200), np.float32), rate, np.array(seed, np.int32)).ravel()


def test_masks_are_numpys_drop_their_share_and_are_unrelated():
    masks = np.array([factors(kit.kernel_ops(), 0.1, seed) for seed in ([3, 4], [3, 5], [3, 12], [2, 4], [-3, -4])])
    np.testing.assert_array_equal(masks[-1], factors(kit.numpy_ops(), 0.1, [-3, -4]))
    assert masks.mean(1) == pytest.approx(1, abs=0.003)
    assert (masks == 0).mean(1) == pytest.approx(0.1, abs=0.003)
    shifted = [np.roll(masks[0], by) for by in (1, 2, 128, 768)]
    assert np.corrcoef([*masks, *shifted]) == pytest.approx(np.eye(9), abs=0.01)


def gated(scope, hidden, segments, slots):
    ops = scope.ops
    x = ops.at_slots(flatten(ops, hidden), segments, slots)
    inner, gate = ops.split(scope.dense("expand", x), 2, 1)
    joined = ops.concatenate([activate(ops, scope.config, inner) * gate, scope.dropout(x, 0.5) * 2 + x], 1)
    return unflatten(ops, joined, slots)


def run_gated(activation):
    block = Block("gated", "hid", gated, activation, (), ("hidden",), {"expand_weight": Parameter("w", (), "matrix")})
    inputs = np.ones((2, 9), np.int32), np.array([[0, 4, 0], [8, 0, 0]], np.int32), kit.SEED[None]
    return lambda ops, x, matrix: ops.run_block(block, {"expand_weight": matrix}, [x, *inputs], True)[0]


@pytest.mark.parametrize(("activation", "is_recorded"), [("silu", True), ("relu", True), ("tanh", False)])
def test_a_block_is_recorded_whole_if_all_its_operations_have_kernels(monkeypatch, activation, is_recorded):
    calls = []
    run = KernelOps._run
    monkeypatch.setattr(KernelOps, "_run", lambda *arguments: calls.append(1) or run(*arguments))
    kit.assert_like_numpy(kit.kernel_ops(), run_gated(activation), kit.normal((2, 9, 21), (42, 21)))
    assert (len(calls) == 1) == is_recorded
