"""The command line: its imports, messages and exit status."""

import re
import subprocess
import sys
import types

import pytest

import pipetune
from pipetune import cli
from pipetune.options.fields import flag, leaves
from tests import kit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help-all"], 0), (["--sead", "1"], 2), (["--config", "glue_base.yml", "--dry-run", "--backend", "ipu"], 0)],
)
def test_help_mistakes_and_dry_runs_need_no_tensorflow(arguments, status):
    code = (
        "import sys; from pipetune.cli import main\n"
        "sys.modules.update(dict.fromkeys(['keras', 'wandb', 'torch', 'sklearn', 'tensorflow.python']))\n"
        f"try: sys.exit(main(['train', *{arguments}]))\n"
        "finally: assert 'tensorflow' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=kit.ROOT)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    if arguments == ["--help-all"]:
        assert all(
            flag(leaf.name) in done.stdout and f"{leaf.group}:" in done.stdout for leaf in leaves(pipetune.Options)
        )


def printed_by(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments)
    assert stop.value.code == 0
    return capsys.readouterr().out


def fits_one_screen(text):
    return len(text.splitlines()) < 24 and max(map(len, text.splitlines())) < 80


@pytest.mark.parametrize("command", ["train", "predict", "evaluate", "compare", "export", "serve"])
def test_help_fits_one_screen_and_names_only_real_flags(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "1000")  # or lines would break inside flags
    short, whole = printed_by(capsys, command, "--help"), printed_by(capsys, command, "--help-all")
    assert short.startswith(f"usage: pipetune {command} ")
    assert fits_one_screen(short)
    flags = re.compile(r"--[a-z][\w.-]*\w")
    assert set(flags.findall(short)) <= set(flags.findall(whole))
    assert cli.main(["--help"]) == 0
    overview = capsys.readouterr().out
    assert fits_one_screen(overview)
    assert f"pipetune {command} " in overview


def test_the_version(capsys):
    expected = f"pipetune {pipetune.__version__}\n"
    assert (cli.main(["--version"]), capsys.readouterr().out) == (0, expected)
    assert printed_by(capsys, "predict", "--version") == expected
    assert kit.run_script("--version")[0] == expected


def test_compare_takes_its_runs_as_they_are_typed(monkeypatch, capsys):
    calls = []
    monkeypatch.setitem(sys.modules, "pipetune.run.comparison", types.SimpleNamespace(compare_command=calls.append))
    assert cli.main(["compare", "runs/a_1", "null"]) == 0
    assert calls == [["runs/a_1", "null"]]
    assert cli.main(["compare"]) == 2
    assert "required: RUN" in capsys.readouterr().err


def test_a_users_mistake_exits_with_2_and_one_message(capsys):
    assert cli.main(["train", "--sead", "1"]) == 2
    assert capsys.readouterr().err.startswith("Error: Unknown flag --sead. Did you mean --seed?")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_a_full_standard_output_is_one_message(command):
    release = kit.ROOT / "tests/fixtures/release_5a1ba6f"
    flags = ["--model", release / "stopped/classes-fused", "--input", release / "data/classes-validation.csv"]
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-m", "pipetune", command, *flags, "--logging", "ERROR"]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True, cwd=kit.ROOT)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Cannot write to standard output: No space left" in done.stderr
