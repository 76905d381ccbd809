"""The real clients of Hugging Face, OpenAI and Cohere, pointed at our server."""

import base64
from functools import partial

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from scipy.special import expit

import pipetune
from tests.serving.http.servers import TEXTS, answer, load_options, served

KEY = "test-key"
QUERY = "red river"


def url_of(client):
    return str(client.base_url).rstrip("/")


def hugging_face(client, path="", provider=None):
    return InferenceClient(url_of(client) + path, api_key=KEY, provider=provider)


def predicted(model, *texts):
    with pipetune.load(model, **load_options(model)) as predictor:
        return predictor.predict(*texts)


@pytest.mark.parametrize("path", ["", "/predict"])
def test_hugging_face_classifies(models, path):
    (row,) = predicted(models["classifier"], TEXTS[0])
    with served(models["classifier"], api_key=KEY) as client:
        labels = hugging_face(client, path).text_classification(TEXTS[0])
        assert hugging_face(client, path).text_classification(TEXTS[0], top_k=2) == labels[:2]
        endpoint = hugging_face(client, provider="hf-inference")  # the client asks for that name before these two
        assert endpoint.health_check()
        assert endpoint.get_endpoint_info()["model_type"]["classifier"]["label2id"]["blue"] == 2
    assert labels[0].label == row["prediction"]
    assert {f"prob_{label.label}": label.score for label in labels}.items() < row.items()
    assert len(labels) == 3


def test_hugging_face_finds_entities(models):
    text = " ".join(TEXTS[:4])
    (row,) = predicted(models["tagger"], text)
    with served(models["tagger"], api_key=KEY) as client:
        entities = hugging_face(client).token_classification(text, aggregation_strategy="simple")
        others = hugging_face(client).token_classification(text, ignore_labels=[entities[0].entity_group])
        with pytest.raises(HfHubHTTPError, match="'stride' is not supported"):
            hugging_face(client).token_classification(text, stride=4)
    assert [(each.entity_group, each.word) for each in entities] == [(e["label"], e["text"]) for e in row["entities"]]
    assert all(text[each.start : each.end] == each.word for each in entities)
    assert others == [each for each in entities if each.entity_group != entities[0].entity_group]


def test_hugging_face_asks_a_question(models):
    (row,) = predicted(models["question answering"], QUERY, TEXTS[0])
    with served(models["question answering"], api_key=KEY) as client:
        given = hugging_face(client).question_answering(QUERY, TEXTS[0])
    assert given.answer == row["prediction"] == TEXTS[0][given.start : given.end] != ""
    assert given.score == row["score"]


def test_hugging_face_generates(models):
    (row,) = predicted(models["t5"], TEXTS[0])
    assert row["prediction"]
    with served(models["t5"], api_key=KEY) as client:
        assert hugging_face(client).text_generation(TEXTS[0]) == row["prediction"]
        assert hugging_face(client).summarization(TEXTS[0]).summary_text == row["prediction"]
        assert hugging_face(client).translation(TEXTS[0]).translation_text == row["prediction"]


