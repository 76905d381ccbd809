"""`/predict` gives the answers of `Predictor`, for every task."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import softmax

import pipetune
from pipetune.cli import main
from tests import kit
from tests.serving.http.servers import COLOURS, TEXTS, THRESHOLDS, answer, load_options, metric, served

LONG_TEXT = " ".join(kit.WORDS * 8)


def scores_of(labels):
    return {f"prob_{label['label']}": label["score"] for label in labels}


def check_labels(labels, row):
    assert scores_of(labels) == pytest.approx({f"prob_{name}": row[f"prob_{name}"] for name in COLOURS}, abs=1e-6)
    assert [label["score"] for label in labels] == sorted((label["score"] for label in labels), reverse=True)
    predicted = row["prediction"] if isinstance(row["prediction"], list) else [row["prediction"]]
    assert {label["label"] for label in labels if label["predicted"]} == set(predicted)


def check_number(labels, row):
    assert [label["score"] for label in labels] == pytest.approx([row["prediction"]], abs=1e-5)


def check_entities(entities, row):
    found = [(each["entity_group"], each["word"], each["start"], each["end"]) for each in entities]
    assert found == [(each["label"], each["text"], each["start"], each["end"]) for each in row["entities"]]
    assert [each["score"] for each in entities] == pytest.approx([each["score"] for each in row["entities"]], abs=1e-5)


def check_answer(given, row):
    expected = {"answer": row["prediction"], "start": row["start"], "end": row["end"], "score": row["score"]}
    assert given == pytest.approx(expected, abs=1e-5)


def check_generated(given, row):
    assert given == {"generated_text": row["prediction"]}


@pytest.mark.parametrize(
    ("name", "text_counts", "check", "options"),
    [
        ("classifier", [1, 2], check_labels, {}),
        ("single texts", [1], check_labels, {}),
        ("multi-label", [1], check_labels, {}),
        ("regression", [1], check_number, {}),
        ("ranker", [2], check_number, {}),
        ("tagger", [1], check_entities, {}),
        ("question answering", [2], check_answer, {}),
        ("t5", [1], check_generated, {}),
        pytest.param("single texts", [1], check_labels, {"xla": True}, marks=pytest.mark.slow),
        pytest.param("t5", [1], check_generated, {"xla": True}, marks=pytest.mark.slow),
    ],
)
def test_a_mix_of_callers_get_the_answers_of_the_predictor(models, name, text_counts, check, options):
    chance = random.Random(0)
    texts = [*TEXTS, LONG_TEXT, LONG_TEXT[::-1], "", "  Cafe\u0301 \U0001f600 red "]
    sizes = [chance.choice([1, 1, 2, 9]) for _ in range(24)]
    requests = [[chance.choices(texts, k=chance.choice(text_counts)) for _ in range(size)] for size in sizes]
    requests.append([[LONG_TEXT] * text_counts[0]])
    with served(models[name], max_batch_tokens=100, **options) as client, ThreadPoolExecutor(8) as callers:
        replies = list(callers.map(lambda inputs: answer(client, "/predict", inputs=inputs), requests))
    with pipetune.load(models[name], **load_options(models[name])) as predictor:
        for inputs, reply in zip(requests, replies, strict=True):
            for each, given in zip(inputs, reply, strict=True):
                row = predictor.predict(*each)[0]
                if check is check_answer and not row["prediction"]:
                    row.update(start=0, end=0)
                check(given, row)


def test_a_flat_list_of_two_is_one_pair_and_a_batch_is_a_list_of_lists(client, models):
    with pipetune.load(models["classifier"]) as predictor:
        check_labels(answer(client, "/predict", inputs=TEXTS[0]), predictor.predict(TEXTS[0])[0])
        check_labels(answer(client, "/predict", inputs=TEXTS[:1]), predictor.predict(TEXTS[0])[0])
        check_labels(answer(client, "/predict", inputs=TEXTS[:2]), predictor.predict(*TEXTS[:2])[0])
    refusal = client.post("/predict", json={"inputs": TEXTS[:3]})
    assert refusal.status_code == 422
    assert 'a batch as [["a"], ["b"]]' in refusal.json()["error"]


@pytest.mark.parametrize(
    ("name", "inputs", "advice"),
    [("single texts", TEXTS[:2], "reads single texts"), ("ranker", TEXTS[0], "reads pairs")],
)
def test_the_wrong_number_of_texts_is_refused(models, name, inputs, advice):
    with served(models[name]) as client:
        refusal = client.post("/predict", json={"inputs": inputs})
    assert refusal.status_code == 422
    assert advice in refusal.json()["error"]


def test_probabilities_are_the_raw_scores_under_the_temperature(client):
    logits = scores_of(answer(client, "/predict", inputs=TEXTS[0], raw_scores=True))
    probabilities = scores_of(answer(client, "/predict", inputs=TEXTS[0]))
    assert [probabilities[name] for name in logits] == pytest.approx(softmax(np.array([*logits.values()]) / 2))


def test_each_label_is_decided_at_its_own_threshold(models):
    with served(models["multi-label"]) as client:
        labels = [label for row in answer(client, "/predict", inputs=[[text] for text in TEXTS]) for label in row]
    assert all(label["predicted"] == (label["score"] > THRESHOLDS[label["label"]]) for label in labels)
    assert any(label["predicted"] != (label["score"] > 0.5) for label in labels)


def test_a_cut_text_is_named_in_a_header_or_refused_on_request(client):
    inputs = [[TEXTS[0]], [LONG_TEXT], [TEXTS[1]], [LONG_TEXT]]
    assert client.post("/predict", json={"inputs": inputs}).headers["X-Truncated-Inputs"] == "1,3"
    assert metric(client, "pipetune_truncated_inputs_total") == 2
    assert "X-Truncated-Inputs" not in client.post("/predict", json={"inputs": TEXTS[0], "truncate": False}).headers
    refusal = client.post("/predict", json={"inputs": inputs, "truncate": False})
    assert refusal.status_code == 422
    assert "at index 1" in refusal.json()["error"]


def test_a_generated_text_that_is_cut_is_not_blamed_on_its_input(models):
    with served(models["t5"], max_seq_length=16, max_target_length=2) as client:
        whole_input = client.post("/predict", json={"inputs": "red", "truncate": False})
        assert metric(client, "pipetune_truncated_inputs_total") == 0
        cut_input = client.post("/predict", json={"inputs": ["red", LONG_TEXT]})
        longer = client.post("/predict", json={"inputs": "red", "parameters": {"max_new_tokens": 9}})
    assert whole_input.status_code == 200
    assert whole_input.headers["X-Truncated-Outputs"] == "0"
    assert "X-Truncated-Inputs" not in whole_input.headers
    assert cut_input.headers["X-Truncated-Inputs"] == "1"
    assert "The server's --max-target-length" in longer.json()["error"]


def test_a_route_that_the_model_cannot_serve_says_which_it_can(client):
    for path in ("/embed", "/rerank", "/nothing"):
        refusal = client.post(path, json={"inputs": "red"})
        assert refusal.status_code == 404
        assert "does classification, and serves POST /predict" in refusal.json()["error"]
    wrong_method = client.get("/predict")
    assert wrong_method.status_code == 405
    assert wrong_method.headers["Allow"] == "POST"


@pytest.mark.slow
@pytest.mark.parametrize("fused_kernels", [True, False])
def test_an_onnx_folder_is_served(models, tmp_path, fused_kernels):
    assert main(["export", "--model", models["classifier"], "--output", str(tmp_path / "onnx")]) == 0
    with served(str(tmp_path / "onnx"), fused_kernels=fused_kernels) as client:
        replies = answer(client, "/predict", inputs=[[text] for text in TEXTS])
    for labels, row in zip(replies, pipetune.predict(models["classifier"], text=TEXTS), strict=True):
        check_labels(labels, row)
