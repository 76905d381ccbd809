"""CSV and TSV as people save them: bytes, dialects and what surrounds the table."""

import bz2
import gzip
import lzma
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from pipetune.data_utils.tables import limits
from pipetune.data_utils.tables.formats import read_table
from pipetune.utilities.encodings import decode_text
from pipetune.utilities.errors import UserError
from tests.data_utils.file_samples import (
    HEADER,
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
    "windows-1252": TICKETS_CSV.encode("cp1252"),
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


def test_a_zip_of_one_file_is_read_and_one_of_several_is_refused(tmp_path):
    path = tmp_path / "tickets.csv.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tickets.csv", TICKETS_CSV)
    assert rows_of(load(path)) == TICKETS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.csv", TICKETS_CSV)
    assert "'tickets.csv', 'more.csv'" in refusal(path)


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


def test_rows_that_two_stray_quotes_would_merge_get_a_warning(tmp_path, caplog):
    path = save(tmp_path, 'text,label\n"first one,a\nsecond one,b\nthird one",a\nfourth one,b\n')
    assert len(load(path).phases[0]) == 2
    assert "line 2: a quoted cell spans 3 lines" in warnings_in(caplog)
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
        (TICKETS_CSV.encode() + b"t7,caf\xe9 au lait,praise\n", "line 8: this line is not valid UTF-8"),
        (b"\xd0\xcf\x11\xe0" + bytes(100), "old or password-protected Excel"),
        (bytes(range(256)) * 4, "neither text nor"),
        ("<!DOCTYPE html><p>Sign in", "a web page"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    assert message in refusal(save(tmp_path, content))


def test_a_wrong_path_gets_the_nearest_name(tmp_path):
    save(tmp_path, TICKETS_CSV)
    assert "Did you mean 'tickets.csv'?" in refusal(tmp_path / "tikets.csv")
    assert "is a folder" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["Где моя посылка, подскажите пожалуйста", "Очень хорошая ткань и быстрая доставка"]),
        ("cp1250", ["Gdzie jest moja przesyłka, proszę o odpowiedź", "Bardzo ładna tkanina, dziękuję za książkę"]),
        ("cp932", ["荷物はどこにありますか、教えてください", "とても良い生地で、配達も早かったです"]),
        ("cp1252", ["Größe und Maße stimmen überhaupt nicht", "¿Dónde está mi paquete? 5 €, “très” cher"]),
    ],
)
def test_a_legacy_encoding_is_detected_with_a_warning_or_taken_from_the_option(tmp_path, caplog, encoding, texts):
    path = save(tmp_path, as_csv([["text", "label"], *zip(texts, "ab")]).encode(encoding))
    assert load(path, encoding=encoding).phases[0].texts == [texts]
    assert not warnings_in(caplog)
    assert load(path).phases[0].texts == [texts]
    assert "--data.encoding" in warnings_in(caplog)


def test_one_accent_after_a_megabyte_decides_the_encoding(tmp_path):
    content = "text,label\n" + f"{'plain words ' * 1000},a\n" * 100 + "un café noir,b\n"
    assert load(save(tmp_path, content.encode("cp1252"))).phases[0].texts[0][-1] == "un café noir"


@pytest.mark.parametrize(("option", "value"), [("encoding", "klingon"), ("encoding", "hex"), ("delimiter", ";;")])
def test_a_bad_option_is_named(tmp_path, option, value):
    assert f"--data.{option}" in refusal(save(tmp_path, TICKETS_CSV), **{option: value})


def test_without_a_header_the_first_row_is_an_example(tmp_path):
    rows = [[text, "question" if label == "delivery" else label] for _, text, label in TICKETS]
    dataset = load(save(tmp_path, as_csv(rows)))
    assert rows_of(dataset) == [[str(index), *row] for index, row in enumerate(rows)]
    assert dataset.text_columns == []


def test_a_headerless_first_row_without_a_label_is_reported(tmp_path, caplog):
    path = save(tmp_path, as_csv([["this one has no label", ""], *[row[1:] for row in TICKETS]]))
    assert len(load(path).phases[0]) == len(TICKETS)
    assert "1 row without a label" in warnings_in(caplog)


@pytest.mark.parametrize("top", ["", "Bericht,,\n", "Angaben,,Werte\n"])
def test_a_header_of_unusual_names_is_known_by_its_contrast(tmp_path, top):
    rows = [[number, text, label] for number, (_, text, label) in enumerate(TICKETS)]
    dataset = load(save(tmp_path, top + as_csv([["Nr", "Anliegen", "Abteilung"], *rows])))
    assert (dataset.text_columns, len(dataset.phases[0])) == (["Anliegen"], len(TICKETS))


def test_an_unclear_first_row_is_asked_about(tmp_path):
    path = save(tmp_path, as_csv([["What did you think of it?", "verdict"], *[row[1:] for row in TICKETS]]))
    assert "--data.header true" in refusal(path)
    assert len(load(path, header=True).phases[0]) == len(TICKETS)
    assert len(load(path, header=False).phases[0]) == len(TICKETS) + 1


def test_limits_give_a_refusal(tmp_path, monkeypatch):
    assert "the limit is 20,000" in refusal(save(tmp_path, "a," * limits.MAX_COLUMNS + "b\n"))
    huge = TICKETS_CSV + f"t7,{'a' * (limits.MAX_CELL_CHARACTERS + 1)},fault\n"
    assert "line 8: a cell has more than" in refusal(save(tmp_path, huge))
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED_BYTES", 2**20)
    assert "unpacks to more than" in refusal(save(tmp_path, gzip.compress(b"text,label\n" + b"a,b\n" * 2**20)))


def test_a_side_file_is_read_as_text(tmp_path):
    path = save(tmp_path, "id;toxic\r\n007;0.5\r\n8;0.5\r\n".encode("utf-16"))
    assert read_table(str(path)) == (["id", "toxic"], [["007", "0.5"], ["8", "0.5"]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_small_text_is_decoded(encoding):
    assert decode_text("name: café\n".encode(encoding), "run.yml") == "name: café\n"


def test_a_small_text_of_mixed_encodings_is_refused_by_line():
    with pytest.raises(UserError, match=r"run\.yml, line 2"):
        decode_text("a: été\n".encode() + b"b: \xe9\n", "run.yml")


def test_heavy_libraries_are_not_imported_with_the_readers():
    script = (
        "import sys, pipetune.data_utils.loading, pipetune.data_utils.streaming;"
        "print({'pyarrow', 'openpyxl', 'charset_normalizer', 'tensorflow', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).strip() == b"set()"
