"""A word table in pieces of unequal size. tests/backends/ipu/test_update.py has the gradients."""

import numpy as np
import pytest

from pipetune.model import split_table
from pipetune.model.blocks import parameters_of, run_blocks
from pipetune.model.encoder import encoder_blocks
from pipetune.model.families import read_encoder_config
from tests import kit
from tests.numpy_ops import NumpyOps


def hidden_states(blocks, tensors, inputs):
    def call(block, arrays):
        weights = {role: tensors[parameter.name] for role, parameter in block.parameters.items()}
        return block.apply(NumpyOps(), weights, arrays, "float32", False)

    return run_blocks(blocks, inputs, call)


@pytest.mark.parametrize("count", [2, 5, 7, 24])
def test_every_id_finds_its_row_and_the_pieces_join_again(model, count):
    blocks = encoder_blocks(read_encoder_config(kit.SMALL_BERT, "small"))
    split, tensors = split_table.with_split_table(blocks, count), kit.weights_in(model)
    pieces = dict(split_table.in_pieces(split, tensors.items()))
    assert all(pieces[parameter.name].shape == parameter.shape for parameter in parameters_of(split))
    kit.assert_identical(dict(split_table.joined(split, pieces.items())), tensors)

    ids = np.arange(len(kit.VOCABULARY), dtype=np.int32)[None]
    inputs = {"token_ids": ids, "type_ids": 0 * ids, "positions": ids, "segments": 1 + 0 * ids, "seed": ids[:, :2]}
    ours, expected = hidden_states(split, pieces, inputs), hidden_states(blocks, tensors, inputs)
    assert all(np.array_equal(ours[name], expected[name]) for name in ("hidden", "seed"))
