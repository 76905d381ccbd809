"""Training and applying rankers."""

import numpy as np
import pytest
import transformers

import pipetune
from pipetune import cli
from pipetune.run.setup import set_up
from tests import kit
from tests.data_utils.file_samples import read_candidates

CEDR = ("cedr_knrm", "cedr_pacrr", "cedr_drmm")


@pytest.mark.slow
@pytest.mark.parametrize("ranker", ["vanilla_bert", *CEDR])
def test_gradients_agree_for_one_numpy_stage_and_three_others(options, tmp_path, ranker):
    changes = kit.ranking(tmp_path, ranker)
    expected = kit.raw_gradients(options(**changes, **kit.exact(1), packing=False, fused_kernels=False))
    staged = kit.raw_gradients(
        options(**changes, **kit.exact(3, grad_acc_steps_per_replica=3), xla=ranker == "cedr_pacrr")
    )
    assert expected["bert.embeddings.word_embeddings.weight"].any()
    kit.assert_close(*kit.without_noise(staged, expected), relative=1e-3)


def test_the_loss_is_cedrs_and_pairs_follow_the_judgements(options, tmp_path):
    changes = kit.ranking(tmp_path)
    with kit.started(options(**{**changes, "valid_run": changes["train_pairs"]})) as (setup, engine):
        scores, pairs = (
            setup.task.evaluate("validation", engine).outputs,
            setup.task._candidates["train"].pairs,
        )
        drawn = [[pairs[index] for index in divmod(e, len(pairs))] for u in range(5) for e in setup.order.examples(u)]
        margins = np.array([scores[query][good] - scores[query][bad] for (query, good), (_, bad) in drawn[:8]])
        (report,) = kit.fit(setup, engine, 0, 1)
    assert (report.loss, report.correct) == pytest.approx((np.mean(1 / (1 + np.exp(margins))), sum(margins > 0)))
    assert all(a[0] == b[0] and a[1] in ("d2", "d4", "d6") and b[1] not in ("d2", "d4", "d6") for a, b in drawn)
    assert sorted(good[0] for good, _ in drawn[:5]) == ["q1", "q2", "q3", "q4", "q5"]


