"""The rows that `predict` and `evaluate` read."""

import json
import tracemalloc

import pytest

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.streaming import stream_split
from pipetune.options.migrations import migrated_model_config
from pipetune.options.reading import FileFormatOptions
from pipetune.utilities.errors import UserError
from tests.data_utils.file_samples import TICKETS, TICKETS_CSV, as_csv, save, save_labels, streamed_texts, warnings_in

TEXTS = [text for _, text, _ in TICKETS]
PROSE = ["Hello, where is it?", "One question, please", "Well, it broke", '"No, thanks" I said']


def chunks(*paths, **settings):
    return list(stream_split([str(path) for path in paths], Reading(), **settings))


def targets(path, labels, **settings):
    return [target for split in chunks(path, labels=labels, **settings) for target in split.targets.tolist()]


def test_chunks_keep_order_and_count_through_the_files(tmp_path):
    path = save(tmp_path, as_csv([["text", "label"], *[row[1:] for row in TICKETS]]))
    splits = chunks(path, path, chunk_rows=4)
    assert [len(split) for split in splits] == [4, 2, 4, 2]
    assert [row for split in splits for row in split.ids] == [str(index) for index in range(12)]
    assert [text for split in splits for text in split.texts[0]] == TEXTS * 2
    assert all(split.targets is None for split in splits)


def test_a_text_file_has_one_text_in_each_line(tmp_path):
    lines = [*PROSE[:2], "", *PROSE[2:]]
    assert streamed_texts(save(tmp_path, "\n".join(lines) + "\n\n", "lines.txt")) == lines


def test_a_text_file_may_be_a_table(tmp_path):
    assert streamed_texts(save(tmp_path, TICKETS_CSV, "table.txt")) == TEXTS


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\n" + "\n".join(PROSE), PROSE),
        (as_csv([[text] for text in ["text", *PROSE]]), PROSE),
        (as_csv([[text] for text in ["Anliegen", *PROSE]]), PROSE),
        (as_csv([[text] for text in PROSE]), PROSE),
        ("\n".join(TEXTS), TEXTS),
        ("text\nhi\n", ["hi"]),
        ("id,text\n1,hi\n", ["hi"]),
    ],
)
def test_a_single_column_is_not_cut_at_its_commas(tmp_path, content, texts):
    assert streamed_texts(save(tmp_path, content)) == texts


def test_prose_with_a_comma_in_every_line_is_not_cut(tmp_path):
    assert streamed_texts(save(tmp_path, "\n".join(PROSE[:3]))) == PROSE[:3]


def test_the_trained_columns_are_preferred(tmp_path):
    def texts(*names):
        """The first release stored just the names of the text columns."""
        config = migrated_model_config({"pipetune": {"format_version": 1, "text_columns": list(names)}}, "model")
        reading = Reading.of_model(FileFormatOptions(), config["pipetune"])
        return next(stream_split([str(path)], reading, text_count=len(names))).texts

    path = save(tmp_path, "text,pros,cons\nnot this one,good things,bad things\n")
    assert texts("cons", "pros") == [["bad things"], ["good things"]]
    assert texts("absent") == [["not this one"]]


def test_a_model_of_pairs_needs_two_columns(tmp_path):
    with pytest.raises(UserError, match="two columns, as the model reads pairs"):
        chunks(save(tmp_path, TICKETS_CSV), text_count=2)


def test_wordy_labels_are_not_taken_for_text(tmp_path):
    rows = [["complaint", "team"], *[[text, f"the {label} team"] for _, text, label in TICKETS]]
    assert streamed_texts(save(tmp_path, as_csv(rows))) == TEXTS


def test_labels_are_matched_by_name(tmp_path, caplog):
    labels = LabelSpace("single_label", ("b", "a"))
    assert targets(save_labels(tmp_path, ["a", "B", "", "a"]), labels, chunk_rows=1) == [1, 0, 1]
    assert "1 row without a label" in warnings_in(caplog)
    with pytest.raises(UserError, match=r"labelled\.csv, line 4: 'c' is not among the model's labels"):
        targets(save_labels(tmp_path, "abc"), labels, chunk_rows=2)


def test_several_labels_may_first_appear_in_a_late_chunk(tmp_path):
    labels = LabelSpace("multi_label", ("10", "3"))
    assert targets(save_labels(tmp_path, ["3", "10", "3,10"]), labels, chunk_rows=1) == [[0, 1], [1, 0], [1, 1]]


def test_label_columns_are_matched_by_name(tmp_path):
    path = save(tmp_path, "text,a,other,b\nfirst text,1,1,0\nsecond text,0,1,1\n")
    assert targets(path, LabelSpace("multi_label", ("b", "a"))) == [[0, 1], [1, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    def peak_bytes(count):
        texts = [f"{'some words ' * 40}{number}" for number in range(count)]
        content = (
            "\n".join(json.dumps({"text": text}) for text in texts)
            if name.endswith("jsonl")
            else "\n".join(["text", *texts])
        )
        path = save(tmp_path, content, name)
        tracemalloc.start()
        try:
            assert sum(map(len, stream_split([str(path)], Reading(), chunk_rows=100))) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(20_000) < 1.2 * peak_bytes(7_000)
