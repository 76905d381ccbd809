"""`pipetune.predict` and `pipetune.evaluate`."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence, TextIO, Union

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from pipetune.backends import selection
from pipetune.backends.cluster import Cluster
from pipetune.backends.engine import WEIGHTS, Engine, Job
from pipetune.backends.plan_summary import headline
from pipetune.data_utils.batches import Batching, input_shapes
from pipetune.data_utils.trec import write_run
from pipetune.options.inference import EvaluateOptions, PredictOptions
from pipetune.options.loading import validate
from pipetune.tasks.selection import open_model
from pipetune.tasks.task import AppliedModel
from pipetune.utilities import terminal, wording
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import to_json, whole_file, write_rows

log = logging.getLogger(__name__)

PathLike = Union[str, "os.PathLike[str]"]

_OUTPUT_SUFFIXES = (".csv", ".tsv", ".jsonl")


@contextlib.contextmanager
def _progress(total: int | None) -> Iterator[Callable[[int], None]]:
    shown = terminal.console().is_terminal and log.isEnabledFor(logging.INFO)
    columns = BarColumn(), MofNCompleteColumn(), "rows", TimeRemainingColumn()
    with Progress(
        *columns, console=terminal.console(), transient=True, disable=not shown, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda rows: bar.advance(task, rows)


@contextlib.contextmanager
def _running(options: EvaluateOptions, model: AppliedModel) -> Iterator[tuple[Engine, Batching, Callable[[int], None]]]:
    run_options = options.as_run_options()
    plan = selection.make_plan(run_options, model.workload, Cluster())
    log.info("Model: %s, on %s", options.model, headline(plan))
    shape = plan.batching.shape
    job = Job(
        run_options,
        lambda factory: model.build_model(factory, input_shapes(model.collator, shape)),
        lambda *_: {},
        model.collator.collate([], {}, shape),
        rates=None,
    )
    with contextlib.closing(selection.start_engine(plan, job, Cluster())) as engine:
        engine.assign(WEIGHTS, model.weights)
        with _progress(model.expected_rows) as advance:
            yield engine, plan.batching, advance


def predicted_rows(options: PredictOptions) -> Iterator[dict[str, Any]]:
    if bool(options.input) == bool(options.text):
        raise UserError("Give either --input FILE or --text TEXT.")
    model = open_model(options)
    with _running(options, model) as arguments:
        yield from model.predictions(*arguments)


def _stream(options: PredictOptions, stream: TextIO, suffix: str) -> int:
    rows = predicted_rows(options)
    return write_run(stream, rows) if options.datafiles else write_rows(stream, rows, suffix)


def _write(options: PredictOptions) -> int:
    path = Path(str(options.output)).expanduser()
    if path.is_dir():
        raise UserError(f"--output {path} is a folder. Name a file.")
    if path.suffix.lower() not in _OUTPUT_SUFFIXES and not options.datafiles:
        raise UserError(f"--output {path} must be a file that ends in {', '.join(_OUTPUT_SUFFIXES)}.")
    inputs = map(os.path.expanduser, (*options.input, *options.datafiles))
    if path.exists() and any(os.path.exists(name) and path.samefile(name) for name in inputs):
        raise UserError(f"--output {path} is the input, which would be lost. Name another file.")
    try:
        with whole_file(path) as stream:
            count = _stream(options, stream, path.suffix.lower())
    except OSError as error:
        raise UserError(f"Cannot write --output {path}: {error.strerror}. Name another place.") from None
    log.info("Wrote %s to %s", wording.counted(count, "prediction"), path)
    return count


def predict(
    model: PathLike, input: PathLike | Sequence[PathLike] = (), output: PathLike | None = None, **options: Any
) -> list[dict[str, Any]] | int:
    """One row per input row or `text`, in order. With `output` they are streamed there, and their count is returned."""
    checked = validate(PredictOptions, {"model": model, "input": input, "output": output, **options})
    with terminal.logging_to(sys.stderr, checked.logging):
        return _write(checked) if checked.output else list(predicted_rows(checked))


def evaluate(model: PathLike, input: PathLike | Sequence[PathLike], **options: Any) -> dict[str, Any]:
    """`rows` and the task's metrics, as results.json has them for a split."""
    checked = validate(EvaluateOptions, {"model": model, "input": input, **options})
    if not checked.input:
        raise UserError("Name the labelled file with --input.")
    with terminal.logging_to(sys.stderr, checked.logging):
        applied = open_model(checked)
        with _running(checked, applied) as arguments:
            return json.loads(to_json(applied.scores(*arguments)))


def print_predictions(options: PredictOptions) -> None:
    """For the command line: a table for `--text`, and CSV or a TREC run for a file."""
    with terminal.logging_to(sys.stderr, options.logging):
        if not options.text:
            if isinstance(sys.stdout, io.TextIOWrapper):  # a file's worth of data, whatever the locale
                sys.stdout.reconfigure(encoding="utf-8", errors="replace")
            _stream(options, sys.stdout, ".csv")
            return
        rows = []
        for row, text in zip(list(predicted_rows(options)), options.text):
            answers = row["prediction"] if isinstance(row["prediction"], list) else [row["prediction"]]
            shown = [f"{name} ({row[f'prob_{name}']:.2f})" if f"prob_{name}" in row else str(name) for name in answers]
            rows.append([", ".join(shown) or "(none)", wording.shortened(text, 70)])
    print(terminal.printable(wording.table(["prediction", "text"], rows)))
