"""The building blocks of option models: a strict base class, and fields with roles."""

from __future__ import annotations

import os
from functools import lru_cache, partial
from typing import Any, Iterator, Literal, NamedTuple, Sequence, cast, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

TaskName = Literal[
    "classification", "ranking", "text_to_text", "token_classification", "question_answering", "embedding"
]
BackendName = Literal["ipu", "tpu", "gpu", "cpu"]


class Role(NamedTuple):
    """What an option is for, and who reads it. An option takes from its section whatever it does not state itself."""

    kind: Literal["recipe", "layout", "output"]  # what is learnt, how it is computed, or what is written
    tasks: Sequence[str] = get_args(TaskName)
    backends: Sequence[str] = get_args(BackendName)
    why_unread: str = ""  # what to say on other back ends, in place of naming these
    needs: Sequence[str] = ()  # switches: it has no effect if one of them is off
    source: Literal["any", "glue", "files"] = "any"  # the kind of data that it applies to
    input_path: bool = False
    verbatim: bool = False  # a flag's words are never read as `null` or as a list
    resumable: bool = False  # for the recipe; layout and output may always change on resume

    @property
    def fixed_on_resume(self) -> bool:
        return self.kind == "recipe" and not self.resumable


def _option(kind: str, default: Any, help: str, *, group: str = "", **keywords: Any) -> Any:
    """`keywords` are pydantic's bounds and parts of a `Role`. `group` opens a heading, which lasts until the next."""
    bounds = {key: keywords.pop(key) for key in ("ge", "le", "lt", "min_length", "max_length") if key in keywords}
    extra: dict[str, Any] = {"group": group, "role": {"kind": kind, **keywords}}
    if callable(default):
        return Field(default_factory=default, description=help, json_schema_extra=extra, **bounds)
    return Field(default, description=help, json_schema_extra=extra, **bounds)


# In place of pydantic's `Field`. In lower case, the options `layout` and `output` would hide them in a class body.
Recipe = partial(_option, "recipe")
Layout = partial(_option, "layout")
Output = partial(_option, "output")
ROW_TASKS = ["classification", "text_to_text"]  # an example is a row of a table
SPAN_TASKS = ["token_classification", "question_answering"]  # they find parts of a text
RowTasks = partial(Recipe, tasks=ROW_TASKS)
PAIR_TASKS = ["embedding", "ranking"]  # they learn from queries and passages
Embedding = partial(Recipe, tasks=["embedding"])
Spans = partial(Recipe, tasks=SPAN_TASKS)
Answering = partial(Recipe, tasks=["question_answering"])
Ranking = partial(Recipe, tasks=["ranking"])
TextToText = partial(Recipe, tasks=["text_to_text"])


class Section(BaseModel):
    """An immutable group of options, each declared with its role. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=(), frozen=True
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        for name, field in cls.model_fields.items():
            if not isinstance(field.json_schema_extra, dict) or "role" not in field.json_schema_extra:
                raise TypeError(f"{cls.__name__}.{name} has no role. Declare it with Recipe, Layout or Output.")

    @field_validator("*", mode="before")
    @classmethod
    def _normalise(cls, value: Any, info: ValidationInfo) -> Any:
        """A path is text, and a section with nothing under it has its defaults."""
        field = cls.model_fields[str(info.field_name)]
        if value is None and _section_of(field.annotation) is field.annotation:
            return {}
        return os.fspath(value) if isinstance(value, os.PathLike) else value


class Leaf(NamedTuple):
    """One option that holds a value, as opposed to a section."""

    name: str  # with dots for nesting
    field: FieldInfo
    group: str  # its heading in `--help-all`
    role: Role


def _section_of(annotation: Any) -> type[Section] | None:
    if getattr(annotation, "__origin__", None) is list:
        return None
    for candidate in (annotation, *get_args(annotation)):
        if type(candidate) is type(Section) and issubclass(candidate, Section):
            return candidate
    return None


@lru_cache(maxsize=None)
def leaves(section: type[Section]) -> tuple[Leaf, ...]:
    """Returns every option below `section`, in the order of declaration."""
    return tuple(_leaves_below(section, None))


def _leaves_below(section: type[Section], parent: Leaf | None) -> Iterator[Leaf]:
    """Yields the same for a section that the field `parent` holds."""
    prefix, group, inherited = (f"{parent.name}.", parent.group, parent.role._asdict()) if parent else ("", "", {})
    for name, field in section.model_fields.items():
        declared = cast(dict, field.json_schema_extra)
        group = declared["group"] or group
        leaf = Leaf(prefix + name, field, group, Role(**{**inherited, **declared["role"]}))
        subsection = _section_of(field.annotation)
        if subsection:
            yield from _leaves_below(subsection, leaf)
        else:
            yield leaf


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
