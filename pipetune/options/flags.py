"""Command-line flags, generated from the option models."""

from __future__ import annotations

import argparse
import logging
import re
from functools import partial
from typing import Any, Literal, Mapping, NoReturn, Sequence, Union, get_args, get_origin

from typing_extensions import Annotated

from pipetune.options.aliases import OPTION_ALIASES, SHORT_NAMES
from pipetune.options.config_files import parse_yaml
from pipetune.options.fields import Leaf, Section, flag, leaves
from pipetune.options.loading import nearest_option
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError
from pipetune.utilities.version import __version__

log = logging.getLogger(__name__)

VERSION = f"pipetune {__version__}"

_NULLS = "null", "None"  # as YAML and as a sweep's agent write it
_COLUMN_OPTIONS = "label_column", "text_columns", "test_text_columns", "id_column", "keep_columns"
_NAMES_IN_DATA = "positive_class", "other_class", "no_label", "sheet", *_COLUMN_OPTIONS


class _ShortHelp(argparse.Action):
    """Prints its `const` as it is written, and exits."""

    def __call__(self, parser: argparse.ArgumentParser, *arguments: Any, **keywords: Any) -> NoReturn:
        print(self.const)
        parser.exit()


class _LastWins(argparse.Action):
    """Stores a flag's words in place of any that it got before."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        given = vars(namespace)
        replaced = given.pop(self.dest, None)  # so that `given` stays in the order in which the flags count
        if isinstance(replaced, list) and replaced != values:
            log.warning("%s is repeated, and only the last counts. Several values go after one flag.", option)
        given[self.dest] = values


class Parser(argparse.ArgumentParser):
    """Raises `UserError`, and reads a flag's underscores as hyphens. Unset flags are left out of the result."""

    def __init__(self, prog: str, usage: str, description: str, short_help: str = "") -> None:
        formatter = partial(argparse.HelpFormatter, max_help_position=38)
        super().__init__(
            prog, usage, description, formatter_class=formatter, argument_default=argparse.SUPPRESS, add_help=False
        )
        self.add_argument("-h", "--help", action=_ShortHelp, nargs=0, const=short_help, help="Show the usual flags.")
        self.add_argument("--help-all", action="help", help="Show every flag.")
        self.add_argument("--version", action="version", version=VERSION, help="Print the version.")
        self._options: dict[str, Leaf] = {}
        self._sections: set[str] = set()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help-all`.")

    def add_options(self, model: type[Section], aliases: Mapping[str, str] = OPTION_ALIASES) -> None:
        """Adds a flag for each option of `model`, and for each of the `aliases` that stands for one."""
        groups: dict[str, Any] = {"": self}
        for leaf in leaves(model):
            if leaf.group not in groups:
                groups[leaf.group] = self.add_argument_group(leaf.group)
            group = groups[leaf.group]
            default = default_text(leaf)
            text = f"{leaf.field.description} [{default}]" if default else str(leaf.field.description)
            text = text.replace("%", "%%")
            group.add_argument(flag(leaf.name), dest=leaf.name, help=text, **_arity(leaf))
            for alias in [other for other, name in aliases.items() if name == leaf.name]:
                # A short name is kept as it is, because `load_options` lets it overrule more of a config.
                stored_as = alias if alias in SHORT_NAMES else leaf.name
                group.add_argument(flag(alias), dest=stored_as, help=f"Sets {flag(leaf.name)}.", **_arity(leaf))
                self._options[stored_as] = leaf
            self._options[leaf.name] = leaf
        # A sweep's agent passes a nested parameter as one mapping.
        self._sections = {name[:at] for name in self._options for at, letter in enumerate(name) if letter == "."}
        for section in sorted(self._sections):
            self.add_argument(flag(section), dest=section, action=_LastWins, help=argparse.SUPPRESS)

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The flags that were given, nested as in a config file."""
        spelt = [re.sub(r"^--[^=\s]+(?==|$)", lambda match: match[0].replace("_", "-"), word) for word in arguments]
        namespace, unknown = self.parse_known_args(spelt)
        if unknown and unknown[0].startswith("-"):
            name = unknown[0].lstrip("-").partition("=")[0].replace("-", "_")
            known = [action.dest for action in self._actions]
            nearest = re.sub(r"'(.*)'", lambda match: flag(match[1]), nearest_option(name, known))
            raise UserError(f"Unknown flag {unknown[0]}.{nearest} `{self.prog} --help-all` lists them all.")
        if unknown:
            self.error(f"'{unknown[0]}' follows no flag that could take it; put the flag's name before it")
        values: dict[str, Any] = {}
        for name, words in vars(namespace).items():
            value = words
            if name in self._options:
                value = _interpret(self._options[name], words, is_joined=f"{flag(name)}=None" in spelt)
            elif name in self._sections:
                value = None if words in _NULLS else _parse(words, name)
            values = nested.with_value(values, name, value)
        return values


def _members(annotation: Any) -> list[Any]:
    """The types that a value may have, with unions and annotations unwrapped."""
    if get_origin(annotation) is Annotated or hasattr(annotation, "__metadata__"):
        return _members(annotation.__origin__)
    if get_origin(annotation) is Union:
        return [member for part in get_args(annotation) for member in _members(part)]
    return [annotation]


def choices_of(leaf: Leaf) -> list[Any]:
    """Returns the fixed values that the option's type lists."""
    literals = [member for member in _members(leaf.field.annotation) if get_origin(member) is Literal]
    return [choice for literal in literals for choice in get_args(literal)]


def value_hint(leaf: Leaf) -> str:
    hints: list[str] = []
    for member in _members(leaf.field.annotation):
        origin = get_origin(member)
        if origin is Literal:
            hints += map(str, get_args(member))
        elif member is not type(None):
            names: dict[Any, str] = {bool: "BOOL", int: "N", float: "X", str: "TEXT", list: "LIST", dict: "MAPPING"}
            hints.append(names[origin or member])
    return "|".join(hints)


def default_text(leaf: Leaf) -> str:
    default = None if leaf.field.is_required() else leaf.field.get_default(call_default_factory=True)
    if default in (None, []):
        return ""
    return str(default).lower() if isinstance(default, bool) else str(default)


def _arity(leaf: Leaf) -> dict[str, Any]:
    """Returns argparse's keywords for how many words the option's flag takes, and what repeating it does."""
    hint = value_hint(leaf)
    if hint == "BOOL":
        return {"action": _LastWins, "nargs": "?", "const": "true", "metavar": hint}
    if leaf.role.verbatim:  # texts to predict are no setting, and each needs its answer
        return {"action": "extend", "nargs": "+", "metavar": "V"}
    if "LIST" in hint:
        return {"action": _LastWins, "nargs": "+", "metavar": "V"}
    return {"action": _LastWins, "metavar": hint}


def _parse(text: str, name: str) -> Any:
    """YAML's one-line form, which also reads what Python prints, but for None."""

    def with_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: None if item in _NULLS else with_nulls(item) for key, item in value.items()}
        return list(map(with_nulls, value)) if isinstance(value, list) else value

    return with_nulls(parse_yaml(text, flag(name)))


def _interpret(leaf: Leaf, words: str | list[str], *, is_joined: bool) -> Any:
    """Values stay text for pydantic to convert, except `null` and lists or mappings written as in YAML.

    `None` may be a class, a mark or a column. There it unsets only if it `is_joined` by `=`, as a sweep's agent does.
    """
    if leaf.role.verbatim:
        return words
    hint = value_hint(leaf)
    text = " ".join(words) if isinstance(words, list) else words
    members = _members(leaf.field.annotation)
    is_a_name = text == "None" and not is_joined and leaf.name.rpartition(".")[2] in _NAMES_IN_DATA
    if text in _NULLS and not is_a_name and (type(None) in members or hint == "LIST"):
        return None
    if ("LIST" in hint and text[:1] + text[-1:] == "[]") or ("MAPPING" in hint and text.startswith("{")):
        return _parse(text, leaf.name)
    if isinstance(words, str):
        return words
    if any(get_origin(member) is list and _members(get_args(member)[0])[0] in (int, float) for member in members):
        return text.replace(",", " ").split()
    return words[0] if len(words) == 1 and hint != "LIST" else words
