"""Scores of a run."""

import io

import pytest

from pipetune.tasks.ranking import metrics
from pipetune.tasks.ranking.runs import ranked, write_run
from tests import kit
from tests.data_utils.file_samples import read_candidates, read_qrels


@kit.needs_shared_data
def test_metrics_equal_the_output_of_trec_eval():
    folder = kit.SHARED / "ranking" / "trec_eval"
    ours = metrics.first_stage(read_qrels(str(folder / "qrels.test")), read_candidates(str(folder / "results.test")))
    expected = {tuple(line.split()[:2]): line.split()[2] for line in (folder / "out.test.aq").read_text().splitlines()}
    assert len(ours) == 3
    for query, own in {**ours, "all": metrics.means(ours)}.items():
        assert {n: f"{own[n]:.4f}" for n in own} == {
            n: expected[theirs, query] for n, theirs in metrics.MEASURES.items()
        }


def test_metrics_and_written_ranks_break_ties_alike():
    scores, stream = {"q": {"10": 1.0, "9": 1.0, "a": 0.1 + 0.2}, "unjudged": {"9": 1.0}}, io.StringIO()
    found = metrics.per_query({"q": {"10": 1, "a": -2, "lost": 1}}, scores)
    assert found == {"q": pytest.approx({"p_at_20": 0.05, "ndcg_at_20": 0.38685, "map": 0.25, "mrr": 0.5}, abs=1e-5)}
    assert write_run(stream, ranked(scores)) == 4
    assert stream.getvalue().startswith("q Q0 9 1 1.0 pipetune\nq Q0 10 2 1.0 pipetune\nq Q0 a 3 0.30000000000000004 ")
