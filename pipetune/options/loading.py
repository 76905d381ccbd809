"""Merges a config file and overrides into validated options, and words what is wrong with them."""

from __future__ import annotations

import os
from typing import Any, Mapping, TypeVar

from pydantic import ValidationError

from pipetune.options.aliases import OPTION_ALIASES, translate_keys
from pipetune.options.config_files import find_config, overlay, read_config
from pipetune.options.fields import Section, flag, leaves
from pipetune.options.training import Options, Phase
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError, suggestion

_Model = TypeVar("_Model", bound=Section)


def nearest_option(name: str, known: list[str]) -> str:
    """Also finds a key that is spelt right but stands at the wrong level."""
    last = name.rpartition(".")[2].replace("-", "_")
    misplaced = [option for option in known if option.rpartition(".")[2] == last]
    ending = [option for option in known if option.endswith("_" + last)]
    if misplaced or ending:
        return f" Did you mean '{(misplaced or ending)[0]}'?"
    by_last = {option.rpartition(".")[2]: option for option in reversed(known)}
    near_last = suggestion(last, by_last).split("'")[1:2]
    whole = suggestion(name, known)
    return f" Did you mean '{by_last[near_last[0]]}'?" if near_last and ("." not in name or not whole) else whole


def _describe(error: Mapping[str, Any], model: type[Section]) -> tuple[str, str]:
    """(the option, what is wrong with it)"""
    options = {leaf.name: leaf for leaf in leaves(model)}
    parts = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        name = ".".join(parts)
        sections = sorted({option.rpartition(".")[0] for option in options} - {""})
        known = list(Phase.model_fields) if parts[0] == "later_phases" else [*options, *sections, *OPTION_ALIASES]
        return name, f"unknown option '{name}'.{nearest_option(name, known) or ' `pipetune train --help` lists them.'}"
    name = next((n for n in (".".join(parts[:end]) for end in range(1, len(parts) + 1)) if n in options), "")
    if not name:
        section = ".".join(parts)
        inside = [option[len(section) + 1 :] for option in options if option.startswith(section + ".")]
        if not inside:
            return section, error["msg"].replace("Value error, ", "")
        return section, f"{section} is a section, not a value. Set its options: {', '.join(inside[:6])}."
    problem = error["msg"].replace("Input should", "it should").replace("Value error, ", "")
    if error["type"] == "missing":
        return name, f"{'.'.join(parts)} is missing. Add it{f' with {flag(name)}' * (len(parts) == 1)}."
    shown = repr(error["input"])
    shown = shown if len(shown) <= 80 else shown[:77] + "..."
    return name, f"{name} ({flag(name)}) cannot be {shown}: {problem}. {options[name].field.description}"


def validate(model: type[_Model], values: Mapping[str, Any], source: str = "") -> _Model:
    try:
        return model.model_validate(dict(values))
    except ValidationError as failure:
        # A value that fits no member of a union is reported once per member; the last is the most specific.
        problems = list(dict(_describe(error, model) for error in failure.errors()).values())
    lead = f"In {source}: " if source else ""
    if len(problems) == 1:
        raise UserError(lead + problems[0] if lead else problems[0].replace("unknown", "Unknown", 1))
    raise UserError(f"{lead}{len(problems)} options are wrong:\n" + "\n".join(f"  - {line}" for line in problems))


def load_options(config: str | os.PathLike[str] | None = None, **overrides: Any) -> Options:
    """The options of a YAML or JSON file, or of a shipped config, with `overrides` on top."""
    values: dict[str, Any] = {}
    if config is not None:
        path = find_config(os.fspath(config))
        values = {"name": path.stem, **read_config(path)} if not overrides.get("resume") else read_config(path)
        validate(Options, values, str(path))
    given: dict[str, Any] = {}
    for name, value in overrides.items():
        given = nested.merge(given, nested.single(name, value))
    return validate(Options, overlay(values, translate_keys(given)))


def as_options(options: Options | Mapping[str, Any] | str | os.PathLike[str] | None) -> Options:
    if isinstance(options, Options):
        return options
    return load_options(**options) if isinstance(options, Mapping) else load_options(options)


def replaced(options: Options, changes: Mapping[str, Any]) -> Options:
    """A copy with the options of these dotted names set."""
    values = options.model_dump(exclude_unset=True)
    for name, value in changes.items():
        values = nested.merge(values, nested.single(name, value))
    return validate(Options, values)
