"""Paths, archives and encodings."""

import zipfile

import pytest

from pipetune.utilities.encodings import decode_text
from tests.data_utils.file_samples import (
    TICKETS,
    TICKETS_CSV,
    as_csv,
    load,
    refusal,
    rows_of,
    save,
    warnings_in,
)


def test_a_zip_of_one_file_is_read_and_one_of_several_is_refused(tmp_path):
    path = tmp_path / "tickets.csv.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tickets.csv", TICKETS_CSV)
    assert rows_of(load(path)) == TICKETS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.csv", TICKETS_CSV)
    assert "'tickets.csv', 'more.csv'" in refusal(path)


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_small_text_is_decoded(encoding):
    assert decode_text("name: café\n".encode(encoding), "run.yml") == "name: café\n"


def test_a_wrong_guess_shows_in_the_warning_and_a_wrong_option_is_refused_by_line(tmp_path, caplog):
    path = save(tmp_path, TICKETS_CSV.encode() + b"t7,caf\xe9 au lait,praise\n")
    load(path)
    assert "which gives 'cafÃ©'" in warnings_in(caplog)
    assert "line 8 is neither text nor a format that pipetune reads: it is not utf-8" in refusal(path, encoding="utf-8")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Суп был холодным и невкусным"),
        ("cp932", "スープは冷たくて美味しくなかった"),
        ("cp1252", "A nice café"),
    ],
)
def test_one_foreign_line_among_many_decides_the_encoding(tmp_path, encoding, text):
    content = "text,label\n" + "The soup was cold and bland today,a\n" * 60 + f"{text},b\n"
    assert load(save(tmp_path, content.encode(encoding))).phases[0].texts[0][-1] == text


@pytest.mark.parametrize("shift", range(3))
def test_a_character_at_the_end_of_the_sample_does_not_change_the_guess(shift):
    text = "a" * shift + "荷物はどこにありますか 教えてください" * 5000
    assert decode_text(text.encode(), "long.json") == text
