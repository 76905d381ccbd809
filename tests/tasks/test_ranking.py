"""Rankers against NumPy and transformers, their files, and whole runs."""

import io
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import pipetune
from pipetune import cli
from pipetune.data_utils import trec
from pipetune.data_utils.packing import Shape
from pipetune.run.setup import set_up
from pipetune.tasks.ranking import metrics
from tests import kit

CEDR = ("cedr_knrm", "cedr_pacrr", "cedr_drmm")


def cedr_in_numpy(ranker, weights, encoder, query, document):
    """One candidate, with no padding anywhere. Queries have at most 4 tokens, and chunks at most 18 - 4 - 3."""
    chunk_size = -(-len(document) // max(1, -(-len(document) // 11))) or 1
    states = []
    for start in range(0, len(document) or 1, chunk_size):
        chunk = document[start : start + chunk_size]
        ids, types = [2, *query, 3, *chunk, 3], [0] * (len(query) + 2) + [1] * (len(chunk) + 1)
        output = encoder(torch.tensor([ids]), token_type_ids=torch.tensor([types]), output_hidden_states=True)
        states.append(torch.cat(output.hidden_states).detach().double().numpy())
    q, d = states[0][:, 1 : 1 + len(query)], np.concatenate([own[:, len(query) + 2 : -1] for own in states], 1)
    c = np.mean([own[-1, 0] for own in states], 0)
    q, d = (x / (np.linalg.norm(x, axis=2, keepdims=True) + 1e-9) for x in (q, d))
    similarity = np.einsum("liw,ljw->lij", q, d)

    def layer(name, x):
        return weights[f"{ranker}.{name}.weight"] @ x + weights[f"{ranker}.{name}.bias"]

    if ranker == "cedr_knrm":
        kernels = zip([*np.linspace(-0.9, 0.9, 10), 1], [0.1] * 10 + [0.001])
        features = [np.log(1e-6 + np.exp(-((similarity - mu) ** 2) / (2 * s**2)).sum(2)).sum(1) for mu, s in kernels]
        return layer("score", np.concatenate([*features, c]))[0]
    if ranker == "cedr_drmm":
        bins = np.floor(10 * (similarity + 1.000001) / 2)
        rows = [np.concatenate([np.log((bins[:, i] == b).sum(1) + 1e-5) for b in range(11)]) for i in range(len(query))]
        return sum(layer("score", np.maximum(layer("first", np.concatenate([row, c])), 0))[0] for row in rows)
    features = np.zeros((4, 3, 2))
    for n in (1, 2, 3):
        padded, filters = np.pad(similarity, [(0, 0), (0, n - 1), (0, n - 1)]), weights[f"{ranker}.ngram_{n}.weight"]
        for i in range(len(query)):
            windows = [padded[:, i : i + n, j : j + n] for j in range(len(document))]
            found = [((filters * own).sum((1, 2, 3)) + weights[f"{ranker}.ngram_{n}.bias"]).max() for own in windows]
            features[i, n - 1] = sorted([*found, 0, 0], reverse=True)[:2]
    hidden = np.maximum(layer("first", np.concatenate([features.ravel(), c])), 0)
    return layer("score", np.maximum(layer("second", hidden), 0))[0]


@pytest.mark.parametrize("ranker", ["vanilla_bert", *CEDR])
def test_scores_follow_the_formula_whatever_shares_the_batch(options, model, tmp_path, ranker):
    with kit.started(options(**kit.ranking(tmp_path, ranker))) as (setup, engine):
        weights, random = kit.snapshot(engine), np.random.RandomState(1)
        for name in weights:  # a new head's biases are zero, which would hide them
            weights[name] += random.rand(*weights[name].shape) * (name.startswith(ranker) and name.endswith("bias")) / 4
        engine.assign("weights", weights.items())
        free = setup.plan.batching
        layouts = free, replace(free, packing=False), replace(free, shape=Shape(rows=5, length=32, slots=3))
        found = [setup.task.score("validation", engine, batching).outputs for batching in layouts]

    encoder = transformers.BertModel.from_pretrained(model).eval()
    texts = dict(line.split("\t")[1:] for line in (tmp_path / "datafiles").read_text().split("\n")[:-1])
    ids = {name: [kit.VOCABULARY.index(word) for word in text.split()] for name, text in texts.items()}
    for query, document in itertools.product(("q6", "q8"), found[0]["q6"]):
        own_query, own_document = ids[query][:4], ids[document][:26]
        if ranker in CEDR:
            expected = cedr_in_numpy(ranker, weights, encoder, own_query, own_document)
        else:
            count = max(1, -(-len(own_document) // (15 - len(own_query))))
            size, pooled = -(-len(own_document) // count), []
            for chunk in (own_document[index * size : (index + 1) * size] for index in range(count)):
                types = torch.tensor([[0] * (len(own_query) + 2) + [1] * (len(chunk) + 1)])
                pooled.append(
                    encoder(torch.tensor([[2, *own_query, 3, *chunk, 3]]), token_type_ids=types).pooler_output
                )
            expected = weights["classifier.weight"][0] @ torch.cat(pooled).mean(0).detach().numpy()
        assert [scores[query][document] for scores in found] == pytest.approx([expected] * 3, abs=2e-4)


@pytest.mark.parametrize("ranker", ["vanilla_bert", *CEDR])
def test_gradients_agree_for_one_and_three_stages(options, tmp_path, ranker):
    changes = kit.ranking(tmp_path, ranker)
    expected = kit.raw_gradients(options(**changes, **kit.exact(1), packing=False))
    staged = kit.raw_gradients(
        options(**changes, **kit.exact(3, grad_acc_steps_per_replica=3), xla=ranker == "cedr_pacrr")
    )
    assert expected["bert.embeddings.word_embeddings.weight"].any()
    kit.assert_close(*kit.without_noise(staged, expected), relative=1e-3)


def test_the_loss_is_cedrs_and_pairs_follow_the_judgements(options, tmp_path):
    changes = kit.ranking(tmp_path)
    with kit.started(options(**{**changes, "valid_run": changes["train_pairs"]})) as (setup, engine):
        scores, pairs = (
            setup.task.score("validation", engine, setup.plan.batching).outputs,
            setup.task._lists["train"].pairs,
        )
        drawn = [[pairs[index] for index in divmod(e, len(pairs))] for u in range(5) for e in setup.order.examples(u)]
        margins = np.array([scores[query][good] - scores[query][bad] for (query, good), (_, bad) in drawn[:8]])
        (report,) = kit.fit(setup, engine, 0, 1)
    assert (report.loss, report.correct) == pytest.approx((np.mean(1 / (1 + np.exp(margins))), sum(margins > 0)))
    assert all(a[0] == b[0] and a[1] in ("d2", "d4", "d6") and b[1] not in ("d2", "d4", "d6") for a, b in drawn)
    assert sorted(good[0] for good, _ in drawn[:5]) == ["q1", "q2", "q3", "q4", "q5"]


@kit.needs_shared_data
def test_metrics_equal_the_output_of_trec_eval():
    folder = kit.SHARED / "ranking" / "trec_eval"
    ours = metrics.first_stage(
        trec.read_qrels(str(folder / "qrels.test")), trec.read_candidates(str(folder / "results.test"))
    )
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
    assert trec.write_run(stream, trec.ranked(scores)) == 4
    assert stream.getvalue().startswith("q Q0 9 1 1.0 pipetune\nq Q0 10 2 1.0 pipetune\nq Q0 a 3 0.30000000000000004 ")


def test_a_pretrained_cross_encoder_works_as_it_is(tmp_path):
    name, sample = "cross-encoder/ms-marco-MiniLM-L6-v2", kit.ROOT / "configs/samples/household"
    rows = pipetune.predict(name, sample / "validation.run", datafiles=sample / "texts.tsv")
    texts = dict(line.split("\t")[1:] for line in (sample / "texts.tsv").read_text().splitlines())
    pairs = [[texts[row[kind]] for row in rows] for kind in ("query", "document")]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(*pairs, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits[:, 0]
    assert len(rows) == len((sample / "validation.run").read_text().splitlines())
    np.testing.assert_allclose([row["score"] for row in rows], expected.detach(), atol=1e-4, rtol=0)


def test_train_with_cedrs_flags_then_rerank_and_go_on_with_a_cedr_head(options, tmp_path, capsys):
    changes = {**kit.ranking(tmp_path), "num_epochs": 8, "validation.every": "epoch", "validation.metric": "map"}
    run = tmp_path / "run"
    assert cli.main(["train", *options.flags(**changes), "--model_out_dir", str(run), "--stop_after_updates", "3"]) == 0
    assert "5 queries are trained on; 1 have no relevant candidate" in capsys.readouterr().out
    validation = pipetune.train({"resume": run})["validation"]
    assert (validation["rows"], validation["queries"]) == (24, 3)
    assert validation["map"] > 0.9 > 0.5 > validation["first_stage"]["map"]
    assert "First stage" in (run / "report.html").read_text()

    flags = ["--datafiles", changes["datafiles"], "--run", changes["valid_run"], "--model_weights", str(run)]
    assert cli.main(["predict", *flags, "--ranker", "vanilla_bert", "--out_path", str(tmp_path / "out")]) == 0
    written, saved = (
        trec.read_candidates(str(path)) for path in (tmp_path / "out", run / "predictions/validation.run")
    )
    assert (written.pairs, written.first_stage) == (saved.pairs, pytest.approx(saved.first_stage, abs=1e-5))
    assert ("q6", "d0") in written.pairs  # the empty document

    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        run / "model", output_loading_info=True
    )
    texts = dict(line.split("\t")[1:] for line in (tmp_path / "datafiles").read_text().split("\n")[:-1])
    logit = model(
        **transformers.AutoTokenizer.from_pretrained(run / "model")(texts["q6"], texts["d3"], return_tensors="pt")
    )
    assert not any(report.values())
    assert logit.logits.item() == pytest.approx(saved.first_stage[saved.pairs.index(("q6", "d3"))], abs=1e-4)

    second = options(**{**changes, "ranker": "cedr_knrm", "num_epochs": 1}, initial_bert_weights=str(run))
    start = set_up(second).task.starting_weights()
    assert all(name.startswith("cedr_knrm.") for name in start.new)
    assert all((value == kit.exported(run)[name]).all() for name, value in start if name not in start.new)
    results = pipetune.train(second)
    scored = pipetune.evaluate(
        results["run_dir"], changes["valid_run"], datafiles=changes["datafiles"], qrels=changes["qrels"]
    )
    assert scored == results["validation"]


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("valid_run", "q6 Q0 d99 1 1 x", "valid_run, line 25: no data file has the doc 'd99'"),
        ("train_pairs", "q99 d1", "train_pairs, line 49: no data file has the query 'q99'"),
        ("valid_run", "q6 Q0 d1 1 1 x", "line 25: .*'d1' is a candidate for the query 'q6' already, in line 2"),
        ("valid_run", "q6 d1", "line 25 has 2 fields"),
        ("valid_run", "q1 Q0 d1 1 high x", "line 25: the score is 'high'"),
        ("qrels", "q1 0 d1", "qrels, line 25 has 3 fields"),
        ("qrels", "q1 0 d2 0", "line 25: .*another grade"),
        ("qrels", "q1 0 d1 0.5", "line 25: the grade is 0.5"),
        ("datafiles", "d9\tsome text", "datafiles, line 18 begins with"),
    ],
)
def test_a_bad_line_is_named(options, tmp_path, file, line, message):
    changes = kit.ranking(tmp_path)
    (tmp_path / file).write_text((tmp_path / file).read_text() + line)
    with pytest.raises(pipetune.UserError, match=message):
        set_up(options(**changes))


def test_having_no_query_to_train_on_is_an_error(options, tmp_path):
    changes = kit.ranking(tmp_path)
    (tmp_path / "train_pairs").write_text("q0 d1\nq0 d2\nq1 d2\n")
    with pytest.raises(pipetune.UserError, match="1 have no relevant candidate, and 1 have no other"):
        set_up(options(**changes))


def test_files_saved_on_windows_read_the_same(options, tmp_path):
    changes = kit.ranking(tmp_path)
    expected = set_up(options(**changes)).task.fingerprint()
    for name, encoding in [("datafiles", "utf-16"), ("qrels", "utf-8-sig"), ("valid_run", "utf-8-sig")]:
        lines = [line.rstrip() for line in Path(changes[name]).read_text().splitlines()]  # drops the empty text's tab
        Path(changes[name]).write_bytes("\r\n".join(["", *lines, "", ""]).encode(encoding))
    assert set_up(options(**changes)).task.fingerprint() == expected
