"""Bytes become text by the detector's guess or by the option, and an unsure guess stops the run."""

import pytest

from pipetune.utilities.encodings import decode_text
from pipetune.utilities.errors import UserError
from tests.data_utils.file_samples import TICKETS_CSV, as_csv, load, refusal, save, warnings_in

RUSSIAN = ["Где моя посылка, подскажите пожалуйста", "Очень хорошая ткань и быстрая доставка"]
JAPANESE = ["荷物はどこにありますか、教えてください", "とても良い生地で、配達も早かったです"]
POLISH = ["Gdzie jest moja przesyłka, proszę o odpowiedź", "Bardzo ładna tkanina, dziękuję za książkę"]
GERMAN_AND_SPANISH = ["Größe und Maße stimmen überhaupt nicht", "¿Dónde está mi paquete? 5 €, “très” cher"]
ENGLISH = "text,label\n" + "The soup was cold and bland today,a\n" * 60


def saved(folder, texts, encoding, name="tickets.csv"):
    return save(folder, as_csv([["text", "label"], *zip(texts, "ab")]).encode(encoding), name)


@pytest.mark.parametrize(("encoding", "texts"), [("cp1251", RUSSIAN), ("cp932", JAPANESE)])
def test_a_sure_guess_is_taken_and_shown(tmp_path, caplog, encoding, texts):
    path = saved(tmp_path, texts, encoding)
    assert load(path, encoding=encoding).phases[0].texts == [texts]
    assert not warnings_in(caplog)
    assert load(path).phases[0].texts == [texts]
    assert f"is read as {encoding}" in warnings_in(caplog)


@pytest.mark.parametrize(("encoding", "texts"), [("cp1250", POLISH), ("cp1252", GERMAN_AND_SPANISH)])
def test_an_unsure_guess_is_offered_as_a_flag(tmp_path, encoding, texts):
    path = saved(tmp_path, texts, encoding)
    assert f"--data.encoding {encoding}" in refusal(path)
    assert load(path, encoding=encoding).phases[0].texts == [texts]


def test_english_from_excel_needs_no_flag(tmp_path):
    path = save(tmp_path, f"{ENGLISH}A nice café,b\n".encode("cp1252"))
    assert load(path).phases[0].texts[0][-1] == "A nice café"


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "Суп был холодным"), ("cp932", "スープは冷たくて")])
def test_one_line_in_another_script_is_not_misread(tmp_path, encoding, text):
    path = save(tmp_path, f"{ENGLISH}{text},b\n".encode(encoding))
    assert "line 62 is not UTF-8" in refusal(path)
    assert load(path, encoding=encoding).phases[0].texts[0][-1] == text


def test_one_damaged_character_does_not_turn_utf8_into_a_code_page(tmp_path, caplog):
    path = save(tmp_path, f"{ENGLISH}A nice café,b\n".encode() + b"caf\xe9 au lait,b\n")
    assert "If it is UTF-8 with 1 damaged line: --data.encoding utf-8" in refusal(path)
    assert load(path, encoding="utf-8").phases[0].texts[0][-2:] == ["A nice café", "caf\ufffd au lait"]
    assert "line 63 is not utf-8 (1 damaged line in all)" in warnings_in(caplog)


def test_a_given_encoding_is_obeyed_and_one_file_may_have_its_own(tmp_path, caplog):
    train = saved(tmp_path, RUSSIAN, "cp1251")
    files = {"validation_file": saved(tmp_path, RUSSIAN, "utf-8", "dev.csv"), "encoding": "cp1251"}
    assert load(train, **files).held_out["validation"].texts != [RUSSIAN]
    assert "where utf-8 gives 'Где'" in warnings_in(caplog)
    own = {"dev.csv": {"encoding": "utf-8"}}
    assert load(train, **files, per_file=own).held_out["validation"].texts == [RUSSIAN]


def test_a_wrong_kind_of_unicode_is_refused(tmp_path):
    assert "is not utf-16" in refusal(
        save(tmp_path, TICKETS_CSV + "\n" * (len(TICKETS_CSV.encode()) % 2)), encoding="utf-16"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_small_text_is_decoded(encoding):
    assert decode_text("name: café\n".encode(encoding), "run.yml") == "name: café\n"


def test_a_small_text_in_a_code_page_is_refused():
    with pytest.raises(UserError, match="Save it as UTF-8"):
        decode_text("name: café\n".encode("cp1252"), "run.yml")


@pytest.mark.parametrize("shift", range(3))
def test_a_character_at_the_end_of_what_is_examined_does_not_change_the_guess(shift):
    text = "a" * shift + JAPANESE[0] * 40_000
    assert decode_text(text.encode(), "long.json") == text


def test_a_terminal_s_colours_do_not_make_ascii_unclear(tmp_path):
    texts = ["\x1b[31mit failed\x1b[0m", "it works"]
    assert load(saved(tmp_path, texts, "ascii")).phases[0].texts == [texts]
