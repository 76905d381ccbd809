"""The mathematics knows no framework: in NumPy, every task's model and loss give what the engine gives."""

import json
import subprocess
import sys

import numpy as np
import pytest

from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps
from pipetune.model.ops import Ops
from tests import kit, numpy_ops


def table(classes):
    def changes(folder):
        rows = kit.write_rows(folder / "rows.csv", kit.made_up_rows(9, seed=4, classes=classes))
        return {"data.train_file": rows, "data.validation_file": rows}

    return changes


CASES = {
    "classes": lambda folder: {},
    "windows": lambda folder: {"max_seq_length": 8, "long_texts": "windows"},
    "regression": table((0.5, 1.25, 3.5)),
    "multi_label": table(("a;b", "b;c", "a")),
    "vanilla_bert": kit.ranking,
    "cedr_knrm": lambda folder: kit.ranking(folder, "cedr_knrm"),
    "cedr_pacrr": lambda folder: kit.ranking(folder, "cedr_pacrr"),
    "cedr_drmm": lambda folder: kit.ranking(folder, "cedr_drmm"),
    "t5": kit.text_to_text,
    "flan": lambda folder: {**kit.text_to_text(folder, flan=True), "num_beams": 3},
}


@pytest.mark.parametrize("ops", [numpy_ops.NumpyOps(), TensorFlowOps()], ids=["NumPy", "TensorFlow"])
def test_each_namespace_has_every_operation(ops):
    names = [name for name in [*Ops.__annotations__, *vars(Ops)] if not name.startswith("_")]
    supplied = {**vars(type(ops)), **vars(ops)}
    assert len(names) > 40
    assert [name for name in names if name not in supplied] == []


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_outputs_loss_and_evaluation_are_the_engines(options, tmp_path, case):
    with kit.started(options(**CASES[case](tmp_path), fused_kernels=False)) as (setup, engine):
        weights, by_replica = kit.snapshot(engine), kit.micro_batches(setup)
        batches = [batch for replica in by_replica for batch in replica]
        for batch, outputs in engine.predict(batches):
            logits, is_real = (
                numpy_ops.forward(setup.workload.blocks, weights, batch.inputs)["logits"],
                batch.weights > 0,
            )
            np.testing.assert_allclose(logits[is_real], outputs["logits"][is_real], atol=2e-4)
        assert numpy_ops.loss(setup, weights, batches) == pytest.approx(engine.gradients(by_replica).loss, rel=1e-4)
        expected = setup.task.evaluate("validation", engine)
    evaluation = setup.task.evaluate("validation", numpy_ops.NumpyEngine(setup))
    assert evaluation.metrics == pytest.approx(expected.metrics, rel=1e-3, abs=1e-6)
    assert setup.options.task != "text_to_text" or evaluation.outputs == expected.outputs


@pytest.mark.slow
def test_every_task_evaluates_where_no_framework_can_be_imported(options, tmp_path):
    runs = [options.values(**CASES[case](tmp_path), fused_kernels=False) for case in ("classes", "cedr_knrm", "t5")]
    code = (
        "import json, sys\n"
        "class Refuse:\n"
        "    def find_spec(name, *_):\n"
        "        assert name not in ('tensorflow', 'keras', 'numba', 'torch'), name\n"
        "sys.meta_path.insert(0, Refuse)\n"
        "import pipetune, tests.numpy_ops\n"
        "from pipetune.run.setup import set_up\n"
        "for values in json.loads(sys.argv[1]):\n"
        "    setup = set_up(pipetune.load_options(**values, precision='mixed_bfloat16'))\n"
        "    print(setup.task.evaluate('validation', tests.numpy_ops.NumpyEngine(setup)).rows)\n"
    )
    done = subprocess.run([sys.executable, "-c", code, json.dumps(runs)], capture_output=True, text=True, cwd=kit.ROOT)
    assert done.stdout.split() == ["23", "24", "11"], done.stderr
