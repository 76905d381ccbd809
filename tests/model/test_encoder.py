"""The rows of the position table, where a family's positions follow its padding id."""

import numpy as np
import pytest

from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps
from pipetune.model.families import read_encoder_config
from pipetune.model.families.embeddings import position_ids
from pipetune.model.numpy_ops import NumpyOps
from tests import kit

# Two rows of packed segments. The token 1 is RoBERTa's padding token, and the second row ends in filler.
TOKENS = np.array([[0, 1, 7, 2, 0, 7, 2], [0, 1, 1, 7, 2, 0, 0]], np.int32)
POSITIONS = np.array([[0, 1, 2, 3, 0, 1, 2], [0, 1, 2, 3, 4, 0, 0]], np.int32)


@pytest.mark.parametrize("ops", [NumpyOps, TensorFlowOps])
@pytest.mark.parametrize(
    ("family", "expected"),
    [("roberta", [2, 1, 3, 4, 2, 3, 4, 2, 1, 1, 3, 4, 2, 2]), ("bert", POSITIONS.ravel().tolist())],
)
def test_a_padding_token_in_a_text_is_not_counted(ops, family, expected):
    config = read_encoder_config({**kit.SMALL_BERT, "model_type": family}, "small")
    assert np.asarray(position_ids(ops(), config, TOKENS, POSITIONS)).tolist() == expected
