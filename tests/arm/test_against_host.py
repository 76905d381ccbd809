"""Training and prediction on aarch64 give the host's results. `make test-arm` runs this, and names ARM_PYTHON."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from tests import kit

ARM_PYTHON = os.environ["ARM_PYTHON"]
AARCH64 = ("aarch64", "arm64")
CLASSES = ("red", "green", "blue")
# Wide enough for several tiles of a matmul, and for a part of one.
SIZES = {"hidden_size": 48, "intermediate_size": 88, "num_hidden_layers": 2}
# With this epsilon, AdamW does not blow up the rounding of a gradient that is nearly zero.
RECIPE = {"optimizer_opts.epsilon": 1e-3, "data.calibrate": False}
# Against the host's float32: of a tensor's change in training, relative, and of a probability.
MOST_CHANGE_ERROR = {"float32": 1e-3, "mixed_bfloat16": 0.1}
MOST_PROBABILITY_ERROR = {"float32": 1e-5, "mixed_bfloat16": 0.02}
DESCRIBE_KERNELS = """
import platform
import llvmlite.binding
from pipetune.backends.cpu.operations import KernelOperations

tile = KernelOperations("mixed_bfloat16").form.tile
print(platform.machine(), llvmlite.binding.get_process_triple(), tile.__name__)
"""


def run(python, *arguments):
    process = subprocess.run([python, *arguments], cwd=kit.ROOT, capture_output=True, text=True, timeout=800)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_the_process_is_aarch64_and_multiplies_bfloat16_with_bfmmla():
    machine, triple, tile = run(ARM_PYTHON, "-c", DESCRIBE_KERNELS).split()
    assert machine in AARCH64
    assert triple.startswith(machine)
    if platform.machine() not in AARCH64:  # the emulated CPU has the instruction, which a real one may lack
        assert tile == "MmlaTile"


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_training_changes_the_weights_as_on_the_host(precision, files, tmp_path):
    options = kit.OptionsMaker(kit.write_small_bert(tmp_path / "bert", stddev=0.1, **SIZES), files, tmp_path)

    def changes(python, precision, name):
        run_dir = tmp_path / name
        run(python, "-m", "pipetune", "train", *options.flags(**RECIPE, precision=precision, run_dir=str(run_dir)))
        return kit.changes(run_dir, options(**RECIPE))

    actual = changes(ARM_PYTHON, precision, "arm")
    expected = changes(sys.executable, "float32", "host")
    kit.assert_close(actual, expected, MOST_CHANGE_ERROR[precision])
    if precision != "float32":
        with pytest.raises(AssertionError, match="is off by"):  # or the run was not in bfloat16
            kit.assert_close(actual, expected, MOST_CHANGE_ERROR["float32"])


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_prediction_gives_the_hosts_probabilities(precision, files, tmp_path):
    head = {"id2label": dict(enumerate(CLASSES)), "architectures": ["BertForSequenceClassification"]}
    model = kit.write_small_bert(tmp_path / "bert", outputs=len(CLASSES), stddev=0.2, **SIZES, **head)

    def probabilities(python, precision, name):
        output = tmp_path / f"{name}.csv"
        flags = ["--model", model, "--input", files["validation_file"], "--output", str(output)]
        run(python, "-m", "pipetune", "predict", *flags, "--backend", "cpu", "--precision", precision)
        return np.array([[float(row[f"prob_{label}"]) for label in CLASSES] for row in kit.read_rows(output)])

    actual = probabilities(ARM_PYTHON, precision, "arm")
    expected = probabilities(sys.executable, "float32", "host")
    assert expected.std(0).max() > MOST_PROBABILITY_ERROR["mixed_bfloat16"]  # the rows' answers differ
    error = np.abs(actual - expected).max()
    assert error <= MOST_PROBABILITY_ERROR[precision]
    if precision != "float32":
        assert error > MOST_PROBABILITY_ERROR["float32"]  # or the prediction was not in bfloat16
