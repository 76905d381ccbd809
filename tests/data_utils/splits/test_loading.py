"""Training, validation and test rows."""

import pytest

from pipetune.data_utils.schemas.rows import LabelSpace
from tests import kit
from tests.data_utils.file_samples import TICKETS_CSV, labels_of, load, refusal, save, save_labels, warnings_in

SHARED = kit.SHARED


@pytest.mark.parametrize("cells", [["", ""], ["-1", "-1"], ["?", "?"]])
def test_test_rows_without_labels_are_kept_unscored(tmp_path, cells):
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


@pytest.mark.parametrize(("file", "name"), [("May tickets (2).csv.gz", "May-tickets-2"), ("train.csv", "support")])
def test_the_name_is_safe_for_a_folder(tmp_path, file, name):
    (tmp_path / "support").mkdir()
    assert load(save(tmp_path / "support", TICKETS_CSV, file)).name == name


@pytest.mark.slow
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
