"""Targets from one column for each label."""

import pytest

from tests.data_utils.file_samples import as_csv, labels_of, load, refusal, save, warnings_in


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.0", "0.0"), ("TRUE", "FALSE"), ("x", "")])
def test_one_column_for_each_label(tmp_path, yes, no):
    rows = [["text", "spam", "rude"], ["first text", yes, yes], ["second text", no, no], ["third text", yes, no]]
    assert labels_of(load(save(tmp_path, as_csv(rows)))) == [["rude", "spam"], [], ["spam"]]


def test_label_columns_hold_only_marks(tmp_path, caplog):
    content = "text,a,b\nfirst text,1,0\nsecond text,0,1\nthird text,,0\n"
    assert labels_of(load(save(tmp_path, content), problem="single_label")) == ["a", "b"]
    assert "1 row without a label" in warnings_in(caplog)
    assert "line 5: 'b' is '2'" in refusal(save(tmp_path, content + "fourth text,1,2\n"), label_column=["a", "b"])
