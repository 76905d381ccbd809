"""The benchmark that waits for a GPU, in its CPU mode."""

import json
import subprocess
import sys

import pytest

from tests import kit


def run_benchmark(folder, *flags):
    command = [sys.executable, "-m", "benchmarks.gpu", *flags, "--cpu", "--output", str(folder / "figures.json")]
    return subprocess.run(command, cwd=kit.ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.slow
def test_the_gpu_benchmark_checks_gradients(tmp_path):
    run_benchmark(tmp_path, "gradients")
    (by_family,) = json.loads((tmp_path / "figures.json").read_text()).values()
    assert list(by_family) == ["bert", "modernbert"]
    assert all(errors["float32"] < errors["mixed_float16"] < errors["mixed_bfloat16"] for errors in by_family.values())


@pytest.mark.slow
def test_the_gpu_benchmark_saves_each_figure_and_goes_on_with_those_that_are_missing(tmp_path):
    flags = ["sst2:32", "--updates", "8", "--peers"]
    run_benchmark(tmp_path, *flags, "dynamic padding")
    (first,) = json.loads((tmp_path / "figures.json").read_text()).values()
    output = run_benchmark(tmp_path, *flags, "dynamic padding", "length grouping")
    (figures,) = json.loads((tmp_path / "figures.json").read_text()).values()
    assert figures == {**first, "length grouping": figures["length grouping"]}
    fastest = max(figures["dynamic padding"]["rate"], figures["length grouping"]["rate"])
    assert f"| lead over the fastest of these | {figures['pipetune']['rate'] / fastest:.2f}x |" in output