@pytest.mark.parametrize("name", ["cross-encoder", "ranker", "entailment", "embedder"])
def test_cohere_and_the_plain_route_rerank(models, name):
    with pipetune.load(models[name]) as predictor:
        scores = {row["index"]: row["score"] for row in predictor.rank(QUERY, TEXTS[:9])}
    order = list(scores)
    shown = expit if name in ("cross-encoder", "ranker") else float
    with served(models[name], api_key=KEY) as client:
        first_version = cohere.Client(KEY, base_url=url_of(client))
        second_version = cohere.ClientV2(KEY, base_url=url_of(client))
        documents = [{"text": text} for text in TEXTS[:9]]
        whole = first_version.rerank(query=QUERY, documents=documents, return_documents=True).results
        rerank = partial(second_version.rerank, model="any", query=QUERY, documents=TEXTS[:9])
        best = rerank(top_n=3, max_tokens_per_doc=4096).results
        with pytest.raises(cohere.UnprocessableEntityError, match="is below the"):
            rerank(max_tokens_per_doc=2)
        with pytest.raises(cohere.UnauthorizedError):
            cohere.ClientV2("wrong", base_url=url_of(client)).rerank(model="any", query=QUERY, documents=TEXTS)
        client.headers["Authorization"] = f"Bearer {KEY}"
        raw = answer(client, "/rerank", query=QUERY, texts=TEXTS[:9], raw_scores=True, return_text=True)
        plain = answer(client, "/rerank", query=QUERY, texts=TEXTS[:9])
        as_cohere = answer(client, "/rerank", query=QUERY, documents=TEXTS[:9], top_n=1)
    assert [(each.index, each.document.text) for each in whole] == [(index, TEXTS[index]) for index in order]
    assert [each.relevance_score for each in whole] == pytest.approx(
        [shown(scores[index]) for index in order], abs=1e-6
    )
    assert [each.index for each in best] == order[:3]
    assert raw == [
        {"index": index, "score": pytest.approx(scores[index], abs=1e-6), "text": TEXTS[index]} for index in order
    ]
    assert plain == [{"index": each.index, "score": each.relevance_score} for each in whole]
    assert as_cohere["results"] == [{"index": order[0], "relevance_score": whole[0].relevance_score}]


def test_openai_lists_the_model_and_reads_errors(models):
    with served(models["classifier"], api_key=KEY) as client:
        base_url = f"{url_of(client)}/v1"
        assert [model.id for model in openai.OpenAI(api_key=KEY, base_url=base_url).models.list()] == [
            models["classifier"]
        ]
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(api_key="wrong", base_url=base_url).models.list()
        with pytest.raises(openai.NotFoundError) as refusal:
            openai.OpenAI(api_key=KEY, base_url=base_url).embeddings.create(model="any", input="red")
    assert "serves POST /predict" in refusal.value.body["message"]


def unit_vectors(model, texts, kind=None, dimensions=None):
    with pipetune.load(model) as predictor:
        vectors = predictor.embed(texts, kind)[:, :dimensions]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_openai_embeds_in_floats_and_in_base64(models):
    expected = unit_vectors(models["embedder"], TEXTS[:5])
    with served(models["embedder"], api_key=KEY) as client:
        embeddings = openai.OpenAI(api_key=KEY, base_url=f"{url_of(client)}/v1").embeddings
        create = partial(embeddings.create, model="any", input=TEXTS[:5])
        floats = create(encoding_format="float")
        decoded_by_the_client = create()
        encoded = create(encoding_format="base64")
        short = create(input=TEXTS[0], dimensions=4, extra_body={"prompt_name": "document"})
        with pytest.raises(openai.UnprocessableEntityError, match="not token ids"):
            create(input=[[1, 2, 3]])
    for reply in (floats, decoded_by_the_client):
        assert [each.index for each in reply.data] == [0, 1, 2, 3, 4]
        np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
    decoded = [np.frombuffer(base64.b64decode(each.embedding), "<f4").tolist() for each in encoded.data]
    assert decoded == [each.embedding for each in floats.data]
    assert floats.usage.prompt_tokens == floats.usage.total_tokens == sum(len(text.split()) + 2 for text in TEXTS[:5])
    expected = unit_vectors(models["embedder"], TEXTS[0], "document", 4)
    np.testing.assert_allclose([short.data[0].embedding], expected, atol=1e-6)
    assert short.usage.prompt_tokens == len(TEXTS[0].split()) + 4


@pytest.mark.parametrize("path", ["", "/embed"])
def test_hugging_face_embeds(models, path):
    with served(models["embedder"], api_key=KEY) as client:
        vectors = hugging_face(client, path).feature_extraction(TEXTS[:3], prompt_name="query", truncate=True)
    np.testing.assert_allclose(vectors, unit_vectors(models["embedder"], TEXTS[:3], "query"), atol=1e-6)
