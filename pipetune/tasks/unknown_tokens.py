"""Whether a model's vocabulary can spell the texts."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Sequence

from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.options.training import MULTILINGUAL_MODEL, MULTILINGUAL_T5
from pipetune.utilities.wording import listed, quoted

log = logging.getLogger(__name__)

_SAMPLED_TEXTS = 1000
_MOST_IN_INPUTS = 0.05  # of the characters. A few emoji do no harm
_MOST_IN_TARGETS = 0.01  # of the rows. A target with one unknown character can never be written


def _such_as(multilingual: str, model: str) -> str:
    return "" if model.startswith(multilingual) else f", such as {multilingual}"


def _unknown_parts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Evenly spaced texts, each with the pieces that become the unknown token."""
    sample = [text[:2000] for text in texts[:: len(texts) // _SAMPLED_TEXTS + 1]]
    unknown = tokenizer.unknown_id
    affected = {text: ids for text, ids in zip(sample, tokenizer.encode(sample)) if unknown in ids}
    parts = {
        text: [text[start:end].strip() for token, (start, end) in zip(ids, spans) if token == unknown]
        for (text, ids), spans in zip(affected.items(), tokenizer.offsets(list(affected)))
    }
    return [(text, parts.get(text, [])) for text in sample]


def warn_of_unknown_inputs(
    tokenizer: Tokenizer, columns: Sequence[Sequence[str]], model: str, multilingual: str = MULTILINGUAL_MODEL
) -> None:
    """Counted in characters, as one unknown token may stand for a whole sentence."""
    found = [entry for column in columns for entry in _unknown_parts(tokenizer, column)]
    characters = sum(len("".join(text.split())) for text, _ in found)
    share = sum(len(part) for _, parts in found for part in parts) / max(characters, 1)
    if share > _MOST_IN_INPUTS:
        text, parts = max(found, key=lambda entry: sum(map(len, entry[1])))
        example = f"such as {listed(list(dict.fromkeys(parts)), 4)} in {quoted(text)}"
        fix = f"choose a --model for this language{_such_as(multilingual, model)}"
        log.warning(
            "%.0f%% of the text is unknown to %s, %s. It will learn little; %s", 100 * share, model, example, fix
        )


def warn_of_unknown_targets(tokenizer: Tokenizer, targets: Sequence[str], model: str) -> None:
    found = _unknown_parts(tokenizer, targets)
    broken, spaced = tokenizer.encode(["a\nb", "a b"])
    if list(broken) == list(spaced):  # T5's tokenizer makes a space of a line break
        found = [(text, [*parts, "\n"] if "\n" in text else parts) for text, parts in found]
    affected = [text for text, parts in found if parts]
    if len(affected) > _MOST_IN_TARGETS * len(found):
        characters = Counter(character for _, parts in found for part in parts for character in part)
        log.warning(
            "%.0f%% of the targets hold characters that %s cannot write: %s, as in %s. Replace them, or choose a "
            "--model that has them%s",
            100 * len(affected) / len(found),
            model,
            listed([character for character, _ in characters.most_common()]),
            quoted(affected[0]),
            _such_as(MULTILINGUAL_T5, model) if any(map(str.isalpha, characters)) else "",
        )
