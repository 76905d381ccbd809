"""The OpenAPI document is true: requests are drawn from it, and every reply must be one that it describes."""

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from tests.serving.http.servers import served

KEY = "test-key"
KINDS = ["classifier", "ranker", "tagger", "question answering", "t5", "embedder"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)
# What a body that fits the schema may still be refused for.
BEYOND_THE_SCHEMA = ("is empty", "This model reads", "`truncate` is false", "`dimensions` is more", "is below the")


def schema_of(described, document):
    return {**described["content"]["application/json"]["schema"], "components": document["components"]}


def check_reply(response, operation, document):
    described = operation["responses"][str(response.status_code)]
    assert list(described["content"]) == [response.headers["Content-Type"].removesuffix("; charset=utf-8")]
    if "application/json" in described["content"]:
        jsonschema.Draft202012Validator(schema_of(described, document)).validate(response.json())


@pytest.mark.parametrize("kind", KINDS)
def test_each_route_answers_its_example_as_described(models, kind):
    with served(models[kind], api_key=KEY) as client:
        key = {"Authorization": f"Bearer {KEY}"}
        document = client.get("/openapi.json", headers=key).json()
        assert {"/health", "/info", "/metrics", "/v1/models"} < document["paths"].keys()
        for path, methods in document["paths"].items():
            ((method, operation),) = methods.items()
            example = operation["requestBody"]["content"]["application/json"]["example"] if method == "post" else None
            response = client.request(method, path, json=example, headers=key)
            assert response.status_code == 200, response.text
            check_reply(response, operation, document)
            without_key = client.request(method, path, json=example)
            assert (without_key.status_code == 401) == ("security" in operation)
            check_reply(without_key, operation, document)


def try_route(client, path, operation, document):
    """Returns the statuses that bodies from the schema get, and such bodies with one field changed at random."""
    schema = schema_of(operation["requestBody"], document)
    validator = jsonschema.Draft202012Validator(schema)
    statuses = set()

    @settings(max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(from_schema(schema, codec="utf-8"), JSON, st.integers(0, 100))
    def try_bodies(valid, value, place):
        name = list(valid)[place % len(valid)]
        for body in (valid, {**valid, name: value}, {key: valid[key] for key in valid if key != name}, value):
            response = client.post(path, json=body)
            statuses.add(response.status_code)
            check_reply(response, operation, document)
            if not validator.is_valid(body):
                assert response.status_code in (400, 422)
            elif body is valid and response.status_code != 200:
                assert any(reason in response.text for reason in BEYOND_THE_SCHEMA), response.text

    try_bodies()
    return statuses


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_requests_drawn_from_the_schema_get_only_described_replies(models, kind):
    with served(models[kind]) as client:
        document = client.get("/openapi.json").json()
        for path, methods in document["paths"].items():
            if "post" in methods:
                assert {200, 422} <= try_route(client, path, methods["post"], document) <= {200, 400, 422}
