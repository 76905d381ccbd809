"""Question answering, from a file to answers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import pipetune
from pipetune import cli
from pipetune.data_utils.schemas.questions import Question
from pipetune.options.training import DEFAULT_ANSWERING_MODEL
from pipetune.run.setup import set_up
from pipetune.tasks.question_answering import metrics
from pipetune.tasks.question_answering.model import encode
from tests import kit
from tests.data_utils.schemas.test_tagging import lines_of, saved


@pytest.fixture(scope="module")
def run(module_options, tmp_path_factory):
    data = kit.answering(tmp_path_factory.mktemp("data"))
    learns = {"num_epochs": 20, "optimizer_opts.learning_rate.max_learning_rate": 0.01}
    return pipetune.train(module_options(**data, **learns)), data


@pytest.mark.slow
def test_it_learns_and_evaluate_gives_its_scores_again(run):
    results, data = run
    model, validation = results["run_dir"], data["data.validation_file"]
    assert results["validation"]["f1"] > results["baselines"]["validation"]["Never answering"]["f1"] + 0.2
    kit.assert_same_scores(pipetune.evaluate(model, validation), results["validation"])
    others = [pipetune.evaluate(model, validation, no_answer_threshold=value) for value in (-99, 0, 99)]
    assert (others[0]["no_answer"]["f1"], others[0]["has_answer"]["f1"], others[2]["no_answer"]["f1"]) == (1, 0, 0)
    kit.assert_same_scores(others[1], results["validation"])
    assert '<mark class="wrong">' in Path(model, "report.html").read_text()


def test_answers_have_offsets_and_can_be_written_as_squad_has_them(run, tmp_path, capsys):
    model, validation = run[0]["run_dir"], run[1]["data.validation_file"]
    context = "  e\u0301 😀 the cold house of red river under a train"
    row, empty = pipetune.predict(model, text=["the"] * 2, text_pair=[context, ""], no_answer_threshold=99)
    assert "red" in row["prediction"] == context[row["start"] : row["end"]]
    assert (empty["prediction"], empty["start"]) == ("", None)
    assert pipetune.predict(model, validation, tmp_path / "predictions.json") == 12
    written = json.loads((tmp_path / "predictions.json").read_text())
    assert written == json.loads(Path(model, "predictions/validation.json").read_text())
    assert list(written) == [row["id"] for row in kit.read_rows(validation)]
    assert cli.main(["predict", "--model", model, "--text", "the", "--text-pair", ""]) == 0
    assert "(no answer)" in capsys.readouterr().out


def test_the_best_span_is_chosen_across_windows_and_never_in_the_question(options, tmp_path):
    reader = set_up(options(**kit.answering(tmp_path / "data"), max_answer_length=3)).task._model
    question = Question("a", "here", "red", " ".join(["stone"] * 30 + ["red cold blue", "a a a green"]))
    windows = encode(reader.encoder, [question])
    ids = windows.examples.token_ids
    is_word = {word: ids == kit.VOCABULARY.index(word) for word in ("red", "blue", "green")}
    logits = np.stack([5.0 * is_word["red"], 4.0 * is_word["blue"] + 4.5 * is_word["green"]], 1)
    (candidate,) = reader.candidates([question], windows, logits)
    assert len(windows.examples) > 3
    assert reader.answer(question, candidate).text == "red cold blue"


def test_the_windows_are_those_of_transformers_and_hold_their_answers(options, model, tmp_path):
    data = kit.answering(tmp_path / "data")
    collator, rows = set_up(options(**data, doc_stride=4)).task.collator, kit.read_rows(data["data.train_file"])
    tokenizer, columns = (
        transformers.AutoTokenizer.from_pretrained(model),
        ([r[n] for r in rows] for n in ("question", "context")),
    )
    theirs = tokenizer(*columns, truncation="only_second", max_length=18, stride=4, return_overflowing_tokens=True)
    ours = [collator.examples.segment(example, 0)[0].tolist() for example in range(len(collator.examples))]
    assert ours == theirs["input_ids"]
    assert len(ours) > len(rows)
    for ids, (first, last), row in zip(ours, collator.answers, theirs["overflow_to_sample_mapping"]):
        answer = rows[row]["answer"]
        assert tokenizer.decode(ids[first : last + 1]) == (
            answer if answer and answer in tokenizer.decode(ids) else "[CLS]"
        )


def test_an_answer_that_cannot_be_placed_is_not_taught_as_none(options, tmp_path, caplog):
    answers = ["red", "green", " ".join(["stone"] * 20)]
    rows = [{"question": "the", "context": "a red " + "stone " * 20, "answer": answer} for answer in answers]
    files = {"data.train_file": kit.write_rows(tmp_path / "rows.csv", rows), "do_validation": False}
    task = set_up(options(**files, task="question_answering", max_seq_length=18)).task
    assert task.samplers[0].epoch_size * 3 == len(task.collator.examples)
    task.describe()
    assert "1 question whose answer is not in the context" in caplog.text
    assert "1 question whose answer no window holds whole" in caplog.text


@pytest.mark.parametrize(
    ("prediction", "answers", "scores"),
    [
        ("The Denver Broncos!", ["Panthers", "denver  broncos"], (1, 1)),
        ("Broncos of Denver", ["Denver Broncos"], (0.8, 0)),
        ("", ["Denver"], (0, 0)),
        ("", [], (1, 1)),
        ("Denver", [], (0, 0)),
    ],
)
def test_squads_scores(prediction, answers, scores):
    assert metrics.row_scores(prediction, answers) == pytest.approx(scores)


def test_no_threshold_is_fitted_but_a_stored_one_decides(run, tmp_path):
    results, data = run
    folder = shutil.copytree(Path(results["run_dir"], "model"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    assert config["pipetune"]["no_answer_threshold"] == 0
    config["pipetune"]["no_answer_threshold"] = -99
    (folder / "config.json").write_text(json.dumps(config))
    assert {row["prediction"] for row in pipetune.predict(folder, data["data.validation_file"])} == {""}


@pytest.mark.slow
def test_a_cut_question_is_marked_by_every_route(run, options, tmp_path):
    model = run[0]["run_dir"]
    questions = ["the", "the " * 9]
    path = kit.write_rows(tmp_path / "new.csv", [{"question": each, "context": "red river"} for each in questions])
    for rows in (pipetune.predict(model, path), pipetune.predict(model, text=questions, text_pair=["red river"] * 2)):
        assert [row["truncated"] for row in rows] == [False, True]
    assert "truncated" not in pipetune.predict(model, run[1]["data.validation_file"])[0]
    folder = Path(pipetune.train(options(**run[1], **{"data.test_file": path}))["run_dir"], "predictions")
    assert [row["truncated"].lower() for row in kit.read_rows(folder / "test.csv")] == ["false", "true"]
    assert "truncated" not in kit.read_rows(folder / "validation.csv")[0]


def test_the_labelled_rows_of_a_test_file_are_scored(run, options, tmp_path):
    results, data = run
    records = [{"question": "the", "context": "red river"}, *kit.read_rows(data["data.validation_file"])]
    files = {**data, "data.test_file": saved(tmp_path, "test.jsonl", lines_of(records))}
    scored = pipetune.train(options(**files, model=results["run_dir"], do_training=False))
    kit.assert_same_scores(scored["test"], results["validation"])
    assert len(kit.read_rows(Path(scored["run_dir"], "predictions/test.csv"))) == len(records)


def test_an_empty_cell_is_a_missing_label_if_the_model_always_answers(options, tmp_path):
    rows = [{"question": "the", "context": "red", "answer": answer} for answer in ("red", "red", "red", "[]", "")]
    train = kit.write_rows(tmp_path / "train.csv", rows[:3])
    test = kit.write_rows(tmp_path / "test.csv", rows)
    files = {"data.train_file": train, "data.validation_file": train, "data.test_file": test}
    results = pipetune.train(options(**files, task="question_answering"))
    for scores in (results["test"], pipetune.evaluate(results["run_dir"], test)):
        assert (scores["rows"], scores["f1"]) == (4, 0.75)
    assert pipetune.evaluate(results["run_dir"], test, no_answer_threshold=0)["rows"] == 5


def reference_answer(model, tokenizer, question, context):
    """Every span of every window of transformers' own, of up to 30 tokens."""
    settings = {"truncation": "only_second", "max_length": 384, "stride": 128, "return_overflowing_tokens": True}
    windows, spans = tokenizer(question.strip(), context, return_offsets_mapping=True, **settings), []
    for index, (ids, offsets) in enumerate(zip(windows["input_ids"], windows["offset_mapping"])):
        with torch.no_grad():
            starts, ends = (logits[0].tolist() for logits in model(torch.tensor([ids])).values())
        inside = [place for place, side in enumerate(windows.sequence_ids(index)) if side == 1]
        spans += [
            (starts[a] + ends[b], offsets[a][0], offsets[b][1]) for a in inside for b in inside if 0 <= b - a < 30
        ]
    return max(spans)[1:]


@pytest.mark.slow
@kit.needs_shared_data
def test_a_published_reader_answers_as_it_does_in_pytorch():
    name, squad = DEFAULT_ANSWERING_MODEL, json.loads((kit.SHARED / "answers/xquad/xquad.en.json").read_text())
    paragraphs = sorted(
        (each for article in squad["data"] for each in article["paragraphs"]), key=lambda p: -len(p["context"])
    )
    asked = [(each["qas"][0]["question"], each["context"]) for each in paragraphs[::20]]  # the first needs windows
    model, tokenizer = (
        transformers.AutoModelForQuestionAnswering.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    rows = pipetune.predict(name, text=[pair[0] for pair in asked], text_pair=[pair[1] for pair in asked])
    assert [(row["start"], row["end"]) for row in rows] == [reference_answer(model, tokenizer, *pair) for pair in asked]
