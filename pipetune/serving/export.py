"""`pipetune export`: an ONNX folder, which is checked against its source before it appears."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from functools import partial
from pathlib import Path
from typing import Collection, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.options.inference import EvaluateOptions, ExportOptions
from pipetune.options.publishing import without_paths
from pipetune.serving.export_folder import export_folder
from pipetune.serving.int8.samples import built_in_splits, choose_sample
from pipetune.serving.int8.search import write_int8
from pipetune.serving.model import Model
from pipetune.utilities import terminal, wording
from pipetune.utilities.errors import TrainingError, UserError
from pipetune.utilities.model_source import GRAPH
from pipetune.utilities.writing import write_json

_MOST_DIFFERENCE = 1e-3  # in float32, as a share of the largest logit or of 1
_SAMPLE_ROWS = 5


def _write(source: Model, folder: Path, in_int8: Collection[str] = ()) -> Model:
    """Writes the ONNX folder, with the named weights in int8, and opens it."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError("Exporting needs onnx and onnxruntime, which come with pipetune on Python 3.10 or later.")
    from pipetune.serving.onnx.writing import write_graph

    tokenizer = source.pretrained.tokenizer
    workload = source.inference.workload
    weights = source.inference.weights()
    write_graph(folder / GRAPH, workload.blocks, weights, takes_types=tokenizer.gives_types, in_int8=in_int8)
    config = {**without_paths(source.pretrained.config), **source.inference.onnx_config()}
    problem = source.options.problem
    if problem:  # as transformers names it
        config["problem_type"] = problem if problem == "regression" else f"{problem}_classification"
    write_json(folder / "config.json", config)
    tokenizer.save(folder, workload.max_length)
    with terminal.logging_to(sys.stderr, "ERROR"):  # any warning has been given for the source
        return Model(source.options.model_copy(update={"model": os.path.abspath(folder)}))


def _logits(model: Model, engine: InferenceEngine) -> np.ndarray:
    """Returns the logits of texts of several lengths in one batch."""
    splits = built_in_splits(model.inference.text_count, _SAMPLE_ROWS)
    return np.concatenate([np.asarray(model.inference.answers(texts, engine).logits) for texts in splits])


def _compare(source: Model, exported: Model, options: EvaluateOptions, int8: bool) -> list[str]:
    """The lines of the report. Each engine is closed before the next starts."""
    runs = {"the source": (source, source.start)}
    runs.update({name: (exported, start) for name, start in exported.runtimes().items()})
    logits, scores = [], []
    for index, (model, start) in enumerate(runs.values()):
        # What is said of the labelled rows is the same each time.
        printing = terminal.logging_to(sys.stderr, "ERROR") if index else contextlib.nullcontext()
        with printing, contextlib.closing(start()) as engine:
            logits.append(_logits(model, engine))
            if options.input:
                scores.append(model.inference.open(options).scores(engine, lambda rows: None))
    differences = [float(np.abs(other_logits - logits[0]).max()) for other_logits in logits[1:]]
    if not int8 and max(differences) > _MOST_DIFFERENCE * max(1, float(np.abs(logits[0]).max())):
        raise TrainingError(f"The graph's logits are off by {max(differences):.2g}, so nothing was written.")
    rows = _SAMPLE_ROWS * (1 if source.inference.text_count else 2)
    outputs = "vectors" if source.task == "embedding" else "logits"
    lines = [f"Largest difference from the source's {outputs}, on {rows} sample rows:"]
    lines += [f"  {difference:.2g} under {name}" for name, difference in zip(list(runs)[1:], differences)]
    if scores:
        return [*lines, *_score_lines(list(runs), scores)]
    return [*lines, "To see the change in score, add --input with labelled rows."] if int8 else lines


def _score_lines(names: Sequence[str], scores: Sequence[dict]) -> list[str]:
    _, metric, *_ = scores[0]
    before, *after = (model_scores[metric] for model_scores in scores)
    lines = [f"{metric} on {wording.counted(scores[0]['rows'], 'row')}: {before:.4f} from {names[0]}"]
    return lines + [f"  {score:.4f} ({score - before:+.4f}) under {name}" for name, score in zip(names[1:], after)]


def _write_and_check(source: Model, folder: Path, options: EvaluateOptions, int8: bool) -> list[str]:
    """Returns the lines of the report."""
    if not int8:
        return _compare(source, _write(source, folder), options, int8)
    exported, lines = write_int8(source, choose_sample(source, options), partial(_write, source, folder))
    return [*lines, *_compare(source, exported, options, int8)]


def export(options: ExportOptions) -> None:
    if not options.output:
        raise UserError("--output is empty. Name a folder.")
    folder = Path(os.path.expanduser(options.output))
    given = options.model_dump(exclude_unset=True, exclude={"output", "int8"})
    applying = EvaluateOptions.model_validate({**given, "backend": "cpu"})
    with terminal.logging_to(sys.stderr, options.logging):
        source = Model(applying)
        if not any(block.kind == "hid" for block in source.inference.workload.blocks):
            raise UserError(
                f"{options.model} is a T5, and only encoders can be exported: generation needs a loop around its "
                "graphs. Serve it as it is, with pipetune.load."
            )
        source.inference.weights()  # like the next line, it only shows a mistake before the work starts
        if options.input:
            with terminal.logging_to(sys.stderr, "ERROR"):
                source.inference.open(applying)
        try:
            with export_folder(folder, options.output) as scratch:
                lines = _write_and_check(source, scratch, applying, options.int8)
        except OSError as error:
            raise UserError(f"Cannot write --output {options.output}: {error.strerror}. Name another place.") from None
    size = wording.size(sum(path.stat().st_size for path in folder.glob(f"{GRAPH}*")))
    print(terminal.printable(f"Wrote {folder / GRAPH} ({'int8' if options.int8 else 'float32'}, {size})"))
    print("\n".join(lines))
