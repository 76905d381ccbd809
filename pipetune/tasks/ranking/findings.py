"""How a ranker compares with the first stage, and on which queries it does worst."""

from __future__ import annotations

from typing import Mapping

import numpy as np

from pipetune.data_utils.trec import Candidates, Qrels, Scores
from pipetune.tasks.intervals import bootstrap
from pipetune.tasks.ranking import metrics
from pipetune.tasks.task import Findings, Table
from pipetune.utilities.wording import shortened

_QUERIES_SHOWN, _SHOWN_CHARACTERS = 25, 200


def explain(
    qrels: Qrels, candidates: Candidates, scores: Scores, queries: Mapping[str, str], documents: Mapping[str, str]
) -> Findings:
    ours, before = metrics.per_query(qrels, scores), metrics.first_stage(qrels, candidates)
    if not ours:
        return Findings()
    names, values = list(metrics.MEASURES), np.array([list(own.values()) for own in ours.values()])
    findings = Findings("First stage", metrics.means(before))
    findings.intervals = bootstrap(len(values), lambda rows: dict(zip(names, values[rows].mean(0))))
    compared = {"re-ranked": metrics.means(ours), **({"first stage": findings.baseline} if before else {})}
    lines = [[run, *(f"{own[name]:.4f}" for name in names)] for run, own in compared.items()]
    findings.samples = Table(f"Over {len(ours):,} judged queries of {candidates.path}", ["", *names], lines)

    def gain(query: str) -> float:
        return ours[query]["ndcg_at_20"] - (before[query]["ndcg_at_20"] if before else 0)

    rows = [
        [
            *(query, shortened(queries[query], _SHOWN_CHARACTERS), ours[query]["ndcg_at_20"]),
            *([before[query]["ndcg_at_20"]] if before else []),
            shortened(documents[max(scores[query], key=scores[query].__getitem__)], _SHOWN_CHARACTERS),
        ]
        for query in sorted(ours, key=gain)[:_QUERIES_SHOWN]
    ]
    columns = ["query", "text", "nDCG@20", *["first stage"] * bool(before), "ranked first"]
    findings.tables.append(Table("Weakest queries", columns, rows))
    return findings
