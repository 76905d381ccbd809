"""Several real worker processes on loopback."""

import json
import re
import shutil
import socket

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import pipetune
from pipetune.backends.cluster import this_cluster
from pipetune.backends.cpu.workers import join
from tests import kit


def listening_hosts(process):
    connections = psutil.Process(process.pid).net_connections("tcp")
    return {each.laddr.ip.replace("::ffff:", "") for each in connections if each.status == psutil.CONN_LISTEN}


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_workers_listen_only_on_the_address_that_the_cluster_names(options, tmp_path, xla):
    flags = options.flags(xla=xla, fused_kernels=False, num_epochs=300, run_dir=str(tmp_path / "run"))
    workers = kit.start_workers(flags, flags)
    try:
        kit.wait_for_line(workers[0], "update 1/")
        assert [listening_hosts(worker) for worker in workers] == [{"127.0.0.1"}] * 2
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


SUM_AND_LOSE_ONE = """
import os, socket, sys, time
import numpy as np
from pipetune.backends.cluster import this_cluster
from pipetune.backends.cpu import workers
from pipetune.utilities.errors import WorkerLost

cluster = this_cluster()
workers._BUCKET_SIZE = 400_000
member = workers.join(cluster)
assert workers.join(cluster) is member
sockets = member._connections.sockets
assert len(sockets) == cluster.size - 1
assert all(each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) for each in sockets)

random = np.random.RandomState(cluster.index)
own = [random.normal(size=shape).astype(np.float32) for shape in [(1001, 1003), (), (2,)]]
own.append(random.normal(size=1))
sums = [*member.sum(own[:3]), *member.sum(own[3:])]
np.savez(f"{sys.argv[1]}/{cluster.index}.npz", *own, *sums)
member.sum([np.ones(1)])
if cluster.is_chief:
    os._exit(0)
try:
    member.sum([np.ones(5)])
except WorkerLost:
    print("lost", flush=True)
    time.sleep(600)  # as a program that goes on, so that the others cannot count on its end
"""


def assert_sums_and_the_loss_of_the_chief(workers, folder):
    try:
        for worker in workers[1:]:
            kit.wait_for_line(worker, "lost")
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    saved = [list(np.load(folder / f"{index}.npz").values()) for index in range(len(workers))]
    for index, tolerance in enumerate([1e-5, 1e-5, 1e-5, 1e-14]):
        total = saved[0][4 + index]
        assert (total.shape, total.dtype) == (saved[0][index].shape, saved[0][index].dtype)
        np.testing.assert_allclose(total, sum(own[index] for own in saved), rtol=0, atol=tolerance)
        assert all(np.array_equal(other[4 + index], total) for other in saved[1:])


@pytest.mark.slow
def test_all_workers_get_the_same_sums_and_the_loss_of_one_reaches_all_the_others(tmp_path):
    """With four, one worker is no neighbour of the lost one in the ring."""
    script = tmp_path / "sum.py"
    script.write_text(SUM_AND_LOSE_ONE)
    assert_sums_and_the_loss_of_the_chief(kit.start_workers(*[[str(tmp_path)]] * 4, script=script), tmp_path)


@pytest.mark.slow
def test_the_tasks_of_an_srun_meet_and_pass_over_a_proxy(tmp_path):
    script = tmp_path / "sum.py"
    script.write_text(SUM_AND_LOSE_ONE)
    step = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    step.update(SLURM_STEP_NODELIST="127.0.0.1", SLURMD_NODENAME="127.0.0.1", JAX_COORDINATOR_PORT=str(kit.free_port()))
    with socket.socket() as deaf_proxy:
        deaf_proxy.bind(("127.0.0.1", 0))
        step.update(https_proxy=f"http://127.0.0.1:{deaf_proxy.getsockname()[1]}", no_proxy="")
        tasks = [kit.start_script(str(tmp_path), script=script, **step, SLURM_PROCID=i, SLURM_LOCALID=i) for i in "01"]
        assert_sums_and_the_loss_of_the_chief(tasks, tmp_path)


def test_a_port_that_is_taken_is_named(monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "")
    monkeypatch.setattr("jax.extend.backend.register_backend_factory", lambda *arguments, **settings: None)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RuntimeError, match="its port is free"):
        addresses = [f"127.0.0.1:{taken.getsockname()[1]}", f"127.0.0.1:{kit.free_port()}"]
        task = {"type": "worker", "index": 0}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"worker": addresses}, "task": task}))
        join(this_cluster())


