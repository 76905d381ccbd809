"""Which rows are held out of training and of later phases."""

from collections import Counter

import pytest

from pipetune.data_utils.row_keys import text_keys
from tests.data_utils.file_samples import labels_of, load, save, save_labels, warnings_in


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
    assert "too few different texts" in warnings_in(caplog)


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


def test_the_split_seed_takes_the_place_of_the_seed(tmp_path):
    path = save_labels(tmp_path, "ab" * 20)

    def held_out(seed, **data):
        return load(path, validation_fraction=0.1, run={"seed": seed}, **data).held_out["validation"].ids

    assert held_out(1, split_seed=0) == held_out(2, split_seed=0) == held_out(0) != held_out(1)
    assert held_out(1984) == ["0", "15", "31", "38"]  # as in every release


def test_a_texts_key_does_not_depend_on_the_rows_beside_it():
    texts = ["Red\x1f River.", "red\0river", "stone"]
    alone = [text_keys([text])[0] for text in texts]
    assert text_keys([*texts, "réd ríver ."]).tolist() == [*alone, alone[0]]
    assert len(set(alone)) == 3
