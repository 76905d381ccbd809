"""`pipetune inspect`, and through it the files of classes that people bring. A stop's flags are tried as printed."""

import json
import shlex
import subprocess
import sys
from collections import Counter

import pytest

from pipetune import cli
from tests import kit
from tests.data_utils.file_samples import CASES, TICKETS_CSV, as_csv, save, save_labels, save_records

FOUR_CLASSES = {"account", "billing", "delivery", "product"}
THREE_TEAMS = {"billing": 4, "login": 4, "shipping": 4}
ROWS = [[f"the text of row {number}", "abc"[number % 3]] for number in range(30)]


@pytest.fixture
def examples(tmp_path):
    def read(path, *flags):
        output = tmp_path / "examples.jsonl"
        assert cli.main(["inspect", str(path), "--output", str(output), "--overwrite", *map(str, flags)]) == 0
        return [json.loads(line) for line in output.read_text(encoding="utf-8").splitlines()]

    return read


@pytest.fixture
def stop(capsys):
    def message(path, *flags):
        capsys.readouterr()
        assert cli.main(["inspect", str(path), *map(str, flags)]) == 2
        return capsys.readouterr().err.partition("Error: ")[2]

    return message


def offered(message):
    """Returns the flags of each reading that a stop offers."""
    return [shlex.split(line[line.index(": --") + 2 :]) for line in message.splitlines()[1:]]


def classes(rows):
    return Counter(row["label"] for row in rows)


