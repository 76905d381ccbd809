"""Tagged words and spans, in the forms that people save them."""

import codecs
import json

import datasets
import numpy
import pandas
import pytest

import pipetune
from pipetune.data_utils.readers.tags import Span, entities_of, tag_every_word
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.span_files import read_documents
from pipetune.tasks.registry import with_recognised_task
from tests import kit
from tests.data_utils.file_samples import as_csv, warnings_in

SENTENCES = [
    (["#", "Ada", "Byron", "saw", "Zürich", "."], ["O", "B-PER", "I-PER", "O", "B-LOC", "O"]),
    (["#fun", '"', "it's", "1,5"], ["O", "O", "O", "O"]),
    (["Oslo", ",", "NA"], ["B-LOC", "O", "O"]),
]
RECORDS = [{"tokens": words, "ner_tags": tags} for words, tags in SENTENCES]
TAG_NAMES = ["O", "B-PER", "I-PER", "B-LOC"]


def columns(line="{word}\t{tag}", gap="", start="", before=""):
    blocks = [
        before
        + "".join(
            line.format(number=number, word=word, tag=tag) + "\n" for number, (word, tag) in enumerate(zip(*each), 1)
        )
        for each in SENTENCES
    ]
    return start + (gap + "\n").join(blocks)


def read(path, labels="required", **options):
    checked = pipetune.load_options(data={"train_file": path, **options}).data
    return list(read_documents(checked.train_file, Reading(checked), "train", labels))


def sentences(path, **options):
    return [([each.text[start:end] for start, end in each.words], each.tags) for each in read(path, **options)]


def task_of(path):
    return with_recognised_task(pipetune.load_options(**{"data.train_file": path})).task


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)


CONLL = {
    "tabs": columns(),
    "spaces": columns("{word} {tag}"),
    "aligned, with spaces at the end": columns("{word:12}{tag} "),
    "a tab between sentences": columns(gap="\t"),
    "several empty lines": columns(gap="\n\n", start="\n") + "\n\n",
    "CRLF and a byte-order mark": codecs.BOM_UTF8 + columns().replace("\n", "\r\n").encode(),
    "UTF-16": columns().encode("utf-16"),
    "CoNLL-2003": columns("{word} NNP B-NP {tag}", start="-DOCSTART- -X- -X- O\n\n"),
    "a column after the tag": columns("{word}\t{tag}\t0.9"),
    "numbered, with comments and an inner layer": columns("{number}\t{word}\t{tag}\tO", before="#\tsource\t[2009]\n"),
    "a comment with as many columns": columns("{word} _ _ {tag}", before="# id 17 domain=en\n"),
    "a header": columns(start="Token\tLabel\n"),
    "tabs and spaces": columns().replace("Ada\t", "Ada ").replace("Oslo\t", "Oslo  "),
    "a title of two words": columns(start="My corpus\n\n"),
    "a longer title, above spaces": columns("{word} {tag}", start="Export of March 2024\n\n"),
    "a title above a header": columns(start="My corpus\nword\ttag\n"),
    "a title without a gap": columns(start="My corpus\n"),
    "bare commas, with comments": columns("{word},{tag}", before="# id 1\n").replace("1,5", '"1,5"'),
    "the tag first": columns("{tag}\t{word}"),
    "a document's name and two numbers first": columns("news 0 {number} {word} NN {tag}"),
    "a column that is mostly empty": columns("{word}\t\t{tag}").replace("Ada\t", "Ada\tname"),
    "a header that calls the words text": columns(start="text\tlabel\n"),
    "a header with parts of speech as the tag": columns("{word}\tNN\t{tag}", start="word\ttag\tgold\n"),
    "every cell in quotes": columns('"{word}"\t"{tag}"').replace('"""', '""""'),
    "a remark on one line": columns().replace("I-PER", "I-PER\tunsure"),
}


@pytest.mark.parametrize("name", ["train.conll", "train.txt", "train.tsv"])
@pytest.mark.parametrize("form", CONLL)
def test_columns_as_people_save_them(tmp_path, form, name):
    path = saved(tmp_path, name, CONLL[form])
    assert sentences(path) == SENTENCES
    assert task_of(path) == "token_classification"


