"""SQuAD's exact match and F1 (Rajpurkar et al. 2016 and 2018)."""

from __future__ import annotations

import re
import string
from collections import Counter
from typing import Sequence

import numpy as np

NAMES = ["f1", "exact_match"]

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _f1(predicted: list[str], true: list[str]) -> float:
    shared = sum((Counter(predicted) & Counter(true)).values())
    return 2 * shared / (len(predicted) + len(true)) if predicted or true else 1.0


def row_scores(prediction: str, answers: Sequence[str]) -> tuple[float, float]:
    """Returns F1 and exact match, each against its best answer. With no answers, an empty text is right."""
    predicted, accepted = _words(prediction), [words for words in map(_words, answers) if words] or [[]]
    return max(_f1(predicted, true) for true in accepted), float(predicted in accepted)


def score(rows: np.ndarray) -> dict[str, float]:
    """`rows` is [questions, `NAMES`]."""
    return dict(zip(NAMES, rows.mean(0).tolist()))


def details(rows: np.ndarray, has_answer: np.ndarray) -> dict[str, dict[str, float]]:
    if has_answer.all() or not has_answer.any():
        return {}
    parts = {"has_answer": rows[has_answer], "no_answer": rows[~has_answer]}
    return {name: {"rows": len(part), **score(part)} for name, part in parts.items()}
