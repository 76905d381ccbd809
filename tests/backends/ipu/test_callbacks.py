"""Keras 2.6's stock callbacks on the IPU back end, in this process."""

from functools import partial

import pytest

from pipetune.backends.ipu.sdk import sdk_is_installed
from tests import kit, stock_callbacks

pytestmark = [pytest.mark.ipu, pytest.mark.skipif(not sdk_is_installed(), reason="needs a Poplar SDK or the stand-in")]


@pytest.fixture
def on_ipu(options, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return partial(options, backend="ipu", precision="float32", **kit.exact(1))


def test_they_work(on_ipu, tmp_path):
    stock_callbacks.check_that_they_work(on_ipu, tmp_path)


def test_the_others_are_refused_before_training(on_ipu, tmp_path):
    stock_callbacks.check_that_the_others_are_refused(on_ipu, tmp_path)
