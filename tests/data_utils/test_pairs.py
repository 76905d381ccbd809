"""Reading pairs, triplets, scored pairs and retrieval sets, and holding some out."""

import json

import pytest

from pipetune import UserError, load_options
from pipetune.data_utils.history import NO_HISTORY
from pipetune.data_utils.schemas.collection import Collection
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.sniffing.tasks import recognised_task
from pipetune.data_utils.splits.pairs import load_pairs, pair_examples
from tests import kit

ROWS = [
    ("How do I pay", "We take cards and cash at the desk", "The shop opens at nine each day"),
    ("When do you open", "The shop opens at nine each day", "Dogs may come in on a lead"),
    ("Are dogs allowed", "Dogs may come in on a lead", "We take cards and cash at the desk"),
]
PLAIN = [{"text": query, "text_pair": passage} for query, passage, _ in ROWS]
TRIPLETS = [{"text": query, "text_pair": passage, "negatives": [wrong]} for query, passage, wrong in ROWS]
SCORED = [{**pair, "label": index + 0.5} for index, pair in enumerate(PLAIN)]


def write(folder, name, header, line):
    lines = [line.format(q=query, p=passage, n=wrong, i=index) for index, (query, passage, wrong) in enumerate(ROWS)]
    (folder / name).write_text("\n".join([*filter(None, [header]), *lines]) + "\n")
    return str(folder / name)


def options_for(path, **data):
    return load_options(task="embedding", data={"train_file": path, **data})


def examples(path, **data):
    return list(pair_examples([str(path)], Reading(options_for(path, **data).data)))


def splits(path, **data):
    options = options_for(path, **data)
    return load_pairs(options, Reading(options.data), NO_HISTORY).splits


@pytest.mark.parametrize(
    "name, header, line, expected",
    [
        ("a.csv", "question,passage", "{q},{p}", PLAIN),
        ("a.csv", "Answer;Question", "{p};{q}", PLAIN),
        ("a.csv", "query_id,query,document,text", "7{i},{q},doc_{i},{p}", PLAIN),  # `document` holds ids
        ("a.csv", "uuid,Frage,Antwort", "f3a{i}-b407,{q},{p}", PLAIN),
        ("a.csv", "anchor,positive,negative", "{q},{p},{n}", TRIPLETS),
        ("a.tsv", "", "{q}\t{p}\t{n}", TRIPLETS),
        ("a.tsv", "", "q{i}\t{q}\t{i}00\t{p}", PLAIN),
        ("a.csv", "", "{q},{p},{i}.5", SCORED),
        ("a.csv", "id,sentence1,sentence2,score", "{i},{q},{p},{i}.5", SCORED),
        ("a.csv", "query,passage,label", "{q},{p},1\n{q},{n},0", TRIPLETS),
        ("a.jsonl", "", '{{"query": "{q}", "pos": ["{p}"], "neg": ["{n}"], "neg_scores": [0.1]}}', TRIPLETS),
        ("a.jsonl", "", '{{"question": "{q}", "positive_ctxs": [{{"title": "", "text": "{p}"}}]}}', PLAIN),
        ("a.csv", "query,passage,relevant", "{q},{p},yes\n{q},{n},no", TRIPLETS),
        ("a.csv", "question,answer,topic,page", "{q},{p},shop,7", PLAIN),
        ("a.jsonl", "", '{{"query": "{q}", "docs": ["", "{n}", "{p}"], "labels": [1, 0, 1]}}', TRIPLETS),
        (
            "a.jsonl",
            "",
            '{{"query": "{q}", "passages": {{"is_selected": [0, 1], "passage_text": ["{n}", "{p}"]}}}}',
            TRIPLETS,
        ),
        (
            "a.jsonl",
            "",
            '{{"query": "{q}", "passages": [{{"is_selected": 0, "passage_text": "{n}"}}, {{"passage_text": "{p}"}}]}}',
            TRIPLETS,
        ),
    ],
)
def test_the_usual_forms_are_read_and_no_id_is_a_text(tmp_path, name, header, line, expected):
    assert examples(write(tmp_path, name, header, line)) == expected


