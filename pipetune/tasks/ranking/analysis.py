"""How a ranker compares with the first stage, and on which queries it does worst."""

from __future__ import annotations

from typing import Mapping

from pipetune.data_utils.schemas.ranking import Candidates, Qrels, Scores
from pipetune.tasks.ranking import metrics
from pipetune.utilities.analysis import ErrorAnalysis, ReportTable
from pipetune.utilities.wording import shortened

_QUERIES_SHOWN, _SHOWN_CHARACTERS = 25, 200


def analyse(
    qrels: Qrels, candidates: Candidates, scores: Scores, queries: Mapping[str, str], documents: Mapping[str, str]
) -> ErrorAnalysis:
    after, before = metrics.per_query(qrels, scores), metrics.first_stage(qrels, candidates)
    if not after:
        return ErrorAnalysis()
    names = list(metrics.MEASURES)
    analysis = ErrorAnalysis({"First stage": metrics.means(before)} if before else {})
    runs = {"re-ranked": metrics.means(after), "first stage": metrics.means(before)}
    lines = [[run, *(f"{means[name]:.4f}" for name in names)] for run, means in runs.items() if means]
    analysis.samples = ReportTable(f"Over {len(after):,} judged queries of {candidates.path}", ["", *names], lines)

    def gain(query: str) -> float:
        return after[query]["ndcg_at_20"] - (before[query]["ndcg_at_20"] if before else 0)

    compared = {"nDCG@20": after, "first stage": before} if before else {"nDCG@20": after}
    rows = []
    for query in sorted(after, key=gain)[:_QUERIES_SHOWN]:
        first = documents[max(scores[query], key=scores[query].__getitem__)]
        ndcgs = [run[query]["ndcg_at_20"] for run in compared.values()]
        rows.append([query, shortened(queries[query], _SHOWN_CHARACTERS), *ndcgs, shortened(first, _SHOWN_CHARACTERS)])
    analysis.tables.append(ReportTable("Weakest queries", ["query", "text", *compared, "ranked first"], rows))
    return analysis
