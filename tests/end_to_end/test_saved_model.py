"""With no option, a classifier's run saves the right weights, and every runtime decides with them as the run did."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import pipetune
from pipetune.cli import main
from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.run.scoring import Learning, Scored
from pipetune.run.setup import set_up
from pipetune.tasks.classification import metrics
from pipetune.tasks.classification.scorer import ClassificationScorer
from pipetune.tasks.scorer import ScoredRows
from tests import kit

EACH_EPOCH = {"validation.every": "epoch"}
RATES = "optimizer_opts.learning_rate"
TWO_CLASSES = LabelSpace("single_label", ("a", "b"))


def with_rare_class(folder, common="ok"):
    rows = kit.made_up_rows(400, 0, (common,))
    for row in rows[::100]:
        row.update(text=f"blue blue green {row['text'][4:12]}", label="fraud")
    return {"data.train_file": kit.write_rows(folder / "train.csv", rows), "data.validation_file": []}


@pytest.mark.slow
def test_rows_that_lack_a_class_do_not_choose_the_weights(options, tmp_path, capsys):
    recipe = {"num_epochs": 6, "global_batch.size": 32, **EACH_EPOCH}
    results = pipetune.train(options(**with_rare_class(tmp_path), **recipe))
    assert results["validation"]["per_class"]["fraud"]["rows"] == 0
    assert results["train"]["exported_update"] == results["train"]["updates"]
    assert "F1 is that of 'fraud'" in capsys.readouterr().out
    assert not results["failed"] and "cannot show" in results["warnings"][0]
    assert "None of these rows has 'fraud'" in results["notes"]["validation"][0]


def test_no_whole_class_is_called_wrong(options, tmp_path):
    rows = kit.made_up_rows(200, 0, ("ok",))
    for row in rows[::50]:
        row["label"] = "fraud"
    files = {"data.train_file": kit.write_rows(tmp_path / "train.csv", rows), "data.validation_file": []}
    results = pipetune.train(options(**files))
    assert not Path(results["run_dir"], "suspect_labels.csv").exists()


@pytest.mark.slow
def test_a_tie_goes_to_the_lower_loss(options):
    results = pipetune.train(options(num_epochs=14, **EACH_EPOCH, **{f"{RATES}.max_learning_rate": 0.01}))
    validations = [record for record in kit.read_records(results["run_dir"]) if "val_accuracy" in record]
    best = max(record["val_accuracy"] for record in validations)
    tied = [record for record in validations if record["val_accuracy"] == best]
    lowest_loss = min(tied, key=lambda record: record["val_loss"])
    assert lowest_loss is not tied[0]
    assert results["train"]["exported_update"] == lowest_loss["update"]


@pytest.mark.slow
def test_a_model_that_has_learnt_nothing_is_announced_as_a_failure(options, tmp_path, capsys):
    classes = ("common", "common", "common", "rare")
    files = {
        f"data.{split}_file": kit.write_rows(
            tmp_path / f"{split}.csv",
            [{"text": row["text"].split(" ", 1)[1] + " ." * seed, "label": row["label"]} for row in rows],
        )
        for seed, split in enumerate(["train", "validation"])
        for rows in [kit.made_up_rows(80, seed, classes)]
    }
    results = pipetune.train(options(**files))
    assert results["failed"] and results["warnings"][0].startswith("The model has learnt nothing")
    printed = capsys.readouterr().out
    assert printed.index("has learnt nothing") < printed.index("validation (80 rows)")
    assert 'class="failure">The model has learnt nothing' in Path(results["run_dir"], "report.html").read_text()


def learning(labels, targets, outcomes, groups=None):
    groups = np.arange(len(targets)) if groups is None else groups
    scorer = ClassificationScorer(ScoredRows(list(targets), groups, np.zeros(len(targets), bool)), labels, targets)
    found = Learning.of(Scored(scorer, outcomes, metrics.metric_names(labels)))
    return found.has_failed, found.is_shown


@pytest.mark.parametrize(("rows", "rare", "groups"), [(20, 1, 20), (90, 1, 90), (30, 12, 1), (200, 2, 200)])
def test_a_perfect_model_never_fails(rows, rare, groups):
    targets = (np.arange(rows) < rare).astype(int)
    has_failed, _ = learning(TWO_CLASSES, targets, np.eye(2)[targets], np.arange(rows) % groups)
    assert not has_failed


def test_guessing_mostly_fails_and_is_not_taken_for_learning():
    random = np.random.RandomState(0)
    trials = [learning(TWO_CLASSES, random.randint(2, size=45), random.randn(45, 2)) for _ in range(60)]
    failed, shown = np.mean(trials, 0)
    assert failed > 0.8 and shown < 0.05
    regression = LabelSpace("regression", ("score",))
    assert not any(learning(regression, random.randn(14), random.randn(14, 1))[1] for _ in range(20))


@pytest.mark.slow
def test_a_run_has_failed_if_its_folds_have(options, tmp_path):
    rows = [{"text": f"river x{n}", "label": "ab"[n % 2]} for n in range(60)]
    files = {"data.train_file": kit.write_rows(tmp_path / "a.csv", rows), "data.validation_file": []}
    results = pipetune.train(options(**files, folds=2, **{"data.validation_fraction": 0}))
    assert results["failed"] and results["warnings"] == ["The model has learnt nothing in 2 of the 2 folds."]


@pytest.mark.slow
def test_a_model_that_has_learnt_is_not(options):
    results = pipetune.train(options(num_epochs=12, **{f"{RATES}.max_learning_rate": 0.01}))
    assert (results["failed"], results["warnings"]) == (False, [])


@pytest.mark.slow
@pytest.mark.parametrize("labels", [("a", "b", "c"), ("a;b", "b;c", "a;c"), (0.5, 1.5, 2.25)])
@pytest.mark.parametrize("extra", [{}, {"lora.rank": 2}, {"is_sentence_encoder": True}], ids=str)
def test_giving_an_option_the_value_that_it_would_have_had_changes_nothing(tmp_path, labels, extra):
    extra = dict(extra)
    model = kit.write_small_bert(tmp_path / "model")
    if extra.pop("is_sentence_encoder", False):
        kit.as_sentence_encoder(model)
    values = {"model": model, "data.train_file": kit.write_rows(tmp_path / "a.csv", kit.made_up_rows(40, 0, labels))}
    plain = set_up(pipetune.load_options(**values, **extra))
    resolved = plain.options
    rates = resolved.optimizer_opts.learning_rate
    spelt_out = {
        "lr": rates.max_learning_rate,
        f"{RATES}.head_learning_rate": rates.head_learning_rate,
        **{name: getattr(resolved, name) for name in ("num_epochs", "max_seq_length", "pooling", "head_start")},
        "batch_size": 32,
        "validation.metric": plain.leading_metric,
    }
    for name, value in spelt_out.items():
        given = set_up(pipetune.load_options(**values, **extra, **{name: value})).options.model_dump()
        given["validation"]["metric"] = None
        assert given == resolved.model_dump(), name


def test_the_head_keeps_its_higher_rate_at_any_rate(model, files):
    def head_rate(rate):
        options = pipetune.load_options(model=model, lr=rate, **{"data.train_file": files["train_file"]})
        return set_up(options).options.optimizer_opts.learning_rate.head_learning_rate

    assert [head_rate(rate) for rate in (1e-4, 4e-4, 5e-4, 1e-3, 2e-2)] == [1e-3, 4e-3, 5e-3, 5e-3, 2e-2]


def logits_elsewhere(run, texts, folder):
    """Returns those of plain transformers and of bare ONNX Runtime, each with its own folder's tokenizer."""
    import onnxruntime
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = Path(run, "model")
    inputs = AutoTokenizer.from_pretrained(model)(texts, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        by_transformers = AutoModelForSequenceClassification.from_pretrained(model)(**inputs).logits.numpy()
    assert main(["export", "--model", str(run), "--output", str(folder)]) == 0
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, truncation=True, return_tensors="np")
    return by_transformers, session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})[0]


