"""The texts on which an int8 export must answer as its source does: the nearer to the user's own, the better."""

from __future__ import annotations

import json
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.schemas.rows import Split
from pipetune.options.inference import EvaluateOptions
from pipetune.serving.model import Model
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import VALIDATION_TEXTS

_MOST_INPUT_ROWS = 2000
# Their number is odd, so that pairing them with their own reverse gives one pair of equal texts.
_SENTENCES = (
    "Fine.",
    "The parcel came two days late, and the box was open.",
    "Could you tell me why my card was charged 19.99 twice in March?",
    "A warm, funny and quietly moving film, with a cast that never puts a foot wrong from the first scene to the last.",
    "red river stone house",
    "I have been on hold for an hour and nobody can tell me where my refund is.",
    "Maria Santos flew from Lisbon to Toronto on Tuesday to meet the board of Siemens.",
    "How do I reset my password?",
    "Thanks so much, that solved it!",
    "The plot drags, the jokes fall flat, and the ending makes no sense.",
    "Shares fell by 4% after the central bank raised interest rates again.",
    "Take one tablet twice a day with water, and see a doctor if the pain goes on.",
    "lol no way, this is the best thing i have seen all week",
    "The tenant shall give two months' notice in writing before leaving the flat.",
    "Who won the final in Berlin?",
    "Kenya won the final in Berlin by two goals, both scored in the second half.",
    "The app crashes whenever I upload a photo larger than 5 MB.",
    "Please cancel my subscription.",
    "Water boils at a lower temperature on a mountain, because the air presses on it less.",
    "The room was clean and the staff were kind, but the street was loud at night.",
    "Wo ist der nächste Bahnhof?",
)


class Sample(NamedTuple):
    """Some texts, and a function that gives a model's predictions for them."""

    name: str  # for messages, in the plural
    predict: Callable[[Model, InferenceEngine], list[dict[str, Any]]]


def split_of(columns: Sequence[Sequence[str]]) -> Split:
    """Returns one column of texts, or two, as rows without labels."""
    ids = [str(index) for index in range(len(columns[0]))]
    return Split("The sample", ids, [list(column) for column in columns], None)


def built_in_splits(text_count: int | None, rows: int | None = None) -> list[Split]:
    """Returns the first built-in sentences: alone, in pairs, or both if the model does not say which it reads."""
    sentences = _SENTENCES[:rows]
    columns = [sentences, sentences[::-1]]
    return [split_of(columns[:count]) for count in ([text_count] if text_count else [1, 2])]


def _predict_texts(splits: Sequence[Split], model: Model, engine: InferenceEngine) -> list[dict[str, Any]]:
    return [row for split in splits for row in model.inference.answers(split, engine).rows]


def _predict_input(options: EvaluateOptions, model: Model, engine: InferenceEngine) -> list[dict[str, Any]]:
    rows = model.inference.open(options).predictions(engine, lambda count: None)
    # A ranker's rows come in the order of their scores, so the first ones need not be the same for two models.
    return list(rows if options.datafiles else islice(rows, _MOST_INPUT_ROWS))


def _read_columns(path: Path) -> list[list[str]]:
    try:
        with open(path, encoding="utf-8") as stream:
            records = [json.loads(line) for line in stream if line.strip()]
        names = ["text", "text_pair"] if records and "text_pair" in records[0] else ["text"]
        return [[str(record[name]) for record in records] for name in names]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} cannot be read as JSON Lines of texts ({error!r}). Delete it, or give --input labelled rows."
        ) from None


def _validation_texts(source: Model) -> Split | None:
    """Returns those that a run has kept beside its model, if the source is the model of a run."""
    folder = source.pretrained.folder
    if folder is None or "model" not in (folder.name, folder.resolve().name):
        return None
    path = folder.resolve().with_name(VALIDATION_TEXTS)
    if not path.is_file():
        return None
    columns = _read_columns(path)
    fits = bool(columns[0]) and source.inference.text_count in (None, len(columns))
    return split_of(columns) if fits else None


def choose_sample(source: Model, options: EvaluateOptions) -> Sample:
    """Returns the rows of `--input`, or else the run's validation texts, or else built-in sentences."""
    if options.input:
        return Sample("the rows of --input", partial(_predict_input, options))
    texts = _validation_texts(source)
    if texts is not None:
        return Sample("the run's validation texts", partial(_predict_texts, [texts]))
    return Sample("built-in sentences", partial(_predict_texts, built_in_splits(source.inference.text_count)))
