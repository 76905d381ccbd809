"""Nested dictionaries addressed by dotted names."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

MISSING: Any = object()


def get(values: Mapping[str, Any], name: str) -> Any:
    found: Any = values
    for key in name.split("."):
        if not isinstance(found, Mapping) or key not in found:
            return MISSING
        found = found[key]
    return found


def with_value(values: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """`values` with `value` merged in under `name`."""
    for key in reversed(name.split(".")):
        value = {key: value}
    return merge(values, value)


def without(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    first, _, rest = name.partition(".")
    if not rest:
        return {key: value for key, value in values.items() if key != first}
    inner = values.get(first)
    return {**values, first: without(inner, rest)} if isinstance(inner, Mapping) else dict(values)


def merge(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """`override` on top of `base`. Dictionaries merge key by key; anything else is replaced whole."""
    merged = dict(base)
    for key, value in override.items():
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_nested else value
    return merged


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
