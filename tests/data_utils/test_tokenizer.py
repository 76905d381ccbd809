"""A model's tokenizer, whatever its files say of length and padding."""

import json

from pipetune.data_utils.tokenizer import Tokenizer
from pipetune.options.training import DEFAULT_MODEL
from pipetune.utilities.model_source import ModelSource


def test_a_saved_tokenizer_neither_cuts_nor_pads(tmp_path):
    Tokenizer(ModelSource(DEFAULT_MODEL)).save(tmp_path, 512)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    assert (saved["truncation"], saved["padding"]) == (None, None)
