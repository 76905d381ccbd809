"""CSV and TSV as people save them: bytes, dialects and what surrounds the table."""

import bz2
import gzip
import lzma

import pytest

from tests.data_utils.file_samples import (
    CASES,
    HEADER,
    TEAMS,
    TICKETS,
    TICKETS_CSV,
    as_csv,
    load,
    refusal,
    rows_of,
    save,
    warnings_in,
)

TABLE = [HEADER, *TICKETS]
LINES = TICKETS_CSV.splitlines(keepends=True)
SAME_TABLE = {
    "utf-8 with a mark": TICKETS_CSV.encode("utf-8-sig"),
    "utf-16": TICKETS_CSV.encode("utf-16"),
    "utf-16 without a mark": TICKETS_CSV.encode("utf-16-be"),
    "utf-32": TICKETS_CSV.encode("utf-32"),
    "gzip": gzip.compress(TICKETS_CSV.encode()),
    "bzip2": bz2.compress(TICKETS_CSV.encode()),
    "xz": lzma.compress(TICKETS_CSV.encode()),
    "crlf": as_csv(TABLE, lineterminator="\r\n"),
    "cr": as_csv(TABLE, lineterminator="\r"),
    "no final line end": TICKETS_CSV.rstrip(),
    "semicolons": as_csv(TABLE, delimiter=";"),
    "pipes": as_csv(TABLE, delimiter="|"),
    "quoted tabs": as_csv(TABLE, delimiter="\t"),
    "plain tabs": "".join("\t".join(row) + "\n" for row in TABLE),
    "all quoted": as_csv(TABLE, quoting=1),
    "spaces around quoted cells": as_csv(TABLE, quoting=1).replace('","', '" , "').replace("\n", " \n"),
    "backslash escapes": TICKETS_CSV.replace('""', '\\"'),
    "excel's sep line": "sep=;\n" + as_csv(TABLE, delimiter=";"),
    "title": "Tickets,,\n,,\n" + TICKETS_CSV,
    "title that is a column name": "Text\n\n" + TICKETS_CSV,
    "export details": "# Exported: Monday, noon\nCategory,All\n" + TICKETS_CSV,
    "group names": "Details,,Values\n" + TICKETS_CSV,
    "code fence": f"```csv\n{TICKETS_CSV}```\n",
    "empty rows": "".join([*LINES[:3], "\n,,\n  \n", *LINES[3:], ",,\n\n"]),
    "empty columns": as_csv([["", row[0], "", *row[1:], ""] for row in TABLE]),
    "header in capitals with spaces": as_csv([["ID ", " Text", "LABEL"], *TICKETS]),
    "columns reversed": as_csv([row[::-1] for row in TABLE]),
    "two files joined": "".join([*LINES[:3], "\ufeff", LINES[0], *LINES[3:]]),
    "decomposed accent": TICKETS_CSV.replace("é", "e\u0301"),
    "nul padding": TICKETS_CSV.replace("box", "box\0"),
}


@pytest.mark.parametrize("way", SAME_TABLE)
def test_each_way_of_saving_gives_the_same_rows(tmp_path, way):
    assert rows_of(load(save(tmp_path, SAME_TABLE[way]))) == TICKETS


@pytest.mark.parametrize(
    "texts",
    [
        ['"Never closed, this one', "plain words here", 'five inches is 5"', "the last one"],
        ['"Great" she said', '"Entirely quoted"', "plain words here", "the last one"],
    ],
)
def test_stray_quotes_in_a_tsv_are_text(tmp_path, texts):
    content = "text\tlabel\n" + "".join(f"{text}\t{number % 2}\n" for number, text in enumerate(texts))
    assert load(save(tmp_path, content, "stray.tsv")).phases[0].texts == [texts]


def test_quoting_is_decided_on_the_whole_file(tmp_path):
    texts = [f"plain words {number}" for number in range(3000)] + ['"late and stray', "one more", 'its end"']
    content = "text\tlabel\n" + "".join(f"{text}\t{number % 2}\n" for number, text in enumerate(texts))
    assert load(save(tmp_path, content, "late.tsv")).phases[0].texts == [texts]


