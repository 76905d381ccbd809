"""Which columns are read, in the first file and in those that follow."""

import logging

import pytest

from tests.data_utils.file_samples import (
    CASES,
    HEADER,
    TICKETS,
    TICKETS_CSV,
    as_csv,
    labels_of,
    load,
    refusal,
    rows_of,
    save,
    save_records,
    warnings_in,
)

TEXTS = [text for _, text, _ in TICKETS]
OTHER_TEXTS = [f"Something else, number {number}" for number in range(6)]
CLASSES = [label for *_, label in TICKETS]
IDS = [ticket for ticket, *_ in TICKETS]


def save_columns(folder, name="train.csv", **columns):
    return save(folder, as_csv([list(columns), *zip(*columns.values())]), name)


def test_the_choice_is_printed(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    load(save(tmp_path, TICKETS_CSV))
    assert "text in 'text'; labels in 'label'; ids in 'id'" in caplog.text


def test_unusual_names_are_told_by_their_content(tmp_path):
    dates = [f"2024-05-0{day % 2 + 1}" for day in range(6)]
    assert rows_of(load(save_columns(tmp_path, ticket_id=IDS, day=dates, complaint=TEXTS, team=CLASSES))) == TICKETS


def test_a_recurring_id_names_no_row(tmp_path):
    assert load(save_columns(tmp_path, user_id="aabbcc", text=TEXTS, label=CLASSES)).phases[0].ids == list("012345")


def test_usual_pairs_are_read_in_their_own_order(tmp_path):
    dataset = load(save_columns(tmp_path, hypothesis=OTHER_TEXTS, premise=TEXTS, label=CLASSES))
    assert (dataset.text_columns, dataset.phases[0].texts) == (["premise", "hypothesis"], [TEXTS, OTHER_TEXTS])


def test_two_possible_texts_need_the_option(tmp_path):
    path = save_columns(tmp_path, id=IDS, pros=TEXTS, cons=OTHER_TEXTS, label=CLASSES)
    assert "could be in 'pros', 'cons'" in refusal(path)
    for given in (["CONS", "2"], "cons,pros"):
        assert load(path, text_columns=given).phases[0].texts == [OTHER_TEXTS, TEXTS]


def test_other_text_beside_a_column_called_text_is_reported(tmp_path, caplog):
    assert load(save_columns(tmp_path, bio=OTHER_TEXTS, text=TEXTS, label=CLASSES)).text_columns == ["text"]
    assert "the text in 'bio' is not used" in warnings_in(caplog)


def test_two_possible_labels_need_the_option(tmp_path):
    path = save_columns(tmp_path, text=TEXTS, team=CLASSES, lang=["en", "fr"] * 3)
    assert "the labels could be in 'team', 'lang'" in refusal(path)
    assert labels_of(load(path, label_column="team")) == CLASSES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_columns": "txet"}, "Did you mean 'text'?"),
        ({"label_column": "9"}, "has no column '9'"),
        ({"id_column": "key"}, "--data.id-column"),
        ({"text_columns": "text", "label_column": "text"}, "named twice"),
    ],
)
def test_a_wrong_column_is_refused(tmp_path, options, message):
    assert message in refusal(save(tmp_path, TICKETS_CSV), **options)


def test_columns_of_the_same_name_are_told_apart_by_number(tmp_path):
    path = save(tmp_path, as_csv([["text", "text", "label"], *zip(TEXTS, OTHER_TEXTS, CLASSES)]))
    assert "Set --data.text-columns to 1 or 2" in refusal(path, text_columns="text")
    assert load(path, text_columns="2").phases[0].texts == [OTHER_TEXTS]
    both = load(path, text_columns="2", validation_file=path)
    assert both.held_out["validation"].texts == [OTHER_TEXTS]


def test_the_files_of_a_split_are_joined_by_name_and_counted_through(tmp_path):
    first = save_columns(tmp_path, "a.csv", text=TEXTS[:2], label=CLASSES[:2])
    second = save_columns(tmp_path, "b.csv", Label=CLASSES[2:], Text=TEXTS[2:])
    assert rows_of(load([first, second])) == [[str(index), *row[1:]] for index, row in enumerate(TICKETS)]


def test_the_multilingual_recipe_s_files(tmp_path):
    train = save_columns(tmp_path, id=IDS, comment_text=TEXTS, toxic="010101", threat="000100")
    validation = save_columns(tmp_path, "dev.csv", id=IDS, comment_text=TEXTS, lang=["es", "it"] * 3, toxic="110000")
    test = save_columns(tmp_path, "test.csv", id=IDS, content=OTHER_TEXTS, lang=["es", "it"] * 3)
    assert "--data.label-column" in refusal(train, validation_file=validation)
    for texts in ({}, {"text_columns": "comment_text"}, {"test_text_columns": "content"}):
        dataset = load(train, validation_file=validation, test_file=test, label_column="toxic", **texts)
        assert labels_of(dataset, dataset.held_out["validation"]) == list("110000")
        assert (dataset.held_out["test"].texts, dataset.held_out["test"].targets) == ([OTHER_TEXTS], None)