def test_a_column_can_be_chosen_and_parts_of_speech_need_the_task_named(tmp_path):
    path = saved(tmp_path, "train.txt", columns("{word} NNP {tag}"))
    assert sentences(path, label_column="2")[2] == (["Oslo", ",", "NA"], ["NNP"] * 3)
    assert task_of(saved(tmp_path, "plain.txt", columns("{word}\tNNP"))) == "classification"


def test_conllu_gives_parts_of_speech_without_its_contractions(tmp_path):
    rows = [("1-2", "im", "_"), ("1", "in", "ADP"), ("2", "dem", "DET"), ("3", "New York", "PROPN")]
    lines = "".join(f"{number}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for number, word, tag in rows)
    path = saved(tmp_path, "de.conllu", f"# sent_id = 1\n# text = im New York\n{lines}\n")
    assert sentences(path) == [(["in", "dem", "New York"], ["ADP", "DET", "PROPN"])]


def test_a_word_without_a_tag_is_refused_by_its_line(tmp_path):
    with pytest.raises(pipetune.UserError, match="line 4: 'saw' has 1 column"):
        read(saved(tmp_path, "train.conll", columns().replace("saw\tO", "saw")))


def as_dataset():
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=TAG_NAMES)),
    }
    return datasets.Dataset.from_list(RECORDS, datasets.Features(features))


def by_word():
    """As a well-known data set has it, with a sentence's number beside its first word alone."""
    rows = [
        ["" if index else f"Sentence: {number}", word, "NN", tag]
        for number, each in enumerate(SENTENCES)
        for index, (word, tag) in enumerate(zip(*each))
    ]
    return pandas.DataFrame(rows, columns=["Sentence #", "Word", "POS", "Tag"])


SAVERS = {
    "lines.jsonl": lambda path: path.write_text(lines_of(RECORDS)),
    "array.json": lambda path: path.write_text(json.dumps(RECORDS, indent=1)),
    "splits.json": lambda path: path.write_text(json.dumps({"test": RECORDS[:1], "train": RECORDS})),
    "python_lists.csv": lambda path: pandas.DataFrame(RECORDS).to_csv(path),
    "numpy_arrays.csv": lambda path: datasets.Dataset.from_list(RECORDS).to_csv(str(path)),
    "class_labels.parquet": lambda path: as_dataset().to_parquet(str(path)),
    "spaced.csv": lambda path: kit.write_rows(
        path, [{"Text": " ".join(w), "Labels": " ".join(t)} for w, t in SENTENCES]
    ),
    "by_word.csv": lambda path: by_word().to_csv(path, index=False),
    "other_names.csv": lambda path: by_word().set_axis(["Sentence", "Wort", "POS", "NE-Tag"], axis=1).to_csv(path),
    "no_header.csv": lambda path: path.write_text(columns('"{word}",{tag}').replace('"""', '""""')),
    "by_word.xlsx": lambda path: by_word().to_excel(path, index=False),
}


@pytest.mark.parametrize("name", SAVERS)
def test_tables_and_json(tmp_path, name):
    SAVERS[name](tmp_path / name)
    assert sentences(str(tmp_path / name)) == SENTENCES
    assert task_of(str(tmp_path / name)) == "token_classification"


def test_tables_in_memory_and_a_file_of_one_record(tmp_path):
    assert sentences(as_dataset()) == sentences(pandas.DataFrame(RECORDS)) == SENTENCES
    assert sentences(saved(tmp_path, "one.jsonl", lines_of(RECORDS[:1]))) == SENTENCES[:1]


def test_tags_that_are_numbers_need_names(tmp_path):
    path = saved(tmp_path, "train.jsonl", lines_of(as_dataset()))
    assert task_of(path) == "token_classification"
    with pytest.raises(pipetune.UserError, match=r"line 1: the tags are numbers.*--data\.tag-names"):
        read(path)
    assert sentences(path, tag_names=TAG_NAMES) == SENTENCES


