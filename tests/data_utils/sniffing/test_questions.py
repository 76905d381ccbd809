"""Questions as other tools name and mark them. They are model-written and model-labelled."""

import json

import pandas
import pytest

from pipetune import UserError
from tests.data_utils.schemas.tagged_samples import examples_in, written

CONTEXT = "The town library opens at nine and closes at six."
ANSWERED = {"question": "When does it open?", "context": CONTEXT, "answers": [{"text": "at nine", "start": 23}]}
UNANSWERED = {"question": "Who signs?", "context": CONTEXT, "answers": []}


def test_haystack_s_answers_that_are_not_given(tmp_path):
    answers = [
        {"text": "at nine", "answer_start": 23, "answer_category": "SHORT"},
        {"text": "", "answer_start": -1, "answer_category": "NOT_GIVEN"},
    ]
    questions = [ANSWERED["question"], UNANSWERED["question"]]
    qas = [{"question": asked, "answers": [own], "is_impossible": False} for asked, own in zip(questions, answers)]
    path = written(
        tmp_path / "answers.json", json.dumps({"data": [{"paragraphs": [{"qas": qas, "context": CONTEXT}]}]})
    )
    assert examples_in(path) == [ANSWERED, UNANSWERED]
    assert examples_in(path, is_format_1=True) == [ANSWERED]
    table = pandas.DataFrame(answers).assign(question=questions, context=CONTEXT)
    assert examples_in(written(tmp_path / "answers.csv", table.to_csv(index=False))) == [ANSWERED, UNANSWERED]


@pytest.mark.parametrize(
    ("question", "context", "given"),
    [("query_text", "context_text", False), ("query_text", "context_text", True), ("frage", "absatz", True)],
)
def test_paragraphs_with_other_names(tmp_path, question, context, given):
    paragraph = {context: CONTEXT, "qas": [{question: ANSWERED["question"], "answers": ["at nine"]}]}
    path = written(tmp_path / "train.json", json.dumps([paragraph] * 2))
    assert examples_in(path, text_columns=[question, context] if given else []) == [ANSWERED] * 2


def table_of(are_answered):
    rows = [["When?", f"It opened in {year}.", str(year) * has] for year, has in enumerate(are_answered, 1900)]
    return pandas.DataFrame(rows, columns=["question", "context", "answer"]).to_csv(index=False)


def test_blank_answers_are_asked_about_where_they_form_a_block(tmp_path):
    assert len(examples_in(written(tmp_path / "scattered.csv", table_of([True, False, True] * 10)))) == 30
    path = written(tmp_path / "block.csv", table_of([True] * 20 + [False] * 10))
    with pytest.raises(UserError, match=r"(?s)the last 10 rows.*--data\.empty-means unlabelled"):
        examples_in(path)
    assert len(examples_in(path, empty_means="unlabelled")) == 20
    assert len(examples_in(path, empty_means="negative")) == 30


def test_squad_s_empty_lists_say_that_there_is_no_answer_also_in_a_block(tmp_path):
    expected = [ANSWERED] * 20 + [UNANSWERED] * 20
    assert examples_in(written(tmp_path / "train.jsonl", expected)) == expected


def test_an_offset_after_emoji_is_not_taken_for_a_later_occurrence(tmp_path):
    context = "🎉" * 6 + " nine, nine"
    record = {"question": "When?", "context": context, "answers": [{"text": "nine", "start": 13}]}
    other = {"question": "When?", "context": "🎉 at six", "answers": [{"text": "six", "start": 6}]}
    assert examples_in(written(tmp_path / "train.jsonl", [record, other]))[0]["answers"][0]["start"] == 7


def test_answers_in_free_words_stop_the_run(tmp_path):
    qas = [{"question": "When?", "answers": [answer]} for answer in ["early in the day"] * 10 + ["at nine"]]
    path = written(tmp_path / "train.jsonl", [{"context": CONTEXT, "qas": qas}])
    with pytest.raises(UserError, match=r"(?s)10 of the first 11 answers.*text_to_text.*--data\.label-column answers"):
        examples_in(path)
    assert len(examples_in(path, label_column="answers")) == 1
