"""A model's tokenizer gives transformers' tokens, and so does its export, whatever form its files have."""

import json
import shutil

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pipetune
from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.data_utils.tokens.tokenizing import encode_texts
from pipetune.options.training import DEFAULT_MODEL, DEFAULT_T5
from pipetune.utilities.model_source import ModelSource
from tests import kit

CASED, ROBERTA, XLM_R = "google-bert/bert-base-cased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}
UNUSED = {"added_tokens_decoder": {"2": {"content": "[unused1]", **FLAGS, "special": True}}}
ADDED = {"added_tokens_decoder": {"30522": {"content": "COVID-19", **FLAGS}}}
LEFT = {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
DEBERTA, DEBERTA_TOKENS = {"model_type": "deberta-v2"}, {"tokenizer_class": "DebertaV2Tokenizer"}
SETTINGS, CONFIG, WRITTEN = "tokenizer_config.json", "config.json", "tokenizer.json"

# A published model, and the changes to its files. None removes a file.
FORMS = {
    "minilm": (DEFAULT_MODEL, {}),
    "vocab.txt alone": (kit.BERT_TINY, {}),
    "cased": (CASED, {}),
    "cased, with no do_lower_case": (CASED, {SETTINGS: None}),
    "accents kept, Chinese whole": (
        kit.BERT_TINY,
        {SETTINGS: {"strip_accents": False, "tokenize_chinese_chars": False}},
    ),
    "generic": (CASED, {SETTINGS: GENERIC}),
    "generic, in config.json": (CASED, {CONFIG: GENERIC}),
    "generic, with types": (CASED, {SETTINGS: {**GENERIC, "model_input_names": ["input_ids", "token_type_ids"]}}),
    "distilbert's class": (CASED, {SETTINGS: {"tokenizer_class": "DistilBertTokenizerFast"}}),
    "unused1 declared": (kit.BERT_TINY, {SETTINGS: UNUSED}),
    "unused1 listed": (DEFAULT_MODEL, {SETTINGS: {"additional_special_tokens": ["[unused1]", "<e1>"]}}),
    "unused1 in the map": (kit.BERT_TINY, {"special_tokens_map.json": {"additional_special_tokens": ["[unused1]"]}}),
    "added, not normalized": (kit.BERT_TINY, {SETTINGS: ADDED}),
    "added_tokens.json": (kit.BERT_TINY, {"added_tokens.json": {"<e1>": 30523, "COVID-19": 30522}}),
    "another separator": (kit.BERT_TINY, {SETTINGS: {"sep_token": "[unused1]"}}),
    "special tokens split": (DEFAULT_MODEL, {SETTINGS: {"split_special_tokens": True}}),
    "cut on the left": (DEFAULT_MODEL, {SETTINGS: {"truncation_side": "left"}}),
    "cut on the left by tokenizer.json": (CASED, {WRITTEN: {"truncation": LEFT}}),
    "another normalizer": (DEFAULT_MODEL, {WRITTEN: {"normalizer": {"type": "NFKC"}}}),
    "roberta": (ROBERTA, {}),
    "roberta, with a space in front": (ROBERTA, {SETTINGS: {"add_prefix_space": True}}),
    "xlm-r": (XLM_R, {}),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", {}),
    "modernbert": ("answerdotai/ModernBERT-base", {}),
    # DeBERTa's class, on another model's SentencePiece vocabulary.
    "deberta": (DEFAULT_T5, {CONFIG: DEBERTA, SETTINGS: DEBERTA_TOKENS}),
    "deberta, with no character map": (
        DEFAULT_T5,
        {CONFIG: DEBERTA, SETTINGS: {**DEBERTA_TOKENS, "do_lower_case": True}, WRITTEN: {"normalizer": None}},
    ),
    "t5": (DEFAULT_T5, {}),
    "t5, with no settings": ("google-t5/t5-small", {SETTINGS: None}),
}
PIECES = [
    *("[unused1]", "[SEP]", "[MASK]", "<mask>", "</s>", "<s>", "<e1>", "<extra_id_0>", "COVID-19", "covid-19", "##ing"),
    *("Hello", "Größe", "Cafe\u0301", "İ", "ﬁ", "①", "中文", "日本語です", "😀", "👩\u200d👧", "a" * 101, "don't"),
    *(" ", "  ", "\t", "\n", "\u00a0", "\u200b", "\x00", "▁"),
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=8).map("".join)


def write_form(folder, name, changes):
    folder.mkdir()
    for filename in (CONFIG, SETTINGS, WRITTEN, "vocab.txt", "special_tokens_map.json"):
        path = ModelSource(name).find(filename)
        if path:
            shutil.copyfile(path, folder / filename)
    for filename, change in changes.items():
        path = folder / filename
        if change is None:
            path.unlink(missing_ok=True)
        else:
            path.write_text(json.dumps({**(json.loads(path.read_bytes()) if path.exists() else {}), **change}))
    return folder


def ours(tokenizer, texts, length):
    ids, types = encode_texts(tokenizer, [[text] for text in texts], length, "head").segment(0, 0)
    return ids.tolist(), types.tolist()


def theirs(tokenizer, texts, length):
    encoded = tokenizer(*([text] for text in texts), truncation=True, max_length=length)
    ids = encoded["input_ids"][0]
    return ids, encoded.get("token_type_ids", [[0] * len(ids)])[0]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_tokens_are_those_of_transformers_in_training_and_from_the_export(tmp_path, form):
    source, export = write_form(tmp_path / "source", *FORMS[form]), tmp_path / "export"
    tokenizer = Tokenizer(ModelSource(str(source)))
    export.mkdir()
    tokenizer.save(export, 512)
    shutil.copyfile(source / CONFIG, export / CONFIG)
    reference, reference_of_export = map(transformers.AutoTokenizer.from_pretrained, (source, export))
    of_export = Tokenizer(ModelSource(str(export)))

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.lists(TEXTS, min_size=1, max_size=2), st.sampled_from([8, 9, 500]))
    @example([" ".join(PIECES), "".join(PIECES)], 500)
    @example([" ".join(PIECES)], 8)
    def check(texts, length):
        expected = theirs(reference, texts, length)
        assert ours(tokenizer, texts, length) == expected
        assert ours(of_export, texts, length) == expected
        assert theirs(reference_of_export, texts, length) == expected

    check()


