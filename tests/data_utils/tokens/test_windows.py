"""Offsets, words and windows, under the tokenizer of each family."""

import unicodedata

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipetune.data_utils.tokens.offsets import covering, words_of
from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.data_utils.tokens.windows import encode_windows
from pipetune.utilities.model_source import ModelSource
from tests.data_utils.tokens.test_tokenizer import FORMS, XLM_R, write_form

MODELS = [
    "bert-base-uncased",
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
]
PARTS = [
    "Zürich",
    "cafe\u0301",
    "e\u0301te\u0301",
    "北京",
    "東",
    "😀",
    "👩\u200d🔬",
    "👍🏽",
    "नमस्ते",
    "unbelievably",
    "x",
    "3",
    "İzmir",
    "ﬁn",
]
GAPS = [" ", "  ", "\n", " \t ", ", ", "\u00a0", " (", "\r\n"]


@pytest.fixture(scope="module", params=[*MODELS, "deberta", "deberta, with no character map"])
def tokenizer(request, tmp_path_factory):
    if request.param in MODELS:
        return Tokenizer(ModelSource(request.param))
    # DeBERTa's class borrows a vocabulary. T5's would not do here, as it has no Chinese.
    _, changes = FORMS[request.param]
    return Tokenizer(ModelSource(str(write_form(tmp_path_factory.mktemp("deberta") / "source", XLM_R, changes))))


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(GAPS), st.sampled_from(PARTS)), min_size=1, max_size=12))
@example([(" (", "3"), (", ", "3")])
def test_the_tokens_and_the_words_of_a_part_give_back_its_characters(tokenizer, pieces):
    text, parts = "", []
    for gap, part in pieces:
        text += gap + part
        # XLM-R's vocabulary has "(3" as one token, which no offset can divide.
        joins_bracket = gap + part == " (3" and len(tokenizer.encode(["(3"])[0]) == 1
        parts.append((len(text) - len("(3" if joins_bracket else part), len(text)))
    (tokens,) = encode_windows(tokenizer, [text], None, 512, 0).tokens
    words = words_of(text, tokens)
    for start, end in parts:
        for spans in (tokens, words):
            own = covering(spans, start, end)
            assert (spans[own[0], 0], spans[own[-1], 1]) == (start, end), text[start:end]
    assert not any(unicodedata.combining(text[start]) for start, _ in words)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 80), st.integers(8, 30), st.integers(0, 12), st.none() | st.integers(1, 30))
def test_every_token_is_in_its_best_window_once(tokenizer, count, length, overlap, question_words):
    text = " ".join(PARTS[index % len(PARTS)] for index in range(count))
    questions = None if question_words is None else ["why " * question_words]
    windows, (ids,) = encode_windows(tokenizer, [text], questions, length, overlap), tokenizer.encode([text])
    assert windows.examples.lengths.max() <= length
    assert [token for _, place in windows.best_places(0) for token in windows.examples.token_ids[place]] == ids
    for window in windows.by_text[0]:
        assert windows.examples.token_ids[windows.place(window, window.tokens)].tolist() == [
            ids[i] for i in window.tokens
        ]