@pytest.mark.parametrize(
    "header, line, message, fix, expected",
    [
        (
            "id,a,b,c",
            "{i},{q},{p},{n}",
            "could be in",
            {"text_columns": ["a", "b"], "negative_columns": ["c"]},
            TRIPLETS,
        ),
        ("text1,text2,closeness", "{q},{p},{i}.5", "holds numbers", {"label_column": "closeness"}, SCORED),
        ("query,passage,label,n", "{q},{p},good,{i}.5", "holds classes", {"label_column": "n"}, SCORED),
        ("", "{q},{p},entailment", "holds classes", {"text_columns": ["1", "2"]}, PLAIN),
        (
            "query,passage,clicked",
            "{q},{p},True\n{q},{n},False",
            "holds numbers",
            {"label_column": "clicked"},
            TRIPLETS,
        ),
        ("query,passage,verdict", "{q},{p},good\n{q},{p},bad", "holds classes", {"text_columns": ["1", "2"]}, PLAIN),
        ("query,passage,rating", "{q},{p},1{i}", "only 0 marks", {"score_means": "relevance"}, PLAIN),
        (
            "premise,hypothesis,label",
            "{q},{p},{i}",
            "stands for entailment",
            {"score_means": "similarity"},
            [{**pair, "label": index} for index, pair in enumerate(PLAIN)],
        ),
    ],
)
def test_what_is_unclear_stops_with_a_fix_that_works(tmp_path, header, line, message, fix, expected):
    path = write(tmp_path, "a.csv", header, line)
    with pytest.raises(UserError, match=message):
        examples(path)
    assert examples(path, **fix) == expected


def test_a_score_that_is_no_number_is_named_even_in_the_first_row(tmp_path):
    path = write(
        tmp_path, "a.csv", "Is there any parking here,There is a car park behind the shop,n/a", "{q},{p},{i}.5"
    )
    with pytest.raises(UserError, match="column names or a pair"):
        examples(path)
    with pytest.raises(UserError, match="line 1: the score is 'n/a'"):
        examples(path, header=False)


def test_each_question_of_a_list_is_a_query(tmp_path):
    path = write(tmp_path, "a.jsonl", "", '{{"questions": ["{q}", "{q} again"], "answer": "{p}"}}')
    assert examples(path)[:2] == [PLAIN[0], {**PLAIN[0], "text": "How do I pay again"}]


def test_a_list_of_scores_must_have_one_for_each_passage(tmp_path):
    with pytest.raises(UserError, match="line 1 has 2 passages and 3 scores"):
        examples(write(tmp_path, "a.jsonl", "", '{{"query": "{q}", "docs": ["{p}", "{n}"], "labels": [1, 0, 0]}}'))


def test_similarities_are_not_read_as_the_grades_of_an_earlier_file(tmp_path):
    graded = write(tmp_path, "a.csv", "query,passage,label", "{q},{p},1\n{q},{n},0")
    scored = write(tmp_path, "b.csv", "sentence1,sentence2,score", "{q},{p},{i}.5")
    with pytest.raises(UserError, match="scores its pairs"):
        splits(graded, validation_file=scored)


def test_a_file_of_ids_has_no_texts(tmp_path):
    with pytest.raises(UserError, match="no two columns of text"):
        examples(write(tmp_path, "a.csv", "query,document", "q{i},d{i}"))


@pytest.mark.parametrize(
    "header, line, task",
    [
        ("id,question,passage", "{i},{q},{p}", "embedding"),
        ("anchor,positive,negative", "{q},{p},{n}", "embedding"),
        ("question,passage,label", "{q},{p},{i}", None),
        ("question,passage,is_good", "{q},{p},{i}", None),
        ("question,answer", "{q},{p}", None),
    ],
)
def test_only_a_file_that_is_plainly_of_pairs_chooses_the_task(tmp_path, header, line, task):
    assert recognised_task(options_for(write(tmp_path, "a.csv", header, line))) == task


def test_empty_texts_repeats_and_queries_without_a_passage_are_counted(tmp_path, caplog):
    path = write(tmp_path, "a.csv", "query,passage,label", "{q},{p},1")
    with open(path, "a") as stream:
        stream.write(f"Any parking,,1\nAny wifi, ,1\n,Only searched,1\nHOW do I pay,{ROWS[0][1]},1\nIs it cheap,No,0\n")
    assert examples(path) == PLAIN
    for words in (
        "2 rows with no passage for its query",
        "1 row with no query",
        "1 repeated pair",
        "1 query with no rel",
    ):
        assert words in caplog.text
    assert len(Collection.of(splits(path, validation_fraction=0)["train"]).passages) == 5


