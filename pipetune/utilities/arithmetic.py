"""Whole-number arithmetic."""


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
