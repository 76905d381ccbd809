"""Words and tags in the spellings of public data sets. The sentences are model-written and model-labelled."""

import pytest

from pipetune import UserError
from tests.data_utils.schemas.tagged_samples import (
    CHINESE,
    EXPECTED,
    conll,
    example,
    examples_in,
    tagged,
    written,
)

IN_CHINESE = [example(marked) for marked in CHINESE]
CONLLU = "{number}\t{word}\t_\tNOUN\t_\t_\t0\troot\t_\t"
SPELLINGS = {
    "BIOES after the type": conll(EXPECTED, spelling="{label}-{place}", places="BIES"),
    "BILOU after an underscore": conll(EXPECTED, spelling="{label}_{place}", places="BILU"),
    "Other among prefixes": conll(EXPECTED, outside="Other"),
    "any name among prefixes": conll(EXPECTED, outside="X"),
    "NONE among suffixes": conll(EXPECTED, spelling="{label}-{place}", places="BMES", outside="NONE"),
    "OTHER among plain names": conll(EXPECTED, spelling="{label}", outside="OTHER"),
    "a language before each word": conll(EXPECTED, "en:{word}\t{tag}"),
    "a longer language": conll(EXPECTED, "zh-min-nan:{word}\t{tag}"),
    "in MISC": conll(EXPECTED, CONLLU + "name={tag}"),
    "in MISC, among other keys": conll(EXPECTED, CONLLU + "SpaceAfter=No|NE={tag}").replace("|NE=O", ""),
}


@pytest.mark.parametrize("name", ["train.conll", "train"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_entities(tmp_path, spelling, name):
    assert examples_in(written(tmp_path / name, SPELLINGS[spelling])) == EXPECTED


def test_a_table_of_words_with_its_own_name_for_no_entity(tmp_path):
    rows = conll(EXPECTED, "{sentence},{word},{tag}", spelling="{label}", outside="OTHER").replace("\n\n", "\n")
    assert examples_in(written(tmp_path / "train.csv", "Sentence #,Word,Tag\n" + rows)) == EXPECTED


def test_lists_of_words_have_those_spellings_too(tmp_path):
    sentences = [tagged(each, spelling="{label}-{place}", places="BIES", outside="Other") for each in EXPECTED]
    records = [
        {"tokens": [f"en:{word}" for word, _ in pairs], "tags": [tag for _, tag in pairs]} for pairs in sentences
    ]
    assert examples_in(written(tmp_path / "train.jsonl", records)) == EXPECTED


def test_a_plain_tag_on_most_words_is_asked_about(tmp_path):
    path = written(tmp_path / "train.conll", conll(EXPECTED * 2, spelling="{label}", outside="W"))
    with pytest.raises(UserError, match=r"(?s)--data\.outside-tag W.*--data\.outside-tag O"):
        examples_in(path)
    assert examples_in(path, outside_tag="W") == EXPECTED * 2
    assert len(examples_in(path, outside_tag="O")[2]["entities"]) == 6


def test_chunks_in_misc_are_not_taken_for_entities_unasked(tmp_path):
    path = written(tmp_path / "train.conllu", conll(EXPECTED, CONLLU + "Chunk={tag}"))
    with pytest.raises(UserError, match=r"(?s)--data\.label-column 10.*--data\.label-column 4"):
        examples_in(path)
    assert examples_in(path, label_column="10") == EXPECTED
    assert {entity["label"] for entity in examples_in(path, label_column="4")[0]["entities"]} == {"NOUN"}


@pytest.mark.parametrize(
    ("line", "word"), [("{word} {tag}", "."), ("{word}{number}\t{tag}", "."), ("{word}\t{tag}", "[A-Z0-9]+|昨天|.")]
)
def test_chinese_is_joined_without_spaces(tmp_path, line, word):
    assert (
        examples_in(written(tmp_path / "train.bmes", conll(IN_CHINESE, line, word=word, places="BMES"))) == IN_CHINESE
    )


def test_an_english_name_in_chinese_keeps_its_space(tmp_path):
    expected = [*IN_CHINESE, example("他住在[LOC New York]很久了")]
    assert examples_in(written(tmp_path / "train.conll", conll(expected, word=r"[A-Za-z0-9]+|\S"))) == expected


def test_a_character_a_line_with_lines_for_spaces(tmp_path):
    assert examples_in(written(tmp_path / "train.conll", conll(EXPECTED, word="."))) == EXPECTED


def test_a_damaged_character_stops_the_run_or_is_counted(tmp_path, caplog):
    content = conll(IN_CHINESE * 3, word=".").encode().replace("错".encode(), b"\xed\xa0\xbd", 1)
    path = written(tmp_path / "train.conll", content)
    with pytest.raises(UserError, match=r"--data\.encoding utf-8"):
        examples_in(path)
    assert examples_in(path, encoding="utf-8")[4:] == IN_CHINESE * 2
    assert "1 damaged line" in caplog.text


def test_a_run_of_format_1_keeps_its_examples(tmp_path):
    def first_of(content):
        return examples_in(written(tmp_path / "train.conll", content), is_format_1=True)[0]

    assert first_of(conll(IN_CHINESE, word="."))["text"].startswith("林 小 舟")
    assert first_of(SPELLINGS["a language before each word"])["text"].startswith("en:Mirela")
    assert first_of(SPELLINGS["BIOES after the type"])["entities"][1]["label"] == "PER-E"
    assert first_of(SPELLINGS["in MISC"])["entities"][0]["label"] == "NOUN"
