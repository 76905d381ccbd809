"""The exports of Label Studio, doccano and Prodigy."""

import json

import pytest

from tests.data_utils.file_samples import CASES, TEAMS, as_csv, labels_of, load, save, save_records, warnings_in

TEXTS = [f"the text of row {number}" for number in range(4)]


@pytest.mark.parametrize(
    ("name", "problem", "first"),
    [
        ("label_studio_full.json", "single_label", "billing"),
        ("label_studio_choices.csv", "multi_label", ["billing", "shipping"]),
        ("doccano_hash.csv", "multi_label", ["billing", "shipping"]),
    ],
)
def test_exports(name, problem, first):
    dataset = load(CASES / name)
    assert (dataset.labels.problem, dataset.labels.names, len(dataset.phases[0])) == (problem, TEAMS, 24)
    assert labels_of(dataset)[0] == first


def chose(name, **more):
    return {"result": [{"from_name": "team", "value": {"choices": [name]}}], **more}


def test_label_studio_s_annotations_outrank_the_data_and_are_put_to_a_vote(tmp_path, caplog):
    annotations = [
        [],
        [chose("a"), chose("a"), chose("b")],
        [chose("b"), chose("a", was_cancelled=True)],
        [chose("b", ground_truth=True), chose("a"), chose("a")],
    ]
    tasks = [{"id": n, "annotations": annotations[n], "data": {"text": TEXTS[n], "label": n % 2}} for n in range(4)]
    assert labels_of(load(save(tmp_path, json.dumps(tasks), "export.json"))) == ["a", "b", "b"]
    assert "1 row without a label" in warnings_in(caplog)
    assert "record 2: the annotations differ (1 task)" in warnings_in(caplog)


def test_label_studio_s_short_json(tmp_path):
    answers = ["a", {"choices": ["a", "b"]}, "b", "a"]
    records = [{"text": TEXTS[n], "annotator": n % 2, "lead_time": n + 0.5, "team": answers[n]} for n in range(4)]
    assert labels_of(load(save_records(tmp_path, records))) == [["a"], ["a", "b"], ["b"], ["a"]]


def test_early_doccano(tmp_path):
    records = [{"text": TEXTS[n], "annotations": [{"label": 7 + n % 2, "user": 1}], "meta": {}} for n in range(4)]
    assert labels_of(load(save_records(tmp_path, records))) == list("7878")


def test_prodigy_s_rejected_rows_are_left_out_and_counted(caplog):
    records = map(json.loads, (CASES / "prodigy_reject.jsonl").read_text().splitlines())
    accepted = [record["label"] for record in records if record["answer"] == "accept"]
    assert labels_of(load(CASES / "prodigy_reject.jsonl")) == accepted
    assert "12 rows with the answer 'reject', left out" in warnings_in(caplog)


def test_a_rejected_test_row_is_predicted_and_not_scored_against_its_label():
    test = load(CASES / "late_header.csv", test_file=CASES / "prodigy_reject.jsonl").held_out["test"]
    records = map(json.loads, (CASES / "prodigy_reject.jsonl").read_text(encoding="utf-8").splitlines())
    assert test.has_label.tolist() == [record["answer"] == "accept" for record in records]
    assert len(test.labelled()) < len(test) == 24


def test_prodigy_s_other_interfaces(tmp_path):
    verdicts = ["accept", "reject", "ignore", "accept"]
    binary = [{"text": text, "label": "RUDE", "answer": answer} for text, answer in zip(TEXTS, verdicts)]
    assert labels_of(load(save_records(tmp_path, binary))) == ["accept", "reject", "accept"]
    options = [{"id": "a", "text": "the first"}, {"id": "b", "text": "the second"}]
    choices = [{"text": TEXTS[n], "options": options, "accept": ["ab"[n % 2]], "answer": verdicts[n]} for n in range(4)]
    assert labels_of(load(save_records(tmp_path, choices))) == ["a", "b"]


def test_classes_that_only_sound_like_verdicts_are_all_kept(tmp_path):
    answers = ["accept", "reject", "ignore", "accept"]
    assert labels_of(load(save(tmp_path, as_csv([["text", "answer"], *zip(TEXTS, answers)])))) == answers


