"""Scores of a run, by trec_eval's own code."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from pipetune.data_utils.trec import Candidates, Qrels, Scores

MEASURES = {"p_at_20": "P_20", "ndcg_at_20": "ndcg_cut_20", "map": "map", "mrr": "recip_rank"}

PerQuery = Mapping[str, Mapping[str, float]]


def per_query(qrels: Qrels, scores: Scores) -> PerQuery:
    """For the queries that are in both."""
    import pytrec_eval

    judged = {query: qrels[query] for query in scores if query in qrels}
    found = pytrec_eval.RelevanceEvaluator(judged, set(MEASURES.values())).evaluate(scores) if judged else {}
    return {query: {ours: values[theirs] for ours, theirs in MEASURES.items()} for query, values in found.items()}


def means(queries: PerQuery) -> dict[str, float]:
    return {name: float(np.mean([values[name] for values in queries.values()])) for name in MEASURES if queries}


def first_stage(qrels: Qrels, candidates: Candidates) -> PerQuery:
    return per_query(qrels, candidates.scored(candidates.first_stage or ()))


def score(qrels: Qrels, candidates: Candidates, scores: Scores) -> tuple[dict[str, float], dict[str, Any]]:
    """The metrics, and what results.json has beside them."""
    after, before = per_query(qrels, scores), means(first_stage(qrels, candidates))
    return means(after), {"queries": len(after), **({"first_stage": before} if before else {})}