def test_column_numbers_are_not_applied_to_a_test_file_of_another_shape(tmp_path):
    train = save(tmp_path, as_csv(zip(CLASSES, TEXTS)))
    test = save_columns(tmp_path, "test.csv", index=IDS, sentence=OTHER_TEXTS)
    split = load(train, test_file=test, label_column="1", text_columns="2").held_out["test"]
    assert (split.ids, split.texts, split.targets) == (IDS, [OTHER_TEXTS], None)


def test_a_test_file_s_labels_are_found_when_it_has_a_header_and_the_training_file_has_none(tmp_path):
    train = save(tmp_path, as_csv(zip(CLASSES, TEXTS)))
    dataset = load(train, test_file=save_columns(tmp_path, "test.csv", text=OTHER_TEXTS, label=CLASSES))
    assert dataset.held_out["test"].texts == [OTHER_TEXTS]
    assert labels_of(dataset, dataset.held_out["test"]) == CLASSES


def test_a_validation_file_with_another_label_column_is_reported(tmp_path, caplog):
    validation = save(tmp_path, as_csv([[*HEADER[:2], "category"], *TICKETS]), "dev.csv")
    load(save(tmp_path, TICKETS_CSV), validation_file=validation)
    assert "has its labels in 'category', unlike" in warnings_in(caplog)


def test_a_headerless_test_file_of_the_same_width_may_have_other_columns(tmp_path):
    test = save(tmp_path, as_csv(zip(range(6), OTHER_TEXTS)), "test.csv")
    split = load(save(tmp_path, as_csv(zip(TEXTS, CLASSES))), test_file=test).held_out["test"]
    assert (split.texts, split.targets) == ([OTHER_TEXTS], None)


def test_a_serial_number_written_with_a_point_is_not_a_label(tmp_path):
    path = save_columns(tmp_path, nr=[f"{number}.0" for number in range(6)], complaint=TEXTS, team=CLASSES)
    assert labels_of(load(path)) == CLASSES


def test_a_query_that_recurs_is_the_first_of_a_pair(tmp_path):
    assert load(CASES / "query_text.csv").text_columns == ["query", "text"]
    questions = ["why was I charged more", "where is my parcel now"] * 3
    headerless = save(tmp_path, as_csv(zip(questions, TEXTS, "010011"), delimiter="\t"), "wiki.tsv")
    assert load(headerless).phases[0].texts == [questions, TEXTS]


def test_prose_that_recurs_is_never_left_out_unannounced(tmp_path, caplog):
    load(save_columns(tmp_path, context=["the same few words"] * 6, text=TEXTS, label=CLASSES))
    assert "the text in 'context' is not used" in warnings_in(caplog)


def test_a_constant_column_is_never_a_label(tmp_path):
    assert (
        labels_of(load(save_columns(tmp_path, text=TEXTS, project="111111", score="555555", team=CLASSES))) == CLASSES
    )
    rows = 1500  # sorted by class, so that the first rows show only one
    texts, ones = [f"text number {row}" for row in range(rows)], "1" * rows
    path = save_columns(tmp_path, text=texts, project=ones, old="1" * 1200 + "0" * 300, new="0" * 1100 + "1" * 400)
    dataset = load(path)
    assert (dataset.labels.names, len(dataset.phases[0])) == (("new", "old"), rows)


