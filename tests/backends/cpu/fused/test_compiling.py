"""The kernels' cache on disk."""

import numpy as np

from pipetune.backends.cpu.fused import compiling
from pipetune.backends.cpu.fused.compiling import VectorOut, kernel


def test_a_damaged_cache_is_repaired(tmp_path, monkeypatch):
    def doubling():
        @kernel
        def double(values: VectorOut) -> None:
            values[0] *= 2

        return double

    monkeypatch.setattr(compiling.numba.config, "CACHE_DIR", str(tmp_path))
    doubling()
    assert doubling().stats.cache_hits
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"")
    values = np.ones(1, np.float32)
    doubling()(values)
    assert values[0] == 2
    assert doubling().stats.cache_hits


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError("No space left on device")

    said = []
    monkeypatch.setattr(compiling.numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._open_for_write", full)
    monkeypatch.setattr(compiling, "_say_once", lambda level, message: said.append(message))

    @kernel
    def triple(values: VectorOut) -> None:
        values[0] *= 3

    values = np.ones(1, np.float32)
    triple(values)
    assert values[0] == 3
    assert ["NUMBA_CACHE_DIR" in message for message in said] == [True]