def test_llama_index_json_keeps_its_whole_corpus(tmp_path, caplog):
    content = {
        "mode": "text",
        "queries": {**{f"q{index}": row[0] for index, row in enumerate(ROWS)}, "lost": "Any parking"},
        "corpus": {**{f"d{index}": row[1] for index, row in enumerate(ROWS)}, "spare": "Nobody asks for this"},
        "relevant_docs": {f"q{index}": [f"d{index}"] for index in range(3)},
    }
    path = tmp_path / "set.json"
    path.write_text(json.dumps(content))
    assert recognised_task(options_for(path)) == "embedding"
    assert examples(path) == PLAIN and "1 row with no passage" in caplog.text
    assert Collection.of(splits(path, validation_fraction=0)["train"]).passage_ids == ["d0", "d1", "d2", "spare"]


def test_a_beir_folder_gives_its_splits_with_titles_and_grades(tmp_path):
    corpus = [{"_id": f"d{index}", "title": "Shop" * (index == 2), "text": row[1]} for index, row in enumerate(ROWS)]
    queries = [{"_id": index, "text": row[0], "metadata": {}} for index, row in enumerate(ROWS)]
    for name, records in {"corpus": corpus, "queries": queries}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n2\td2\t2\n2\td0\t0\n")
    with pytest.raises(UserError, match=r"--data\.sheet"):
        splits(tmp_path)
    (tmp_path / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\n0\td0\t1\n1\td1\t1\n")
    assert recognised_task(options_for(tmp_path)) == "embedding"
    found = splits(tmp_path, validation_fraction=0)
    assert [pair.query for pair in found["train"].pairs] == [ROWS[0][0], ROWS[1][0]]
    test = Collection.of(found["test"])
    assert test.passages == [f"Shop {ROWS[2][1]}", ROWS[0][1], ROWS[1][1]]
    assert test.grades == [{0: 2, 1: 0}]


def test_validation_is_held_out_by_passage_and_searches_them_all(tmp_path):
    rows = [
        {"query": f"question {kind} of {n}", "passage": f"the passage {n}", "negative": f"the passage {(n + 1) % 40}"}
        for n in range(40)
        for kind in "abc"
    ]
    found = splits(kit.write_rows(tmp_path / "a.csv", rows))
    train, validation = (Collection.of(found[name]) for name in ("train", "validation"))
    held = {validation.passages[passage] for query in range(12) for passage in validation.relevant(query)}
    assert (len(train.queries), len(validation.queries), len(held), len(validation.passages)) == (108, 12, 4, 40)
    assert not held & set(train.passages)  # not even as negatives


def test_pairs_that_are_all_tied_together_are_held_out_by_query(tmp_path):
    rows = [{"query": f"question {n}", "passage": f"the passage {n + step}"} for n in range(30) for step in (0, 1)]
    found = splits(kit.write_rows(tmp_path / "a.csv", rows))
    train, validation = ({pair.query for pair in found[name].pairs} for name in ("train", "validation"))
    assert (len(train), len(validation)) == (27, 3)


@pytest.mark.parametrize("score", [{}, {"score": 0.5}])
def test_a_pair_is_not_validated_on_while_its_reverse_is_trained_on(tmp_path, score):
    rows = [
        {"sentence1": f"{first} of {n}", "sentence2": f"{second} of {n}", **score}
        for n in range(50)
        for first, second in [("one form", "another form"), ("another form", "one form")]
    ]
    found = splits(kit.write_rows(tmp_path / "a.csv", rows))
    trained = {pair.query for pair in found["train"].pairs}
    held = {pair.passage for pair in found["validation"].pairs}
    assert len(held) == 10 and not held & trained


def test_both_answers_of_a_file_with_only_two_are_trained_on(tmp_path):
    rows = [{"question": f"question {n}", "answer": f"the answer {n % 2}"} for n in range(40)]
    found = splits(kit.write_rows(tmp_path / "a.csv", rows))
    assert len(Collection.of(found["train"]).passages) == 2 and len(found["validation"]) == 4


@kit.needs_shared_data
def test_real_files_are_read_whole():
    reports = Collection.of(
        splits(kit.SHARED / "retrieval/annual-reports/val_dataset.json", validation_fraction=0)["train"]
    )
    assert len(reports.passages) == 395 and sum(map(len, reports.grades)) >= 785
    scored = examples(kit.SHARED / "retrieval/stsb/stsb-en-train.csv")
    assert len(scored) == 5749 and scored[1]["label"] == 3.8
