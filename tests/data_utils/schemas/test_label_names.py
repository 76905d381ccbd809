"""The order and the spelling of label names."""

import pytest

from pipetune.data_utils.schemas.rows import LabelSpace
from tests.data_utils.file_samples import load, save_labels


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["10", "2", "-1", "2.0"], ("-1", "2", "10")),
        (["level 10", "level 2", "Level 3"], ("level 2", "Level 3", "level 10")),
        (["0.0", "1.0"], ("0", "1")),
        (["0,0", "1,0", "1,0"], ("0", "1")),
        (["1.000000e+00", "0.000000e+00"], ("0", "1")),
        (["007", "7"], ("007", "7")),
        (["TRUE", "true", "False"], ("False", "TRUE")),
        (["NA", "null", "None", "nan"], ("NA", "nan", "None", "null")),
        ([" a", "a ", "é", "e\u0301"], ("a", "é")),
        (["['a']", "['b']"], ("a", "b")),
        (["Food, drink", "Travel"], ("Food, drink", "Travel")),
    ],
)
def test_classes(tmp_path, cells, names):
    assert load(save_labels(tmp_path, cells), no_label=[]).labels == LabelSpace("single_label", names)
