import os
import sys
import tempfile

import pytest

from pipetune.backends.jax_start import import_jax
from pipetune.keras_extensions.tensorflow_start import prepare_environment
from tests import kit

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", TOKENIZERS_PARALLELISM="false")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for _name in ("TF_CONFIG", "SLURM_STEP_NODELIST"):
    os.environ.pop(_name, None)
prepare_environment()

# The IPU tests run in the SDK's environment and all others in the host's; `make test-ipu` builds the former.
if sys.version_info < (3, 10):
    _IPU_TESTS = kit.ROOT / "tests/backends/ipu"
    collect_ignore = [str(path) for path in kit.ROOT.glob("tests/**/test_*.py") if path.parent != _IPU_TESTS]
else:
    os.environ["JAX_PLATFORMS"] = "cpu"  # so that no test looks for a TPU, if libtpu is installed
    _CACHE = tempfile.TemporaryDirectory(prefix="pipetune-xla-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _CACHE.name
    # The last step of compiling, to machine code, would take three quarters of the xla tests' time. JAX reads these
    # flags once, as it starts. They are then removed, because TensorFlow aborts on the second.
    with pytest.MonkeyPatch.context() as _patch:
        _patch.setenv("XLA_FLAGS", kit.QUICK_XLA_FLAGS)
        import_jax("cpu").devices()  # eight, whichever test is the first to use them


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return kit.write_small_bert(tmp_path_factory.mktemp("small_bert"))


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """43 training rows and 23 validation rows: prime, so that no batch size divides them."""
    folder = tmp_path_factory.mktemp("rows")
    return {
        "train_file": kit.write_rows(folder / "train.csv", kit.made_up_rows(43, seed=1)),
        "validation_file": kit.write_rows(folder / "validation.csv", kit.made_up_rows(23, seed=2)),
    }


@pytest.fixture
def options(model, files, tmp_path):
    """Makes the options of a small run, with dotted names such as options(**{"global_batch.size": 4}) on top."""
    return kit.OptionsMaker(model, files, tmp_path)


@pytest.fixture(scope="module")
def module_options(model, files, tmp_path_factory):
    return kit.OptionsMaker(model, files, tmp_path_factory.mktemp("module"))
