"""Scores of a run, by trec_eval's own code."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from pipetune.data_utils.schemas.ranking import Candidates, Qrels, Scores
from pipetune.tasks.retrieval import measures

# The first leads. It must see the order, which precision at 20 does not among 20 candidates or fewer.
MEASURES = {"ndcg_at_20": "ndcg_cut_20", "p_at_20": "P_20", "map": "map", "mrr": "recip_rank"}

PerQuery = Mapping[str, Mapping[str, float]]


def per_query(qrels: Qrels, scores: Scores) -> PerQuery:
    """Measures each query that is in both."""
    return measures.per_query(qrels, scores, MEASURES)


def means(queries: PerQuery) -> dict[str, float]:
    return {name: float(np.mean([values[name] for values in queries.values()])) for name in MEASURES if queries}


def first_stage(qrels: Qrels, candidates: Candidates) -> PerQuery:
    return per_query(qrels, candidates.scored(candidates.first_stage or ()))


def sees_order(name: str, qrels: Qrels, candidates: Candidates) -> bool:
    """Returns whether the best order of these candidates has another value of a measure than the worst."""
    grades = np.array([qrels.get(query, {}).get(document, 0) for query, document in candidates.pairs], float)
    best = per_query(qrels, candidates.scored(grades))
    worst = per_query(qrels, candidates.scored(-grades))
    return any(best[query][name] != worst[query][name] for query in best)


def against_labels(labels: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Returns the metrics of a table of pairs, each of which has a number as its label."""
    from scipy import stats

    errors = scores.astype(np.float64) - labels
    can_correlate = np.ptp(labels) > 0 and np.ptp(scores) > 0
    return {
        "pearson": stats.pearsonr(labels, scores.astype(np.float64))[0] if can_correlate else np.nan,
        "spearman": stats.spearmanr(labels, scores)[0] if can_correlate else np.nan,
        "mse": np.square(errors).mean(),
        "mae": np.abs(errors).mean(),
    }


def score(qrels: Qrels, candidates: Candidates, scores: Scores) -> tuple[dict[str, float], dict[str, Any]]:
    """The metrics, and what results.json has beside them."""
    after, before = per_query(qrels, scores), means(first_stage(qrels, candidates))
    return means(after), {"queries": len(after), **({"first_stage": before} if before else {})}
