"""Checks of the values in a model's config.json, which all families share."""

from __future__ import annotations

import math
from typing import Any, Iterable, Mapping

from pipetune.utilities.errors import UserError

Json = Mapping[str, Any]

# Hugging Face's names for activations, and ours.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "tanh": "tanh",
    "silu": "silu",
    "swish": "silu",
}


def check_numbers(config: Json, name: str, *, sizes: Iterable[str], fractions: Iterable[str]) -> None:
    """Checks that `sizes` are whole numbers from 1, and `fractions` numbers from 0 to below 1. Keys may be absent."""
    for keys, types, lowest, limit, wanted in (
        (sizes, (int,), 1, math.inf, "a whole number above 0"),
        (fractions, (int, float), 0, 1, "a number from 0 to below 1"),
    ):
        for key in keys:
            value = config.get(key)
            if value is not None and not (type(value) in types and lowest <= value < limit):
                raise UserError(
                    f"In the config.json of {name}, {key} is {value!r}, but must be {wanted}. Correct it, or download "
                    "the model again."
                )


def unsupported(name: str, key: str, value: Any, supported: str) -> UserError:
    """Returns the error for a variant of a family that pipetune does not compute."""
    return UserError(
        f"The model {name} has {key} = {value!r}, and only {supported} is supported. Choose another --model."
    )
