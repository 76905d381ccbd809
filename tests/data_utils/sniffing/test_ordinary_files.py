"""Clean files that resemble a doubtful one need no flag."""

import pytest

from tests import kit
from tests.data_utils.file_samples import labels_of, load, refusal, save_records

TEXTS = [f"{row['text']} of the cold morning train" for row in kit.made_up_rows(200, 0)]


def reviews(folder, **columns):
    rows = [{"review": text, **{name: of(row) for name, of in columns.items()}} for row, text in enumerate(TEXTS)]
    return kit.write_rows(folder / "reviews.csv", rows)


def stars(row):
    return row % 5 + 1


@pytest.mark.parametrize("name", ["product_name", "city", "appVersion"])
def test_a_rating_is_learnt_beside_what_is_merely_noted(tmp_path, name):
    path = reviews(tmp_path, rating=stars, **{name: lambda row: ["north", "south", "west"][row % 3]})
    assert load(path).labels.names == tuple("12345")


def test_a_rating_beside_a_sentiment_is_in_doubt(tmp_path):
    path = reviews(tmp_path, rating=stars, user_sentiment=lambda row: ["good", "bad", "mixed"][row % 3])
    assert "--data.label-column" in refusal(path)


def test_the_numbers_of_classes_and_their_names_are_no_rivals(tmp_path):
    path = reviews(tmp_path, target=lambda row: row % 3, category=lambda row: ["cars", "space", "golf"][row % 3])
    assert load(path).labels.names == tuple("012")


def test_a_cleaned_copy_is_no_second_text(tmp_path):
    path = reviews(tmp_path, cleaned_review=lambda row: TEXTS[row].replace("the ", ""), label=stars)
    assert load(path).phases[0].texts == [TEXTS]


def test_a_few_stock_phrases_may_have_every_rating(tmp_path):
    path = reviews(tmp_path, review=lambda row: TEXTS[row] if row % 6 else "good", rating=stars)
    assert len(load(path).phases[0]) == 200


def test_a_last_row_with_a_whole_sentence_is_no_footer(tmp_path):
    path = reviews(tmp_path, label=lambda row: "tier2" if row == 199 else ["billing", "shipping"][row % 2])
    assert labels_of(load(path))[-1] == "tier2"


@pytest.mark.parametrize("flags", [{}, {"label_form": "lists"}, {"label_separator": "none"}])
def test_the_flags_that_spell_out_a_reading_keep_empty_lists_unlabelled(tmp_path, flags):
    records = [{"text": text, "label": ["ab"[row % 2]] if row < 36 else []} for row, text in enumerate(TEXTS[:60])]
    dataset = load(save_records(tmp_path, records), **flags)
    assert (dataset.labels.problem, len(dataset.phases[0])) == ("single_label", 36)
