"""Every command as a Python call. Each imports the heavy modules only when it is called."""

from __future__ import annotations

import glob
import os
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence, Union, overload

from pipetune.options.aliases import TRAINING_NAMES
from pipetune.options.arguments import are_texts, check_callback_list, run_folder_or_itself, training_options
from pipetune.options.inference import EmbedOptions, EvaluateOptions, ExportOptions, InspectOptions, PredictOptions
from pipetune.options.loading import validate
from pipetune.options.memory_tables import MemoryTable, with_tables_named
from pipetune.options.serving import ServeOptions
from pipetune.utilities.errors import UserError
from pipetune.utilities.memory import released_afterwards

if TYPE_CHECKING:
    import numpy as np

    from pipetune.serving.predictor import Predictor

PathLike = Union[str, "os.PathLike[str]"]
# A run folder, a saved model, an ONNX folder, a Hub name, or the results that `train` returned.
ModelLike = Union[PathLike, Mapping[str, Any]]


def _reading_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Names the tables in `input`, and accepts the options for reading files under their names in `train` too."""
    values = with_tables_named({TRAINING_NAMES.get(name, name): value for name, value in keywords.items()})
    inputs = values["input"] if isinstance(values.get("input"), list) else []
    if values.get("datafiles") and any(isinstance(each, MemoryTable) for each in inputs):
        raise UserError("With datafiles, input is the path of a TREC run, and cannot be a table. Save it as one.")
    return values


def _text_keywords(model: ModelLike, input: Any, output: PathLike | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords of a call whose input may be texts, as well as files and tables."""
    from pipetune.serving.predictor import checked_texts

    if "texts" in options:
        raise UserError("Unknown option 'texts'. Give the texts as the second argument, or as text=.")
    holds_lists = isinstance(input, list) and any(isinstance(item, list) for item in input)
    if holds_lists or isinstance(output, (list, tuple)):
        raise UserError("The second argument is one list of texts. For pairs, give the second texts as text_pair=.")
    values = {"model": run_folder_or_itself(model), "output": output, **options}
    if options.get("datafiles") or not are_texts(input):
        values["input"] = input
    elif "text" in options:
        raise UserError("The second argument holds texts, and so does text. Give only one of them.")
    else:
        values["text"] = checked_texts(input, "input")
    for name in ("text", "text_pair"):
        if not isinstance(values.get(name), (str, list, tuple, int, float, type(None))):  # a series or an array
            values[name] = checked_texts(values[name], name)
    return _reading_keywords(values)


