"""From a model's files to the tokenizer that transformers would make of them, and to settings that say so."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Mapping

import tokenizers

from pipetune.data_utils.tokens import tokenizer_classes as classes
from pipetune.data_utils.tokens.tokenizer_classes import NAMED_TOKENS, Json, added_token, text_of
from pipetune.options.migrations import migrated_model_config
from pipetune.options.publishing import without_paths
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import SETTINGS_KEY, ModelSource, read_json

log = logging.getLogger(__name__)

# Among a saved model's settings. Version 0.1.0 took tokenizer.json as written, and its models are still read so.
FOLLOWS_TRANSFORMERS = "tokens_follow_transformers"

_EXTRA_TOKENS = "extra_special_tokens", "additional_special_tokens"  # in transformers 5 and 4
# They describe the last call or other files, or repeat what the saved tokenizer.json holds.
_NOT_EXPORTED = (
    *("max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id"),
    *("name_or_path", "tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file", "auto_map"),
    *("added_tokens_decoder", *_EXTRA_TOKENS),
)


def _optional_json(source: ModelSource, filename: str) -> dict[str, Any]:
    path = source.find(filename)
    return read_json(path) if path else {}


def _vocabulary_file(source: ModelSource, class_name: str) -> Path:
    if class_name in classes.PYTHON_CLASSES:
        raise UserError(
            f"{source.name} needs transformers' {class_name}, which cuts words with Python code that pipetune does "
            f"not have. Choose another {source.option}, such as FacebookAI/xlm-roberta-base."
        )
    is_wordpiece = not class_name or (
        class_name in classes.CLASSES and classes.CLASSES[class_name].model == "WordPiece"
    )
    path = source.find("tokenizer.json") or (source.find("vocab.txt") if is_wordpiece else None)
    if path is None:
        source.check_cached("tokenizer.json")
        raise UserError(
            f"{source.name} has no tokenizer.json and no plain BERT vocab.txt. Write one with "
            "`transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)`, or in training name a model "
            "that has one with --tokenizer."
        )
    return path


def _special_tokens(settings: Json) -> list[Any]:
    """Returns the special tokens, in the order in which they get ids if the vocabulary lacks them."""
    others = [name for name in settings if name.endswith("_token") and name not in NAMED_TOKENS]
    named = [settings[name] for name in (*NAMED_TOKENS, *others) if isinstance(settings.get(name), (str, dict))]
    extra = next(filter(None, map(settings.get, _EXTRA_TOKENS)), None)
    extra = extra or [f"<extra_id_{index}>" for index in range(settings.get("extra_ids") or 0)]
    return [*named, *(extra.values() if isinstance(extra, dict) else extra)]


def _add_tokens(tokenizer: tokenizers.Tokenizer, source: ModelSource, written: Json, settings: Json) -> None:
    special = _special_tokens(settings)
    if "added_tokens_decoder" in settings:
        by_id = {int(index): token for index, token in settings["added_tokens_decoder"].items()}
    else:
        texts = set(map(text_of, special))
        listed = source.minor_json("added_tokens.json")
        by_id = {i: {"content": t, "special": t in texts, "normalized": t not in texts} for t, i in listed.items()}
        by_id.update({token["id"]: token for token in written.get("added_tokens", ())})
    named = {text_of(settings.get(name)) for name in NAMED_TOKENS}
    declared = [by_id[index] for index in sorted(by_id)]
    tokenizer.add_tokens([added_token(t, **({"special": True} if t["content"] in named else {})) for t in declared])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    undeclared = {text_of(token): token for token in special if text_of(token) not in known}
    tokenizer.add_tokens([added_token(token, special=True) for token in undeclared.values()])


def _warn_of_lost_case(source: ModelSource, written: Json, settings: Json) -> None:
    if (written.get("normalizer") or {}).get("lowercase") is False and "do_lower_case" not in settings:
        log.warning(
            "The tokenizer.json of %s keeps case, but texts are lower-cased, as in transformers. If the model is "
            'cased, add "do_lower_case": false to its tokenizer_config.json',
            source.name,
        )


def _as_written(path: Path, settings: Json) -> tuple[tokenizers.Tokenizer, Json]:
    """Returns the file's tokenizer, and settings under which transformers also takes it as written, and pads."""
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    usual = [(name, kind.defaults.get(name)) for kind in classes.CLASSES.values() for name in NAMED_TOKENS]
    given = [(name, text_of(settings.get(name))) for name in NAMED_TOKENS]
    kept = {name: value for name, value in settings.items() if not name.endswith("_token") and name != "extra_ids"}
    named = {name: text for name, text in (*usual, *given) if text in added}
    generic = {"tokenizer_class": classes.GENERIC_CLASS, "model_input_names": classes.WITH_TYPES}
    return tokenizer, {**kept, **named, **generic}


