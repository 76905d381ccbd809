"""Merges a config file and overrides into validated options, and words what is wrong with them."""

from __future__ import annotations

import os
from typing import Any, Mapping, TypeVar

from pydantic import ValidationError

from pipetune.options.aliases import OPTION_ALIASES, check_purpose, translate_keys
from pipetune.options.config_files import find_config, overlay, read_config
from pipetune.options.fields import Section, flag, leaves
from pipetune.options.memory_tables import with_tables_named
from pipetune.options.training import Options, Phase
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError, suggestion

_Model = TypeVar("_Model", bound=Section)


def nearest_option(name: str, known: list[str]) -> str:
    """Returns a sentence that offers the nearest option, also for a key that only stands at the wrong level."""
    last = name.rpartition(".")[2].replace("-", "_")
    misplaced = [option for option in known if option.rpartition(".")[2] == last]
    ending = [option for option in known if option.endswith("_" + last)]
    if misplaced or ending:
        return f" Did you mean '{(misplaced or ending)[0]}'?"
    by_last = {option.rpartition(".")[2]: option for option in reversed(known)}
    near_last = suggestion(last, by_last).split("'")[1:2]
    whole = suggestion(name, known)
    if near_last and ("." not in name or not whole):
        return f" Did you mean '{by_last[near_last[0]]}'?"
    return whole


def _describe(error: Mapping[str, Any], model: type[Section]) -> tuple[str, str]:
    """Returns the name of the option that an error is about, and what is wrong with it."""
    options = {leaf.name: leaf for leaf in leaves(model)}
    parts = [str(part) for part in error["loc"]]
    place = ".".join(parts)
    if error["type"] == "extra_forbidden":
        sections = sorted({option.rpartition(".")[0] for option in options} - {""})
        aliases = OPTION_ALIASES if issubclass(model, Options) else {}
        known = list(Phase.model_fields) if parts[0] == "later_phases" else [*options, *sections, *aliases]
        listing = "`pipetune train --help-all`" if aliases else "The command's --help-all"
        hint = nearest_option(place, known) or f" {listing} lists them."
        return place, f"unknown option '{place}'.{hint}"
    name = next((option for option in options if f"{place}.".startswith(f"{option}.")), "")
    if not name:
        inside = [option[len(place) + 1 :] for option in options if option.startswith(place + ".")]
        if not inside:
            return place, error["msg"].replace("Value error, ", "")
        return place, f"{place} is a section, not a value. Set its options: {', '.join(inside[:6])}."
    problem = error["msg"].replace("Input should", "it should").replace("Value error, ", "")
    if error["type"] == "missing":
        fix = f"Add it with {flag(name)}" if len(parts) == 1 else "Add it"
        return name, f"{place} is missing. {fix}."
    shown = repr(error["input"])
    shown = shown if len(shown) <= 80 else shown[:77] + "..."
    return name, f"{name} ({flag(name)}) cannot be {shown}: {problem}. {options[name].field.description}"


def validate(model: type[_Model], values: Mapping[str, Any], source: str = "") -> _Model:
    """Raises one `UserError` that names every wrong option, and the file `source` if they came from one."""
    try:
        return model.model_validate(dict(values))
    except ValidationError as failure:
        # A value that fits no member of a union is reported once per member; the last is the most specific.
        problems = list(dict(_describe(error, model) for error in failure.errors()).values())
    lead = f"In {source}: " if source else ""
    if len(problems) == 1:
        raise UserError(lead + problems[0] if lead else problems[0].replace("unknown", "Unknown", 1))
    raise UserError(f"{lead}{len(problems)} options are wrong:\n" + "\n".join(f"  - {line}" for line in problems))


def _giving_way(config: Mapping[str, Any], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """`config` without what would overrule or refuse the `epochs` and the `batch_size` that are given."""
    if given.get("epochs"):
        config = nested.without(config, "total_num_train_samples")
    if given.get("batch_size") and config:
        batch = validate(Options, overlay(config, translate_keys(given))).global_batch
        room = batch.model_copy(update={"size": None}).examples_per_update
        if batch.micro_batch_size and room < batch.examples_per_update:
            config = nested.without(config, "global_batch.grad_acc_steps_per_replica")
    return config


def load_options(config: str | os.PathLike[str] | None = None, **overrides: Any) -> Options:
    """Returns the checked options of a YAML or JSON file, or of a shipped config, with `overrides` on top.

    Example:
        >>> options = pipetune.load_options("glue_tiny.yml", seed=1, global_batch={"size": 16})
    """
    values: dict[str, Any] = {}
    if config is not None:
        if not isinstance(config, (str, os.PathLike)):
            raise UserError(f"config is of the type {type(config).__name__}. Give the path of a YAML or JSON file.")
        path = find_config(os.fspath(config))
        values = read_config(path)
        if not overrides.get("resume"):  # a resumed run keeps its name
            values = {"name": path.stem, **values}
    given: dict[str, Any] = {}
    for name, value in overrides.items():
        given = nested.with_value(given, name, value)
    given = with_tables_named(given)  # before anything compares them
    check_purpose(overlay(values, translate_keys(given)))
    if config is not None:
        validate(Options, values, str(path))
    return _overridden(values, given)


def with_overrides(options: Options, overrides: Mapping[str, Any]) -> Options:
    """Returns `options` with nested `overrides` on top, as flags go on top of a config."""
    if not overrides:
        return options
    return _overridden(options.model_dump(exclude_unset=True), with_tables_named(overrides))


def _overridden(values: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    options = validate(Options, overlay(_giving_way(values, given), translate_keys(given)))
    if options.enable_wandb and given.get("name") and not options.wandb_run_name:
        # Only a name that was typed may leave the machine. Any other may be that of a config file.
        return replaced(options, {"wandb_run_name": options.name})
    return options


def as_options(options: Options | Mapping[str, Any] | str | os.PathLike[str] | None) -> Options:
    if isinstance(options, Options):
        return options
    return load_options(**options) if isinstance(options, Mapping) else load_options(options)


def replaced(options: Options, changes: Mapping[str, Any]) -> Options:
    """A copy with the options of these dotted names set."""
    values = options.model_dump(exclude_unset=True)
    for name, value in changes.items():
        values = nested.with_value(values, name, value)
    return validate(Options, values)
