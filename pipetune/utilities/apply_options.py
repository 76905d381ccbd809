"""The options of `predict` and `evaluate`."""

# As in options.py, pydantic evaluates the annotations on Python 3.8 too.
# ruff: noqa: UP045

from __future__ import annotations

from typing import Literal, Optional

from pydantic import PositiveInt

from pipetune.utilities.option_fields import OneOrMore, option
from pipetune.utilities.options import FileFormatOptions, LogLevel, Options, Precision


class EvaluateOptions(FileFormatOptions):
    model: str = option(..., "An export, a run folder or a hub name.", group="Model and data")
    input: OneOrMore = option(list, "The file or files to read.")
    max_seq_length: Optional[PositiveInt] = option(None, "Tokens per example. Unset: as in training.")
    long_texts: Optional[Literal["head", "head_tail", "windows"]] = option(None, "Unset: as in training.")
    backend: Literal["auto", "ipu", "gpu", "cpu"] = option("auto", "Where to run.")
    precision: Literal["auto", Precision] = option("auto", "As for train.")
    logging: LogLevel = option("INFO", "How much to print.")

    def as_run_options(self) -> Options:
        return Options.model_validate(
            {"do_training": False, **self.model_dump(include={"model", "backend", "precision"})}
        )


class PredictOptions(EvaluateOptions):
    output: Optional[str] = option(None, "The .csv, .tsv or .jsonl file to write. Unset: CSV on standard output.")
    text: OneOrMore = option(list, "One or more texts, in place of --input.")
    text_pair: OneOrMore = option(list, "For a model of pairs, the second text of each.")