def test_a_missing_tag_is_refused(tmp_path):
    records = [*RECORDS, {"tokens": ["a", "b"], "ner_tags": ["O"]}]
    with pytest.raises(pipetune.UserError, match="line 4: this sentence has 2 words and 1 tag"):
        read(saved(tmp_path, "train.jsonl", lines_of(records)))


TEXT, EMPTY = "  Hi 😀 Ada Byron,\nwelcome", "Nothing here"
QUOTED = {"start": 7, "end": 16, "text": "Ada Byron", "labels": ["PER"]}
EXPORTS = {
    "doccano": [{"text": TEXT, "label": [[7, 16, "PER"]], "Comments": []}, {"text": EMPTY, "label": []}],
    "doccano with relations": [
        {"text": TEXT, "entities": [{"id": 1, "label": "PER", "start_offset": 6, "end_offset": 16}], "relations": []},
        {"text": EMPTY, "entities": [], "relations": []},
    ],
    "Label Studio": [
        {"id": 1, "data": {"text": TEXT}, "annotations": [{"result": [{"type": "labels", "value": QUOTED}]}]},
        {"id": 2, "data": {"text": EMPTY}, "annotations": [{"result": []}]},
        {"id": 3, "data": {"text": "Skipped"}, "annotations": [{"result": [], "was_cancelled": True}]},
    ],
    "its short export, counting the emoji as two": [
        {"text": TEXT, "people": [{**QUOTED, "start": 8, "end": 17}], "annotation_id": 1},
        {"text": EMPTY, "annotation_id": 2},
    ],
    "Prodigy": [
        {
            "text": TEXT,
            "tokens": [{"text": "Hi"}],
            "spans": [{"start": 7, "end": 16, "label": "PER"}],
            "answer": "accept",
        },
        {"text": EMPTY, "tokens": [{"text": "Nothing"}], "answer": "accept"},
        {"text": "Wrong", "spans": [{"start": 0, "end": 5, "label": "PER"}], "answer": "reject"},
    ],
    "spaCy": [[TEXT, {"entities": [[7, 16, "PER"]]}], [EMPTY, {"entities": []}]],
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_spans_as_labelling_tools_export_them(tmp_path, tool):
    path = saved(tmp_path, "export.json", json.dumps(EXPORTS[tool]))
    assert [(each.text, each.spans) for each in read(path)] == [(TEXT, [Span(7, 16, "PER")]), (EMPTY, [])]
    assert len(read(path, labels="ignored")) == len(EXPORTS[tool])
    assert task_of(path) == "token_classification"


def test_spans_beside_a_class_are_left_to_classification(tmp_path):
    records = [{**record, "cats": ["greeting"]} for record in EXPORTS["doccano with relations"]]
    assert task_of(saved(tmp_path, "export.jsonl", lines_of(records))) == "classification"


def test_a_span_outside_its_text_is_reported(tmp_path, caplog):
    path = saved(tmp_path, "export.jsonl", lines_of([{"text": TEXT, "label": [[7, 16, "PER"], [20, 99, "PER"]]}] * 2))
    assert [len(each.spans) for each in read(path)] == [1, 1]
    assert "2 spans of nothing, or past the end of the text, left out" in caplog.text


@pytest.mark.parametrize("text", [{}, {"text": "Marianne saw Oslo"}])
def test_spans_that_count_words_are_not_taken_for_characters(tmp_path, text):
    record = {**text, "tokens": ["Marianne", "saw", "Oslo"], "entities": [[0, 1, "PER"], [2, 3, "LOC"]]}
    with pytest.raises(pipetune.UserError, match="line 1: these spans seem to count words"):
        read(saved(tmp_path, "spans.jsonl", lines_of([record] * 2)))


def test_lines_of_text_stay_whole(tmp_path):
    texts = ["Oslo, Norway", "Paris, France", "12 Monkeys, a film"]
    path = saved(tmp_path, "new.txt", "\n".join(texts))
    assert [each.text for each in read_documents([path], Reading(), None, "ignored")] == texts


@pytest.mark.parametrize(
    "tags",
    [
        "I-a I-a B-a O I-c",
        "B-a I-a B-a O B-c",
        "B-a E-a S-a O S-c",
        "B-a L-a U-a O U-c",
        "b_a i_a b_a o b_c",
        "a-B a-I a-B O c-B",
    ],
)
def test_every_scheme_marks_the_same_entities(tags):
    assert entities_of(tags.split()) == [Span(0, 2, "a"), Span(2, 3, "a"), Span(4, 5, "c")]
    assert not tag_every_word(tags.split())


def test_plain_tags_are_entities_among_os_and_otherwise_each_words_own():
    assert entities_of(["PER", "PER", "O", "LOC"]) == [Span(0, 2, "PER"), Span(3, 4, "LOC")]
    assert not tag_every_word(["PER", "O", "O", "LOC"])
    assert tag_every_word(["NOUN", "NOUN", "VERB", "-LRB-"])


@pytest.mark.parametrize("header", ["", "sentence_id\tword\ttag\n"])
def test_a_column_may_number_the_sentences(tmp_path, header):
    lines = [f"{number}\t{word}\t{tag}\n" for number, each in enumerate(SENTENCES) for word, tag in zip(*each)]
    assert sentences(saved(tmp_path, "train.conll", header + "".join(lines))) == SENTENCES


def test_empty_rows_end_the_sentences_of_a_document(tmp_path):
    assert sentences(saved(tmp_path, "a.tsv", columns("d1\t{word}\t{tag}", start="doc_id\tword\ttag\n"))) == SENTENCES


def test_spacy_has_a_sentence_a_line(tmp_path):
    lines = [" ".join(f"{word}|NN|{tag}" for word, tag in zip(*each)) for each in SENTENCES]
    assert sentences(saved(tmp_path, "train.iob", "\n".join(lines))) == SENTENCES


@pytest.mark.parametrize("outside", ["0", "_", "-"])
def test_other_signs_for_no_entity(tmp_path, outside):
    tags = [each.tags for each in read(saved(tmp_path, "a.conll", columns().replace("\tO\n", f"\t{outside}\n")))]
    assert list(map(entities_of, tags)) == [entities_of(own) for _, own in SENTENCES]
    assert not tag_every_word(tag for own in tags for tag in own)


@pytest.mark.parametrize(
    "texts",
    [["Hello Ada", "Dear Bob", "", "Thanks Carl", "Bye now"], ["我住在北京。", "他在上海工作。", "", "你好吗我很好。"]],
)
def test_paragraphs_of_short_lines_are_not_columns(tmp_path, texts):
    path = saved(tmp_path, "new.txt", "\n".join(texts))
    assert [each.text for each in read_documents([path], Reading(), None, "ignored")] == texts


def test_plain_tags_need_no_empty_line(tmp_path):
    assert sentences(saved(tmp_path, "a.txt", "In O\nOslo CITY\nnow O")) == [
        (["In", "Oslo", "now"], ["O", "CITY", "O"])
    ]


TEXTS = [f"a text of {number}" for number in range(6)]
WITH_CLASSES = {
    "0 in all the first rows": [{"text": text, "entities": [[0, 1, "X"]], "label": 0} for text in TEXTS],
    "of any name": [{"text": text, "entities": [[0, 1, "X"]], "is_spam": n % 2} for n, text in enumerate(TEXTS)],
    "beside tags": [{"text": "a b", **record, "intent": "greet"} for record in RECORDS],
    "of answers": [{"question": "Of?", "context": t, "answer": t[-1], "correct": n > 2} for n, t in enumerate(TEXTS)],
    "beside a year": [{"question": "So?", "passage": text, "answer": "yes", "start": 1999} for text in TEXTS],
    "that are letters": [{"word": text[-1] + "x", "label": "BS"[n % 2]} for n, text in enumerate(TEXTS)],
    "that tag whole sentences": [{"text": text, "label": "BIO"[n % 3]} for n, text in enumerate(TEXTS)],
}


@pytest.mark.parametrize("classes", WITH_CLASSES)
def test_a_file_with_classes_is_left_to_classification(tmp_path, classes):
    assert task_of(saved(tmp_path, "train.jsonl", lines_of(WITH_CLASSES[classes]))) == "classification"


@pytest.mark.parametrize(("name", "word"), [("train.conll", "saw"), ("train.txt", "Oslo\tB-LOC\n,")])
def test_a_faulty_line_does_not_change_the_task(tmp_path, name, word):
    assert task_of(saved(tmp_path, name, columns().replace(f"{word}\tO", word))) == "token_classification"


def test_label_studio_with_its_own_name_for_the_text_and_odd_regions(tmp_path, caplog):
    regions = [{**QUOTED, "labels": ["PER", "AUTHOR"]}, {"start": 2, "end": 4, "labels": []}]
    results = [{"value": value} for value in regions], 5
    tasks = [{"id": 1, "data": {"review": TEXT}, "annotations": [{"result": result}]} for result in results]
    path = saved(tmp_path, "export.json", json.dumps([*tasks, None]))
    assert [(each.text, each.spans) for each in read(path)] == [(TEXT, [Span(7, 16, "PER")]), (TEXT, [])]
    assert "1 span with several labels" in caplog.text
    assert "1 span without a label" in caplog.text
    assert task_of(path) == "token_classification"


def test_a_rejected_span_is_not_learnt(tmp_path):
    records = [{"text": TEXT, "spans": [{**QUOTED, "answer": "reject"}], "answer": "accept"}]
    assert read(saved(tmp_path, "export.jsonl", lines_of(records)))[0].spans == []


def test_a_broken_list_of_spans_is_not_read_as_tags(tmp_path):
    with pytest.raises(pipetune.UserError, match=r"line 2: .* is not a list of tags or spans"):
        read(kit.write_rows(tmp_path / "train.csv", [{"text": "Ada Byron sings", "label": '[[0,3,"PER"]'}] * 2))


def test_text_without_tags_is_told_how_to_add_them(tmp_path):
    with pytest.raises(pipetune.UserError, match=r"has no tags\. Write a word and its tag"):
        read(saved(tmp_path, "train.txt", "Ada/PER sings/O well/O\nSo/O"))


def test_a_count_of_words_does_not_take_the_place_of_the_text(tmp_path):
    path = kit.write_rows(tmp_path / "new.csv", [{"text": text, "words": 4} for text in TEXTS])
    assert [each.text for each in read(path, labels="ignored")] == TEXTS


@pytest.mark.parametrize(("name", "line", "start"), [("a.conll", "{tag}", ""), ("a.csv", "1,{tag}", "sent,tag\n")])
def test_tags_without_words_are_refused(tmp_path, name, line, start):
    with pytest.raises(pipetune.UserError):
        read(saved(tmp_path, name, columns(line, start=start)))


@pytest.mark.slow
@kit.needs_shared_data
def test_wnut_has_its_published_sentences():
    names = {"wnut17train.conll": 3394, "emerging.dev.conll": 1009, "emerging.test.annotated": 1287}
    for name, count in names.items():
        path = kit.SHARED / "tokens/wnut17" / name
        documents = read(str(path))
        words = sum(bool(line.strip()) for line in path.read_text().split("\n"))
        assert (len(documents), sum(len(each.tags) for each in documents)) == (count, words)
        assert task_of(str(path)) == "token_classification"


@pytest.mark.slow
@kit.needs_shared_data
def test_no_public_file_for_classification_is_taken_for_another_task():
    paths = [path for folder in ("tables", "glue") for path in (kit.SHARED / folder).rglob("*.?sv")]
    assert len(paths) > 30
    assert {task_of(str(path)) for path in paths} == {"classification"}


@pytest.mark.parametrize("name", ["words.conll", "words.txt", "words.tsv"])
@pytest.mark.parametrize("delimiter", ",;")
def test_commas_or_semicolons_between_words_and_tags_in_a_file_of_any_name(tmp_path, name, delimiter):
    path = saved(tmp_path, name, "\n".join(as_csv(zip(*each), delimiter=delimiter) for each in SENTENCES))
    assert (task_of(path), sentences(path)) == ("token_classification", SENTENCES)


def test_tags_as_numpy_2_prints_them(tmp_path):
    rows = [[str(list(numpy.array(words))), str(list(numpy.array(tags)))] for words, tags in SENTENCES]
    assert sentences(saved(tmp_path, "rows.csv", as_csv([["tokens", "tags"], *rows]))) == SENTENCES


def test_a_vector_in_a_list_is_no_span(tmp_path):
    records = [{"text": "Ada sings", "labels": [vector]} for vector in ([0, 1, 0], [0, 1, 1])]
    assert task_of(saved(tmp_path, "rows.jsonl", lines_of(records))) == "classification"


def test_of_a_task_s_rows_in_a_short_export_the_last_counts(tmp_path):
    marked = [(1, "ORG"), (1, "PER"), (2, "LOC")]
    records = [
        {"id": task, "annotation_id": n, "text": "Ada sings", "ner": [{"start": 0, "end": 3, "labels": [label]}]}
        for n, (task, label) in enumerate(marked)
    ]
    documents = read(saved(tmp_path, "export.json", json.dumps(records)))
    assert [(each.id, each.spans) for each in documents] == [("1", [Span(0, 3, "PER")]), ("2", [Span(0, 3, "LOC")])]


def test_a_comment_beside_label_studio_s_spans_is_no_class(tmp_path):
    result = [{"value": {"start": 0, "end": 3, "labels": ["PER"]}}, {"value": {"text": ["hard to tell"]}}]
    tasks = [{"id": n, "data": {"text": "Ada sings"}, "annotations": [{"result": result}]} for n in range(2)]
    assert task_of(saved(tmp_path, "export.json", json.dumps(tasks))) == "token_classification"


def test_other_prose_beside_the_words_is_announced(tmp_path, caplog):
    records = [{**each, "text": "the same words, with their spaces", "pos_tags": "NN VB DT NN"} for each in RECORDS]
    read(saved(tmp_path, "rows.jsonl", lines_of(records)))
    assert not warnings_in(caplog)
    read(saved(tmp_path, "rows.jsonl", lines_of({**each, "note": "I was not sure here"} for each in records)))
    assert "the text in 'note' is not used" in warnings_in(caplog)


@pytest.mark.slow
def test_types_that_differ_in_case_are_one(tmp_path, model, capsys):
    path = saved(tmp_path, "words.conll", columns().replace("Oslo\tB-LOC", "Oslo\tB-loc"))
    pipetune.train({"model": model, "dry_run": True, "data.train_file": path, "data.validation_fraction": 0})
    assert "2 types of entity: LOC 2, PER 1" in capsys.readouterr().out


def test_a_title_above_parts_of_speech(tmp_path):
    assert sentences(saved(tmp_path, "pos.conll", "My corpus\n\nAda\tNOUN\nsings\tVERB\n")) == [
        (["Ada", "sings"], ["NOUN", "VERB"])
    ]


def test_a_very_long_text_in_a_declared_csv_file_is_no_word(tmp_path):
    path = saved(tmp_path, "rows.csv", as_csv([["text", "label"], ["long, " * 50_000, "a"], ["a short one", "b"]]))
    options = pipetune.load_options(data={"train_file": path, "delimiter": ","})
    assert with_recognised_task(options).task == "classification"


@pytest.mark.parametrize("name", ["post", "purpose", "stage_notes"])
def test_prose_is_announced_under_a_name_that_only_resembles_a_tag_s(tmp_path, caplog, name):
    read(saved(tmp_path, "rows.jsonl", lines_of({**each, name: "I was not sure here"} for each in RECORDS)))
    assert f"the text in '{name}' is not used" in warnings_in(caplog)


def test_json_on_one_line_is_not_held_to_the_limit_of_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr("pipetune.data_utils.readers.limits.MAX_LINE_CHARACTERS", 100_000)
    assert len(read(saved(tmp_path, "rows.json", json.dumps(RECORDS * 1000)))) == 3000