@pytest.mark.parametrize("place", [SETTINGS, CONFIG])
@pytest.mark.parametrize("name", ["BertJapaneseTokenizer", "PhobertTokenizer"])
def test_a_tokenizer_of_python_code_is_refused_by_name(tmp_path, place, name):
    source = write_form(tmp_path / "source", CASED, {place: {"tokenizer_class": name}})
    with pytest.raises(pipetune.UserError, match=name):
        Tokenizer(ModelSource(str(source)))


def test_lower_casing_a_cased_file_is_warned_of(tmp_path, caplog):
    Tokenizer(ModelSource(CASED))
    assert not caplog.text
    Tokenizer(ModelSource(str(write_form(tmp_path / "source", CASED, {SETTINGS: None}))))
    assert '"do_lower_case": false' in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["a class that is not ours", "an export of the first release"])
def test_a_file_that_is_used_as_written_is_exported_so_that_transformers_agrees(tmp_path, caplog, cause):
    config = {"tokenizer_class": "FunnelTokenizer"} if "class" in cause else {"pipetune": {"format_version": 1}}
    source, export = write_form(tmp_path / "source", CASED, {SETTINGS: None, CONFIG: config}), tmp_path / "export"
    tokenizer, texts = Tokenizer(ModelSource(str(source))), ["Hello World", "Größe"]
    assert ("FunnelTokenizer" in caplog.text) == ("class" in cause)
    export.mkdir()
    tokenizer.save(export, 512)
    shutil.copyfile(ModelSource(CASED).find(CONFIG), export / CONFIG)
    reference = transformers.AutoTokenizer.from_pretrained(export)
    expected = theirs(transformers.AutoTokenizer.from_pretrained(CASED), texts, 99)
    assert ours(tokenizer, texts, 99) == theirs(reference, texts, 99) == expected
    assert reference.pad_token_id == 0


def test_a_saved_tokenizer_neither_cuts_nor_pads(tmp_path):
    Tokenizer(ModelSource(DEFAULT_MODEL)).save(tmp_path, 512)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    assert (saved["truncation"], saved["padding"]) == (None, None)
