"""A table in memory is stored with only the columns that are read or kept, and its copy gives the same examples."""

import json
from pathlib import Path

import pytest

import pipetune
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.loading import load_dataset
from pipetune.data_utils.splits.span_files import read_documents, read_questions
from pipetune.data_utils.splits.text_pairs import load_text_pairs
from pipetune.run.table_copies import with_read_columns, with_tables_saved
from tests import kit

ROWS = kit.made_up_rows(12, 1)


def with_secrets(records):
    return [{"secret": f"secret{index}", **record} for index, record in enumerate(records)]


def examples_and_reading(options):
    reading = Reading(options.data)
    if options.task == "token_classification":
        documents = read_documents(options.data.train_file, reading, "train", "required")
        return [(each.id, each.text, each.tags, each.spans) for each in documents], reading
    if options.task == "question_answering":
        questions = read_questions(options.data.train_file, reading, "train", "required")
        return [(each.id, each.question, each.context, each.answers, each.starts) for each in questions], reading
    dataset = load_dataset(options) if options.task == "classification" else load_text_pairs(options)
    splits = [*dataset.phases, *dataset.held_out.values()]
    return [(each.ids, each.texts, each.targets.tolist(), each.kept) for each in splits], dataset.reading


def annotated(row):
    result = {"from_name": "colour", "value": {"choices": [row["label"]]}}
    return {"id": row["id"], "data": {"text": row["text"]}, "annotations": [{"result": [result], "by": "secret"}]}


SENTENCES = [{"tokens": row["text"].split()[:2], "ner_tags": ["B-colour", "O"]} for row in ROWS]
SPANS = [{"text": row["text"], "spans": [[0, 3, "colour"]], "answer": "accept"} for row in ROWS]
WORDS = [{"sentence": at // 2, "word": row["label"], "tag": ["B-colour", "O"][at % 2]} for at, row in enumerate(ROWS)]
QUESTIONS = [{"id": row["id"], "question": "which", "context": row["text"], "answer": row["label"]} for row in ROWS]
ARTICLE = {"paragraphs": with_secrets([{"context": "a red", "qas": with_secrets(QUESTIONS[:2])}])}
TAGS = {"task": "token_classification"}
ANSWERS = {"task": "question_answering"}
BY_NUMBER = {"data.text_columns": "3", "data.label_column": "4"}
CASES = {
    "detected": (with_secrets(ROWS), {}, ["id", "text", "label"]),
    "kept": (
        with_secrets({**row, "shop": row["id"], "till": row["id"]} for row in ROWS),
        {"keep_columns": ["shop"], "data.group_column": "till"},
        ["id", "text", "label", "shop", "till"],
    ),
    "numbered": (with_secrets(ROWS), BY_NUMBER, ["unused_1", "id", "text", "label"]),
    "tuples": ([tuple(row.values()) for row in with_secrets(ROWS)], BY_NUMBER, None),
    "nested": (
        [{"data": {"text": row["text"], "secret": row["id"]}, "label": row["label"]} for row in ROWS],
        {},
        ["data.text", "label"],
    ),
    "prodigy": (
        with_secrets({**row, "answer": "accept" if at % 5 else "reject"} for at, row in enumerate(ROWS)),
        {},
        ["id", "text", "label"],
    ),
    "label_studio": (list(map(annotated, ROWS)), {}, ["id", "data.text", "colour"]),
    "pairs": (with_secrets(ROWS), {"task": "text_to_text"}, ["id", "text", "label"]),
    "sentences": (with_secrets(SENTENCES), TAGS, ["tokens", "ner_tags"]),
    "numbered_sentences": (
        with_secrets(SENTENCES),
        {**TAGS, "data.text_columns": "2", "data.label_column": "3"},
        ["unused_1", "tokens", "ner_tags"],
    ),
    "spans": (with_secrets([*SPANS, {**SPANS[0], "answer": "reject"}]), TAGS, ["text", "spans", "answer"]),
    "words": (with_secrets(WORDS), TAGS, ["sentence", "word", "tag"]),
    "questions": (with_secrets(QUESTIONS), ANSWERS, ["id", "question", "context", "answer"]),
    "articles": (with_secrets([ARTICLE]), ANSWERS, ["context", "id", "question", "answer"]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_copy_has_the_examples_and_no_other_column(tmp_path, case):
    table, given, columns = CASES[case]
    options = pipetune.load_options(**given, **{"data.train_file": table})
    examples, reading = examples_and_reading(options)
    config = with_read_columns({"train_file": options.data.train_file}, options, reading)
    [name] = with_tables_saved(config, tmp_path)["train_file"]

    stored = (tmp_path / name).read_text()
    assert "secret" not in stored
    assert columns is None or list(json.loads(stored)[0]) == columns
    again = pipetune.load_options(**given, **{"data.train_file": tmp_path / name})
    assert examples_and_reading(again)[0] == examples != []


@pytest.mark.slow
@pytest.mark.parametrize(("case", "given"), [("numbered", BY_NUMBER), ("sentences", TAGS), ("questions", ANSWERS)])
def test_a_run_stores_no_unused_column_and_resumes(options, case, given):
    files = {"data.train_file": CASES[case][0], "data.validation_file": []}
    run = Path(pipetune.train(options(**given, **files, stop_after_updates=1))["run_dir"])
    assert "secret" not in (run / "data/train_file.json").read_text()
    assert pipetune.train({"resume": run})["finished"]
