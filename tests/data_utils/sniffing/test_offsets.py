"""Spans as labelling tools count and wrap them. The sentences are model-written and model-labelled."""

import json
import unicodedata

import pandas
import pytest

from pipetune import UserError
from tests.data_utils.schemas.tagged_samples import CHINESE, ENGLISH, EXPECTED, example, examples_in, tagged, written


def utf16(text):
    return len(text.encode("utf-16-le")) // 2


def doccano(examples, length=len, end_shift=0):
    records = []
    for each in examples:
        text = each["text"]
        spans = [
            [length(text[: e["start"]]), length(text[: e["end"]]) + end_shift, e["label"]] for e in each["entities"]
        ]
        records.append({"text": text, "label": spans})
    return records


COUNTINGS = {
    "characters after an emoji": ("🎉 ", len),
    "characters after CRLF": ("Hello,\r\n\r\n", len),
    "one emoji as two": ("🎉 ", utf16),
    "several emoji": ("👍 so 🙂 🚲 ", utf16),
    "CRLF as one": ("Hello,\r\n\r\n", lambda text: len(text.replace("\r\n", "\n"))),
    "both": ("Hi 🎉,\r\n", lambda text: utf16(text.replace("\r\n", "\n"))),
    "line feeds as two": ("Hello,\n\n", lambda text: len(text.replace("\n", "\r\n"))),
    "bytes": ("Grüße — ", lambda text: len(text.encode())),
}


@pytest.mark.parametrize("counting", COUNTINGS)
def test_every_counting_gives_the_same_spans(tmp_path, caplog, counting):
    before, length = COUNTINGS[counting]
    expected = [example(marked, before) for marked in ENGLISH]
    assert examples_in(written(tmp_path / "all.jsonl", doccano(expected, length))) == expected
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_the_only_emoji_may_be_in_the_last_row(tmp_path):
    expected = [*EXPECTED * 200, example(ENGLISH[0], "🎉🎉 ")]
    path = written(tmp_path / "all.jsonl", doccano(expected, utf16))
    assert examples_in(path) == expected
    assert examples_in(path, offsets="characters") == examples_in(path, is_format_1=True) != expected


def test_ends_that_count_the_last_character(tmp_path):
    assert examples_in(written(tmp_path / "all.jsonl", doccano(EXPECTED, end_shift=-1))) == EXPECTED


def test_korean_particles_do_not_pass_for_such_ends(tmp_path):
    expected = [example("[PER 민수]는 [LOC 서울]에 갔다"), example("[PER 지영]이 [LOC 부산]을 떠났다")]
    assert examples_in(written(tmp_path / "all.jsonl", doccano(expected))) == expected


def test_where_no_space_shows_the_counting_it_is_asked_for(tmp_path):
    expected = [example(CHINESE[3], "🎉"), example("[PER 林小舟]来了", "🎉")]
    path = written(tmp_path / "all.jsonl", doccano(expected, utf16))
    with pytest.raises(UserError, match=r"(?s)'一宁吧': --data\.offsets characters.*'赵一宁': --data\.offsets utf16"):
        examples_in(path)
    assert examples_in(path, offsets="utf16") == expected


@pytest.mark.parametrize("length", [len, utf16])
def test_names_that_recur_show_the_counting(tmp_path, length):
    expected = [example(CHINESE[3], before) for before in ("", "🎉")]
    assert examples_in(written(tmp_path / "all.jsonl", doccano(expected, length))) == expected


def test_offsets_that_fit_in_no_counting_stop_the_run(tmp_path):
    path = written(tmp_path / "all.jsonl", doccano(EXPECTED, lambda text: len(text) + 3))
    with pytest.raises(UserError, match=r"(?s)however the offsets are counted.*--data\.offsets characters"):
        examples_in(path)
    assert len(examples_in(path, offsets="characters")) == len(EXPECTED)


@pytest.mark.parametrize("position", [0, 12, 24])
def test_a_block_of_texts_without_spans_is_asked_about(tmp_path, position):
    records = doccano(EXPECTED * 4)
    records[position:position] = [{"text": f"Order {number} goes to Ada", "label": []} for number in range(30)]
    path = written(tmp_path / "all.jsonl", records)
    with pytest.raises(UserError, match=r"(?s)30 rows.*--data\.empty-means unlabelled.*--data\.empty-means negative"):
        examples_in(path)
    assert len(examples_in(path, empty_means="unlabelled")) == 20
    assert len(examples_in(path, empty_means="negative")) == len(examples_in(path, is_format_1=True)) == 54


def test_a_text_that_is_null_is_left_out(tmp_path, caplog):
    assert examples_in(written(tmp_path / "all.jsonl", [{"text": None, "label": []}, *doccano(EXPECTED)])) == EXPECTED
    assert "1 row without" in caplog.text


