"""Rows that read as examples, but may be something else."""

import pytest
from pipetune.data_utils.labels import odd_rows

from tests.data_utils.file_samples import as_csv, load, save, warnings_in

ROWS = [[f"the text of row {number}", "ab"[number % 2]] for number in range(30)]
NAMES = ["Nachricht", "Abteilung"]


@pytest.mark.parametrize(
    ("rows", "line"), [([["Export vom Montag", "Seite 1"], NAMES, *ROWS], 2), ([*ROWS[:25], NAMES, *ROWS[25:]], 26)]
)
def test_unusual_column_names_among_the_examples_get_a_warning(tmp_path, caplog, rows, line):
    load(save(tmp_path, as_csv(rows)), header=line == 2)
    assert f"line {line}: 'Nachricht', 'Abteilung' is read as the only example of its class" in warnings_in(caplog)


def test_a_rare_class_with_an_ordinary_text_gets_none(tmp_path, caplog):
    load(save(tmp_path, as_csv([NAMES, *ROWS, ["the text of a rare row", "c"]])))
    load(save(tmp_path, as_csv([["text", "team"], *ROWS, ["Thanks", "c"]])))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("sampled", [100, 20, 10])
@pytest.mark.parametrize(("repeats", "warns"), [(1, False), (5, True)])
def test_a_row_for_each_label_gets_a_warning(tmp_path, caplog, monkeypatch, repeats, warns, sampled):
    monkeypatch.setattr(odd_rows, "_SAMPLED_ROWS", sampled)
    more = [[text, "c"] for text, _ in ROWS[:repeats]]
    load(save(tmp_path, as_csv([["text", "label"], *ROWS, *more, *ROWS[10:20]])))
    assert ("line 32: an earlier row has the same text and another label" in warnings_in(caplog)) == warns


def test_the_sample_of_a_large_file_keeps_a_text_s_adjacent_rows_together(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(odd_rows, "_SAMPLED_ROWS", 25)
    load(save(tmp_path, as_csv([["text", "label"], *([text, label] for text, _ in ROWS for label in "ab")])))
    assert "line 3: an earlier row has the same text and another label (30 rows)" in warnings_in(caplog)