def test_empty_lists_are_unlabelled_where_no_row_has_two_labels(tmp_path, caplog):
    path = save_records(tmp_path, [{"text": text, "label": list(n)} for text, n in zip(TEXTS, ["a", "", "b", ""])])
    assert labels_of(load(path)) == ["a", "b"]
    assert "2 rows without a label" in warnings_in(caplog)
    assert labels_of(load(path, empty_means="negative")) == [["a"], [], ["b"], []]


def test_prodigy_s_verdicts_in_a_spreadsheet(tmp_path):
    rows = zip(TEXTS, ["Accept", "Reject", "Ignore", "Accept"])
    content = "Text,Label,Answer\n" + "".join(f"{text},billing,{answer}\n" for text, answer in rows)
    assert labels_of(load(save(tmp_path, content))) == ["Accept", "Reject", "Accept"]


def test_prodigy_s_rows_may_be_sorted_by_label(tmp_path):
    answers = ["accept", "reject"] * 600
    records = [{"text": f"text {n}", "label": "ab"[n > 1100], "answer": answer} for n, answer in enumerate(answers)]
    dataset = load(save_records(tmp_path, records))
    assert (dataset.labels.names, len(dataset.phases[0])) == (("a", "b"), 600)


def test_a_control_that_was_renamed_in_case_is_one_column(tmp_path):
    content = (CASES / "label_studio_full.json").read_text().replace('"topic"', '"Topic"', 1)
    assert load(save(tmp_path, content, "export.json")).labels.names == TEAMS


def short_export(folder, records, suffix):
    """JSON-MIN, or CSV with JSON in its cells."""
    records = [{**record, "annotation_id": number} for number, record in enumerate(records)]
    rows = [[json.dumps(value) if isinstance(value, list) else value for value in each.values()] for each in records]
    return save(folder, json.dumps(records) if suffix == "json" else as_csv([records[0], *rows]), f"export.{suffix}")


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_the_annotations_in_a_short_export_are_put_to_a_vote(tmp_path, caplog, suffix, is_sorted):
    answers = [["a", "a", "b"], ["b"], ["b", "a"], ["", "b", ""]]
    records = [
        {"id": n, "text": TEXTS[n], "team": answer, "annotator": annotator}
        for n in range(4)
        for annotator, answer in enumerate(answers[n])
    ]
    if is_sorted:
        records.sort(key=lambda record: record["annotator"])
    dataset = load(short_export(tmp_path, records, suffix))
    assert (dataset.phases[0].texts, labels_of(dataset)) == ([TEXTS], ["a", "b", "a", "b"])
    assert "the annotations differ (2 tasks)" in warnings_in(caplog)


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_a_taxonomy_in_a_short_export(tmp_path, suffix):
    paths = [[["Mail", "Late"]], [["Mail", "Late"], ["Bill"]], [["Bill"]], [["Bill"]]]
    records = [{"id": n, "text": TEXTS[n], "kind": [{"taxonomy": paths[n]}]} for n in range(4)]
    expected = [["Mail/Late"], ["Bill", "Mail/Late"], ["Bill"], ["Bill"]]
    assert labels_of(load(short_export(tmp_path, records, suffix))) == expected


def test_an_annotator_s_comment_is_no_label(tmp_path):
    def task(number):
        annotation = chose("ab"[number % 2])
        annotation["result"].append({"from_name": "note", "value": {"text": [f"hard to tell, take {number}"]}})
        return {"id": number, "annotations": [annotation], "data": {"text": TEXTS[number]}}

    assert labels_of(load(save(tmp_path, json.dumps(list(map(task, range(4)))), "export.json"))) == list("abab")


def test_of_equal_votes_the_latest_annotation_wins_wherever_it_stands(tmp_path):
    rows = [[n // 2, TEXTS[n // 2], "abba"[n % 4], n + 7] for n in range(8)]
    for order in (rows, rows[::-1]):
        dataset = load(save(tmp_path, as_csv([["id", "text", "team", "annotation_id"], *order])))
        assert dict(zip(*dataset.phases[0].texts, labels_of(dataset))) == dict(zip(TEXTS, "baba"))


def test_rejected_rows_are_left_out_whatever_the_labels_are_called(tmp_path):
    rows = zip(TEXTS, "abba", ["accept", "reject", "accept", "accept"])
    assert labels_of(load(save(tmp_path, as_csv([["text", "category", "answer"], *rows])))) == list("aba")
