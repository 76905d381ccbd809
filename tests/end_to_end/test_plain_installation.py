"""What `pip install .` can do, where TensorFlow, Keras and Numba cannot be imported."""

import json

import pytest

from tests import kit

HIDDEN = "import sys\nsys.modules.update(tensorflow=None, keras=None, numba=None)\n"

WHOLE_WORKFLOW = """
import json
import pipetune
from pipetune.cli import main

class Halver:
    def set_model(self, model):
        self.model = model

    def on_train_batch_end(self, update, logs):
        self.model.stop_training = update == 4

    def on_train_end(self, logs):
        self.model.set_weights([value / 2 for value in self.model.get_weights()])

classes, t5 = json.loads(sys.argv[1])
results = pipetune.train(pipetune.load_options(**classes), [Halver()])
assert results["train"]["updates"] == 4
run = results["run_dir"]
assert main(["export", "--model", run, "--output", f"{run}/onnx"]) == 0
rows = [pipetune.predict(model, text=["red train"])[0] for model in (run, f"{run}/onnx")]
assert abs(rows[0]["prob_red"] - rows[1]["prob_red"]) < 1e-4
assert len(pipetune.predict(pipetune.train(pipetune.load_options(**t5))["run_dir"], text=["red train"])) == 1
assert "jax" not in sys.modules
"""


def run_without_them(folder, code, *arguments, status=0):
    script = folder / "main.py"
    script.write_text(HIDDEN + code)
    return kit.finished(kit.start_script(*arguments, script=script), status)


@pytest.mark.slow
def test_it_trains_tracks_predicts_and_exports_and_never_imports_jax(options, tmp_path):
    run = tmp_path / "run"
    classes = options.values(run_dir=str(run), enable_tensorboard=True, enable_wandb=True)
    t5 = options.values(**kit.text_to_text(tmp_path / "t5"))
    run_without_them(tmp_path, WHOLE_WORKFLOW, json.dumps([classes, t5]))
    assert any(run.glob("tensorboard/events*"))
    assert any(run.rglob("*.wandb"))
    name = "bert.embeddings.word_embeddings.weight"
    trained = kit.weights_in(run / "checkpoints/update-00000004")[name]
    assert (kit.exported(run)[name] == trained / 2).all()


def test_a_tensorflow_checkpoint_is_refused_with_the_name_of_the_extra(options, tmp_path):
    (tmp_path / "1.ckpt.index").touch()
    flags = options.flags(pretrained_ckpt_path=str(tmp_path / "1.ckpt"), run_dir=str(tmp_path / "run"))
    _, errors = run_without_them(tmp_path, "from pipetune.cli import run\nrun()\n", "train", *flags, status=2)
    assert "1.ckpt is a TensorFlow checkpoint" in errors
    assert "pipetune[keras]" in errors
    assert not (tmp_path / "run").exists()