IMPATIENT = """
from pipetune.backends import distributed
from pipetune.cli import run
distributed._MEETING_SECONDS = 2
run()
"""


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1])
def test_a_worker_that_is_left_alone_says_so(options, tmp_path, index):
    script = tmp_path / "main.py"
    script.write_text(IMPATIENT)
    cluster = {"worker": [f"127.0.0.1:{kit.free_port()}" for _ in range(2)]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    worker = kit.start_script("train", *options.flags(), script=script, TF_CONFIG=config)
    assert "every worker has been started" in kit.finished(worker, status=1)[1]


SEVERAL_RUNS = """
import json, sys
import pipetune
for values in json.loads(sys.argv[1]):
    assert pipetune.train(pipetune.load_options(**values))["train"]["updates"] == 6
"""


@pytest.mark.slow
def test_one_process_takes_part_in_several_runs_on_either_back_end(options, tmp_path):
    script = tmp_path / "runs.py"
    script.write_text(SEVERAL_RUNS)
    runs = json.dumps([options.values(xla=xla, fused_kernels=False) for xla in (False, False, True, False)])
    for worker in kit.start_workers([runs], [runs], script=script):
        kit.finished(worker)


@pytest.mark.slow
@pytest.mark.parametrize("max_grad_norm", [0, 0.05])
def test_two_workers_of_two_stages_match_one_process(options, tmp_path, max_grad_norm):
    # 43 rows in updates of 6 end with one of a single example, which leaves the second worker empty-handed.
    recipe = {**kit.PLAIN_SGD, "optimizer_opts.max_grad_norm": max_grad_norm, "global_batch.size": 6}
    recipe["optimizer_opts.learning_rate.schedule_name"] = "constant"
    folders = [tmp_path / "chief", tmp_path / "other"]
    layout = kit.exact(2, replicas=2)
    workers = kit.start_workers(*(options.flags(**recipe, **layout, run_dir=str(folder)) for folder in folders))
    alone = pipetune.train(options(**recipe))
    for worker in workers:
        output, errors = kit.finished(worker)
        assert errors == ""
        assert "Gloo" not in output

    assert not folders[1].exists()
    start = options(**recipe)
    kit.assert_close(kit.changes(folders[0], start), kit.changes(alone["run_dir"], start), relative=1e-3)
    records = kit.read_records(folders[0])
    assert sum("loss" in record for record in records) == 8
    for ours, expected in zip(records, kit.read_records(alone["run_dir"]), strict=True):
        for name in {"loss", "accuracy", "grad_norm", "num_samples"} & set(expected):
            assert ours[name] == pytest.approx(expected[name], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_ends_the_other_worker_and_one_process_resumes(options, tmp_path, victim):
    run = tmp_path / "run"
    flags = options.flags(**kit.exact(2), num_epochs=10_000, run_dir=str(run), **{"checkpoint.every_updates": 5})
    workers = kit.start_workers(flags, flags)
    kit.wait_for_line(workers[0], "update 7/")
    workers[victim].kill()
    output, errors = kit.finished(workers[1 - victim], status=1, timeout=60)
    workers[victim].communicate()
    assert "Another worker has died" in errors
    assert "Traceback" not in errors

    saved = max(int(path.name[-8:]) for path in run.glob("checkpoints/update-*[0-9]"))
    if victim:  # the chief has saved every update that was made
        assert f"Saved after update {saved}\n" in output
        assert saved == kit.read_records(run)[-1]["update"] >= 7
    results = pipetune.train({"resume": str(run), "stop_after_updates": saved + 2})
    assert results["train"]["updates"] == saved + 2


@pytest.mark.slow
def test_workers_that_differ_are_refused(options):
    for worker in kit.start_workers(options.flags(seed=1), options.flags(seed=2)):
        assert "workers have different options" in kit.finished(worker, status=2)[1]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["config.json", "weights"])
def test_workers_whose_model_folders_differ_are_refused(options, model, tmp_path, part):
    other = shutil.copytree(model, tmp_path / "other")
    if part == "weights":
        tensors = kit.weights_in(model)
        tensors["bert.encoder.layer.2.output.dense.bias"][3] += 1
        save_file(tensors, other / "model.safetensors")
    else:
        kit.write_small_bert(other, layer_norm_eps=1e-5)
    for worker in kit.start_workers(options.flags(), options.flags(model=str(other))):
        assert re.search(rf"workers have different models \(in .*{part}\)", kit.finished(worker, status=2)[1])
