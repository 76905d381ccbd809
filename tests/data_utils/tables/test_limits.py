"""Files that are larger than what people bring."""

import gzip

from pipetune.data_utils.tables import limits
from tests.data_utils.file_samples import (
    TICKETS_CSV,
    refusal,
    save,
)


def test_limits_give_a_refusal(tmp_path, monkeypatch):
    assert "the limit is 20,000" in refusal(save(tmp_path, "a," * limits.MAX_COLUMNS + "b\n"))
    huge = TICKETS_CSV + f"t7,{'a' * (limits.MAX_CELL_CHARACTERS + 1)},fault\n"
    assert "line 8: a cell has more than" in refusal(save(tmp_path, huge))
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED_BYTES", 2**20)
    assert "unpacks to more than" in refusal(save(tmp_path, gzip.compress(b"text,label\n" + b"a,b\n" * 2**20)))
