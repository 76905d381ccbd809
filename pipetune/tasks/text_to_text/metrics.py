"""Scores of generated texts against the references as the files have them."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence, Union

import numpy as np

from pipetune.utilities.errors import UserError

# (sources, predictions, references) -> one score, or several by name
Evaluator = Callable[[Sequence[str], Sequence[str], Sequence[str]], Union[float, Mapping[str, float]]]


def row_statistics(predictions: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """[rows, 11]: whether the row is exact, the two lengths, and BLEU's matched and total n-grams. Sums suffice."""
    from sacrebleu.metrics import BLEU

    bleu = BLEU(effective_order=True)  # which only quiets a warning here; the counts do not depend on it
    each = (bleu.sentence_score(said, [meant]) for said, meant in zip(predictions, references))
    exact = (said.split() == meant.split() for said, meant in zip(predictions, references))
    return np.array([[same, own.sys_len, own.ref_len, *own.counts, *own.totals] for same, own in zip(exact, each)])


def score(statistics: np.ndarray) -> dict[str, float]:
    """BLEU is sacreBLEU's corpus score with its defaults, from 0 to 100."""
    from sacrebleu.metrics import BLEU

    exact, said, meant, *ngrams = statistics.sum(0).tolist()
    bleu = BLEU.compute_bleu(ngrams[:4], ngrams[4:], said, meant, smooth_method="exp")
    return {"bleu": bleu.score, "exact_match": exact / len(statistics)}


def own_scores(evaluator: Evaluator, *texts: Sequence[str]) -> dict[str, float]:
    found = evaluator(*texts)
    try:
        return {
            str(name): float(value)
            for name, value in (found if isinstance(found, Mapping) else {"score": found}).items()
        }
    except (TypeError, ValueError):
        raise UserError(
            f"The evaluator returned {found!r}. Return a number, or a mapping of names to numbers."
        ) from None
