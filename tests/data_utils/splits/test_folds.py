"""Which rows make each fold, and what a fold's run may see."""

from collections import Counter

import pytest

from pipetune.data_utils.splits.folds import assign_folds
from pipetune.data_utils.splits.text_pairs import load_text_pairs
from pipetune.options.training import Options
from tests.data_utils.file_samples import as_csv, labels_of, load, refusal, save, save_labels, warnings_in


def each_fold(path, count, run=None, **data):
    return [load(path, run={"folds": count, "fold": fold + 1, **(run or {})}, **data) for fold in range(count)]


def test_every_row_is_held_out_once_and_neither_trained_nor_validated_on_there(tmp_path):
    path = save_labels(tmp_path, "a" * 40 + "b" * 16 + "c" * 4)
    whole = load(path, run={"folds": 4}, validation_fraction=0.2)
    assert whole.phases[0].ids == load(path, validation_fraction=0.2).phases[0].ids
    for number, dataset in enumerate(each_fold(path, 4, validation_fraction=0.2), 1):
        validation, test = dataset.held_out.values()
        assert Counter(labels_of(dataset, test)) == {"a": 10, "b": 4, "c": 1}
        assert test.ids == [str(row) for row in range(60) if whole.folds[row] == number]
        assert len(validation) == 9
        assert sorted(map(int, dataset.phases[0].ids + validation.ids + test.ids)) == list(range(60))


def test_the_folds_of_a_seed_never_change():
    assert assign_folds(range(9), "aaaaabbbb", 3, seed=1).tolist() == [1, 3, 2, 3, 2, 1, 2, 3, 1]


def test_the_split_seed_fixes_the_folds(tmp_path):
    path = save_labels(tmp_path, "ab" * 10)
    first, second = (load(path, run={"folds": 2, "seed": seed}).folds.tolist() for seed in (0, 1))
    assert first != second
    assert load(path, run={"folds": 2, "seed": 1}, split_seed=0).folds.tolist() == first


def test_a_rare_class_is_warned_of_and_stays_in_every_label_space(tmp_path, caplog):
    path = save_labels(tmp_path, "aaaabbbbc")
    assert sorted(Counter(load(path, run={"folds": 4}).folds).values()) == [2, 2, 2, 3]
    assert "fewer rows than the 4 folds, so some folds are scored without them: 'c'" in warnings_in(caplog)
    assert {dataset.labels.names for dataset in each_fold(path, 4)} == {("a", "b", "c")}


def test_amounts_and_rare_labels_are_spread_over_the_folds(tmp_path):
    for dataset in each_fold(save_labels(tmp_path, [number + 0.5 for number in range(30)]), 3):
        assert [amount // 3 for amount in labels_of(dataset, dataset.held_out["test"])] == list(range(10))
    for dataset in each_fold(save_labels(tmp_path, ["a|b"] * 9 + ["a|c"] * 3 + ["a"] * 6), 3, problem="multi_label"):
        assert dataset.held_out["test"].targets.sum(0).tolist() == [6, 3, 1]


def test_equal_texts_share_a_fold_whatever_their_case_and_label(tmp_path):
    rows = [[text, label] for n in range(12) for text, label in ((f"text no {n}", "a"), (f"Text  NO {n}", "b"))]
    folds = load(save(tmp_path, as_csv([["text", "label"], *rows])), run={"folds": 3}).folds.tolist()
    assert folds[::2] == folds[1::2]
    assert Counter(folds) == {1: 8, 2: 8, 3: 8}


def test_equal_sources_share_a_fold_whatever_their_target(tmp_path):
    rows = [[f"source no {n}", f"{wording} {n}"] for n in range(12) for wording in ("one target", "another")]
    data = {"train_file": save(tmp_path, as_csv([["source", "target"], *rows]))}
    dataset = load_text_pairs(Options(task="text_to_text", data=data, folds=3, fold=2))
    assert list(dataset.held_out) == ["validation", "test"]
    assert list(Counter(dataset.held_out["test"].texts[0]).values()) == [2] * 4


def test_a_folds_texts_leave_the_validation_file_and_later_phases(tmp_path):
    path, test = save_labels(tmp_path, "ab" * 6), save_labels(tmp_path, "abc", "test.csv")
    for dataset in each_fold(path, 3, validation_file=path, test_file=test):
        assert dataset.held_out["validation"].ids == dataset.phases[0].ids
        assert (len(dataset.phases[0]), len(dataset.held_out["test"]), len(dataset.labels.names)) == (8, 4, 3)
    for dataset in each_fold(path, 3, {"later_phases": [{"train_file": path}]}):
        assert dataset.phases[1].ids == dataset.phases[0].ids


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"folds": 5}, "has only 4 different texts, and each fold needs one of its own. Lower --folds to 4"),
        ({"folds": 2, "fold": 3}, "Set --fold to one of 1 to 2"),
        ({"fold": 1}, "Add --folds"),
    ],
)
def test_impossible_numbers_are_refused(tmp_path, run, message):
    assert message in refusal(save_labels(tmp_path, "abab"), run=run)


def test_a_phase_that_some_fold_would_empty_is_refused_at_once(tmp_path):
    path = save_labels(tmp_path, "abab")
    phase = save(tmp_path, "".join(path.read_text().splitlines(keepends=True)[:2]), "phase.csv")
    assert "all its texts are held out in fold" in refusal(
        path, run={"folds": 2, "later_phases": [{"train_file": phase}]}
    )
