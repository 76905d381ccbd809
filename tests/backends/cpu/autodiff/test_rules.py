"""Every backward rule against finite differences, in float64."""

import numpy as np
import pytest

from pipetune.backends.cpu.autodiff.array_ops import ArrayOps
from pipetune.backends.cpu.autodiff.rules import RULES, WITHOUT_GRADIENT
from pipetune.backends.cpu.autodiff.tape import TapeOps, Tensor, plain
from pipetune.model.ops import Ops

IDS = np.array([2, 0, 2, 1])
SEED = np.array([3, -4], np.int32)


def of_one(name, *constants, positive=False, shape=(3, 4)):
    return lambda ops, x: getattr(ops, name)(ops.exp(x) if positive else x, *constants), [shape]


# By the rule: a function, and the shapes of its arguments. Those of two arguments broadcast.
CASES = {
    "add": (lambda ops, a, b: 2 + a + b + np.ones(4), [(3, 1, 4), (2, 1)]),
    "subtract": (lambda ops, a, b: np.ones(4) - a - b, [(3, 4), (4,)]),
    "multiply": (lambda ops, a, b: 3 * a * b * a, [(3, 1), (1, 4)]),
    "divide": (lambda ops, a, b: a / ops.exp(b) + 1 / ops.exp(b), [(4,), (3, 4)]),
    "negative": (lambda ops, x: -x, [(3,)]),
    "maximum": (lambda ops, a, b: ops.maximum(a, b) + ops.maximum(a, 0.1), [(3, 4), (4,)]),
    "minimum": (lambda ops, a, b: ops.minimum(a, b), [(3, 4), (3, 1)]),
    "clip": of_one("clip", -0.5, 0.5),
    "where": (lambda ops, a, b: ops.where(a > 0, a, b), [(3, 4), (4,)]),
    **{name: of_one(name) for name in ("abs", "cos", "exp", "expm1", "sin", "softplus", "square", "tanh", "norm")},
    **{name: of_one(name) for name in ("relu", "sigmoid", "softmax", "log_softmax")},
    **{name: of_one(name, positive=True) for name in ("log", "rsqrt", "sqrt")},
    "gelu": (lambda ops, x: ops.gelu(x) * ops.gelu(2 * x, approximate=True), [(3, 4)]),
    "dropout": of_one("dropout", 0.5, SEED),
    **{
        name: (lambda ops, x, f=name: [getattr(ops, f)(x, *more) for more in ((), (1,))], [(2, 3, 4)])
        for name in ("sum", "max")
    },
    "mean": (lambda ops, x: [ops.mean(x), ops.mean(x, -1), ops.mean(x, 0, keepdims=True)], [(2, 3, 4)]),
    "cumsum": of_one("cumsum", 1),
    "top_k": (lambda ops, x: ops.top_k(x, 2)[0], [(3, 5)]),
    "index": (lambda ops, x: [x[..., 0], x[1:, None, ::2]], [(3, 4)]),
    "take": (lambda ops, x: [ops.take(x, IDS), ops.take(x, IDS.reshape(2, 2), axis=1)], [(3, 4)]),
    "embed": of_one("embed", IDS),
    "add_rows": (lambda ops, total, rows: ops.add_rows(total, IDS, rows), [(3, 2), (4, 2)]),
    "reshape": of_one("reshape", [2, -1]),
    "transpose": of_one("transpose", [2, 0, 1], shape=(2, 3, 4)),
    "split": (lambda ops, x: ops.split(x, 3, 1)[::2], [(2, 6)]),  # the middle part gets no gradient
    "join": (lambda ops, a, b: ops.concatenate([a, np.ones((2, 1)), b, a], 1), [(2, 3), (2, 2)]),
    "pad": of_one("pad", [[1, 0], [2, 3]]),
    "tile": of_one("tile", [2, 3]),
    "matmul": (lambda ops, a, b: [ops.matmul(a, b), ops.matmul(a, b, transpose_b=True)], [(2, 3, 4), (1, 4, 4)]),
    "linear": (lambda ops, x, w, b: [ops.linear(x, w, b), ops.linear(x, w)], [(3, 4), (2, 4), (2,)]),
    "conv2d": (lambda ops, x, filters: ops.conv2d(x, filters), [(2, 4, 5, 2), (2, 3, 2, 3)]),
    "layer_norm": (lambda ops, x, w, b: ops.layer_norm(x, w, b, 1e-3), [(3, 4), (4,), (4,)]),
    "cross_entropy": of_one("cross_entropy", IDS, shape=(4, 3)),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_gives_the_slope(name):
    function, shapes = CASES[name]
    used = []
    ops = TapeOps(ArrayOps("float64"))
    ops.rules = {**RULES, name: lambda *arguments, **settings: used.append(name) or RULES[name](*arguments, **settings)}

    def results(*arguments):
        found = function(ops, *arguments)
        return found if isinstance(found, list) else [found]

    random = np.random.RandomState(0)
    arrays = [random.randn(*shape) for shape in shapes]
    tensors = [Tensor(array, ops) for array in arrays]
    outputs = results(*tensors)
    upstream = [random.standard_normal(plain(output).shape) for output in outputs]
    gradients = ops.backward(ops.tape, zip(outputs, upstream))
    assert used

    for array, tensor in zip(arrays, tensors):
        slopes = np.zeros_like(array)
        for place in np.ndindex(array.shape):
            for step in (1e-6, -1e-6):
                array[place] += step
                slopes[place] += sum(np.sum(y * g) for y, g in zip(results(*arrays), upstream)) / (2 * step)
                array[place] -= step
        assert slopes.any()
        np.testing.assert_allclose(gradients[tensor], slopes, atol=1e-7, rtol=1e-6)


def test_equal_largest_values_share_the_gradient():
    ops = TapeOps(ArrayOps())
    x = Tensor(np.array([[1, 3, 3], [2, 0, 1]], np.float32), ops)
    largest = ops.max(x, 1)
    assert ops.backward(ops.tape, [(largest, np.ones(2, np.float32))])[x].tolist() == [[0, 0.5, 0.5], [1, 0, 0]]


def test_every_operation_has_a_rule_or_needs_none():
    names = {name for name in [*Ops.__annotations__, *vars(Ops)] if not name.startswith("_")}
    assert len(names) > 40
    assert names - {*RULES, *WITHOUT_GRADIENT, *vars(TapeOps)} == set()
