"""Measures of a ranking, by trec_eval's own code."""

from __future__ import annotations

from typing import Mapping

from pipetune.data_utils.schemas.ranking import Qrels, Scores


def per_query(qrels: Qrels, scores: Scores, measures: Mapping[str, str]) -> dict[str, dict[str, float]]:
    """Measures each query that is in both. `measures` goes from our names to trec_eval's."""
    import pytrec_eval

    judged = {query: qrels[query] for query in scores if query in qrels}
    found = pytrec_eval.RelevanceEvaluator(judged, set(measures.values())).evaluate(scores) if judged else {}
    return {query: {ours: values[theirs] for ours, theirs in measures.items()} for query, values in found.items()}
