"""What `predict --output` replaces, and what it does not."""

import json
import shutil

import pytest

import pipetune
from pipetune.serving.model import Model
from tests import kit
from tests.serving.test_predict import CLASSIFIER, ROWS

ENTITY = {"text": "red", "label": "colour", "start": 0, "end": 3, "score": 0.9}
OURS = {
    "empty.csv": "",
    "classes.csv": "id,prediction,prob_a,prob_b\r\n1,a,0.75,0.25\r\n",
    "confident.csv": "id,prediction,confidence,prob_a,prob_b\r\n1,a,0.75,0.75,0.25\r\n",
    "cut.tsv": "id\tprediction\tprob_a\ttruncated\r\n1\ta\t1.0\tTrue\r\n",
    "generated.csv": 'id,prediction,truncated\r\n1,"two\nlines",True\r\n',
    "answers.csv": "id,prediction,start,end,score\r\n1,red,0,3,0.5\r\n2,,,,0.5\r\n",
    "entities.csv": "id,text,label,start,end,score\r\n1,red,colour,0,3,0.9\r\n2,,,,,\r\n",
    "entities.jsonl": json.dumps({"id": "1", "text": "red", "entities": [ENTITY]}) + "\n",
    "labels.jsonl": '{"id": "1", "prediction": ["a"], "prob_a": 0.9, "truncated": false}\n',
    "run.csv": "q1 Q0 d1 1 0.5 pipetune\n",
}
USERS = {
    "labelled.csv": "id,text,label\r\n1,red,a\r\n",
    "by_hand.csv": "id,prediction\r\n1,spam\r\n",
    "judged.csv": "id,prediction,confidence\r\n1,spam,0.9\r\n",
    "corrected.csv": "id,prediction,prob_a,corrected\r\n1,a,1.0,b\r\n",
    "corrected_first.csv": "id,corrected,prediction,prob_a\r\n1,b,a,1.0\r\n",
    "corrected_late.csv": "id,prediction,prob_a\r\n" + "1,a,1.0\r\n" * 5000 + "2,a,1.0,b\r\n",
    "corrected.jsonl": '{"id": "1", "prediction": "a"}\n{"id": "2", "prediction": "a", "corrected": "b"}\n',
    "spans.csv": "id,text,label,start,end,score\r\n1,red,colour,0,3,\r\n",
    "spans.jsonl": '{"id": "1", "text": "red", "entities": [{"label": "colour", "start": 0, "end": 3}]}\n',
    "first_stage.csv": "q1 Q0 d1 1 0.5 pipetune\nq1 Q0 d2 2 0.4 bm25\n",
    "binary.csv": "\udcff\0",
}


def write(path, content):
    path.write_bytes(content.encode(errors="surrogateescape"))
    return path.read_bytes()


@pytest.mark.parametrize("name", OURS)
def test_earlier_predictions_of_any_task_are_replaced(tmp_path, name):
    before = write(tmp_path / name, OURS[name])
    assert pipetune.predict(CLASSIFIER, text="red", output=tmp_path / name) == 1
    assert (tmp_path / name).read_bytes() != before


@pytest.mark.parametrize("name", USERS)
def test_a_users_file_is_kept_unless_overwrite_is_given(tmp_path, monkeypatch, name):
    before = write(tmp_path / name, USERS[name])
    with monkeypatch.context() as patch:
        patch.delattr(Model, "start")  # the refusal comes before the work
        with pytest.raises(pipetune.UserError, match="add --overwrite"):
            pipetune.predict(CLASSIFIER, text="red", output=tmp_path / name)
    assert (tmp_path / name).read_bytes() == before
    assert pipetune.predict(CLASSIFIER, text="red", output=tmp_path / name, overwrite=True) == 1
    assert (tmp_path / name).read_bytes() != before


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
@pytest.mark.parametrize("kept", [["Text", "label"], ["text,label"], ["2"]])
def test_a_job_with_kept_columns_can_be_repeated(tmp_path, suffix, kept):
    counts = [pipetune.predict(CLASSIFIER, ROWS, tmp_path / f"rows{suffix}", keep_columns=kept) for _ in range(2)]
    assert counts == [len(kit.read_rows(ROWS))] * 2


@pytest.mark.slow
def test_answers_by_id_are_told_from_a_models_own_files(tmp_path, model):
    folder = shutil.copytree(model, tmp_path / "model")
    tensors = kit.weights_in(folder)
    head = {"qa_outputs.weight": tensors["bert.embeddings.word_embeddings.weight"][:2].copy()}
    head["qa_outputs.bias"] = head["qa_outputs.weight"][0, :2].copy()
    kit.save_file({**tensors, **head}, str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps({**kit.SMALL_BERT, "architectures": ["BertForQuestionAnswering"]}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"cls_token": "[CLS]"}, indent=2) + "\n")
    questions = kit.answering(tmp_path / "data")["data.validation_file"]
    assert [pipetune.predict(folder, questions, tmp_path / "answers.json") for _ in range(2)] == [12, 12]
    for name in ("config.json", "special_tokens_map.json"):
        with pytest.raises(pipetune.UserError, match="add --overwrite"):
            pipetune.predict(folder, questions, folder / name)


def test_a_file_that_appears_meanwhile_is_kept(tmp_path, monkeypatch):
    start = Model.start

    def start_late(model):
        write(tmp_path / "rows.csv", USERS["labelled.csv"])
        return start(model)

    monkeypatch.setattr(Model, "start", start_late)
    with pytest.raises(pipetune.UserError, match="add --overwrite"):
        pipetune.predict(CLASSIFIER, ROWS, tmp_path / "rows.csv")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [USERS["labelled.csv"].encode()]
