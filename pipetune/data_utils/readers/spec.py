"""The `ReadSpec`: all that is needed to read one file without a guess, and why each part of it was chosen."""

# Pydantic evaluates these annotations at run time, on Python 3.8 too.
# ruff: noqa: UP006, UP045

from __future__ import annotations

import json
import os
import shlex
from typing import Any, Dict, Mapping, Optional

from pipetune.options.fields import Output, flag
from pipetune.options.reading import ReadOptions
from pipetune.utilities.errors import UserError


def as_flag(name: str, value: Any) -> str:
    """Returns the words that set a reading option, as they are typed in a shell."""
    items = value if isinstance(value, list) else [value]
    words = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in items]
    if not words or any(word.startswith("--") for word in words):
        words = [json.dumps(value)]
    return f"{flag(f'data.{name}')} {shlex.join(words)}"


class ReadSpec(ReadOptions):
    """The reading options of one file, with those that the user left unset filled in.

    The fields below are no options. They say how the others came about, and which file they are for.
    """

    given: Dict[str, Any] = Output(dict, "The options that the user set.")
    reasons: Dict[str, str] = Output(dict, "Why each of the others has its value.")
    file: str = Output("", "The file's path.")
    suffix: str = Output("", "The end of its name.")
    digest: Optional[str] = Output(None, "A digest of its bytes.")
    header_digest: Optional[int] = Output(None, "A digest of its column names.")
    schema_name: str = Output("", "The kind of examples that it was read for.")
    split: Optional[str] = Output(None, "The split that it was read for.")
    is_later: bool = Output(False, "Whether other files were read before it, so that a flag would change those too.")
    is_format_1: bool = Output(False, "Whether it belongs to a run of format 1, which keeps the rules it began with.")

    def is_given(self, name: str) -> bool:
        return name in self.given

    def choose(self, reason: str, **fields: Any) -> ReadSpec:
        """Returns a copy with these fields set for this reason, except those that the user has set."""
        chosen = {name: value for name, value in fields.items() if not self.is_given(name)}
        return self.model_copy(update={**chosen, "reasons": {**self.reasons, **dict.fromkeys(chosen, reason)}})

    def flags(self, options: Mapping[str, Any]) -> str:
        """Returns the flags that set these options for this file."""
        if self.is_later:
            return as_flag("per_file", {os.path.basename(self.file): options})
        return " ".join(as_flag(name, value) for name, value in options.items())

    def doubt(self, problem: str, readings: Mapping[str, Mapping[str, Any]]) -> None:
        """Stops with the flags for each of the `readings`, which go from a condition to the options for it.

        In a resumed run of format 1 it returns, and the caller goes on with the reading that the run began with.
        """
        if not self.is_format_1:
            choices = [f"  {condition}: {self.flags(options)}" for condition, options in readings.items()]
            raise UserError("\n".join([f"{problem}.", *choices]))
