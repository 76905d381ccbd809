"""The options of `predict` and `evaluate`."""

# As in options.py, pydantic evaluates the annotations on Python 3.8 too.
# ruff: noqa: UP045

from __future__ import annotations

from typing import Literal, Optional

from pydantic import PositiveInt

from pipetune.options.fields import OneOrMore, option
from pipetune.options.training import FileFormatOptions, LogLevel, Options, Precision, RankerName

# The options that only some tasks take.
TASK_OPTIONS = {
    "classification": (*FileFormatOptions.model_fields, "long_texts", "text", "text_pair"),
    "ranking": ("datafiles", "qrels", "ranker"),
    "text_to_text": (
        *(*FileFormatOptions.model_fields, "long_texts", "text"),
        *("prefix", "max_target_length", "num_beams", "target_file"),
    ),
}


class EvaluateOptions(FileFormatOptions):
    model: str = option(..., "An export, a run folder or a hub name.", group="Model and data")
    input: OneOrMore = option(list, "The file or files to read.")
    max_seq_length: Optional[PositiveInt] = option(None, "Tokens per example. Unset: as in training.")
    long_texts: Optional[Literal["head", "head_tail", "windows"]] = option(None, "Unset: as in training.")
    backend: Literal["auto", "ipu", "gpu", "cpu"] = option("auto", "Where to run.")
    precision: Literal["auto", Precision] = option("auto", "As for train.")
    fused_kernels: bool = option(True, "As for train.")
    logging: LogLevel = option("INFO", "How much to print.")

    datafiles: OneOrMore = option(list, "The texts of the run that --input names.", group="Ranking")
    qrels: Optional[str] = option(None, "The judgements, for evaluate.")
    ranker: Optional[RankerName] = option(None, "Checked against the model, which knows its own head.")

    prefix: Optional[str] = option(None, "Put before every source. Unset: as in training.", group="Text to text")
    max_target_length: Optional[PositiveInt] = option(None, "Tokens to generate at most. Unset: as in training.")
    num_beams: Optional[PositiveInt] = option(None, "The width of the search. Unset: as in training.", le=64)
    target_file: OneOrMore = option(list, "For evaluate, the references of a file of one source a line.")

    def as_run_options(self) -> Options:
        return Options.model_validate(
            {"do_training": False, **self.model_dump(include={"model", "backend", "precision", "fused_kernels"})}
        )


class PredictOptions(EvaluateOptions):
    output: Optional[str] = option(
        None, "The .csv, .tsv or .jsonl file, or the TREC run, to write. Unset: standard output.", group="Predict"
    )
    text: OneOrMore = option(list, "One or more texts, in place of --input.")
    text_pair: OneOrMore = option(list, "For a model of pairs, the second text of each.")
