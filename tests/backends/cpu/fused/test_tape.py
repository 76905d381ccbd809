"""The tape's gradients, against derivatives that are known and against finite differences."""

import weakref

import numpy as np

from pipetune.backends.cpu.fused.composed.tape import Tape, computed
from pipetune.backends.cpu.gradients import LazyGradient

X, Y, UPSTREAM = np.random.RandomState(0).randn(3, 4, 6).astype(np.float32)


def run_backward(tape, output, gradient=UPSTREAM):
    output.node.add(gradient)
    tape.run_backward()


def test_a_value_that_is_used_several_times_gets_the_sum_of_its_gradients():
    tape = Tape()
    x = tape.start(X, wants_gradient=True)
    y = tape.start(Y, wants_gradient=True)
    upstream = UPSTREAM.copy()
    run_backward(tape, x * x * y + x * 3.0 + y + x, upstream)
    np.testing.assert_allclose(x.node.gradient, UPSTREAM * (2 * X * Y + 4), atol=1e-5)
    np.testing.assert_allclose(y.node.gradient, UPSTREAM * (X * X + 1), atol=1e-5)
    np.testing.assert_array_equal(upstream, UPSTREAM)  # a sum hands it to both sides, so nothing may add in place


def test_steps_of_several_outputs_match_finite_differences():
    def function(x):
        left, right = np.split(np.tanh(x), 2, 1)
        return left * right + left

    tape = Tape()
    x = tape.start(X, wants_gradient=True)
    squashed = tape.record(np.tanh(X), [x], lambda gradient: [gradient / np.cosh(X) ** 2])
    left, right = tape.record_several(np.split(squashed.array, 2, 1), [squashed], lambda *parts: [np.hstack(parts)])
    output = left * right + left
    np.testing.assert_array_equal(output.array, function(X))
    run_backward(tape, output, UPSTREAM[:, :3])

    steps = 1e-6 * np.eye(X.size).reshape(-1, *X.shape)
    differences = [np.sum(UPSTREAM[:, :3] * (function(X + step) - function(X - step))) / 2e-6 for step in steps]
    np.testing.assert_allclose(x.node.gradient.ravel(), differences, atol=1e-5)


def test_no_gradient_is_computed_for_what_is_frozen():
    def never(gradient):
        raise AssertionError("A step below every trained value has run backward")

    tape = Tape()
    frozen = tape.record(2 * X, [tape.start(X, wants_gradient=False)], never)
    trained = tape.start(Y, wants_gradient=True)
    run_backward(tape, frozen * trained)
    assert frozen.node is None
    np.testing.assert_array_equal(trained.node.gradient, UPSTREAM * (2 * X))


class Doubled(LazyGradient):
    def __init__(self, gradient):
        self.gradient = gradient
        self.shape = gradient.shape

    def add_to(self, total, *, overwrite):
        total[:] = 2 * self.gradient + (0 if overwrite else total)


def test_a_lazy_gradient_is_computed_only_when_it_is_added_or_passed_on():
    def doubled(value):
        return tape.record(2 * value.array, [value], lambda gradient: [Doubled(gradient)])

    tape = Tape()
    once, twice, chained = (tape.start(X, wants_gradient=True) for _ in range(3))
    run_backward(tape, doubled(once) + doubled(twice) + doubled(twice) + doubled(doubled(chained)))
    assert isinstance(once.node.gradient, Doubled)
    np.testing.assert_array_equal(computed(once.node.gradient), 2 * UPSTREAM)
    np.testing.assert_array_equal(twice.node.gradient, 4 * UPSTREAM)
    np.testing.assert_array_equal(computed(chained.node.gradient), 4 * UPSTREAM)


def test_activations_are_released_by_the_backward_pass():
    tape = Tape()
    inner = tape.start(X, wants_gradient=True) * 2.0
    output = inner * inner
    activation = weakref.ref(inner.array)
    del inner
    assert activation() is not None
    run_backward(tape, output)
    assert activation() is None
