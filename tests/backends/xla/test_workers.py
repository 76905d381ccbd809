"""Several real processes on loopback."""

import json
import signal

import pytest
from safetensors.numpy import load_file

import pipetune
from tests import kit
from tests.backends.xla.layouts import TASKS, task_options

SAVE_GRADIENTS = """
import json, sys
from safetensors.numpy import save_file
import pipetune
from tests import kit
for path, values in json.loads(sys.argv[1]).items():
    with kit.started(pipetune.load_options(**values)) as (setup, engine):
        own = setup.cluster.local_replicas(setup.plan.batching.replicas)
        assert len(own) == 2 == setup.cluster.size
        save_file(kit.gradients_of(engine, setup.feed.micro_batches(0, own)), f"{path}-{setup.cluster.index}")
"""
SHARDED = {"global_batch.replicas": 4, "shard_optimizer_state": True, "xla": True}


@pytest.mark.slow
def test_two_processes_have_the_cpu_back_ends_gradients_for_every_task(options, tmp_path):
    script = tmp_path / "gradients.py"
    tasks = {task: task_options(task, tmp_path / task) for task in [*TASKS[:3], "triplets"]}
    script.write_text(SAVE_GRADIENTS)
    layouts = {task: {**kit.exact(2 if task == "t5" else 1), **SHARDED} for task in tasks}
    jobs = json.dumps({str(tmp_path / task): options.values(**tasks[task], **layouts[task]) for task in tasks})
    processes = kit.start_workers([jobs], [jobs], script=script)
    expected = {task: kit.raw_gradients(options(**changes)) for task, changes in tasks.items()}
    for index, process in enumerate(processes):
        kit.finished(process)
        for task, changes in tasks.items():
            pair = load_file(tmp_path / f"{task}-{index}"), expected[task]
            kit.assert_close(*(kit.without_noise(*pair) if "ranker" in changes else pair), relative=2e-4)


@pytest.mark.slow
def test_a_run_of_two_processes_matches_one(options, tmp_path):
    # 43 rows in updates of 6 end with one of a single example, which leaves the second worker empty-handed.
    recipe = {**kit.PLAIN_SGD, "optimizer_opts.momentum": 0.5, "global_batch.size": 6, "global_batches_per_log": 3}
    folders = [tmp_path / "chief", tmp_path / "other"]
    flag_lists = [options.flags(**recipe, **kit.exact(), **SHARDED, run_dir=str(folder)) for folder in folders]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    processes = kit.start_workers(*flag_lists, **cache)
    alone = pipetune.train(options(**recipe))["run_dir"]
    assert [kit.finished(process)[1] for process in processes] == ["", ""]

    # At the next start, the first worker alone would load its programs from there, and both would then hang.
    assert not list(tmp_path.glob("cache/*"))
    assert not folders[1].exists()
    kit.assert_close(kit.changes(folders[0], options(**recipe)), kit.changes(alone, options(**recipe)), relative=1e-3)
    for ours, expected in zip(kit.read_records(folders[0]), kit.read_records(alone), strict=True):
        for name in {"loss", "accuracy", "grad_norm", "val_loss"} & set(expected):
            assert ours[name] == pytest.approx(expected[name], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_ends_the_other_worker_and_one_process_resumes(options, tmp_path, victim):
    run = tmp_path / "run"
    flags = options.flags(xla=True, num_epochs=10_000, run_dir=str(run), **{"checkpoint.every_updates": 5})
    processes = kit.start_workers(flags, flags)
    kit.wait_for_line(processes[0], "update 7/")
    processes[victim].kill()
    # The chief hosts JAX's coordinator. Once that is gone, JAX aborts a worker in words of its own.
    status, words = (1, "Another worker has died") if victim else (-signal.SIGABRT, "another task died")
    _, errors = kit.finished(processes[1 - victim], status, timeout=90)
    processes[victim].communicate()
    assert words in errors
    assert "Traceback" not in errors

    saved = max(int(path.name[-8:]) for path in run.glob("checkpoints/update-*[0-9]"))
    assert pipetune.train({"resume": str(run), "stop_after_updates": saved + 2})["train"]["updates"] == saved + 2


@pytest.mark.slow
def test_workers_that_differ_are_refused(options):
    for process in kit.start_workers(options.flags(xla=True, seed=1), options.flags(xla=True, seed=2)):
        assert "workers have different options" in kit.finished(process, status=2)[1]
