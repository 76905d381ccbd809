"""Products that are split over threads."""

import pytest

from pipetune.backends.cpu import implementations
from pipetune.backends.cpu.fused import products
from pipetune.backends.machine import Machine
from tests.backends.cpu.fused.test_tiled import BOOLEAN_PAIRS, check
from tests.kit import assert_close, exact, raw_gradients


@pytest.mark.parametrize("transposes", BOOLEAN_PAIRS)
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(7, 64, 312), (7, 26, 64), (40, 32, 256)])
def test_any_width_shared_among_threads(shape, threads, transposes, monkeypatch):
    monkeypatch.setattr(products, "_SMALLEST_PART", 1)
    check(lambda *arguments: products.multiply(*arguments, threads), *shape, *transposes)


@pytest.mark.slow
def test_spare_cores_share_the_products(options, monkeypatch):
    expected, helped, submit = raw_gradients(options(**exact(), dropout=0.1)), [], products._POOL.submit
    monkeypatch.setattr(implementations, "this_machine", lambda: Machine(cores=3, memory=2**40))
    monkeypatch.setattr(products, "_SMALLEST_PART", 1)
    monkeypatch.setattr(products, "TILE_COLUMNS", 1)
    monkeypatch.setattr(products._POOL, "submit", lambda *job: helped.append(job) or submit(*job))
    assert_close(raw_gradients(options(**exact(), dropout=0.1)), expected)
    assert len(helped) == 2 * 3 * 6 * 3  # helpers, blocks, dense layers, and products for each
