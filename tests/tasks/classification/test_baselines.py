"""The baselines that a run sets beside its scores, and the rows that it doubts."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

import pipetune
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.run.verdict import defeats
from pipetune.tasks.classification import baselines, metrics
from pipetune.tasks.classification.review import Review
from tests import kit

CLASSES = LabelSpace("single_label", ("red", "green", "blue"))


def split(texts, targets):
    columns = texts if isinstance(texts[0], list) else [texts]
    return Split("rows", list(map(str, range(len(targets)))), columns, np.asarray(targets))


def coloured(count, seed):
    """The first word tells the class."""
    return split([row["text"] for row in kit.made_up_rows(count, seed)], np.arange(count) % 3)


def word_score(labels, training, test, metric):
    scores = Review(labels, [training], {"test": test}).baseline_scores("test", [metric])
    return list(scores.values())[1][metric]


def test_no_constant_set_of_labels_beats_the_multi_label_baseline():
    labels, random = LabelSpace("multi_label", tuple("abcde")), np.random.RandomState(0)
    targets = (random.rand(60, 5) < [0.45, 0.4, 0.1, 0.1, 0.05]).astype(np.float32)
    baseline = baselines.constant_scores(labels, targets, targets, metrics.metric_names(labels))
    answers = [np.tile(answer, (60, 1)) for answer in itertools.product([0, 1], repeat=5)]
    assert baseline["accuracy"] == pytest.approx(max(accuracy_score(targets, answer) for answer in answers))
    for kind in ("micro", "macro"):
        best = max(f1_score(targets, answer, average=kind, zero_division=0) for answer in answers)
        assert baseline[f"{kind}_f1"] == pytest.approx(best)
        assert best > 0.25


def test_the_linear_model_learns_each_kind_of_target():
    training, test = coloured(300, 1), coloured(60, 2)
    assert word_score(CLASSES, training, test, "accuracy") == 1
    as_sets = [split(rows.texts, np.eye(4, dtype=np.float32)[rows.targets]) for rows in (training, test)]
    assert word_score(LabelSpace("multi_label", (*CLASSES.names, "never")), *as_sets, "micro_f1") > 0.95
    as_amounts = [split(rows.texts, rows.targets * 100.0) for rows in (training, test)]
    assert word_score(LabelSpace("regression", ("amount",)), *as_amounts, "pearson") > 0.85


def test_it_reads_text_without_spaces_and_what_pairs_share():
    two = LabelSpace("single_label", ("no", "yes"))
    training = split(["这个很好", "这个很差", "服务好极了", "服务太差了"], [1, 0, 1, 0])
    assert word_score(two, training, split(["质量好", "质量差"], [1, 0]), "accuracy") == 1
    random = np.random.RandomState(0)
    firsts = random.choice(kit.WORDS, 400).tolist()
    seconds = [first if index % 2 else random.choice(kit.WORDS) for index, first in enumerate(firsts)]
    pairs = split([firsts, seconds], [int(first == second) for first, second in zip(firsts, seconds)])
    assert word_score(two, pairs.take(range(300)), pairs.take(range(300, 400)), "accuracy") == 1


def test_on_much_data_it_takes_a_sample_and_says_so(monkeypatch):
    monkeypatch.setattr(baselines, "_MOST_ROWS", 200)
    monkeypatch.setattr(baselines, "_MOST_ROWS_TIMES_OUTPUTS", 10)
    scores = Review(CLASSES, [coloured(150, 1), coloured(150, 3)], {"test": coloured(60, 2)})
    assert scores.baseline_scores("test", ["accuracy"])[f"{baselines.WORDS_NAME}, on 200 rows"]["accuracy"] > 0.9


def test_a_test_text_is_shared_with_validation_rows_once_the_head_has_learnt_them(caplog):
    held_out = {"validation": split(["cold", "open"], [0, 1]), "test": split(["open", "seven"], [1, 2])}
    assert not Review(CLASSES, [coloured(9, 1)], held_out).shared_texts().rows
    review = Review(CLASSES, [coloured(9, 1)], held_out, trains_on_held_out=True)
    assert review.shared_texts().rows == [["test", "0", "open", "green", "1", "green"]]
    review.warn_of_shared_texts()
    assert caplog.messages == ["1 of the 2 test rows have the text of a training row, which flatters the score"]


def test_wrong_numbers_are_listed_though_they_are_one_row_in_twenty():
    """Among the rows that are judged they are one in five, too many to stand out from those."""
    rows, amounts = coloured(600, 1), LabelSpace("regression", ("amount",))
    wrong = np.arange(600) % 20 == 0
    training = split(rows.texts, rows.targets + 10.0 * wrong)
    review = Review(amounts, [training], {})
    table = review.suspect_labels(amounts, lambda some: np.array([[int(row_id) % 3.0] for row_id in some.ids]), None)
    assert sorted(int(line[1]) for line in table.rows) == np.flatnonzero(wrong).tolist()


def test_with_very_many_classes_a_sample_of_the_rows_is_checked(monkeypatch):
    monkeypatch.setattr(baselines, "_MOST_LOGITS", 3 * 40)
    training = coloured(300, 1)
    rows, logits = baselines.WordModel(CLASSES, [training]).out_of_fold_logits()
    assert logits.shape == (40, 3)
    np.testing.assert_array_equal(logits.argmax(1), training.targets[rows])


def test_only_a_better_baseline_is_a_defeat():
    results = {
        "test": {"accuracy": 0.7, "mse": 2.0, "pearson": None},
        "baselines": {"test": {"A": {"accuracy": 0.7, "mse": 1.0}, "B": {"accuracy": 0.5, "mse": 3.0, "pearson": 0.1}}},
        "intervals": {"test": {"mse": [0.5, 2.5]}},
    }
    assert defeats(results, "accuracy") == []
    assert '"A": mse 2.0000 against 1.0000, though within the noise' in defeats(results, "mse")[0]
    assert defeats(results, "pearson")[0].endswith('"B": pearson undefined against 0.1000.')


@pytest.mark.slow
def test_a_run_names_its_defeat_the_wrong_labels_and_the_shared_texts(options, tmp_path, capsys):
    training, validation = kit.made_up_rows(300, seed=1), kit.made_up_rows(30, seed=2)
    swapped = [training[index] for index in (3, 60, 150, 222)] + [validation[6]]
    for row in swapped:
        row["label"] = "blue"
    validation[1]["text"] = training[4]["text"]
    files = {
        "data.train_file": kit.write_rows(tmp_path / "train.csv", training),
        "data.validation_file": kit.write_rows(tmp_path / "validation.csv", validation),
    }
    results = pipetune.train(options(**files, total_num_train_samples=8))
    run, printed = Path(results["run_dir"]), capsys.readouterr().out
    scores = {name: own["accuracy"] for name, own in results["baselines"]["validation"].items()}
    assert scores == pytest.approx({"Majority class": 11 / 30, baselines.WORDS_NAME: 29 / 30})
    low, high = results["intervals"]["validation"]["accuracy"]
    assert low < results["validation"]["accuracy"] < high
    assert f'loses to the baseline "{baselines.WORDS_NAME}"' in printed
    assert "Try more --epochs" in printed

    suspects = kit.read_rows(run / "suspect_labels.csv")[:5]
    assert {row["id"] for row in suspects} == {row["id"] for row in swapped}
    assert {(row["label"], row["suggested"]) for row in suspects} == {("blue", "red")}
    assert ("r2-1", "r1-4") in [(row["id"], row["training id"]) for row in kit.read_rows(run / "shared_texts.csv")]
    page = (run / "report.html").read_text()
    for expected in ("r1-222", "Texts that are also trained on", "loses to the baseline", "Accuracy against coverage"):
        assert expected in page