@pytest.mark.slow
def test_a_pretrained_cross_encoder_works_as_it_is(tmp_path):
    name, sample = "cross-encoder/ms-marco-MiniLM-L6-v2", kit.ROOT / "configs/samples/household"
    rows = pipetune.predict(name, sample / "validation.run", datafiles=sample / "texts.tsv")
    texts = dict(line.split("\t")[1:] for line in (sample / "texts.tsv").read_text().splitlines())
    pairs = [[texts[row[kind]] for row in rows] for kind in ("query", "document")]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(*pairs, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits[:, 0]
    assert len(rows) == len((sample / "validation.run").read_text().splitlines())
    np.testing.assert_allclose([row["score"] for row in rows], expected.detach(), atol=1e-4, rtol=0)


@pytest.mark.slow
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
    written, saved = (read_candidates(str(path)) for path in (tmp_path / "out", run / "predictions/validation.run"))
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
    start = set_up(second).task.initial_weights()
    assert all(name.startswith("cedr_knrm.") for name in start.new)
    assert all((value == kit.exported(run)[name]).all() for name, value in start if name not in start.new)
    results = pipetune.train(second)
    scored = pipetune.evaluate(
        results["run_dir"], changes["valid_run"], datafiles=changes["datafiles"], qrels=changes["qrels"]
    )
    assert scored == results.get("in_sample", results)["validation"]


def test_having_no_query_to_train_on_is_an_error(options, tmp_path):
    changes = kit.ranking(tmp_path)
    (tmp_path / "train_pairs").write_text("q0 d1\nq0 d2\nq1 d2\n")
    with pytest.raises(pipetune.UserError, match="1 have no relevant candidate, and 1 have no other"):
        set_up(options(**changes))


@pytest.mark.slow
def test_the_default_metric_sees_the_order_of_eight_candidates(options, tmp_path):
    results = pipetune.train(options(**kit.ranking(tmp_path), num_epochs=6, **{"validation.every": "epoch"}))
    by_epoch = [record["val_ndcg_at_20"] for record in kit.read_records(results["run_dir"]) if "val_map" in record]
    saved = results.get("in_sample", results)["validation"]
    assert list(saved)[1] == "ndcg_at_20"
    assert saved["ndcg_at_20"] == max(by_epoch) > by_epoch[0]


@pytest.mark.slow
def test_a_metric_that_no_order_changes_does_not_choose_the_weights(options, tmp_path, capsys):
    changes = {**kit.ranking(tmp_path), "num_epochs": 3, "validation.every": "epoch", "validation.metric": "p_at_20"}
    trained = pipetune.train(options(**changes))["train"]
    assert trained["exported_update"] == trained["updates"] == 15
    assert "no order of the validation candidates changes p_at_20" in "".join(capsys.readouterr())
    with pytest.raises(pipetune.UserError, match="patience would stop the run whatever it learns"):
        set_up(options(**changes, **{"validation.patience": 1}))


@pytest.mark.slow
def test_losing_to_the_first_stage_is_warned_of(options, tmp_path, capsys):
    changes = {**kit.ranking(tmp_path), "pairs_per_epoch": 8}
    perfect = [f"q{query} Q0 d{row} 0 {int(row in (2, 4, 6))} first\n" for query in (6, 7, 8) for row in range(8)]
    (tmp_path / "valid_run").write_text("".join(perfect))
    run = pipetune.train(options(**changes))["run_dir"]
    printed = " ".join("".join(capsys.readouterr()).split())
    assert 'loses to the baseline "First stage": ndcg_at_20' in printed
    assert "Keep the first stage's order" in printed
    pipetune.evaluate(run, changes["valid_run"], datafiles=changes["datafiles"], qrels=changes["qrels"])
    assert "loses to the first stage" in capsys.readouterr().err


def test_a_query_whose_text_is_trained_on_is_not_unseen(options, tmp_path, capsys):
    changes = {**kit.ranking(tmp_path), "pairs_per_epoch": 8}
    texts = tmp_path / "datafiles"
    lines = texts.read_text().split("\n")
    lines[7] = lines[2].replace("q2", "q7")
    texts.write_text("\n".join(lines))
    results = pipetune.train(options(**changes))
    assert "1 validation queries are also trained on" in "".join(capsys.readouterr())

    run = tmp_path / "valid_run"
    run.write_text("".join(line for line in run.read_text().splitlines(True) if not line.startswith("q7")))
    alone = pipetune.evaluate(results["run_dir"], run, datafiles=texts, qrels=changes["qrels"])
    unseen = results["unseen"]["validation"]
    assert unseen["rows"] == 2
    assert unseen["ndcg_at_20"] == pytest.approx(alone["ndcg_at_20"])


@pytest.mark.parametrize(("ranker", "most_chunks"), [("vanilla_bert", 16), ("cedr_knrm", 4)])
def test_training_reads_all_of_a_long_document_in_bounded_memory(options, tmp_path, ranker, most_chunks):
    changes = {**kit.ranking(tmp_path, ranker), "num_epochs": 10}
    del changes["max_document_length"]
    texts = tmp_path / "datafiles"
    texts.write_text(texts.read_text().replace("doc\td2\t", "doc\td2\t" + "the " * 900 + "blue "))
    setup = set_up(options(**changes))
    updates = range(len(setup.order))
    examples = [example for update in updates for example in setup.order.examples(update).tolist()]
    assert max(len(setup.task.collator.sizes(example)) for example in examples) <= setup.workload.most_segments
    assert setup.workload.most_segments <= 2 * most_chunks
    batches = (batch for update in updates for share in setup.feed.micro_batches(update, [0]) for batch in share)
    assert any((batch.inputs["token_ids"] == kit.VOCABULARY.index("blue")).any() for batch in batches)
