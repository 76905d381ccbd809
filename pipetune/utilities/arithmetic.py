"""Whole-number arithmetic, on Python's numbers or on any others that have its operators."""

from typing import Any, TypeVar

_Whole = TypeVar("_Whole", bound=Any)


def ceil_div(numerator: _Whole, denominator: Any) -> _Whole:
    return (numerator + denominator - 1) // denominator


def round_up(value: _Whole, multiple: Any) -> _Whole:
    return ceil_div(value, multiple) * multiple