def test_a_test_file_s_labels_are_known_by_the_classes_names(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    test = save_columns(tmp_path, "test.csv", text=OTHER_TEXTS, category=CLASSES)
    dataset = load(save(tmp_path, TICKETS_CSV), test_file=test)
    assert labels_of(dataset, dataset.held_out["test"]) == CLASSES
    assert "'category' holds the classes' names" in caplog.text
    flags = save_columns(tmp_path, "flags.csv", text=OTHER_TEXTS, verified="010101")
    assert load(save_columns(tmp_path, text=TEXTS, label="010101"), test_file=flags).held_out["test"].targets is None


def test_a_query_pairs_with_texts_that_recur_too(tmp_path):
    rows = [[f"where is order {n // 3}", f"it left on day {n % 3}", n % 2] for n in range(12)]
    assert load(save(tmp_path, as_csv([["query", "text", "label"], *rows]))).text_columns == ["query", "text"]


def test_questions_are_sorted_into_categories_without_their_answers(tmp_path, caplog):
    rows = [[text, f"this is the answer to {name}", label] for name, text, label in TICKETS]
    assert load(save(tmp_path, as_csv([["question", "answer", "category"], *rows]))).text_columns == ["question"]
    assert "the text in 'answer' is not used" in warnings_in(caplog)


def test_a_target_of_prose_beside_a_stance_needs_the_option(tmp_path):
    rows = [[f"the policy number {n // 3}", TICKETS[n][1], ["for", "against"][n % 2]] for n in range(6)]
    assert "--data.label-column stance" in refusal(save(tmp_path, as_csv([["target", "tweet", "stance"], *rows])))


def test_label_columns_as_numpy_writes_them(tmp_path):
    rows = [[TICKETS[n][1], f"{n % 2:e}", f"{n // 3:e}"] for n in range(6)]
    assert labels_of(load(save(tmp_path, as_csv([["text", "a", "b"], *rows]))))[1:4] == [["a"], [], ["a", "b"]]


def test_a_list_of_sentences_is_announced(tmp_path, caplog):
    records = [{"text": text, "evidence": OTHER_TEXTS[n:], "label": n % 2} for n, text in enumerate(TEXTS)]
    load(save_records(tmp_path, records))
    assert "the text in 'evidence' is not used" in warnings_in(caplog)


def test_prose_that_begins_far_down_is_announced_once(tmp_path, caplog):
    rows = [[f"text number {n}", "We are sorry to hear it" * (n > 1100), n % 2] for n in range(1200)]
    assert len(load(save(tmp_path, as_csv([["text", "reply", "label"], *rows]))).phases[0]) == 1200
    assert warnings_in(caplog).count("the text in 'reply' is not used") == 1


def test_spills_that_pandas_has_named_are_neither_text_nor_labels(tmp_path, caplog):
    rows = [[label, text, "and then some more" * (name == "t2"), ""] for name, text, label in TICKETS]
    dataset = load(save(tmp_path, as_csv([["v1", "v2", "Unnamed: 2", "Unnamed: 3"], *rows])), header=True)
    assert [row[1:] for row in rows_of(dataset)] == [row[1:] for row in TICKETS]
    assert "the text in 'Unnamed: 2' is not used" in warnings_in(caplog)


def test_a_stray_cell_among_label_columns_is_named(tmp_path):
    rows = [[text, "n/a" if n == 3 else n % 2, n // 3] for n, text in enumerate(TEXTS)]
    assert "line 5: 'late' is 'n/a'" in refusal(save(tmp_path, as_csv([["text", "late", "rude"], *rows])))


def test_a_target_beside_another_usual_name_needs_the_option(tmp_path, caplog):
    rows = [[text, "ab"[n % 2], "xy"[n // 3]] for n, text in enumerate(TEXTS)]
    load(save(tmp_path, as_csv([["text", "target", "keyword"], *rows])))
    assert not warnings_in(caplog)
    assert "--data.label-column sentiment" in refusal(save(tmp_path, as_csv([["text", "target", "sentiment"], *rows])))


def test_of_two_columns_of_classes_in_a_test_file_the_usual_name_is_scored(tmp_path):
    test = save(
        tmp_path, as_csv([["text", "guess", "category"], *([t, "fault", c] for _, t, c in TICKETS)]), "test.csv"
    )
    dataset = load(save(tmp_path, TICKETS_CSV), test_file=test)
    assert labels_of(dataset, dataset.held_out["test"]) == [label for _, _, label in TICKETS]


def test_a_test_file_s_classes_in_capitals_are_scored_and_add_no_class(tmp_path):
    test = save(tmp_path, as_csv([["text", "category"], *([t, c.upper()] for _, t, c in TICKETS)]), "test.csv")
    dataset = load(save(tmp_path, TICKETS_CSV), test_file=test)
    assert labels_of(dataset, dataset.held_out["test"]) == labels_of(dataset) == CLASSES


def save_rows(folder, header, cells_of):
    return save(folder, as_csv([["text", *header], *([f"the text of row {n}", *cells_of(n)] for n in range(24))]))


@pytest.mark.parametrize("name", ["agreement", "user"])
def test_a_lone_name_of_bookkeeping_may_hold_the_labels(tmp_path, caplog, name):
    path = save_rows(tmp_path, [name, "date"], lambda n: ["ab"[n % 2], f"2024-01-{n + 1:02}"])
    assert load(path).labels.names == ("a", "b")


def test_a_label_that_no_row_has_is_announced(tmp_path, caplog):
    path = save_rows(tmp_path, ["rude", "threat", "insult"], lambda n: [n % 2, 0, int(n > 9)])
    assert load(path).labels.names == ("insult", "rude")
    assert "left out 'threat', where every row has the same value" in warnings_in(caplog)


@pytest.mark.parametrize("first", ["label", "label1"])
def test_a_column_of_second_labels_needs_the_option(tmp_path, first):
    path = save_rows(tmp_path, [first, "label2"], lambda n: ["ab"[n % 2], "c" if n % 3 else ""])
    assert f"--data.label-column {first} label2" in refusal(path)
    assert labels_of(load(path, label_column=[first, "label2"]))[:2] == [["a"], ["b", "c"]]


def test_each_annotator_s_column_holds_no_second_labels(tmp_path, caplog):
    load(save_rows(tmp_path, ["label", "label1", "label2"], lambda n: ["ab"[n % 2], "ab"[n % 2], "ab"[n > 9]]))
    assert not warnings_in(caplog)