@pytest.mark.parametrize("other", [unicodedata.normalize("NFD", "CITÉ"), "cité", " Cité "])
def test_two_spellings_of_a_type_are_one(tmp_path, other):
    records = [{"text": "Trains to Vienna", "label": [[10, 16, name]]} for name in (other, "CITÉ", "CITÉ")]
    found = examples_in(written(tmp_path / "all.jsonl", records))
    assert [each["entities"][0]["label"] for each in found] == ["CITÉ"] * 3


def test_dataturks(tmp_path):
    def annotation(text, start, end, label):
        return {"label": [label], "points": [{"start": start, "end": end - 1, "text": text[start:end]}]}

    records = [
        {"content": each["text"], "annotation": [annotation(each["text"], **entity) for entity in each["entities"]]}
        for each in EXPECTED
    ]
    records.append({"content": "Nobody has seen this", "annotation": None})
    assert examples_in(written(tmp_path / "export.json", records)) == EXPECTED


def regions(each, label=None):
    return [{"start": e["start"], "end": e["end"], "labels": [label or e["label"]]} for e in each["entities"]]


@pytest.mark.parametrize("name", ["export.json", "export.csv"])
def test_label_studio_s_newest_annotation_counts_wherever_it_stands(tmp_path, name):
    rows = []
    for task, each in enumerate(EXPECTED):
        for annotation, label in [(100 + task, None), (task, "OLD")]:
            rows.append({"id": task, "text": each["text"], "ner": regions(each, label), "annotation_id": annotation})
    table = pandas.DataFrame(rows).assign(ner=lambda frame: frame["ner"].map(json.dumps))
    content = json.dumps(rows) if name.endswith("json") else table.to_csv(index=False)
    assert examples_in(written(tmp_path / name, content)) == EXPECTED


def full_export(texts, results):
    annotations = [[{"result": [{"from_name": "ner", "value": value} for value in values]}] for values in results]
    return json.dumps([{"id": 1, "data": {"text": text}, "annotations": own} for text, own in zip(texts, annotations)])


def test_label_studio_s_addresses_are_not_trained_on(tmp_path):
    content = full_export([f"/data/upload/1/note_{number}.txt" for number in range(6)], map(regions, EXPECTED))
    with pytest.raises(UserError, match="the texts are not in this export"):
        examples_in(written(tmp_path / "export.json", content))


@pytest.mark.parametrize("key", ["labels", "hypertextlabels"])
def test_label_studio_s_html_spans_are_refused_by_name(tmp_path, key):
    region = {"start": "/p[1]/text()[1]", "end": "/p[1]/text()[1]", "startOffset": 0, "endOffset": 3, key: ["PER"]}
    with pytest.raises(UserError, match=r"Label Studio's HyperText.*To convert them"):
        examples_in(written(tmp_path / "export.json", full_export(["<p>Ada sings</p>"] * 2, [[region]] * 2)))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_folder_of_brat_s_files(tmp_path, line_end):
    for number, marked in enumerate(ENGLISH, 7):
        each = example(marked, f"Note{line_end}")
        lines = [
            f"T{index}\t{e['label']} {e['start']} {e['end']}\t{each['text'][e['start'] : e['end']]}"
            for index, e in enumerate(each["entities"])
        ]
        written(tmp_path / f"d{number}.txt", each["text"])
        written(tmp_path / f"d{number}.ann", line_end.join([*lines, "#1\tAnnotatorNotes T1\tsure"]))
    written(tmp_path / "annotation.conf", "[entities]\nPER\n")
    assert examples_in(tmp_path) == [example(marked, "Note\n") for marked in ENGLISH]


def test_brat_s_discontinuous_span_and_its_missing_text(tmp_path):
    written(tmp_path / "a.ann", "T1\tLOC 0 5;16 23\tNorth America\n")
    with pytest.raises(UserError, match=r"a\.txt, is missing"):
        examples_in(tmp_path)
    written(tmp_path / "a.txt", "North and South America")
    assert examples_in(tmp_path) == [example("[LOC North] and South [LOC America]")]


@pytest.mark.parametrize("names", [("seq.in", "seq.out"), ("train.words.txt", "train.tags.txt")])
def test_sentences_beside_a_file_of_their_tags(tmp_path, names):
    for name, lines in zip(names, zip(*(zip(*tagged(each)) for each in EXPECTED))):
        written(tmp_path / name, "".join(" ".join(line) + "\n" for line in lines))
    assert examples_in(tmp_path) == examples_in(tmp_path / names[0]) == EXPECTED
    written(tmp_path / names[0], (tmp_path / names[0]).read_text() + "One more\n")
    with pytest.raises(UserError, match="has a line 7"):
        examples_in(tmp_path)
