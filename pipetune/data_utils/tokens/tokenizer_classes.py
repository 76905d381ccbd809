"""Builds a tokenizer as transformers 5 does.

For the classes here, transformers takes only the vocabulary from tokenizer.json. Everything else comes from
the tokenizer's class and tokenizer_config.json, even where tokenizer.json says otherwise.
"""

from __future__ import annotations

import base64
from typing import Any, Callable, Mapping, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

Json = Mapping[str, Any]

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
GENERIC_CLASS = "PreTrainedTokenizerFast"  # reads tokenizer.json as it is written, in transformers 4 and 5
GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # without the ending Fast
# They cut words with Python code of their own, which no tokenizer.json describes.
PYTHON_CLASSES = tuple(
    f"{name}Tokenizer"
    for name in ("BertJapanese", "Bertweet", "Phobert", "Bartpho", "RoCBert", "Flaubert", "XLM", "ByT5", "MyT5", "Esm")
)

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def text_of(token: Any) -> str:
    """Files give a token as its text, or as a mapping with its flags."""
    return token["content"] if isinstance(token, dict) else token


def added_token(token: Any, **changes: bool) -> AddedToken:
    flags = {name: token[name] for name in _TOKEN_FLAGS if name in token} if isinstance(token, dict) else {}
    return AddedToken(text_of(token), **{**flags, **changes})


def model_kind(written: Json) -> str:
    """Early tokenizer.json files do not name the type of their model."""
    model = written["model"]
    unnamed = "Unigram" if isinstance(model["vocab"], list) else "BPE" if "merges" in model else "WordPiece"
    return model.get("type") or unnamed


def _bert(written: Json, settings: Json) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(written["model"]["vocab"], unk_token=text_of(settings["unk_token"])))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings["tokenize_chinese_chars"],
        strip_accents=settings["strip_accents"],
        lowercase=settings["do_lower_case"],
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def _roberta(written: Json, settings: Json) -> Tokenizer:
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in written["model"]["merges"])
    merges = [(first, second) for first, second in pairs]
    model = models.BPE(written["model"]["vocab"], merges, continuing_subword_prefix="", end_of_word_suffix="")
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings["add_prefix_space"])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _character_map(written: Json) -> Any:
    """SentencePiece's own normaliser, if the file has one."""
    normalizer = written.get("normalizer") or {}
    maps = [step for step in normalizer.get("normalizers", [normalizer]) if step.get("type") == "Precompiled"]
    return normalizers.Precompiled(base64.b64decode(maps[0]["precompiled_charsmap"])) if maps else None


def _deberta(written: Json, settings: Json) -> Tokenizer:
    vocabulary, unknown = list(map(tuple, written["model"]["vocab"])), (text_of(settings["unk_token"]), 0.0)
    unknown_id = vocabulary.index(unknown) if unknown in vocabulary else settings["unk_id"]
    tokenizer, character_map = Tokenizer(models.Unigram(vocabulary, unknown_id)), _character_map(written)
    strip = normalizers.Strip(left=False, right=True)
    if character_map:
        steps = [character_map, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), *steps] if settings["do_lower_case"] else steps
    )
    scheme = "always" if settings["add_prefix_space"] else "first"
    punctuation = [pre_tokenizers.Punctuation()] if settings["split_by_punct"] else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*punctuation, pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer


def _sentencepiece(written: Json, unknown_id: int, prepend_scheme: str) -> Tokenizer:
    tokenizer = Tokenizer(models.Unigram(list(map(tuple, written["model"]["vocab"])), unknown_id))
    character_map = _character_map(written)
    if character_map:
        tokenizer.normalizer = character_map
    spaces = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=prepend_scheme)
    return tokenizer


def _xlm_roberta(written: Json, settings: Json) -> Tokenizer:
    return _sentencepiece(written, 3, "always" if settings["add_prefix_space"] else "never")


def _t5(written: Json, settings: Json) -> Tokenizer:
    return _sentencepiece(written, 2, "always")