def test_a_cell_keeps_its_line_breaks_and_later_lines_keep_their_numbers(tmp_path, caplog):
    content = 'text,label\r\n"Hello, you\r\nand goodbye",a\r\nsecond text,b\r\n'
    assert load(save(tmp_path, content)).phases[0].texts == [["Hello, you\nand goodbye", "second text"]]
    assert not warnings_in(caplog)
    assert "line 5 has 3 cells" in refusal(save(tmp_path, content + "one, too many,a\r\n"))


def test_rows_that_two_stray_quotes_would_merge_stop_the_run(tmp_path):
    path = save(tmp_path, 'text,label\n"first one,a\nsecond one,b\nthird one",a\nfourth one,b\n')
    assert "line 2: a quoted cell spans several lines" in refusal(path)
    assert len(load(path, quoting=True).phases[0]) == 2
    assert len(load(path, quoting=False).phases[0]) == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TICKETS_CSV + "t7,no label here\n", "line 8 has 2 cells, but the table has 3 columns"),
        ("text,label,\nfine text,a,\nalso fine,b,\nslipped, here,a,\n", "line 4 has 4 cells"),
        (TICKETS_CSV + 't7,"never closed,fault\nt8,more text,fault\n', "line 8: a cell opens with a double quote"),
        ('text\tlabel\n"stray one\ta\nfine text\tb\nno label\n', "line 4 has 1 cell,"),
        ("", "is empty"),
        ("id,text,label\n", "no rows"),
        (gzip.compress(TICKETS_CSV.encode())[:-20], "damaged or incomplete"),
        pytest.param((TICKETS_CSV * 1000).encode() + b"t7,caf\xe9,a\n", "line 7001 is not UTF-8", id="late byte"),
        (b"\xd0\xcf\x11\xe0" + bytes(100), "old or password-protected Excel"),
        (bytes(range(256)) * 4, "If it is text at all"),
        ("<!DOCTYPE html><p>Sign in", "a web page"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    assert message in refusal(save(tmp_path, content))


@pytest.mark.parametrize(("option", "value"), [("encoding", "klingon"), ("encoding", "hex"), ("delimiter", ";;")])
def test_a_bad_option_is_named(tmp_path, option, value):
    assert f"--data.{option}" in refusal(save(tmp_path, TICKETS_CSV), **{option: value})


def test_apostrophes_may_enclose_cells():
    dataset = load(CASES / "single_quotes.csv")
    (texts,) = dataset.phases[0].texts
    assert (dataset.labels.names, len(texts)) == (TEAMS, 12)
    assert texts[1:3] == [
        "The parcel has not arrived yet; please answer, thanks",
        'I cannot sign in on my phone ("urgent")',
    ]


def test_a_stray_carriage_return_does_not_end_a_row(tmp_path):
    assert rows_of(load(save(tmp_path, TICKETS_CSV.replace("PO box", "PO\rbox")))) == TICKETS


@pytest.mark.parametrize("escape", ["''", "\\'"])
@pytest.mark.parametrize("delimiter", ",\t")
def test_apostrophes_around_every_text(tmp_path, escape, delimiter):
    texts = ["it's late", "all is well", "the zip broke"]
    lines = ["'" + text.replace("'", escape) + f"'{delimiter}{n}\n" for n, text in enumerate(texts)]
    assert load(save(tmp_path, f"text{delimiter}label\n" + "".join(lines))).phases[0].texts == [texts]


def test_apostrophes_around_only_the_texts_that_hold_one(tmp_path):
    texts = ["all is well", "it's late", "the zip broke"]
    content = as_csv([["text", "label"], *zip(texts, "aba")], delimiter=";", quotechar="'")
    assert load(save(tmp_path, content)).phases[0].texts == [texts]