def train(
    options: Any = None,
    callbacks: Sequence[Any] | None = (),
    *,
    evaluator: Callable[..., Any] | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """Fine-tunes a model, scores it, and saves it in a new run folder.

    Args:
        options: The training data, as a path or a table (pandas, Polars, `datasets`, a list of dicts or a dict of
            columns). Or else the options of the run, as a config's path, a mapping or `Options`.
        callbacks: Keras callbacks, or any objects with some of their methods.
        evaluator: For `text_to_text`, a function of (sources, predictions, references) that returns scores by name.
        **keywords: Any options, such as `model`, `task`, `epochs`, `lr`, `batch_size`, `text_columns`, `label_column`,
            `validation_file`, `test_file`, `run_dir` and `config`. A section is a dict: `lora={"rank": 8}`.

    Returns:
        The content of results.json, and the run folder as `run_dir`. A dry or compile-only run returns its `layout`.

    Example:
        >>> run = pipetune.train(frame, label_column="topic", epochs=5)
        >>> run["validation"]["accuracy"]
    """
    if callbacks is None:
        callbacks = ()
    check_callback_list(callbacks)
    if evaluator is not None and not callable(evaluator):
        raise UserError("evaluator must be a function of (sources, predictions, references) that returns scores.")
    checked = training_options(options, keywords)

    from pipetune.run import training

    return training.train(checked, callbacks, evaluator=evaluator)


def tune(options: Any = None, *, trials: int | None = None, **keywords: Any) -> dict[str, Any]:
    """Searches the learning rate, the epochs and the batch size, and ends with an ordinary run of the best.

    Args:
        options: As for `train`.
        trials: How many settings to try. The defaults come first, and stay unless another beats them beyond noise.
        **keywords: As for `train`. Any of the three settings that is given stays fixed.

    Returns:
        What `train` returns, with the outcome of the search under `tuning`.

    Example:
        >>> run = pipetune.tune("tickets.csv", trials=8)
        >>> run["tuning"]["settings"]
    """
    checked = training_options(options, keywords)

    from pipetune.run.tuning import command

    return command.tune(checked, trials=trials)


@overload
def predict(model: ModelLike, input: Any = (), output: None = None, **options: Any) -> list[dict[str, Any]]: ...


@overload
def predict(model: ModelLike, input: Any, output: PathLike, **options: Any) -> int: ...


@overload
def predict(model: ModelLike, *, output: PathLike, **options: Any) -> int: ...


def predict(
    model: ModelLike, input: Any = (), output: PathLike | None = None, **options: Any
) -> list[dict[str, Any]] | int:
    """Applies a model. It loads the model anew, so for many calls use `load`.

    Args:
        model: What `train` returned, a run folder, a saved model, an ONNX folder or a Hub name.
        input: A text, a list of texts, a table, or the path of a file. Strings are taken for paths if all of them look
            like paths; the keyword `text` takes only texts.
        output: A .csv, .tsv or .jsonl file to which the predictions are streamed.
        **options: Such as `text_pair` (the second text of each pair, or each question's context), `text_columns`
            and `keep_columns`.

    Returns:
        A dict for each input, in order. With `output`, their number.

    Example:
        >>> rows = pipetune.predict(run, ["I was charged twice", "Where is my parcel?"])
        >>> rows[0]["prediction"]
    """
    if isinstance(input, list) and not input and output is None and "text" not in options:
        return []
    checked = validate(PredictOptions, _text_keywords(model, input, output, options))

    from pipetune.serving import predict as prediction

    with released_afterwards():
        return prediction.predict(checked)


def evaluate(model: ModelLike, input: Any, **options: Any) -> dict[str, Any]:
    """Scores a model on labelled data.

    Args:
        model: As for `predict`.
        input: A table with labels, or the path of a file.
        **options: Such as `text_columns` and `label_column`.

    Returns:
        The number of `rows` and the task's scores, as results.json has them for a split.

    Example:
        >>> pipetune.evaluate(run, "test.csv")["accuracy"]
    """
    keywords = _reading_keywords({"model": run_folder_or_itself(model), "input": input, **options})
    checked = validate(EvaluateOptions, keywords)

    from pipetune.serving.predict import evaluate_model

    with released_afterwards():
        return evaluate_model(checked)


@overload
def embed(model: ModelLike, input: Any = (), output: None = None, **options: Any) -> np.ndarray: ...


@overload
def embed(model: ModelLike, input: Any, output: PathLike, **options: Any) -> int: ...


@overload
def embed(model: ModelLike, *, output: PathLike, **options: Any) -> int: ...


def embed(model: ModelLike, input: Any = (), output: PathLike | None = None, **options: Any) -> np.ndarray | int:
    """Turns texts into vectors. It loads the model anew, so for many calls use `load`.

    Args:
        model: An embedder, named as for `predict`.
        input: A text, a list of texts, a table, or the path of a file, as for `predict`.
        output: A .npy, .parquet or .jsonl file to which the vectors are streamed.
        **options: `kind`, "query" or "document", chooses the model's prefix. `dimensions` shortens the vectors.

    Returns:
        A float32 array with a row for each text, in order. With `output`, their number.

    Example:
        >>> pipetune.embed("sentence-transformers/all-MiniLM-L6-v2", ["How do I reset my password?"]).shape
    """
    checked = validate(EmbedOptions, _text_keywords(model, input, output, options))

    from pipetune.serving import embed as embedding

    with released_afterwards():
        return embedding.embed(checked)


def load(model: ModelLike, **options: Any) -> Predictor:
    """Loads a model and keeps it in memory. Any number of threads may call the result.

    Args:
        model: As for `predict`.
        **options: Such as `threads`, `precision` and `long_texts`.

    Example:
        >>> with pipetune.load(run) as predictor:
        ...     rows = predictor.predict(["I was charged twice"])
    """
    from pipetune.serving import predictor

    return predictor.load(run_folder_or_itself(model), **options)


def serve(model: ModelLike, **options: Any) -> None:
    """Serves a model over HTTP until Ctrl-C or SIGTERM. It needs the extra `pipetune[serve]`.

    Args:
        model: As for `predict`.
        **options: Such as `host`, `port`, `api_key` and `threads`.

    Example:
        >>> pipetune.serve(run, port=8080)
    """
    checked = validate(ServeOptions, {"model": run_folder_or_itself(model), **options})

    from pipetune.serving.http import command

    command.serve_command(checked)


def export(model: ModelLike, output: PathLike, **options: Any) -> str:
    """Writes a model as an ONNX folder, checks it against its source, and prints the difference.

    Args:
        model: As for `predict`.
        output: The folder to write.
        **options: `int8=True` quantises the weights. `input` is a labelled table or file on which to compare scores.

    Returns:
        The path of the folder.

    Example:
        >>> pipetune.export(run, "served", int8=True)
    """
    keywords = _reading_keywords({"model": run_folder_or_itself(model), "output": output, **options})
    checked = validate(ExportOptions, keywords)

    from pipetune.serving import export as exporting

    exporting.export(checked)
    return os.path.expanduser(checked.output)


def inspect(input: Any, **options: Any) -> list[dict[str, Any]]:
    """Prints how training data is read, with the reason for each choice. It loads no model.

    Args:
        input: A table, or the path of a file.
        **options: Such as `task`, `text_columns` and `label_column`. `output` is a .jsonl file for all the examples.

    Returns:
        The first five examples.

    Example:
        >>> pipetune.inspect("tickets.csv")
    """
    keywords = _reading_keywords({**options, "input": input})
    keywords["files"] = keywords.pop("input")
    checked = validate(InspectOptions, keywords)
    if not checked.files:
        raise UserError("There is nothing to inspect. Give a table, or the path of a file.")

    from pipetune.run.inspection import inspect_command

    return inspect_command(checked)


def _run_folders(runs: Sequence[Any]) -> list[str]:
    """Returns the folders that the arguments of `compare` name, with patterns expanded as a shell would."""
    folders = []
    for run in map(run_folder_or_itself, runs):
        if isinstance(run, (list, tuple)):
            folders += _run_folders(run)
        elif isinstance(run, (str, os.PathLike)):
            path = os.path.expanduser(run)
            matches = [] if os.path.exists(path) else sorted(glob.glob(path))
            folders += matches or [path]
        else:
            raise UserError(f"compare cannot take a {type(run).__name__}. Give run folders, or what train returned.")
    return folders


def compare(*runs: ModelLike | Sequence[ModelLike]) -> list[dict[str, Any]]:
    """Prints the options and scores of runs side by side, and whether a difference is more than noise.

    Args:
        *runs: What `train` returned, run folders, a pattern such as "runs/*", or a list of those.

    Returns:
        A dict for each run, with its `run_dir`, its `seed` and scores such as `validation_accuracy`.

    Example:
        >>> pandas.DataFrame(pipetune.compare("runs/*"))
    """
    folders = _run_folders(runs)

    from pipetune.run.comparison import compare_command

    rows = []
    for run in compare_command(folders):
        row: dict[str, Any] = {"run_dir": str(run.folder.path), "seed": run.options.seed}
        for split, scores in run.scores.items():
            row.update({f"{split}_{metric}": score.value for metric, score in scores.items()})
        rows.append(row)
    return rows
