"""Questions in SQuAD's form and in flat ones, and answers that are not where their file says."""

import json

import datasets
import pandas
import pytest

import pipetune
from pipetune.data_utils.history import NO_HISTORY
from pipetune.data_utils.schemas.questions import Question, answer_span
from pipetune.data_utils.schemas.tally import Tally
from pipetune.tasks.question_answering.loading import load_questions
from tests import kit
from tests.data_utils.schemas.test_tagging import lines_of, saved, task_of

CONTEXT = " Zürich's lake [1] is deep, and it's the lake that Ada saw in 1843."
ASKED = [("a", "What did Ada see?", "lake", 41), ("b", "Which note?", "[1]", 15), ("c", "Who swam?", None, None)]
ASKED += [("d", "When?", "1843", 62)]
EXPECTED = [(name, asked, CONTEXT, [answer] if answer else []) for name, asked, answer, _ in ASKED]


def listed(answer, start):
    return [{"text": answer, "answer_start": start}] if answer else []


QAS = [{"id": n, "question": q, "answers": listed(a, s), "is_impossible": not a} for n, q, a, s in ASKED]
SQUAD = {"version": "v2.0", "data": [{"title": "Lakes", "paragraphs": [{"context": CONTEXT, "qas": QAS}]}]}
ON_THE_HUB = [
    {
        "id": n,
        "context": CONTEXT,
        "question": q,
        "answers": {"text": [a] if a else [], "answer_start": [s] if a else []},
    }
    for n, q, a, s in ASKED
]
FLAT = pandas.DataFrame(
    [(n, q, CONTEXT, a, s) for n, q, a, s in ASKED], columns=["ID", "Question", "Context", "Answer", "answer_start"]
)
SAVERS = {
    "squad.json": lambda path: path.write_text(json.dumps(SQUAD)),
    "indented.json": lambda path: path.write_text(
        json.dumps(SQUAD, indent=2, ensure_ascii=False), "utf-8-sig", newline="\r\n"
    ),
    "paragraphs.jsonl": lambda path: path.write_text(lines_of([{"context": CONTEXT, "qas": QAS}])),
    "hub.jsonl": lambda path: path.write_text(lines_of(ON_THE_HUB)),
    "hub.parquet": lambda path: datasets.Dataset.from_list(ON_THE_HUB).to_parquet(str(path)),
    "hub.csv": lambda path: datasets.Dataset.from_list(ON_THE_HUB).to_csv(str(path)),
    "flat.csv": lambda path: FLAT.to_csv(path, sep=";", index=False),
    "flat.xlsx": lambda path: FLAT.to_excel(path, index=False),
}


def load(path, **changes):
    options = pipetune.load_options(**{"data.train_file": path, "do_validation": False, **changes})
    return load_questions(options, "all", NO_HISTORY)


@pytest.mark.parametrize("name", SAVERS)
def test_every_form_gives_the_same_questions(tmp_path, name):
    SAVERS[name](tmp_path / name)
    questions = load(str(tmp_path / name)).train
    assert [(each.id, each.question, each.context, each.answers) for each in questions] == EXPECTED
    assert [list(each.starts) for each in questions] == [[41], [15], [], [62]]
    assert task_of(str(tmp_path / name)) == "question_answering"


def test_a_table_without_offsets_is_recognised_only_if_its_answers_are_quotes(tmp_path):
    FLAT.drop(columns="answer_start").to_csv(tmp_path / "quotes.csv")
    assert task_of(str(tmp_path / "quotes.csv")) == "question_answering"
    rows = [{"question": f"Is it {n}?", "passage": "yes or no", "answer": ("yes", "no")[n % 2]} for n in range(9)]
    assert task_of(kit.write_rows(tmp_path / "classes.csv", rows)) == "classification"


@pytest.mark.parametrize(
    ("context", "answers", "task"),
    [
        ("The parcel is in {}.", ["Oslo", "Leeds"], "question_answering"),
        ("It left Lima for {}.", ["Oslo", "Leeds", "Lima", "Pune", "Rome"], "question_answering"),
        ("(A) Oslo (B) Leeds (C) Lima", ["A", "B", "C"], "classification"),
        ("Choose Positive, Negative or Neutral.", ["positive", "negative", "neutral"], "classification"),
    ],
)
def test_answers_that_repeat_are_quotes_unless_the_contexts_list_them(tmp_path, context, answers, task):
    rows = [{"question": "Which?", "context": context.format(answer), "answer": answer} for answer in answers * 10]
    assert task_of(kit.write_rows(tmp_path / "train.csv", rows)) == task