def test_it_shows_each_choice_with_its_reason_and_the_first_examples(tmp_path, capsys):
    assert cli.main(["inspect", str(save(tmp_path, "Tickets\n" + TICKETS_CSV)), "--data.id-column", "id"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "--data.id-column id given" in shown
    assert "--data.delimiter , it gives rows of 3 cells" in shown
    assert "--data.omit-rows 1 they are titles" in shown
    assert '6 examples for classification, beginning with: {"text": "Where is my parcel, please?"' in shown


@pytest.mark.parametrize("name", ["late_header.csv", "doccano_fasttext.txt", "ls_cancelled.json", "chat.jsonl"])
def test_the_flags_that_it_shows_read_the_file_in_the_same_way(examples, capsys, name):
    detected = examples(CASES / name)
    lines = [line.strip() for line in capsys.readouterr().out.splitlines() if line.startswith("  --data.")]
    assert examples(CASES / name, *(word for line in lines for word in shlex.split(line.split("  ")[0]))) == detected


@pytest.mark.slow
def test_it_imports_no_model_and_no_framework():
    script = (
        f"import sys; from pipetune import cli; cli.main(['inspect', {str(CASES / 'chat.jsonl')!r}]);"
        "print({'tensorflow', 'jax', 'sklearn', 'scipy', 'pipetune.model'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=kit.ROOT).endswith(b"set()\n")


def test_its_output_replaces_no_file_unasked(tmp_path, stop):
    path = save(tmp_path, TICKETS_CSV)
    own = save(tmp_path, '{"text": "mine", "label": "a"}\n', "own.jsonl")
    assert "add --overwrite" in stop(path, "--output", own)
    assert "is the input" in stop(path, "--output", path, "--overwrite")
    assert "mine" in own.read_text()


def test_pairs_targets_and_candidates(tmp_path, examples):
    pairs = save(tmp_path, "premise,hypothesis,score\na b,c d,0.5\ne f,g h,1.5\n")
    assert examples(pairs)[0] == {"text": "a b", "text_pair": "c d", "label": 0.5}
    sources = save(tmp_path, "one\n", "a.en")
    assert examples(sources, "--target-file", save(tmp_path, "eins\n", "a.de")) == [{"text": "one", "label": "eins"}]
    texts = save(tmp_path, "query\tq\twhere\ndoc\td\there\n", "texts")
    ranking = ["--datafiles", texts, "--qrels", save(tmp_path, "q 0 d 2\n", "qrels")]
    assert examples(save(tmp_path, "q d\n", "run"), *ranking) == [{"text": "where", "text_pair": "here", "label": 2}]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("fasttext_tab.txt", 40),
        ("doccano_fasttext.txt", 60),
        ("unannotated_classes.jsonl", 36),
        ("label_case.csv", 60),
        ("spreadsheet_error.csv", 56),
    ],
)
def test_four_classes_need_no_flag(examples, name, rows):
    found = examples(CASES / name)
    assert (len(found), sorted(map(str.lower, classes(found)))) == (rows, sorted(FOUR_CLASSES))
    assert not any("__" in row["text"] or "legal" in row["text"].split() for row in found)


@pytest.mark.parametrize("name", ["chat.jsonl", "rasa.yml"])
def test_chats_and_rasa(examples, name):
    found = examples(CASES / name)
    assert (classes(found), found[0]["text"]) == (THREE_TEAMS, "I was charged twice for one order")


def test_other_shapes_of_chats_and_of_rasa(tmp_path, examples):
    turns = [[{"from": "human", "value": text}, {"from": "gpt", "value": label}] for text, label in ROWS]
    parts = [[{"role": "user", "content": [{"text": text}]}, {"role": "assistant", "content": n}] for text, n in ROWS]
    expected = [{"text": text, "label": label} for text, label in ROWS]
    assert examples(save_records(tmp_path, [{"conversations": each} for each in turns])) == expected
    assert (
        examples(save_records(tmp_path, [{"messages": each} for each in parts]), "--task", "text_to_text") == expected
    )
    nlu = "nlu:\n- synonym: x\n  examples: |\n    - y\n- intent: yes\n  examples: |\n"
    nlu += '    - to [Oslo](city) or [Rome]{"entity": "city"}\n'
    path = save(tmp_path, nlu + "- intent: no\n  examples:\n  - text: not now\n", "nlu.yml")
    assert examples(path) == [{"text": "to Oslo or Rome", "label": "yes"}, {"text": "not now", "label": "no"}]


def test_arff_is_refused_by_name(stop):
    assert "Weka's ARFF format. Save it as CSV" in stop(CASES / "weka.arff")


def test_a_title_of_two_cells(examples, stop):
    path = CASES / "two_cell_title.csv"
    as_title, as_example = offered(stop(path))
    assert (len(examples(path, *as_title)), set(classes(examples(path, *as_title)))) == (60, FOUR_CLASSES)
    assert len(examples(path, *as_example)) == 61


def test_totals(tmp_path, examples):
    assert len(examples(CASES / "total_row.csv")) == 60
    assert len(examples(CASES / "total_row.csv", "--data.totals", "false")) == 61
    stars = [[number, text, number % 5 + 1] for number, (text, _) in enumerate(ROWS)]
    assert (
        len(examples(save(tmp_path, as_csv([["id", "text", "stars"], *stars, ["Summe", "", 90], ["", "Mean:", 3.2]]))))
        == 30
    )
    assert len(examples(save(tmp_path, as_csv([["id", "text", "stars"], *stars, [30, "Average", 3]])))) == 31


def test_a_second_label(examples, stop):
    path = CASES / "second_label.csv"
    both, first = offered(stop(path))
    assert [row["label"] for row in examples(path, *both)[:2]] == [["product", "urgent"], ["delivery"]]
    assert set(classes(examples(path, *first))) == FOUR_CLASSES


def test_a_subject_and_a_body(examples, stop):
    path = CASES / "subject_body.csv"
    both, body, subject = (examples(path, *flags)[0] for flags in offered(stop(path)))
    assert (both["text"], both["text_pair"]) == (subject["text"], body["text"])
    assert subject["text"] == "The sofa cushions have gone completely"


@pytest.mark.parametrize(("others", "count"), [("012", 5), ("01", 2), ("12345", 2)])
def test_minus_one_beside_other_numbers(tmp_path, examples, stop, others, count):
    path = save_labels(tmp_path, [*others * (60 // len(others)), *["-1"] * count])
    as_mark, as_class = offered(stop(path))
    assert set(classes(examples(path, *as_mark))) == set(others)
    assert classes(examples(path, *as_class))["-1"] == count


def test_minus_one_on_a_scale_needs_no_flag(tmp_path, examples):
    assert classes(examples(save_labels(tmp_path, [-1, 0, 1] * 10))) == {"-1": 10, "0": 10, "1": 10}


def test_tasks_that_were_skipped_are_not_learnt(examples):
    assert len(examples(CASES / "ls_cancelled.json")) == 30


def test_tasks_without_annotations_in_a_short_export_are_not_learnt(tmp_path, examples):
    answers = [{"annotation_id": 1, "team": {"choices": ["a", "b"]}}, {"annotation_id": 2, "team": "a"}, {}]
    records = [{"id": number, "text": ROWS[number][0], **answers[number % 3]} for number in range(9)]
    assert [row["label"] for row in examples(save_records(tmp_path, records))] == [["a", "b"], ["a"]] * 3


def test_texts_that_are_addresses(stop):
    assert "the texts are not in this export" in stop(CASES / "ls_text_by_address.json")


def test_a_block_of_rows_without_labels(tmp_path, examples, stop):
    labels = [["a", "b"], ["a"], ["b"], [], ["b"]] * 6
    assert len(examples(save_labels(tmp_path, map(json.dumps, labels)))) == 30
    path = save_labels(tmp_path, map(json.dumps, labels + [[]] * 20))
    unlabelled, negative = offered(stop(path))
    assert (len(examples(path, *unlabelled)), len(examples(path, *negative))) == (24, 50)


def test_a_later_file_is_offered_flags_of_its_own(tmp_path, examples, stop):
    first = save(tmp_path, as_csv(ROWS), "first.csv")
    second = save(tmp_path, as_csv([["Export of the desk", "as of last March"], *ROWS]), "second.csv")
    as_title, _ = offered(stop(first, second))
    assert as_title[0] == "--data.per-file"
    assert cli.main(["inspect", str(first), str(second), *as_title]) == 0


AMOUNTS = [[text, number / 4] for number, (text, _) in enumerate(ROWS)]


@pytest.mark.parametrize(
    "rows",
    [
        [["Export of the desk", "as of last March"], ["Made by the data team", "do not edit this"], *ROWS],
        [["text", "label"], *ROWS, ["Exported on Monday by the desk", "page 1 of 1"]],
        [["text", "score"], *AMOUNTS, ["All tickets", 108.75]],
        [["text", "score"], ["Total", 108.75], *AMOUNTS],
    ],
    ids=["two titles", "footer", "sum of another name", "sum on top"],
)
def test_rows_that_are_no_examples_are_all_named_in_one_flag(tmp_path, examples, stop, rows):
    path = save(tmp_path, as_csv(rows))
    left_out, kept = offered(stop(path))
    assert [row["text"] for row in examples(path, *left_out)] == [text for text, _ in ROWS]
    assert len(examples(path, *kept)) > len(ROWS)


@pytest.mark.parametrize(("others", "odd"), [("012", "-100"), ("123", "99"), ("123", "skip"), ("abc", "N/A")])
def test_other_cells_that_may_mean_no_label(tmp_path, examples, stop, others, odd):
    path = save_labels(tmp_path, [odd, odd, *others * 10])
    as_mark, as_class = offered(stop(path))
    assert (len(examples(path, *as_mark)), len(examples(path, *as_class))) == (30, 32)


def test_chats_with_free_answers_are_no_classes(tmp_path, stop):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text, _ in ROWS]
    assert "--task text_to_text" in stop(save_records(tmp_path, [{"messages": each} for each in chats]))


def test_options_for_a_file_that_is_not_read_get_a_warning(examples, capsys):
    examples(CASES / "chat.jsonl", "--data.per-file", "{chats.jsonl: {encoding: cp1251}}")
    assert "names chats.jsonl, but no such file was read" in capsys.readouterr().err