@pytest.mark.slow
@pytest.mark.parametrize("labels", [("a", "b", "c"), ("a;b", "b", "c", "a", "b;d", "d")], ids=["classes", "labels"])
@pytest.mark.parametrize("extra", [{}, {"lora.rank": 2, "data.train_on_held_out": True}], ids=["plain", "refitted"])
def test_transformers_and_onnx_runtime_decide_as_the_run_does(options, tmp_path, labels, extra):
    """The run cuts most of these texts, which the saved tokenizer must do too."""
    from scipy import special

    rows = {split: kit.made_up_rows(60, seed, labels) for seed, split in enumerate(["train", "validation", "test"])}
    files = {f"data.{split}_file": kit.write_rows(tmp_path / f"{split}.csv", rows[split]) for split in rows}
    results = pipetune.train(options(**files, **extra, num_epochs=3, max_seq_length=9))
    assert results["calibration"]["temperature"] != 1
    assert ("thresholds" in results["calibration"]) == (";" in labels[0])
    settings = json.loads(Path(results["run_dir"], "model/config.json").read_text())["pipetune"]
    assert not {"temperature", "thresholds"} & settings.keys()

    predicted = kit.read_rows(Path(results["run_dir"], "predictions/test.csv"))
    names = np.array([column[5:] for column in predicted[0] if column.startswith("prob_")])
    probabilities = np.array([[float(row[f"prob_{name}"]) for name in names] for row in predicted])
    for logits in logits_elsewhere(results["run_dir"], [row["text"] for row in rows["test"]], tmp_path / "onnx"):
        if "thresholds" in results["calibration"]:
            assert [";".join(names[row > 0]) for row in logits] == [row["prediction"] for row in predicted]
            assert special.expit(logits) == pytest.approx(probabilities, abs=1e-4)
        else:
            assert names[logits.argmax(1)].tolist() == [row["prediction"] for row in predicted]
            assert special.softmax(logits, 1) == pytest.approx(probabilities, abs=1e-4)


