"""fastText's lines, and lines that begin with their label."""

import pytest

from pipetune.utilities.errors import UserError
from tests.data_utils.file_samples import CASES, TEAMS, labels_of, load, save, streamed_texts


def test_fasttext():
    dataset = load(CASES / "fasttext.txt")
    assert (dataset.labels.problem, dataset.labels.names, len(dataset.phases[0])) == ("multi_label", TEAMS, 12)
    assert labels_of(dataset)[:2] == [["billing", "shipping"], ["shipping"]]
    assert dataset.phases[0].texts[0][1] == "The parcel has not arrived yet"


@pytest.mark.parametrize("form", ["__label__{1} {0}\n", "{0} __label__{1}\r\n", "  __label__{1}   {0}\n\n"])
def test_fasttext_with_one_label_anywhere_in_the_line(tmp_path, form):
    rows = [("good, and cheap", "2"), ('a "bad" one; very', "1"), ("fine", "2")]
    dataset = load(save(tmp_path, "".join(form.format(*row) for row in rows), "reviews.train"))
    assert list(zip(*dataset.phases[0].texts, labels_of(dataset))) == rows


def test_a_table_whose_classes_have_fasttext_s_prefix_loses_it(tmp_path):
    content = "".join(f"__label__{n % 2}\tthe text of row {n}\n" for n in range(6))
    assert load(save(tmp_path, content, "rows.tsv")).labels.names == ("0", "1")


@pytest.mark.parametrize("between", [" ", "\t"])
@pytest.mark.parametrize("rows", [["a", "b", "ac", "b", "c"], ["ab", "bc", "ac", "ab"], [*"ab" * 300, "ac"]])
def test_fasttext_with_a_tab_and_several_labels(tmp_path, between, rows):
    labels = [[f"__label__{name}" for name in names] for names in rows]
    texts = ["one\twith a tab", *(f"text {n}" for n in range(1, len(rows)))]
    train = save(tmp_path, "".join(f"{between.join(names)}\t{text}\n" for names, text in zip(labels, texts)), "a.txt")
    one_label_each = save(tmp_path, "".join(f"__label__{'ab'[n % 2]}\tthe text {n}\n" for n in range(4)), "b.txt")
    dataset = load(train, validation_file=one_label_each)
    assert (dataset.phases[0].texts, labels_of(dataset), len(dataset.labels.names)) == (
        [texts],
        list(map(list, rows)),
        3,
    )


def test_fasttext_with_a_tab_below_a_header(tmp_path):
    content = "label\ttext\n__label__a __label__b\tone\n__label__a\ttwo\n__label__b\tthree\n"
    assert load(save(tmp_path, content, "rows.tsv")).phases[0].texts == [["one", "two", "three"]]


def test_a_label_as_the_first_word(tmp_path):
    dataset = load(CASES / "label_first_word.label")
    assert (dataset.labels.names, len(dataset.phases[0])) == (tuple(f"HELP:{team}" for team in TEAMS), 12)
    assert dataset.phases[0].texts[0][0] == "The invoice shows the wrong amount ?"
    path = save(tmp_path, "1 a stirring , funny film\n0 dull\n1 fine\n0 slow , long\n", "stsa.train")
    assert labels_of(load(path)) == list("1010")


def test_texts_that_begin_with_numbers_keep_them(tmp_path):
    texts = ["2 rooms to let", "3 days late", "10 out of ten", "2 for one"]
    assert streamed_texts(save(tmp_path, "\n".join(texts), "texts.txt")) == texts


def test_fasttext_with_the_comma_of_its_own_examples(tmp_path):
    dataset = load(save(tmp_path, "__label__1 , a title , a text\n__LABEL__2 , one more\n", "dbpedia.train"))
    assert (dataset.phases[0].texts, labels_of(dataset)) == ([["a title , a text", "one more"]], ["1", "2"])


def test_a_few_questions_of_many_classes_below_a_title(tmp_path):
    path = save(tmp_path, "Questions\n\nHUM:ind Who ?\nLOC:city Where ?\nNUM:date When ?\n", "few.label")
    assert labels_of(load(path)) == ["HUM:ind", "LOC:city", "NUM:date"]


def test_a_csv_file_whose_texts_begin_with_numbers_is_a_table(tmp_path):
    content = "".join(f"{n % 2 + 1} stars for meal {n},{'abc'[n % 3]}\n" for n in range(9))
    assert labels_of(load(save(tmp_path, content))) == list("abc" * 3)


def test_numbers_that_begin_every_text_to_predict_need_the_option(tmp_path):
    texts = [f"{n % 2 + 1} cups of flour, sifted" for n in range(6)]
    path = save(tmp_path, "\n".join(texts), "texts.txt")
    with pytest.raises(UserError, match=r"If they belong to the texts: --data\.format lines"):
        streamed_texts(path)
    assert streamed_texts(path, format="lines") == streamed_texts(path, delimiter="tab", header=False) == texts
    assert streamed_texts(path, format="labelled_lines") == ["cups of flour, sifted"] * 6
