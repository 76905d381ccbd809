"""`pipetune predict` and `pipetune evaluate`."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any, Iterator, TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from pipetune.backends.engine import InferenceEngine
from pipetune.options.inference import EvaluateOptions, PredictOptions
from pipetune.serving.earlier_predictions import check_replaceable
from pipetune.serving.model import Model
from pipetune.serving.predictor import Predictor, check_pairing
from pipetune.tasks.task import Inference, OnProgress
from pipetune.utilities import terminal, wording
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import to_json, whole_file, write_rows

log = logging.getLogger(__name__)


@contextlib.contextmanager
def running(model: Model, expected_rows: int | None) -> Iterator[tuple[InferenceEngine, OnProgress]]:
    """Starts the model's engine under a progress bar."""
    hidden = not (terminal.console().is_terminal and log.isEnabledFor(logging.INFO))
    columns = BarColumn(), MofNCompleteColumn(), "rows", TimeRemainingColumn()
    bar = Progress(*columns, console=terminal.console(), transient=True, disable=hidden, redirect_stdout=False)
    with contextlib.closing(model.start()) as engine, bar:
        yield engine, partial(bar.advance, bar.add_task("", total=expected_rows))


class _Predictions:
    """The rows of `predict`. The model and the start of the input are checked at once, and the rest later."""

    def __init__(self, options: PredictOptions) -> None:
        if bool(options.input) == bool(options.text):
            raise UserError("Give either --input FILE or --text TEXT.")
        if options.text and options.datafiles:
            raise UserError("--datafiles goes with a run in --input. To score --text and --text-pair, leave it out.")
        if options.text and options.keep_columns:
            raise UserError("--keep-columns copies columns of --input, and --text has none. Leave it out.")
        self._options, self._model = options, Model(options)
        inference = self._model.inference
        self.are_plain = inference.gives_plain_predictions
        is_plain = options.text and inference.writes_only_for_files
        self._write, self.summary = write_rows if is_plain else inference.write, inference.summary
        suffixes = Inference.output_suffixes if is_plain else inference.output_suffixes
        if options.output and suffixes and Path(options.output).suffix.lower() not in suffixes:
            raise UserError(f"--output {options.output} must be a file that ends in {', '.join(suffixes)}.")
        if options.text:
            check_pairing(options.text, options.text_pair or None, inference.text_count, ("--text", "--text-pair"))
        self._input = None if options.text else inference.open(options)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._input is None:
            with Predictor(self._model) as predictor:
                yield from predictor.predict(self._options.text, self._options.text_pair or None)
        else:
            with running(self._model, self._input.expected_rows) as (engine, on_progress):
                yield from self._input.predictions(engine, on_progress)

    def write(self, stream: TextIO, suffix: str) -> int:
        return self._write(stream, self, suffix)


@contextlib.contextmanager
def unwritable_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write --output {path}: {error.strerror}. Name another place.") from None


def _write_predictions(options: PredictOptions) -> int:
    path = Path(os.path.expanduser(str(options.output)))
    if path.is_dir():
        raise UserError(f"--output {path} is a folder. Name a file.")
    predictions = _Predictions(options)
    check_output = partial(check_replaceable, path, options, predictions.are_plain)
    with unwritable_explained(path):
        check_output()
    with unwritable_explained(path), whole_file(path, before_replacing=check_output) as stream:
        count = predictions.write(stream, path.suffix.lower())
    log.info("Wrote %s to %s", wording.counted(count, "prediction"), path)
    return count


def predict(options: PredictOptions) -> list[dict[str, Any]] | int:
    """Returns a row for each input, in order. With an output it streams them there, and returns their number."""
    with terminal.logging_to(sys.stderr, options.logging):
        return _write_predictions(options) if options.output else list(_Predictions(options))


def evaluate_model(options: EvaluateOptions) -> dict[str, Any]:
    if not options.input:
        raise UserError("Name the labelled file with --input.")
    with terminal.logging_to(sys.stderr, options.logging):
        model = Model(options)
        rows = model.inference.open(options)
        with running(model, rows.expected_rows) as (engine, on_progress):
            return json.loads(to_json(rows.scores(engine, on_progress)))


def predict_command(options: PredictOptions) -> None:
    """Writes `--output`, or else prints a table for `--text`, and CSV or a TREC run for a file."""
    with terminal.logging_to(sys.stderr, options.logging):
        if options.output:
            _write_predictions(options)
            return
        predictions = _Predictions(options)
        if not options.text:
            if isinstance(sys.stdout, io.TextIOWrapper):  # a file's worth of data, whatever the locale
                sys.stdout.reconfigure(encoding="utf-8", errors="replace")
            predictions.write(sys.stdout, ".csv")
            return
        pairs = zip(list(predictions), options.text)
        rows = [[predictions.summary(row) or "(none)", wording.shortened(text, 70)] for row, text in pairs]
    print(terminal.printable(wording.table(["prediction", "text"], rows)))
