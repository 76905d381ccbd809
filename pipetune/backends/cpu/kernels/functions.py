"""Functions of one vector of floats: the exponential, the activations with their derivatives, and dropout."""

from __future__ import annotations

import math
from typing import Callable, Sequence

from pipetune.backends.cpu.kernels.compiling import Arguments, Floats, Real
from pipetune.backends.cpu.kernels.language import FLOAT, INT32, Code, Value
from pipetune.backends.cpu.kernels.steps import real
from pipetune.model import dropout

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's last bits
_LOWEST_EXPONENT = -40.0  # beyond it, powers of e would soon lead to denormal numbers, which are slow
_EXP_SERIES = [1 / math.factorial(power) for power in range(6, -1, -1)]
# Abramowitz and Stegun's formula 7.1.26, as the tail of the normal distribution. Its error is below 1e-7.
_TAIL_SERIES = [a / 2 for a in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)]
_TAIL_SCALE = 0.3275911 * math.sqrt(0.5)
_CUBE_WEIGHT = 0.044715
_TANH_GELU_SCALE = 2 * math.sqrt(2 / math.pi)


def _polynomial(code: Code, coefficients: Sequence[float], x: Value) -> Value:
    result = code.filled(coefficients[0])
    for coefficient in coefficients[1:]:
        result = code.multiply_add(result, x, coefficient)
    return result


def exp_of_negative(code: Code, x: Value) -> Value:
    """Returns e ** x for x <= 0, as a power of two times a series."""
    twos = code.multiply_add(x, 1 / math.log(2), ROUNDER + 127)  # with the bias of a float's exponent
    rest = code.multiply_add(twos - (ROUNDER + 127), -math.log(2), x)
    power = code.where(x < _LOWEST_EXPONENT, 0, (twos.bits_as(INT32) << 23).bits_as(FLOAT))
    return code.where(x < _LOWEST_EXPONENT, 0, _polynomial(code, _EXP_SERIES, rest) * power)


def _gelu(code: Code, x: Value) -> tuple[Value, Value]:
    bell = exp_of_negative(code, x * x * -0.5)
    t = 1 / code.multiply_add(code.function("fabs", x), _TAIL_SCALE, 1)
    tail = _polynomial(code, _TAIL_SERIES, t) * t * bell
    cumulative = code.where(x < 0, tail, 1 - tail)
    return x * cumulative, code.multiply_add(x * bell, 1 / math.sqrt(2 * math.pi), cumulative)


def _sigmoid(code: Code, x: Value) -> tuple[Value, Value]:
    small = exp_of_negative(code, 0 - code.function("fabs", x))
    inverse = 1 / (1 + small)
    return code.where(x < 0, small * inverse, inverse), small * inverse * inverse


def _gelu_tanh(code: Code, x: Value) -> tuple[Value, Value]:
    gate, slope = _sigmoid(code, (x + _CUBE_WEIGHT * x * x * x) * _TANH_GELU_SCALE)
    return x * gate, gate + x * slope * (1 + 3 * _CUBE_WEIGHT * x * x) * _TANH_GELU_SCALE


def _relu(code: Code, x: Value) -> tuple[Value, Value]:
    return code.maximum(x, 0), code.where(x > 0, code.filled(1), 0)


# Each gives its value and its derivative. LLVM leaves out the one that is not used.
ACTIVATIONS: dict[str, Callable[[Code, Value], tuple[Value, Value]]] = {
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": _relu,
    "sigmoid": _sigmoid,
}


class DropoutMask:
    """The mask of model/dropout.py. Its arguments are the seed's address, and then `DropoutMask.words`."""

    def __init__(self, code: Code, arguments: Arguments) -> None:
        self._code = code
        seed = arguments.read(Floats).of(INT32)
        first, second, self._threshold = (arguments.read(Value).cast("trunc", INT32) for _ in range(3))
        self._scale = arguments.read(Real)
        self._keys = dropout.keys_of(seed[0] + first, seed[1] + second)

    @staticmethod
    def words(offsets: Sequence[int], rate: float) -> list[int]:
        """Returns the arguments for a rate, and for the seed plus two offsets."""
        return [*offsets, dropout.threshold_of(rate), real(1 / (1 - rate))]

    def apply(self, x: Value, indices: Value) -> Value:
        """Drops some lanes of `x`, which are the elements `indices` of their array."""
        bits, threshold = self._code.alike(dropout.random_bits(indices, self._keys), self._threshold)
        is_kept = Value(self._code, self._code.builder.icmp_unsigned(">=", bits, threshold))
        return self._code.where(is_kept, x * self._scale, 0)
