"""`--compile-only`, as far as it goes without a device's compiler. test_cuda.py and test_tpu.py have the rest."""

import re

import pytest

import pipetune
from pipetune.backends import machine
from pipetune.backends.xla import cuda, hardware, runtime
from pipetune.backends.xla.ahead_of_time import AheadOfTimeLauncher
from pipetune.cli import main
from pipetune.run.setup import set_up
from tests import kit
from tests.backends.xla.layouts import TASKS, task_options


@pytest.mark.slow
@pytest.mark.parametrize(("task", "layout"), [(TASKS[0], {}), (TASKS[1], {}), (TASKS[2], kit.exact(2, replicas=2))])
def test_without_a_gpu_it_lowers_for_cuda_and_says_that_this_is_all(
    options, tmp_path, capsys, monkeypatch, task, layout
):
    monkeypatch.setattr(machine, "has_gpu", lambda: False)
    monkeypatch.setattr(AheadOfTimeLauncher, "_compiled", None)
    pipetune.train(options(**task_options(task, tmp_path / "task"), **layout, backend="gpu", compile_only=True))
    output = capsys.readouterr().out
    assert "Only lowered every graph of the run for CUDA" in output
    assert "Compiled" not in output and "mixed_bfloat16" in output


@pytest.mark.slow
@pytest.mark.parametrize("task", [*TASKS[:3], "cedr_pacrr"])
def test_every_task_lowers_for_a_tpu(options, tmp_path, monkeypatch, task):
    changes = {**task_options(task, tmp_path / "task"), "shard_optimizer_state": True}
    monkeypatch.setattr(runtime, "_absent_tpu_devices", lambda topology: runtime.local_devices("cpu"))
    texts = {}

    def lowered(self, traced, program):
        texts[program.name] = traced.lower(lowering_platforms=("tpu",)).as_text()
        raise InterruptedError

    monkeypatch.setattr(AheadOfTimeLauncher, "_compiled", lowered)
    with pytest.raises(InterruptedError):
        pipetune.train(options(**changes, backend="tpu", topology="v3-8", compile_only=True))
    assert "reduce_scatter" in texts["update"] and "bf16" in texts["update"]


@pytest.mark.slow
def test_a_step_that_does_not_fit_exits_2_and_names_an_option_that_makes_it_fit(tmp_path, capsys, monkeypatch):
    """The CPU's compiler and eight CPU devices stand in for those of a small TPU."""
    monkeypatch.setattr(runtime, "_absent_tpu_devices", lambda topology: runtime.local_devices("cpu"))
    monkeypatch.setitem(hardware.SLICES, "v2-8", hardware.Slice("v2:2x2", 8, 0.125))
    model = kit.write_small_bert(tmp_path / "wide", hidden_size=256, intermediate_size=4096, num_hidden_layers=4)
    flags = ["train", "--model", model, "--backend", "tpu", "--compile-only", "--topology", "v2-8"]
    flags += ["--precision", "float32", "--max-seq-length", "8", "--do-validation", "false"]
    assert main([*flags, "--shard-optimizer-state", "false"]) == 2
    remedy = re.search(r"does not fit in memory: a TPU core has 128 MB.* Use (.*)\.", capsys.readouterr().err)[1]
    assert main([*flags, *remedy.split()]) == 0
    per_core = re.search(r"Memory per TPU core: ([\d,]+) bytes", capsys.readouterr().out)[1]
    assert 2**24 < int(per_core.replace(",", "")) < 2**27


@pytest.mark.slow
def test_recomputation_saves_memory(options, tmp_path, capsys):
    model = kit.write_small_bert(tmp_path / "deep", num_hidden_layers=8)
    values = {
        "model": model,
        "xla": True,
        "compile_only": True,
        "do_validation": False,
        "data.train_file": "absent.csv",
    }
    for recomputes in (False, True):
        pipetune.train(options(**values, **kit.exact(micro_batch_size=8), enable_recomputation=recomputes))
    kept, recomputed = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) bytes", capsys.readouterr().out))
    assert recomputed < 0.6 * kept


def test_a_named_card_without_the_plug_in_says_what_to_install(options, monkeypatch):
    monkeypatch.setattr(cuda, "installed_versions", list)
    with pytest.raises(pipetune.UserError, match=r"pipetune\[gpu\].*pip install 'jax\[cuda13-local\]'"):
        pipetune.train(options(backend="auto", topology="t4x2", compile_only=True))


def test_libtpu_is_told_that_there_is_no_cloud_before_it_is_loaded(options, monkeypatch):
    environment = {}

    def describe(chips, platform, **settings):
        raise LookupError(chips, platform, dict(environment))

    setup = set_up(options(backend="tpu", topology="v5e-8", compile_only=True))
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", describe)
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(pipetune.UserError, match=r"needs its compiler, libtpu.*pipetune\[tpu\]"):
        setup.start_engine()
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    with pytest.raises(LookupError) as raised:
        setup.start_engine()
    chips, platform, told = raised.value.args
    assert (chips, platform, told["TPU_SKIP_MDS_QUERY"], told["JAX_PLATFORMS"]) == ("v5e:2x4", "tpu", "1", "cpu")
    assert (told["TPU_WORKER_HOSTNAMES"], told["TPU_ACCELERATOR_TYPE"]) == ("localhost", "v5e-8")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "t5"])
def test_it_fills_the_cache_with_the_real_runs_programs(options, tmp_path, task):
    changes = task_options(task, tmp_path / "task")
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    kit.run_script(*options.flags(**changes, xla=True, compile_only=True), **cache)
    compiled = sorted((tmp_path / "cache").iterdir())
    kit.run_script(*options.flags(**changes, xla=True), **cache)
    assert sorted((tmp_path / "cache").iterdir()) == compiled != []