def _build(source: ModelSource, path: Path, class_name: str, given: Json) -> tuple[tokenizers.Tokenizer, Json]:
    is_json = path.suffix == ".json"
    read_vocabulary = tokenizers.models.WordPiece.read_file
    written: Json = read_json(path) if is_json else {"model": {"vocab": read_vocabulary(str(path))}}
    settings = dict(given)
    if "added_tokens_decoder" not in settings:
        settings.update(source.minor_json("special_tokens_map.json"))
    side = (written.get("truncation") or {}).get("direction", "right").lower()
    settings = {"truncation_side": side, **settings}
    if class_name in classes.GENERIC_CLASSES:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        _add_tokens(tokenizer, source, written, settings)
        return tokenizer, {**settings, "tokenizer_class": classes.GENERIC_CLASS}
    class_name = class_name or ("" if is_json else "BertTokenizer")
    kind = classes.CLASSES.get(class_name)
    if kind is None or kind.model != classes.model_kind(written):
        if class_name:
            log.warning(
                "The tokenizer.json of %s is used as it is written, here and in the saved model. transformers would "
                "rebuild it as a %s, whose tokens may differ",
                *(source.name, class_name),
            )
        return _as_written(path, settings)
    _warn_of_lost_case(source, written, settings)
    settings = {**kind.defaults, **settings, "tokenizer_class": class_name}
    tokenizer = kind.build(written, settings)
    _add_tokens(tokenizer, source, written, settings)
    tokenizer.post_processor = kind.post_processor(tokenizer, settings)
    return tokenizer, settings


def load_tokenizer(source: ModelSource) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer, and a tokenizer_config.json with which transformers makes the same one of its tokenizer.json."""
    config, given = _optional_json(source, "config.json"), _optional_json(source, "tokenizer_config.json")
    exported: Mapping[str, Any] = migrated_model_config(config, source.name).get(SETTINGS_KEY) or {}
    is_as_written = not exported.get(FOLLOWS_TRANSFORMERS, True)
    stated = given.get("tokenizer_class") or config.get("tokenizer_class")
    class_name = str(stated or classes.CLASS_OF_MODEL_TYPE.get(config.get("model_type", ""), "")).replace("Fast", "")
    path = _vocabulary_file(source, "" if is_as_written else class_name)
    try:
        if is_as_written and path.suffix == ".json":
            tokenizer, settings = _as_written(
                path, {**given, "truncation_side": "right", "split_special_tokens": False}
            )
        else:
            tokenizer, settings = _build(source, path, class_name, given)
    except UserError:
        raise
    except Exception as error:  # the library raises the bare class
        raise UserError(f"{path} is not a usable tokenizer ({error}). Download or copy it again.") from None
    kept = {name: value for name, value in without_paths(settings).items() if name not in _NOT_EXPORTED}
    named: dict[str, Any] = {name: text_of(token) for name, token in kept.items() if name.endswith("_token")}
    extra = next(filter(None, map(settings.get, _EXTRA_TOKENS)), None)
    if extra and "extra_ids" in kept:  # or transformers would add T5's own beside them
        named["additional_special_tokens"] = list(map(text_of, extra))
    return tokenizer, {"model_input_names": classes.WITHOUT_TYPES, **kept, **named}
