"""Compiled code is loaded only from a folder that no other user can have written to."""

import hashlib
import os
import stat

import pytest

from pipetune.backends import jax_start
from pipetune.backends.cpu.fused import compiling as numba_compiling
from pipetune.backends.cpu.fused.compiling import VectorOut, kernel
from pipetune.backends.cpu.serving import compiling


class Machine:
    triple = "made-up"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The usual cache folder, under a umask that lets everyone write."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(numba_compiling.numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(compiling, "machine_code", lambda target, machine: b"compiled")
    umask = os.umask(0)
    yield tmp_path / "cache/pipetune"
    os.umask(umask)


def machine_code():
    return compiling._cached_machine_code("target", Machine())


def doubling():
    @kernel
    def double(values: VectorOut) -> None:
        values[0] *= 2

    return double


def open_to_all(folder, monkeypatch):
    folder.chmod(0o777)


def open_the_parent(folder, monkeypatch):
    folder.parent.chmod(0o777)


def become_another_user(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)


EXPOSURES = pytest.mark.parametrize("expose", [open_to_all, open_the_parent, become_another_user])


@EXPOSURES
def test_the_kernels_of_prediction(cache, monkeypatch, expose):
    assert machine_code() == b"compiled"
    (path,) = (cache / "kernels").iterdir()
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    path.write_bytes(hashlib.sha256(b"stored").digest() + b"stored")
    assert machine_code() == b"stored"
    expose(path.parent, monkeypatch)
    assert machine_code() == b"compiled"


@EXPOSURES
def test_the_kernels_of_training(cache, monkeypatch, expose):
    assert doubling().stats.cache_path.startswith(str(cache / "numba"))
    assert stat.S_IMODE((cache / "numba").stat().st_mode) == 0o700
    assert doubling().stats.cache_hits
    expose(cache / "numba", monkeypatch)
    assert not doubling().stats.cache_hits


def test_a_folder_of_ones_own_that_was_open_to_all_caches_again(cache, monkeypatch):
    doubling()
    open_to_all(cache / "numba", monkeypatch)
    doubling()
    assert doubling().stats.cache_hits


def test_xla_passes_over_a_named_folder_that_others_can_write_and_leaves_it_alone(cache, tmp_path):
    named = tmp_path / "named"
    assert jax_start._cache_folder(str(named)) == str(named)
    (named / "program").touch()
    named.chmod(0o777)
    assert jax_start._cache_folder(str(named)) == str(cache / "xla")
    assert stat.S_IMODE((cache / "xla").stat().st_mode) == 0o700
    assert (named / "program").exists()