class TokenizerClass(NamedTuple):
    """What one of transformers' classes does with the files."""

    model: str  # the type of vocabulary that it expects
    build: Callable[[Json, Json], Tokenizer]  # from tokenizer.json and the settings, without any special token
    defaults: Json  # of the settings
    # The special tokens around a text and a pair, in the syntax of `TemplateProcessing` and by their settings' names.
    # None for RoBERTa's own processor.
    templates: tuple[str, str] | None

    def post_processor(self, tokenizer: Tokenizer, settings: Json) -> Any:
        def with_id(name: str) -> tuple[str, Any]:
            return text_of(settings[name]), tokenizer.token_to_id(text_of(settings[name]))

        if self.templates is None:
            trimming = settings.get("trim_offsets", True), settings.get("add_prefix_space", False)
            return processors.RobertaProcessing(with_id("sep_token"), with_id("cls_token"), *trimming)
        used = {name: with_id(name) for name in NAMED_TOKENS if name in self.templates[1]}
        texts = {name: text for name, (text, _) in used.items()}
        single, pair = ([piece.format(**texts) for piece in template.split()] for template in self.templates)
        return processors.TemplateProcessing(single, pair, list(used.values()))


_BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_T5_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_ROBERTA_TOKENS = {**_T5_TOKENS, "bos_token": "<s>", "sep_token": "</s>", "cls_token": "<s>", "mask_token": "<mask>"}
_BERT_SETTINGS = {**_BERT_TOKENS, "do_lower_case": True, "tokenize_chinese_chars": True, "strip_accents": None}
_BERT_TEMPLATES = "{cls_token} $A {sep_token}", "{cls_token} $A {sep_token} $B:1 {sep_token}:1"
_XLM_ROBERTA_TEMPLATES = "{bos_token} $A {eos_token}", "{bos_token} $A {eos_token} {eos_token} $B {eos_token}"

WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]
WITHOUT_TYPES = ["input_ids", "attention_mask"]

_DEBERTA_SETTINGS = {
    **{**_BERT_TOKENS, "bos_token": "[CLS]", "eos_token": "[SEP]", "unk_id": 1, "model_input_names": WITH_TYPES},
    **{"do_lower_case": False, "split_by_punct": False, "add_prefix_space": True},
}
_BERT = TokenizerClass("WordPiece", _bert, {**_BERT_SETTINGS, "model_input_names": WITH_TYPES}, _BERT_TEMPLATES)

# By their names in transformers, without the ending Fast.
CLASSES = {
    "BertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "DistilBertTokenizer": _BERT._replace(defaults=_BERT_SETTINGS),
    "RobertaTokenizer": TokenizerClass("BPE", _roberta, {**_ROBERTA_TOKENS, "add_prefix_space": False}, None),
    "XLMRobertaTokenizer": TokenizerClass(
        "Unigram", _xlm_roberta, {**_ROBERTA_TOKENS, "add_prefix_space": True}, _XLM_ROBERTA_TEMPLATES
    ),
    "MPNetTokenizer": TokenizerClass(
        "WordPiece", _bert, {**_BERT_SETTINGS, **_ROBERTA_TOKENS, "unk_token": "[UNK]"}, None
    ),
    "DebertaV2Tokenizer": TokenizerClass("Unigram", _deberta, _DEBERTA_SETTINGS, _BERT_TEMPLATES),
    "T5Tokenizer": TokenizerClass(
        "Unigram", _t5, {**_T5_TOKENS, "extra_ids": 100}, ("$A {eos_token}", "$A {eos_token} $B {eos_token}")
    ),
}

# For a model whose files name no class.
CLASS_OF_MODEL_TYPE = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "electra": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "mpnet": "MPNetTokenizer",
    "deberta-v2": "DebertaV2Tokenizer",
    "modernbert": "TokenizersBackend",
    "t5": "T5Tokenizer",
    "mt5": "T5Tokenizer",
}