@pytest.mark.parametrize(
    ("answer", "start", "span", "warning"),
    [
        ("lake", 41, (41, 45), ""),
        ("lake", 43, (41, 45), "did not lie at the stated offset"),
        ("lake", 900, (41, 45), "did not lie at the stated offset"),
        ("lake", None, (10, 14), "several times in the context"),
        ("is", None, (19, 21), ""),
        ("ZU\u0308RICH'S  LAKE", None, (1, 14), ""),
        ("84", None, (63, 65), "only inside a longer word"),
        ("a pond", 41, None, "left out of training"),
    ],
)
def test_an_answer_is_found_again_or_reported(caplog, answer, start, span, warning):
    tally = Tally()
    assert answer_span(Question("a", "here", "?", CONTEXT, [answer], [start]), tally) == span
    tally.report()
    assert warning in caplog.text
    assert bool(warning) == bool(caplog.text)


def test_a_missing_column_is_named(tmp_path):
    path = saved(tmp_path, "rows.jsonl", lines_of([{"question": "Who?", "story": "Ada did.", "answer": "Ada"}] * 2))
    with pytest.raises(pipetune.UserError, match=r"has no context\. The columns are 'question', 'story', 'answer'"):
        load(path)
    assert load(path, **{"data.text_columns": ["question", "story"]}).train[0].context == "Ada did."


def test_mrqa_is_recognised_and_gives_its_offsets(tmp_path):
    asked = {"question": "What?", "answers": ["lake"], "detected_answers": [{"text": "lake", "char_spans": [[41, 44]]}]}
    asked.update(id="of the source", qid="for the scorer")
    path = saved(tmp_path, "mrqa.jsonl", lines_of([{"header": {"split": "dev"}}, {"context": CONTEXT, "qas": [asked]}]))
    assert task_of(path) == "question_answering"
    assert answer_span(load(path).train[0], Tally()) == (41, 45)
    assert load(path).train[0].id == "for the scorer"


def test_other_prose_beside_a_question_is_announced(tmp_path, caplog):
    load(saved(tmp_path, "rows.csv", FLAT.to_csv()))
    assert "is not used" not in caplog.text
    load(saved(tmp_path, "rows.csv", FLAT.assign(reason="the first clause says so").to_csv()))
    assert "the text in 'reason' is not used" in caplog.text


def test_a_possible_answer_that_is_missing_is_not_learnt_as_none(tmp_path, caplog):
    path = saved(tmp_path, "rows.jsonl", lines_of([{"context": CONTEXT, "qas": [QAS[0], {**QAS[1], "answers": []}]}]))
    assert [each.id for each in load(path).train] == ["a"]
    assert "1 row without a question, a context or an answer" in caplog.text


def test_a_context_in_parts_is_refused(tmp_path):
    path = saved(
        tmp_path, "rows.jsonl", lines_of([{"question": "Who?", "context": ["Ada", "did"], "answer": "Ada"}] * 2)
    )
    with pytest.raises(pipetune.UserError, match="line 1: 'context' is a list"):
        load(path)


@kit.needs_shared_data
def test_xquad_is_read_whole_and_held_out_by_article(caplog):
    splits = load(str(kit.SHARED / "answers/xquad/xquad.en.json"), do_validation=True)
    train, validation = splits.train, splits.held_out["validation"]
    assert len(train) + len(validation) == 1190
    assert 100 < len(validation) < 140
    assert not {each.article for each in train} & {each.article for each in validation}
    assert all(answer_span(each, Tally())[0] == each.starts[0] for each in train)


def test_rows_of_one_task_may_be_different_questions(tmp_path):
    assert (
        len(
            load(
                saved(tmp_path, "rows.csv", FLAT.drop(columns="ID").assign(id=1, annotation_id=range(4)).to_csv())
            ).train
        )
        == 4
    )
