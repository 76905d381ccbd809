"""Compiled code is loaded only from a folder that no other user can have written to."""

import hashlib
import os
import stat

import pytest

from pipetune.backends import jax_start
from pipetune.backends.cpu.kernels import compiling


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The usual cache folder, under a umask that lets everyone write."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    umask = os.umask(0)
    yield tmp_path / "cache/pipetune"
    os.umask(umask)


def machine_code():
    return compiling.cached("kernel", lambda: b"compiled")


def open_to_all(folder, monkeypatch):
    folder.chmod(0o777)


def open_the_parent(folder, monkeypatch):
    folder.parent.chmod(0o777)


def become_another_user(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)


EXPOSURES = pytest.mark.parametrize("expose", [open_to_all, open_the_parent, become_another_user])


@EXPOSURES
def test_the_kernels(cache, monkeypatch, expose):
    assert machine_code() == b"compiled"
    (path,) = (cache / "kernels").iterdir()
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    path.write_bytes(hashlib.sha256(b"stored").digest() + b"stored")
    assert machine_code() == b"stored"
    expose(path.parent, monkeypatch)
    assert machine_code() == b"compiled"


def test_a_folder_of_ones_own_that_was_open_to_all_caches_again(cache, monkeypatch):
    machine_code()
    open_to_all(cache / "kernels", monkeypatch)
    machine_code()
    assert compiling.cached("kernel", lambda: b"compiled again") == b"compiled"


def test_xla_passes_over_a_named_folder_that_others_can_write_and_leaves_it_alone(cache, tmp_path):
    named = tmp_path / "named"
    assert jax_start._cache_folder(str(named)) == str(named)
    (named / "program").touch()
    named.chmod(0o777)
    assert jax_start._cache_folder(str(named)) == str(cache / "xla")
    assert stat.S_IMODE((cache / "xla").stat().st_mode) == 0o700
    assert (named / "program").exists()
