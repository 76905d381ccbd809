"""Files that appear whole, also when jobs overlap or are killed."""

import os
import signal
import sys

import pytest

from pipetune.utilities.writing import whole_file
from tests import kit

WRITER = """
import os, sys, time
from pathlib import Path
from pipetune.utilities.writing import whole_file
if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
with whole_file(Path(sys.argv[1])) as stream:
    stream.write("half")
    stream.flush()
    print("writing", flush=True)
    time.sleep(600)
"""


@pytest.fixture(params=["unnamed", "named"])
def kind(request, monkeypatch):
    """Whether the system has files without a name."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    elif sys.platform != "linux":
        pytest.skip("needs Linux")
    return request.param


def test_of_two_writers_one_leaves_its_whole_file(tmp_path, kind):
    path = tmp_path / "rows.csv"
    with whole_file(path) as first:
        first.write("first " * 10)
        first.flush()
        with whole_file(path) as second:
            second.write("second")
        assert path.read_text() == "second"
        first.write("end")
    assert path.read_text() == "first " * 10 + "end"
    assert list(tmp_path.iterdir()) == [path]


def test_a_users_file_of_a_similar_name_stays_and_the_umask_holds(tmp_path, kind):
    users_own = tmp_path / "rows.csv.partial"
    users_own.write_text("mine")
    with whole_file(tmp_path / "rows.csv") as stream:
        stream.write("rows")
    assert users_own.read_text() == "mine"
    assert (tmp_path / "rows.csv").stat().st_mode == users_own.stat().st_mode


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_writer_leaves_nothing(tmp_path, kind, number):
    process = kit.start_script(WRITER, str(tmp_path / "rows.csv"), kind, script="-c")
    kit.wait_for_line(process, "writing")
    process.send_signal(number)
    kit.finished(process, -number)
    if kind == "unnamed" or number == signal.SIGTERM:
        assert list(tmp_path.iterdir()) == []
    with whole_file(tmp_path / "other.csv") as stream:
        stream.write("rows")
    assert list(tmp_path.iterdir()) == [tmp_path / "other.csv"]
