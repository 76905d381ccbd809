"""From texts to examples: what is kept of long texts, and where each token came from."""

from functools import lru_cache

import numpy as np
import pytest
import transformers

from pipetune import UserError
from pipetune.data_utils.tokens import tokenizing as encoding
from pipetune.data_utils.tokens.examples import Examples
from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.data_utils.tokens.tokenizing import encode_texts
from pipetune.options.training import DEFAULT_MODEL
from pipetune.utilities.model_source import ModelSource

LONG = " ".join(f"word{index}" for index in range(150))
FAMILIES = [DEFAULT_MODEL, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
HARD_TEXTS = [
    "I 😀 it, 👩\u200d👩\u200d👧 and 🇩🇪 too",
    "Cafe\u0301 de\u0301ja\u0300 vu, İstanbul and ﬁve",
    "我喜欢这个产品，但是物流太慢了。",
    "  two  spaces\tand a tab\n",
    "a typed [SEP] or </s> is text",
    "",
    "Größe 😀 中文 e\u0301 " * 12,
]
SPECIAL = [-1, -1, -1]


@lru_cache(maxsize=None)
def tokenizers_of(name):
    return Tokenizer(ModelSource(name)), transformers.AutoTokenizer.from_pretrained(name)


def tokens_of(examples, row, segment=0):
    """[id, text, start, end] for each token of one segment."""
    span = examples.span(row, segment)
    return np.column_stack([examples.token_ids[span], examples.offsets[span]]).tolist()


def expected_tokens(reference, texts, **settings):
    encoded = reference(*([text] for text in texts), return_offsets_mapping=True, **settings)
    tokens = zip(encoded["input_ids"][0], encoded.sequence_ids(0), encoded["offset_mapping"][0])
    return [[token, *SPECIAL] if text is None else [token, text, *span] for token, text, span in tokens]


@pytest.mark.slow
@pytest.mark.parametrize("name", [DEFAULT_MODEL, "FacebookAI/roberta-base"])
@pytest.mark.parametrize("length", [16, 17, 200])
def test_pairs_are_cut_as_transformers_cuts_them(name, length):
    """MiniLM's tokenizer.json pads and cuts at 128, which must not show."""
    pairs = [(LONG, "short"), ("short", LONG), (LONG, LONG), (LONG, LONG[:400]), ("", LONG), ("Ünï", "[SEP] <s>")]
    columns = list(map(list, zip(*pairs)))
    expected = transformers.AutoTokenizer.from_pretrained(name)(
        *columns, truncation=True, max_length=length, return_token_type_ids=True
    )
    examples = encode_texts(Tokenizer(ModelSource(name)), columns, length, "head")
    for row in range(len(pairs)):
        ids, types = examples.segment(row, 0)
        assert (ids.tolist(), types.tolist()) == (expected["input_ids"][row], expected["token_type_ids"][row])
    assert (examples.lengths < examples.full_lengths).tolist() == [True] * 5 + [False]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("head", ["red green blue river"]),
        ("head_tail", ["red stone house paper"]),
        ("windows", ["red green blue river", "stone house paper"]),
    ],
)
def test_what_is_kept_of_a_long_text(model, mode, expected):
    tokenizer = Tokenizer(ModelSource(model))
    examples = encode_texts(tokenizer, [["red green blue river stone house paper"]], 6, mode)
    kept = [tokenizer.decode(examples.segment(0, i)[0].tolist()) for i in range(len(examples.segment_lengths(0)))]
    assert kept == expected


def test_a_length_with_no_room_for_text_is_refused(model):
    with pytest.raises(UserError, match="no room for text"):
        encode_texts(Tokenizer(ModelSource(model)), [["a"], ["a"]], 4, "head")


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("columns", [[HARD_TEXTS], [HARD_TEXTS, HARD_TEXTS[::-1]]], ids=["single", "pairs"])
@pytest.mark.parametrize("length", [16, 512])
def test_offsets_are_those_of_transformers(name, columns, length):
    tokenizer, reference = tokenizers_of(name)
    examples = encode_texts(tokenizer, columns, length, "head", keep_offsets=True)
    assert (examples.offsets.dtype, examples.offsets.shape) == (np.int32, (len(examples.token_ids), 3))
    for row, texts in enumerate(zip(*columns)):
        assert tokens_of(examples, row) == expected_tokens(reference, texts, truncation=True, max_length=length)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("mode", ["head_tail", "windows"])
@pytest.mark.parametrize(
    "texts", [[HARD_TEXTS[-1]], ["中文", HARD_TEXTS[-1]], [HARD_TEXTS[-1], "😀"]], ids=["single", "second", "first"]
)
def test_offsets_follow_the_tokens_that_are_kept(name, mode, texts):
    tokenizer, reference = tokenizers_of(name)
    examples = encode_texts(tokenizer, [[text] for text in texts], 32, mode, keep_offsets=True)
    segments = [tokens_of(examples, 0, index) for index in range(len(examples.segment_lengths(0)))]
    assert (len(segments) > 1) == (mode == "windows")

    def of_text(tokens, index):
        return [[token, *span] for token, text, *span in tokens if text == index]

    whole = expected_tokens(reference, texts)
    for index in (-1, *range(len(texts))):
        expected, kept = of_text(whole, index), [of_text(segment, index) for segment in segments]
        if index != texts.index(HARD_TEXTS[-1]):
            assert kept == [expected] * len(segments)
        elif mode == "windows":
            assert [token for window in kept for token in window] == expected
        else:
            head = len(kept[0]) // 4
            assert head > 0
            assert kept == [expected[:head] + expected[head - len(kept[0]) :]]


def test_offsets_survive_chunks_take_and_concatenate(monkeypatch):
    tokenizer, _ = tokenizers_of(DEFAULT_MODEL)

    def encoded(rows, **settings):
        return encode_texts(tokenizer, [[HARD_TEXTS[row] for row in rows]], 12, "windows", **settings)

    rows = [6, 0, 5, 6, 2]
    expected = encoded(rows, keep_offsets=True).offsets
    monkeypatch.setattr(encoding, "_ROWS_PER_CHUNK", 2)
    whole = encoded(range(len(HARD_TEXTS)), keep_offsets=True)
    parts = [whole.take(np.array(rows[:2])), encoded([], keep_offsets=True), whole.take(np.array(rows[2:]))]
    np.testing.assert_array_equal(Examples.concatenate(parts).offsets, expected)
    plain = encoded(range(len(HARD_TEXTS)))
    np.testing.assert_array_equal(plain.token_ids, whole.token_ids)
    assert plain.offsets is None
    assert plain.take(np.array(rows)).offsets is None
    assert Examples.concatenate([whole, plain]).offsets is None


@pytest.mark.parametrize("name", FAMILIES)
def test_offsets_count_surrogates_as_python_does(name):
    text = "\ud83d\ude00 red \ud83d green \ud83d\ude00\ud83d\ude00 blue"
    examples = encode_texts(tokenizers_of(name)[0], [[text]], 64, "head", keep_offsets=True)
    pieces = {text[start:end].strip() for _, start, end in examples.offsets}
    assert {"\ud83d\ude00", "red", "green", "blue"} <= pieces
