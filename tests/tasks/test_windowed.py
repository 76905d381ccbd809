"""What tagging and question answering share: chunks of input, and groups of rows."""

import json
from collections import Counter

import pytest

import pipetune
from pipetune.run.setup import set_up
from pipetune.tasks import windowed
from pipetune.utilities.errors import UserError
from tests import kit
from tests.data_utils.schemas.test_tagging import lines_of, saved

LONG_TEXT = "red" + " " * 100_000 + "river"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_data", "record"),
    [(kit.tagging, {"text": LONG_TEXT}), (kit.answering, {"question": "the", "context": LONG_TEXT})],
)
def test_long_rows_are_predicted_a_few_at_a_time(options, tmp_path, monkeypatch, make_data, record):
    run_dir = pipetune.train(options(**make_data(tmp_path / "data")))["run_dir"]
    path = tmp_path / "long.jsonl"
    path.write_text((json.dumps(record) + "\n") * 12)
    chunk_sizes = []
    encode = windowed.encode_windows

    def counting(tokenizer, texts, *others):
        chunk_sizes.append(len(texts))
        return encode(tokenizer, texts, *others)

    monkeypatch.setattr(windowed, "encode_windows", counting)
    assert [row["id"] for row in pipetune.predict(run_dir, path)] == list(map(str, range(12)))
    assert chunk_sizes == [10, 2]


# The first word of each text tells its customer.
TEXTS = [(f"customer {first}", [first, second]) for first in kit.WORDS[:10] for second in kit.WORDS[10:14]]


def tagged_records(folder):
    records = [{"tokens": words, "tags": ["B-a", "O"], "Customer": customer} for customer, words in TEXTS]
    return saved(folder, "rows.jsonl", lines_of(records))


def word_rows(folder):
    rows = [
        {"sentence": number, "word": word, "tag": tag, "customer": customer}
        for number, (customer, words) in enumerate(TEXTS)
        for word, tag in zip(words, ["B-a", "O"])
    ]
    return kit.write_rows(folder / "rows.csv", rows)


def question_rows(folder):
    rows = [
        {"question": "the", "context": " ".join(words), "answer": words[0], "customer": customer}
        for customer, words in TEXTS
    ]
    return kit.write_rows(folder / "rows.csv", rows)


def squad_articles(folder):
    articles = []
    for customer, words in TEXTS:
        question = {"question": "the", "answers": [{"text": words[0], "answer_start": 0}]}
        articles.append({"customer": customer, "paragraphs": [{"context": " ".join(words), "qas": [question]}]})
    return saved(folder, "squad.json", json.dumps({"data": articles}))


@pytest.mark.parametrize("write_file", [tagged_records, word_rows, question_rows, squad_articles])
def test_a_group_is_held_out_whole(options, tmp_path, write_file):
    data = {"train_file": write_file(tmp_path), "validation_file": [], "validation_fraction": 0.2}
    changes = {f"data.{name}": value for name, value in {**data, "group_column": "customer"}.items()}
    held_texts = set_up(options(**changes)).task.input_texts("validation")[-1]
    assert list(Counter(text.split()[0] for text in held_texts).values()) == [4, 4]


@pytest.mark.parametrize("make_data", [kit.tagging, kit.answering])
def test_a_group_column_that_is_not_there_is_refused(options, tmp_path, make_data):
    with pytest.raises(UserError, match=r"train\.\w+ has no column 'customer'"):
        set_up(options(**make_data(tmp_path / "data"), **{"data.group_column": "customer"}))
