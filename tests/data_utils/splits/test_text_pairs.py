"""Sources and targets, from tables and from pairs of files."""

import pytest

import pipetune
from pipetune.data_utils.splits.text_pairs import load_text_pairs
from pipetune.options.training import Options
from tests.data_utils.file_samples import CASES


def read(tmp_path, files, **options):
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    named = {name: str(tmp_path / value) if value in files else value for name, value in options.items()}
    return load_text_pairs(pipetune.load_options(**named, do_validation=False)).phases[0].texts


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", 'source,target\n"One, two",Eins\nNA,null\n', {}),
        ("a.csv", "id;Text;Summary\r\n1;One, two;Eins\r\n2;NA;null\r\n3;No target;\r\n", {}),
        ("train.json", '{"text": "One, two", "label": "Eins"}\n{"text": "NA", "label": "null"}\n', {}),
        ("a.txt", "de\ten\nEins\tOne, two\nnull\tNA\n", {"data.source_column": "en", "data.target_column": "de"}),
    ],
)
def test_tables(tmp_path, name, text, columns):
    assert read(tmp_path, {name: text}, **{"data.train_file": name}, **columns) == [
        ["One, two", "NA"],
        ["Eins", "null"],
    ]


def test_lines_stay_aligned(tmp_path):
    pair = {"data.train_file": "a.en", "train_target_file": "a.de"}
    files = {"a.en": '\ufeff"One, two\r\n\r\nThree\r\nFour\u2028five', "a.de": "Eins\tzwei\nLeer\nDrei\nVier\n\n\n"}
    assert read(tmp_path, files, **pair) == [['"One, two', "Three", "Four\u2028five"], ["Eins\tzwei", "Drei", "Vier"]]
    with pytest.raises(pipetune.UserError, match=r"a\.de goes on at line 3, but .*a\.en has ended"):
        read(tmp_path, {"a.en": "a\nb\n", "a.de": "a\nb\nc\n"}, **pair)
    with pytest.raises(pipetune.UserError, match="--train-target-file"):
        read(tmp_path, files, **{"data.train_file": "a.en"})


@pytest.mark.parametrize("targets", ["stray_cr.tgt", "clean.tgt"])
def test_a_lone_carriage_return_does_not_split_a_line(targets):
    data = {"train_file": CASES / "stray_cr.src", "validation_fraction": 0}
    sources, found = (
        load_text_pairs(Options(task="text_to_text", data=data, train_target_file=CASES / targets)).phases[0].texts
    )
    assert (len(sources), sources[1]) == (10, "The parcel has not arrived yet")
    assert [text.split()[:2] for text in found] == [["Line", str(number)] for number in range(1, 11)]
