"""The benchmark that waits for a GPU, in its CPU mode."""

import re
import subprocess
import sys

import pytest

from tests import kit


@pytest.mark.slow
def test_the_gpu_benchmark_checks_gradients_and_times_both_trainers():
    flags = ["--cpu", "--cases", "sst2:32", "--peers", "eager", "--updates", "8"]
    command = [sys.executable, "-m", "benchmarks.gpu", *flags]
    output = subprocess.run(command, cwd=kit.ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    figures = {name: float(value) for name, value in re.findall(r"\| ([^|]+) \| (\d[\d.e+-]*)x? \|", output)}
    assert figures["float32"] < figures["mixed_float16"] < figures["mixed_bfloat16"]
    fastest = max(figures["Trainer, dynamic padding"], figures["Trainer, length grouping"])
    assert abs(figures["lead over the fastest of these"] * fastest / figures["pipetune"] - 1) < 0.1
