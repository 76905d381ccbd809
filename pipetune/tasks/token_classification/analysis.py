"""A tagger's mistakes as highlighted text, and how it compares with a list of the training words."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Sequence

import numpy as np

from pipetune.data_utils.readers.tags import OUTSIDE, Span, entities_of, tags_of
from pipetune.tasks.highlighting import highlighted
from pipetune.tasks.token_classification.metrics import Comparison
from pipetune.tasks.token_classification.tagger import Tagged, Text
from pipetune.utilities.analysis import ErrorAnalysis, Highlighted, Mark, ReportTable
from pipetune.utilities.wording import shortened

_IN_TERMINAL, _IN_TABLES = 3, 30


def comparison(texts: Sequence[Text], predicted: Sequence[Sequence[Span]]) -> Comparison:
    return Comparison(
        (text.entities or (), found_entities, len(text.words)) for text, found_entities in zip(texts, predicted)
    )


def _looked_up(texts: Sequence[Text], training: Sequence[Text], per_word: bool) -> list[list[Span]]:
    """Each word gets the tag that it most often had in training."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for text in training:
        for word, tag in zip(text.word_texts(), tags_of(text.entities or (), len(text.words), per_word=per_word)):
            counts[word][tag] += 1
    usual = {word: tag_counts.most_common(1)[0][0] for word, tag_counts in counts.items()}
    unknown = Counter(usual.values()).most_common(1)[0][0] if per_word and usual else OUTSIDE
    return [entities_of([usual.get(word, unknown) for word in text.word_texts()], per_word=per_word) for text in texts]


def _marked(text: Text, entities: Sequence[Span], right: Sequence[Span], around: Span | None) -> Highlighted:
    agreed = set(right)
    marks = [Mark(*text.characters(each), "right" if each in agreed else "wrong", each.label) for each in entities]
    return highlighted(text.document.text, marks, text.characters(around)[0] if around else 0)


def _mistakes(texts: Sequence[Text], predicted: Sequence[Sequence[Span]]) -> ReportTable:
    wrong = [sorted(set(text.entities or ()) ^ set(found_entities)) for text, found_entities in zip(texts, predicted)]
    faulty = [row for row, mistakes in enumerate(wrong) if mistakes]
    rows = []
    for row in faulty[:: max(1, len(faulty) // _IN_TABLES)][:_IN_TABLES]:
        text = texts[row]
        true = text.entities or ()
        first = wrong[row][0]
        rows.append(
            [text.document.id, _marked(text, true, predicted[row], first), _marked(text, predicted[row], true, first)]
        )
    return ReportTable("Mistakes", ["id", "labelled", "predicted"], rows)


def analyse(
    texts: Sequence[Text], predictions: Sequence[Tagged], training: Sequence[Text], *, per_word: bool, is_scored: bool
) -> ErrorAnalysis:
    predicted = [tagged.entities for tagged in predictions]
    found = [row for row, found_entities in enumerate(predicted) if found_entities] or [0]
    shown = [found[index] for index in np.unique(np.linspace(0, len(found) - 1, _IN_TABLES).astype(int))]
    samples = [_marked(texts[row], predicted[row], predicted[row], next(iter(predicted[row]), None)) for row in shown]
    in_terminal = [[shortened(str(each), 110)] for each in samples[:: -(-len(samples) // _IN_TERMINAL)]]
    analysis = ErrorAnalysis(samples=ReportTable("A few predictions", ["text"], in_terminal))
    if not is_scored:
        rows = [[texts[row].document.id, each] for row, each in zip(shown, samples)]
        analysis.tables.append(ReportTable("Samples", ["id", "predicted"], rows))
        return analysis
    compared = comparison(texts, predicted)
    if training:
        analysis.baselines["Each word's usual tag"] = comparison(texts, _looked_up(texts, training, per_word)).score()
    analysis.confusion = compared.confusion()
    by_type = [[name, *scores.values()] for name, scores in compared.details()["per_class"].items()]
    analysis.tables += [
        ReportTable("By type", ["type", "precision", "recall", "f1", "entities"], by_type),
        _mistakes(texts, predicted),
    ]
    return analysis
