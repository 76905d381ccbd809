"""The building blocks of option models: a strict base class, documented fields and forgiving value types."""

from __future__ import annotations

import os
from typing import Any, Iterator, List, NamedTuple, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from typing_extensions import Annotated


class Section(BaseModel):
    """A group of options. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=(), frozen=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _normalise(cls, value: Any, info: ValidationInfo) -> Any:
        """A path is text, and a section with nothing under it has its defaults."""
        field = cls.model_fields[str(info.field_name)]
        if value is None and _section_of(field.annotation) is field.annotation:
            return {}
        return os.fspath(value) if isinstance(value, os.PathLike) else value


def option(default: Any, help: str, *, group: str = "", **constraints: Any) -> Any:
    """A field with its help text. `group` opens a new heading in `--help`, which lasts until the next one."""
    extra: dict[str, Any] = {"group": group}
    if callable(default):
        return Field(default_factory=default, description=help, json_schema_extra=extra, **constraints)
    return Field(default, description=help, json_schema_extra=extra, **constraints)


def _as_list(value: Any) -> Any:
    values = value if isinstance(value, (list, tuple)) else [] if value is None else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in values]


def any_case(*names: str, **synonyms: str) -> BeforeValidator:
    """Accepts `names` in any case, and `synonyms` for them."""
    spellings = {**{name.lower(): name for name in names}, **synonyms}
    return BeforeValidator(lambda value: spellings.get(value.lower(), value) if isinstance(value, str) else value)


OneOrMore = Annotated[List[str], BeforeValidator(_as_list)]


class Leaf(NamedTuple):
    """One option that holds a value, as opposed to a section."""

    name: str  # with dots for nesting
    field: FieldInfo
    group: str


def _section_of(annotation: Any) -> type[Section] | None:
    if getattr(annotation, "__origin__", None) is list:
        return None
    for candidate in (annotation, *get_args(annotation)):
        if type(candidate) is type(Section) and issubclass(candidate, Section):
            return candidate
    return None


def leaves(section: type[Section], prefix: str = "", group: str = "") -> Iterator[Leaf]:
    """Every option below `section`, in the order of declaration."""
    for name, field in section.model_fields.items():
        extra = field.json_schema_extra
        group = str(extra.get("group") or group) if isinstance(extra, dict) else group
        nested = _section_of(field.annotation)
        if nested:
            yield from leaves(nested, f"{prefix}{name}.", group)
        else:
            yield Leaf(prefix + name, field, group)


def flag(name: str) -> str:
    """The flag that sets the option of this dotted name."""
    return "--" + name.replace("_", "-")


def given_names(section: Section, prefix: str = "") -> Iterator[str]:
    """The dotted names of the options that were set, as opposed to left at their defaults."""
    for name in type(section).model_fields:
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from given_names(value, f"{prefix}{name}.")
        elif name in section.model_fields_set:
            yield prefix + name
