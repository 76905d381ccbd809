"""Training, validation and test rows, and later phases."""

from collections import Counter
from pathlib import Path

import pytest

from pipetune.data_utils.dataset import LabelSpace
from tests.data_utils.file_samples import TICKETS_CSV, labels_of, load, refusal, save, save_labels, warnings_in

SHARED = Path(__file__).parents[3] / "shared" / "data"


def test_validation_is_a_seeded_stratified_share(tmp_path):
    path = save_labels(tmp_path, "a" * 150 + "b" * 40 + "c" * 10)
    dataset = load(path, validation_fraction=0.1)
    train, validation = dataset.phases[0], dataset.held_out["validation"]
    assert Counter(labels_of(dataset, validation)) == {"a": 15, "b": 4, "c": 1}
    assert sorted(map(int, train.ids + validation.ids)) == list(range(200))
    assert validation.ids == sorted(validation.ids, key=int)
    assert load(path, validation_fraction=0.1, run={"do_training": False}).held_out["validation"].ids == validation.ids
    assert load(path, validation_fraction=0.1, run={"seed": 1}).held_out["validation"].ids != validation.ids


@pytest.mark.parametrize("cells", [list("aaaabbc"), ["a|b", "b|c", "a|c", "a", "a", "c|d", "d|a"]])
@pytest.mark.parametrize("seed", range(5))
def test_every_label_keeps_a_training_row(tmp_path, cells, seed):
    dataset = load(save_labels(tmp_path, cells), validation_fraction=0.9, run={"seed": seed})
    assert {name for names in labels_of(dataset) for name in names} == set(dataset.labels.names)
    assert len(dataset.held_out["validation"]) > 0


def test_a_regression_is_validated_over_its_whole_range(tmp_path):
    dataset = load(save_labels(tmp_path, [number + 0.5 for number in range(100)]), validation_fraction=0.1)
    assert [amount // 10 for amount in labels_of(dataset, dataset.held_out["validation"])] == list(range(10))


def test_nothing_is_held_out_unless_it_is_wanted_and_possible(tmp_path, caplog):
    path = save_labels(tmp_path, "ab" * 10)
    assert not load(path, validation_fraction=0).held_out
    assert not load(
        path, validation_fraction=0.5, test_file=path, run={"do_validation": False, "do_test": False}
    ).held_out
    assert not load(save_labels(tmp_path, "ab"), validation_fraction=0.5).held_out
    assert "too few rows" in warnings_in(caplog)


@pytest.mark.parametrize("cells", [["", ""], ["-1", "-1"], ["?", "?"], ["a", ""]])
def test_test_rows_without_all_their_labels_are_kept_unscored(tmp_path, cells):
    dataset = load(save_labels(tmp_path, "ab"), test_file=save_labels(tmp_path, cells, "test.csv"))
    test = dataset.held_out["test"]
    assert (dataset.labels.names, test.ids, test.targets) == (("a", "b"), ["0", "1"], None)


def test_minus_one_is_a_class_where_training_has_it(tmp_path):
    dataset = load(save_labels(tmp_path, [-1, 1]), test_file=save_labels(tmp_path, [-1], "test.csv"))
    assert labels_of(dataset, dataset.held_out["test"]) == ["-1"]


def test_an_empty_text_is_left_out_of_training_but_predicted(tmp_path, caplog):
    path = save(tmp_path, "text,label\nNA,a\n,a\nnull,b\n")
    dataset = load(path, test_file=path)
    assert (dataset.phases[0].ids, dataset.phases[0].texts) == (["0", "2"], [["NA", "null"]])
    assert dataset.held_out["test"].texts == [["NA", "", "null"]]
    assert f"1 row without a text, left out: {path}, line 3" in warnings_in(caplog)


def test_unlabelled_rows_alone_need_a_fine_tuned_model(tmp_path):
    settings = {"test_file": save(tmp_path, "text\nsome words\n"), "run": {"do_training": False}}
    known = LabelSpace("single_label", ("a", "b"))
    assert load(known=known, **settings).labels is known
    assert "not fine-tuned" in refusal(**settings)


def test_missing_splits_are_named(tmp_path):
    path = save(tmp_path, TICKETS_CSV)
    assert "--data.train-file" in refusal(validation_file=path)
    assert "--data.test-file" in refusal(path, run={"do_test": True})


def test_a_phase_on_the_validation_file_leaves_a_share_of_it_untrained(tmp_path):
    validation = save_labels(tmp_path, "ab" * 19 + "cc", "dev.csv")
    run = {"later_phases": [{"train_file": validation}]}
    dataset = load(save_labels(tmp_path, "ab"), validation_file=validation, validation_fraction=0.1, run=run)
    held, phase = dataset.held_out["validation"], dataset.phases[1]
    assert sorted(labels_of(dataset, held)) == list("aabb")
    assert (len(phase), set(held.texts[0]) & set(phase.texts[0])) == (36, set())
    assert not load(save_labels(tmp_path, "ab"), validation_file=validation, run=run).held_out


def test_validation_rows_that_a_phase_trains_on_are_not_validated(tmp_path):
    validation = save_labels(tmp_path, "ab" * 5, "dev.csv")
    phase = save(tmp_path, "".join(validation.read_text().splitlines(keepends=True)[:5]), "phase.csv")
    run = {"later_phases": [{"train_file": phase}]}
    dataset = load(save_labels(tmp_path, "ab"), validation_file=validation, validation_fraction=0.1, run=run)
    assert (dataset.held_out["validation"].ids, len(dataset.phases[1])) == (list("456789"), 4)


@pytest.mark.parametrize(("file", "name"), [("May tickets (2).csv.gz", "May-tickets-2"), ("train.csv", "support")])
def test_the_name_is_safe_for_a_folder(tmp_path, file, name):
    (tmp_path / "support").mkdir()
    assert load(save(tmp_path / "support", TICKETS_CSV, file)).name == name


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data sets in ../shared/data")
@pytest.mark.parametrize(
    ("train", "test", "problem", "labels", "texts", "sizes"),
    [
        ("tables/banking77/train.csv", "test.csv", "single_label", 77, 1, (10003, 3080)),
        ("tables/nusax/english/train.csv", "test.csv", "single_label", 3, 1, (500, 400)),
        ("tables/goemotions/train.tsv", "test.tsv", "multi_label", 28, 1, (43410, 5427)),
        ("glue/SST-2/train.tsv", "test.tsv", "single_label", 2, 1, (67349, 1821)),
        ("glue/RTE/train.tsv", "test.tsv", "single_label", 2, 2, (2490, 3000)),
        ("glue/MRPC/train.tsv", "test.tsv", "single_label", 2, 2, (3668, 1725)),
        ("tfrecord/mrpc/train.tf_record", "eval.tf_record", "single_label", 2, 0, (3668, 408)),
    ],
)
def test_public_sets_need_only_their_file_names(caplog, train, test, problem, labels, texts, sizes):
    dataset = load(SHARED / train, test_file=(SHARED / train).with_name(test))
    assert (dataset.labels.problem, len(dataset.labels.names), len(dataset.phases[0].texts)) == (problem, labels, texts)
    assert (len(dataset.phases[0]), len(dataset.held_out["test"])) == sizes
    assert not warnings_in(caplog)
