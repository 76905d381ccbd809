"""The command line. It imports no heavy library until the options have been accepted."""

from __future__ import annotations

import contextlib
import gc
import inspect
import json
import os
import sys
import time
from typing import Callable, Iterator, NoReturn, Sequence

from pipetune.backends.cluster import exit_waits_for_workers
from pipetune.options import short_help
from pipetune.options.aliases import APPLY_ALIASES, INSPECT_ALIASES
from pipetune.options.flags import VERSION, Parser
from pipetune.options.inference import EmbedOptions, EvaluateOptions, ExportOptions, InspectOptions, PredictOptions
from pipetune.options.loading import load_options, validate
from pipetune.options.serving import ServeOptions
from pipetune.options.training import Options
from pipetune.options.tuning import TuneOptions
from pipetune.utilities.errors import TrainingError, UserError, is_disk_full, suggestion


def _discard_standard_output() -> None:
    """Python would try once more at exit to write what is pending, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def _writing_standard_output() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        if not is_disk_full(error):
            raise
        _discard_standard_output()
        raise UserError(
            f"Cannot write to standard output: {error.strerror}. Free some space, or send it to another disk."
        ) from None


def _train(arguments: Sequence[str]) -> None:
    parser = Parser(
        "pipetune train",
        "%(prog)s [--config FILE] [--OPTION VALUE ...]",
        "Fine-tune, validate, test and save. A flag beats the config, which beats the default shown in [brackets].",
        short_help.TRAIN,
    )
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML or JSON file, or a shipped one such as quickstart.yml."
    )
    parser.add_options(Options)
    values = parser.parse(arguments)
    options = load_options(values.pop("config", None), **values)

    from pipetune.run.training import train

    inspect.unwrap(train)(options)  # a process of one run needs none of the care that keeps many calls small


def _tune(arguments: Sequence[str]) -> None:
    usage = "%(prog)s [--trials N] [--config FILE] [--OPTION VALUE ...]"
    parser = Parser("pipetune tune", usage, "Search a few settings, and train the best.", short_help.TUNE)
    parser.add_argument("--config", metavar="FILE", help="As for train.")
    parser.add_options(TuneOptions, {})
    parser.add_options(Options)
    values = parser.parse(arguments)
    trials = values.pop("trials", None)
    options = load_options(values.pop("config", None), **values)

    from pipetune.run.tuning.command import tune

    tune(options, trials=trials)


def _inspect(arguments: Sequence[str]) -> None:
    usage = "%(prog)s FILE... [--output FILE.jsonl] [--OPTION VALUE ...]"
    parser = Parser("pipetune inspect", usage, "Show how a file is read, and its first examples.", short_help.INSPECT)
    parser.add_argument("named", nargs="*", metavar="FILE", help="A training file.")
    parser.add_options(InspectOptions, INSPECT_ALIASES)
    values = parser.parse(arguments)
    files = [*values.pop("named", []), *(values.pop("files", None) or [])]
    if not files:
        parser.error("name the file to read, before any flags")
    options = validate(InspectOptions, {**values, "files": files})

    from pipetune.run.inspection import inspect_command

    with _writing_standard_output():
        inspect_command(options)


def _predict(arguments: Sequence[str]) -> None:
    usage = "%(prog)s --model DIR (--input FILE [--output FILE] | --text TEXT ...)"
    description = "Apply a fine-tuned model. Rows keep their ids and their order."
    parser = Parser("pipetune predict", usage, description, short_help.PREDICT)
    parser.add_options(PredictOptions, APPLY_ALIASES)
    options = validate(PredictOptions, parser.parse(arguments))

    from pipetune.serving.predict import predict_command

    with _writing_standard_output():
        predict_command(options)


def _evaluate(arguments: Sequence[str]) -> None:
    usage = "%(prog)s --model DIR --input FILE"
    parser = Parser("pipetune evaluate", usage, "Score a model, and print JSON.", short_help.EVALUATE)
    parser.add_options(EvaluateOptions, APPLY_ALIASES)
    options = validate(EvaluateOptions, parser.parse(arguments))

    from pipetune.serving.predict import evaluate_model

    scores = evaluate_model(options)
    per_class_first = sorted(scores, key=lambda name: name != "per_class")
    with _writing_standard_output():
        print(json.dumps({name: scores[name] for name in per_class_first}, indent=2))


def _embed(arguments: Sequence[str]) -> None:
    usage = "%(prog)s --model DIR (--input FILE | --text TEXT ...) [--output FILE]"
    parser = Parser("pipetune embed", usage, "Turn texts into vectors, in the order of the input.", short_help.EMBED)
    parser.add_options(EmbedOptions, APPLY_ALIASES)
    options = validate(EmbedOptions, parser.parse(arguments))

    from pipetune.serving.embed import embed_command

    with _writing_standard_output():
        embed_command(options)


def _compare(arguments: Sequence[str]) -> None:
    parser = Parser("pipetune compare", "%(prog)s RUN...", "Set runs side by side.", short_help.COMPARE)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run folder.")
    paths = parser.parse(arguments)["runs"]

    from pipetune.run.comparison import compare_command

    with _writing_standard_output():
        compare_command(paths)


def _export(arguments: Sequence[str]) -> None:
    usage = "%(prog)s --model DIR --output DIR [--int8] [--input LABELLED_FILE]"
    description = "Write model.onnx, the config and the tokenizer, and check them."
    parser = Parser("pipetune export", usage, description, short_help.EXPORT)
    parser.add_options(ExportOptions, APPLY_ALIASES)
    options = validate(ExportOptions, parser.parse(arguments))

    from pipetune.serving.export import export

    with _writing_standard_output():
        export(options)


def _serve(arguments: Sequence[str]) -> None:
    usage = "%(prog)s --model DIR [--host ADDRESS] [--port N] [--api-key KEY]"
    parser = Parser("pipetune serve", usage, "Answer HTTP requests with a model.", short_help.SERVE)
    parser.add_options(ServeOptions, APPLY_ALIASES)
    options = validate(ServeOptions, parser.parse(arguments))

    from pipetune.serving.http.command import serve_command

    serve_command(options)


_COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "train": _train,
    "tune": _tune,
    "inspect": _inspect,
    "predict": _predict,
    "evaluate": _evaluate,
    "embed": _embed,
    "compare": _compare,
    "export": _export,
    "serve": _serve,
}


def _dispatch(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "--help-all", "help"):
        print(short_help.OVERVIEW)
    elif arguments[0] == "--version":
        print(VERSION)
    elif arguments[0] in _COMMANDS:
        _COMMANDS[arguments[0]](arguments[1:])
    else:
        nearest = suggestion(arguments[0], _COMMANDS)
        raise UserError(f"'{arguments[0]}' is not a command.{nearest}\n\n{short_help.OVERVIEW}")


def _print_error(message: str) -> None:
    from pipetune.utilities.terminal import printable

    with contextlib.suppress(OSError):  # a full disk, or a terminal that has hung up
        sys.stdout.flush()
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """`main` for a process of its own."""
    status = main(arguments)
    if status and exit_waits_for_workers.is_set():
        time.sleep(2)  # for the others to print the same error, if they have it. Our end is theirs too
        os._exit(status)
    try:
        sys.stdout.flush()
    except OSError:  # a log that cannot be written does not undo a run
        _discard_standard_output()
    gc.freeze()  # or Python would spend time at exit on looking for cycles among the libraries' objects
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> int:
    """0 on success, 2 for a user's mistake and 1 otherwise."""
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        _print_error(f"Error: {error}")
        return 2
    except TrainingError as error:
        _print_error(f"Error: {error}")
        return 1
    except KeyboardInterrupt as interrupt:
        _print_error(str(interrupt) or "Stopped.")
        os._exit(1)  # an orderly exit would wait for the stages to finish their micro-batches
    except BrokenPipeError:  # as in `pipetune predict ... | head`
        _discard_standard_output()
        return 1
    return 0