def told_by_their_end(count, seed):
    """The model reads 32 tokens at a time, and the texts have about 50 that say nothing."""
    random = np.random.RandomState(seed)
    ends = {"warm": "red red red red", "cool": "blue blue blue blue"}
    labels = ["warm", "cool"] * (count // 2)
    return [{"text": " ".join([*random.choice(kit.WORDS[3:], 50), ends[label]]), "label": label} for label in labels]


@pytest.mark.slow
def test_long_texts_are_read_to_their_end(options, tmp_path):
    files = {
        "data.train_file": kit.write_rows(tmp_path / "train.csv", told_by_their_end(60, 0)),
        "data.validation_file": kit.write_rows(tmp_path / "validation.csv", told_by_their_end(30, 1)),
    }
    results = pipetune.train(options(**files, num_epochs=16))
    assert results["validation"]["accuracy"] > 0.9
    assert yaml.safe_load(Path(results["run_dir"], "config.yml").read_text())["long_texts"] == "windows"
    assert "truncated" not in kit.read_rows(Path(results["run_dir"], "predictions/validation.csv"))[0]


def test_a_text_of_very_many_windows_is_learnt_and_predicted_whole(options, tmp_path):
    start = "stone " * 30 * 40
    rows = [{"text": start + "red", "label": "red"}, *({"text": word, "label": word} for word in ("red", "blue"))]
    files = {"data.train_file": kit.write_rows(tmp_path / "a.csv", rows), "data.validation_file": []}
    given = options(**files, long_texts="windows", do_validation=False)
    examples = set_up(given).task.collator.examples
    assert examples.segment_counts.tolist() == [20, 21, 1, 1]
    assert examples.token_ids[examples.segment_starts[41] - 2] == kit.VOCABULARY.index("red")

    with pipetune.load(pipetune.train(given)["run_dir"]) as predictor:
        red, blue = predictor.predict([start + "red " * 30, start + "blue " * 30])
    assert "truncated" not in red and abs(red["prob_red"] - blue["prob_red"]) > 1e-5


@pytest.mark.slow
def test_rows_that_are_cut_are_marked(options, tmp_path, capsys):
    rows = [{"id": "short", "text": "red river", "label": "red"}, {"id": "long", "text": "red " * 30, "label": "red"}]
    path = kit.write_rows(tmp_path / "test.csv", rows)
    run = pipetune.train(options(max_seq_length=24, **{"data.test_file": path}))["run_dir"]
    assert re.search(r"Warning: 1 row was cut at 24 tokens", capsys.readouterr().out)
    assert [row["truncated"] for row in kit.read_rows(Path(run, "predictions/test.csv"))] == ["False", "True"]
    assert [row["truncated"] for row in pipetune.predict(run, path)] == [False, True]
    assert [row["truncated"] for row in pipetune.predict(run, text=[row["text"] for row in rows])] == [False, True]
    assert "truncated" not in pipetune.predict(run, kit.write_rows(tmp_path / "short.csv", rows[:1]))[0]


@pytest.mark.slow
def test_a_run_that_only_scores_reads_as_the_saved_model_does(options):
    trained = pipetune.train(options(max_seq_length=8))
    scored = pipetune.train(options(model=trained["run_dir"], do_training=False))
    kit.assert_same_scores(scored["validation"], trained["validation"])


@pytest.mark.parametrize("task", [kit.tagging, kit.answering, kit.ranking])
@pytest.mark.parametrize("option", [{"folds": 2}, {"later_phases": [{"train_file": "a"}]}, {"keep_columns": ["id"]}])
def test_an_option_that_a_task_lacks_is_refused(options, tmp_path, task, option):
    (name,) = option
    with pytest.raises(pipetune.UserError, match=f"does not have --{name.replace('_', '-')}"):
        pipetune.train(options(**task(tmp_path), **option, dry_run=True))
