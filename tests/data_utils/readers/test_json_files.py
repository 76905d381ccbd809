"""JSON Lines, arrays and data frames."""

import gzip
import json

import pytest

from tests.data_utils.file_samples import (
    COLUMNS,
    HEADER,
    TICKETS,
    labels_of,
    load,
    refusal,
    rows_of,
    save,
    save_records,
    streamed_texts,
    warnings_in,
)

RECORDS = [dict(zip(HEADER, row)) for row in TICKETS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAME_RECORDS = {
    "lines": JSON_LINES,
    "lines in utf-16": JSON_LINES.encode("utf-16"),
    "packed lines": gzip.compress(JSON_LINES.encode()),
    "comment and fence": f"// exported\n```jsonl\n{JSON_LINES}```",
    "keys in another case": JSON_LINES.replace('"text"', '"Text"', 2),
    "array in a fence": f"```json\n{json.dumps(RECORDS)}\n```",
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented records": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "lines with commas": JSON_LINES.replace("}\n", "},\n"),
    "lines of lists": "".join(json.dumps(row) + "\n" for row in [HEADER, *TICKETS]),
    "wrapped array": json.dumps({"version": 1, "data": RECORDS}),
    "nested": json.dumps([{"id": i, "data": {"text": text, "label": label}} for i, text, label in TICKETS]),
    "lists by column": json.dumps(COLUMNS),
    "data frame by column": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "data frame split": json.dumps({"columns": HEADER, "data": TICKETS}),
    "keyed by id": json.dumps({i: {"text": text, "label": label} for i, text, label in TICKETS}),
}


@pytest.mark.parametrize("shape", SAME_RECORDS)
def test_each_shape_of_json_gives_the_same_rows(tmp_path, shape):
    assert rows_of(load(save(tmp_path, SAME_RECORDS[shape], "tickets.json"))) == TICKETS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSON_LINES + '{"text": "cut off\n' + JSON_LINES, "line 7: not valid JSON"),
        (JSON_LINES + '{"text": "cut off', "line 7: not valid JSON"),
        (JSON_LINES + "42\n", "line 7: '42' is not a record"),
        (json.dumps(RECORDS)[:-1], "never closed"),
        (json.dumps(RECORDS, indent=2)[:-2] + ",\n]", "no comma ends a list"),
        (json.dumps({"may": RECORDS, "june": RECORDS}), "several lists of records"),
        ('{"text": ' + "[" * 40 + "]" * 40 + ', "label": 1}', "nested more than 32"),
        ('{"text": ' + "[" * 100_000, "nested more than 32"),
    ],
    ids=range(8),
)
def test_broken_json_is_refused_with_its_cause(tmp_path, content, message):
    assert message in refusal(save(tmp_path, content, "tickets.jsonl"))


def test_null_and_absent_values_are_reported_by_line(tmp_path, caplog):
    more = '{"text": null, "label": "fault"}\n{"text": "no label at all"}\n{"text": "not a number", "label": NaN}\n'
    assert rows_of(load(save(tmp_path, JSON_LINES + more, "tickets.jsonl"))) == TICKETS
    assert "1 row without a text" in warnings_in(caplog)
    assert "2 rows without a label" in warnings_in(caplog)
    assert "tickets.jsonl, line 9" in warnings_in(caplog)


def test_half_an_emoji_is_replaced(tmp_path):
    assert streamed_texts(save(tmp_path, '{"text": "cut \\ud83d"}', "tweets.jsonl")) == ["cut \ufffd"]


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([1, 1.0, "1", True, 0, False], list("111100")),
        ([True, False, True], ["true", "false", "true"]),
        ([["a", "b"], [], ["b"]], [["a", "b"], [], ["b"]]),
        ([[2, 10], [2.0]], [["2", "10"], ["2"]]),
    ],
)
def test_typed_labels_mean_what_they_show(tmp_path, values, names):
    records = [{"text": f"text number {number}", "label": value} for number, value in enumerate(values)]
    assert labels_of(load(save(tmp_path, json.dumps(records), "typed.json"))) == names


def test_a_key_that_first_appears_late_is_read(tmp_path):
    records = [{"text": f"text number {n}", **({"label": "ab"[n % 2]} if n >= 1500 else {})} for n in range(1504)]
    assert labels_of(load(save_records(tmp_path, records))) == list("abab")
