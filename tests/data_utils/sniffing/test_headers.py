"""Whether the first row holds names or an example."""

import pytest

from tests.data_utils.file_samples import (
    CASES,
    TEAMS,
    TICKETS,
    as_csv,
    load,
    refusal,
    rows_of,
    save,
    streamed_texts,
    warnings_in,
)


def test_without_a_header_the_first_row_is_an_example(tmp_path):
    rows = [[text, "question" if label == "delivery" else label] for _, text, label in TICKETS]
    dataset = load(save(tmp_path, as_csv(rows)))
    assert rows_of(dataset) == [[str(index), *row] for index, row in enumerate(rows)]
    assert dataset.text_columns == []


def test_a_headerless_first_row_without_a_label_is_reported(tmp_path, caplog):
    path = save(tmp_path, as_csv([["this one has no label", ""], *[row[1:] for row in TICKETS]]))
    assert len(load(path).phases[0]) == len(TICKETS)
    assert "1 row without a label" in warnings_in(caplog)


@pytest.mark.parametrize("top", ["", "Bericht,,\n", "Angaben,,Werte\n"])
def test_a_header_of_unusual_names_is_known_by_its_contrast(tmp_path, top):
    rows = [[number, text, label] for number, (_, text, label) in enumerate(TICKETS)]
    dataset = load(save(tmp_path, top + as_csv([["Nr", "Anliegen", "Abteilung"], *rows])))
    assert (dataset.text_columns, len(dataset.phases[0])) == (["Anliegen"], len(TICKETS))


def test_an_unclear_first_row_is_asked_about(tmp_path):
    path = save(tmp_path, as_csv([["What did you think of it?", "verdict"], *[row[1:] for row in TICKETS]]))
    assert "--data.header true" in refusal(path)
    assert len(load(path, header=True).phases[0]) == len(TICKETS)
    assert len(load(path, header=False).phases[0]) == len(TICKETS) + 1


def test_examples_above_the_header_are_kept_and_a_title_is_not(tmp_path):
    path = save(tmp_path, "Tickets of May\n" + (CASES / "late_header.csv").read_text())
    dataset = load(path)
    assert (dataset.labels.names, len(dataset.phases[0])) == (TEAMS, 12)
    assert dataset.phases[0].texts[0][0] == "The invoice shows the wrong amount"


def test_a_text_that_spills_into_unnamed_columns_is_joined(caplog):
    (texts,) = load(CASES / "spill_columns.csv").phases[0].texts
    assert (len(texts), texts[7]) == (12, "The courier went to the wrong door, and it is urgent, thanks")
    assert "line 9: a text spills" in warnings_in(caplog)


def test_the_empty_rows_of_a_single_column_are_predicted():
    assert streamed_texts(CASES / "empty_rows.csv") == [
        "The invoice is wrong",
        "",
        "The parcel is late",
        "",
        "I cannot sign in",
    ]


def test_a_header_far_down_is_no_example(tmp_path, caplog):
    rows = [[f"the text of row {n}", "ab"[n % 2]] for n in range(300)]
    assert load(save(tmp_path, as_csv([*rows[:250], ["text", "label"], *rows[250:]]))).labels.names == ("a", "b")
    assert "line 251 holds column names" in warnings_in(caplog)


def test_an_empty_last_text_is_a_row_and_a_blank_last_line_is_not(tmp_path):
    assert streamed_texts(save(tmp_path, 'text\nthe first text\n""\n\n')) == ["the first text", ""]


@pytest.mark.parametrize(
    ("title", "labels"),
    [
        (["Number of responses in this export", 60], [1, 2, 3] * 4),
        (["Please write the message here", "Choose a team"], TEAMS * 4),
        (["Average score of all reviews", 3.4], [n / 4 for n in range(12)]),
        (["Average score of all reviews", 3.5], [1.5, 2, *[2.5, 3.5] * 5]),
    ],
)
def test_a_title_of_two_cells_is_no_example(tmp_path, title, labels):
    rows = [[f"the text of row {n}", label] for n, label in enumerate(labels)]
    table = [["text", "label"], *rows]
    assert rows_of(load(save(tmp_path, as_csv([title, *table])))) == rows_of(load(save(tmp_path, as_csv(table))))


def test_a_class_that_was_sorted_above_the_header_is_kept(tmp_path):
    rows = [[label, f"the text of row {n}"] for n, label in enumerate(["abuse"] * 3 + ["spam", "news"] * 6)]
    dataset = load(save(tmp_path, as_csv(sorted([["label", "text"], *rows]))))
    assert (dataset.labels.names, len(dataset.phases[0])) == (("abuse", "news", "spam"), 15)
