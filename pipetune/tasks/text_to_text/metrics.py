"""Scores of generated texts against the references as the files have them."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np

from pipetune.tasks.task import Evaluator
from pipetune.utilities.errors import UserError


def row_statistics(predictions: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """[rows, 11]: whether the row is exact, the two lengths, and BLEU's matched and total n-grams. Sums suffice."""
    from sacrebleu.metrics import BLEU

    bleu = BLEU(effective_order=True)  # which only quiets a warning here; the counts do not depend on it
    rows = []
    for prediction, reference in zip(predictions, references):
        counts = bleu.sentence_score(prediction, [reference])
        is_exact = prediction.split() == reference.split()
        rows.append([is_exact, counts.sys_len, counts.ref_len, *counts.counts, *counts.totals])
    return np.array(rows)


def score(statistics: np.ndarray) -> dict[str, float]:
    """BLEU is sacreBLEU's corpus score with its defaults, from 0 to 100."""
    from sacrebleu.metrics import BLEU

    exact, predicted_words, reference_words, *ngrams = statistics.sum(0).tolist()
    bleu = BLEU.compute_bleu(ngrams[:4], ngrams[4:], predicted_words, reference_words, smooth_method="exp")
    return {"bleu": bleu.score, "exact_match": exact / len(statistics)}


def evaluator_scores(evaluator: Evaluator, *texts: Sequence[str]) -> dict[str, float]:
    found = evaluator(*texts)
    by_name = found if isinstance(found, Mapping) else {"score": found}
    try:
        return {str(name): float(value) for name, value in by_name.items()}
    except (TypeError, ValueError):
        raise UserError(
            f"The evaluator returned {found!r}. Return a number, or a mapping of names to numbers."
        ) from None
