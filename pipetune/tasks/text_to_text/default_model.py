"""Which T5 a run starts from if the user names none."""

from __future__ import annotations

import logging
from typing import Sequence

from pipetune.data_utils.tokens.language import foreign_language
from pipetune.model.pretrained import Pretrained
from pipetune.options.training import MULTILINGUAL_T5
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import ModelSource

log = logging.getLogger(__name__)

_IN_T5S_VOCABULARY = ("de", "fr", "ro")  # beside English


def suit_the_languages(pretrained: Pretrained, sources: Sequence[str], targets: Sequence[str]) -> None:
    """If T5 lacks the language of either side and the model was left to us, `pretrained` becomes an mT5."""
    if not pretrained.is_default:
        return
    languages = [foreign_language(texts, may_be_keywords=True) for texts in (sources, targets)]
    language = next((code for code in languages if code and code not in _IN_T5S_VOCABULARY), None)
    if language is None:
        return
    finding = f"The text is in a language that {pretrained.name} was not made for (it looks like '{language}')"
    try:
        ModelSource(MULTILINGUAL_T5).config()
    except UserError as error:  # as on a machine that is offline, and has only the usual model in its cache
        log.warning("%s, but it stays, as the multilingual %s is not at hand. %s", finding, MULTILINGUAL_T5, error)
        return
    pretrained.replace_default(MULTILINGUAL_T5)
    log.info("%s, so the model is multilingual; --model overrides that", finding)
