"""A run's questions: the user's own, or else SQuAD 1.1 as Graphcore's configs mean it."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Sequence

import numpy as np

from pipetune.data_utils.history import History
from pipetune.data_utils.row_keys import RowKeys, text_keys
from pipetune.data_utils.schemas.questions import Question
from pipetune.data_utils.splits.span_files import read_questions
from pipetune.data_utils.splits.spans import Splits, load_splits
from pipetune.options.data import DataOptions
from pipetune.options.training import Options
from pipetune.tasks import checks
from pipetune.tasks.task import DataAccess

_ON_THE_HUB = "rajpurkar/squad"
_FEWEST_ARTICLES = 10
_WORDS = "river", "stone", "house", "paper", "cold", "open", "morning", "train", "under", "seven"


def question_keys(questions: Sequence[Question]) -> RowKeys:
    texts = text_keys([each.question for each in questions], [each.context for each in questions])
    return RowKeys.of(texts, [each.group or "" for each in questions])


def clusters(questions: Sequence[Question]) -> list[str]:
    """A model that has learnt one paragraph of an article knows something of the others."""
    has_articles = len({each.article for each in questions}) >= _FEWEST_ARTICLES
    return [(has_articles and each.article) or each.context for each in questions]


def _made_up(count: int, seed: int) -> list[Question]:
    random, questions = np.random.RandomState(seed), []
    for number in range(count):
        words = random.choice(_WORDS, random.randint(20, 200)).tolist()
        words.insert(random.randint(len(words)), "red")
        questions.append(Question(str(number), "made up", "which colour?", " ".join(words), ["red"], [None]))
    return questions


def _squad_files(dataset_dir: str | None) -> dict[str, str]:
    """The official ones, in that folder or in one below it."""
    root = Path(os.path.expanduser(dataset_dir)) if dataset_dir else None
    for version in ("1.1", "2.0"):
        for dev in [*root.glob(f"dev-v{version}.json"), *sorted(root.glob(f"*/dev-v{version}.json"))] if root else ():
            return {"train_file": str(dev.with_name(f"train-v{version}.json")), "validation_file": str(dev)}
    return {}


def load_questions(options: Options, access: DataAccess, history: History) -> Splits[Question]:
    if options.uses_own_data:
        if checks.lacks_own_data(options, access):
            return Splits()
        return load_splits(options, read_questions, question_keys, clusters, history)
    if options.generated_dataset:
        held_out = {"validation": _made_up(64, 1)} if options.do_validation else {}
        return Splits("generated", _made_up(512, 0) if options.do_training else [], held_out)
    files = _squad_files(options.dataset_dir)
    if access == "shapes" or (access != "all" and not files):
        return Splits("squad")
    if not options.do_training:
        files.pop("train_file", None)
    data = DataOptions.model_validate(files or {"hub_dataset": _ON_THE_HUB})
    splits = load_splits(options.model_copy(update={"data": data}), read_questions, question_keys, clusters, history)
    return replace(splits, name="squad", hub_name=None)
