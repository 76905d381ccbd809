"""Rows that read as examples, but may be something else."""

import pytest

from pipetune.data_utils.sniffing import odd_rows
from tests.data_utils.file_samples import as_csv, labels_of, load, refusal, save, warnings_in

ROWS = [[f"the text of row {number}", "ab"[number % 2]] for number in range(30)]
NAMES = ["Nachricht", "Abteilung"]


@pytest.mark.parametrize(
    ("rows", "line"), [([["Export vom Montag", "Seite 1"], NAMES, *ROWS], 2), ([*ROWS[:25], NAMES, *ROWS[25:]], 26)]
)
def test_unusual_column_names_among_the_examples_need_the_option(tmp_path, rows, line):
    path = save(tmp_path, as_csv(rows))
    assert f"line {line}: 'Nachricht', 'Abteilung' would be the only example" in refusal(path, header=line == 2)
    assert len(load(path, header=line == 2, omit_rows=[line]).phases[0]) == len(ROWS)


def test_a_rare_class_with_an_ordinary_text_gets_none(tmp_path, caplog):
    load(save(tmp_path, as_csv([NAMES, *ROWS, ["the text of a rare row", "c"]])))
    load(save(tmp_path, as_csv([["text", "team"], *ROWS, ["Thanks", "c"]])))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("sampled", [100, 20, 10])
@pytest.mark.parametrize(("repeats", "stops"), [(1, False), (5, True)])
def test_a_row_for_each_label_needs_the_option(tmp_path, monkeypatch, repeats, stops, sampled):
    monkeypatch.setattr(odd_rows, "_SAMPLED_ROWS", sampled)
    more = [[text, "c"] for text, _ in ROWS[:repeats]]
    path = save(tmp_path, as_csv([["text", "label"], *ROWS, *more, *ROWS[10:20]]))
    if stops:
        assert "line 32: an earlier row has the same text and another label" in refusal(path)
    assert len(load(path, repeated_texts="keep" if stops else None).phases[0]) == 40 + repeats
    assert labels_of(load(path, repeated_texts="merge"))[::29] == [["a", "c"], ["b"]]


def test_the_sample_of_a_large_file_keeps_a_text_s_adjacent_rows_together(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(odd_rows, "_SAMPLED_ROWS", 25)
    path = save(tmp_path, as_csv([["text", "label"], *([text, label] for text, _ in ROWS for label in "ab")]))
    assert "line 3: an earlier row has the same text and another label (30 rows)" in refusal(path)
