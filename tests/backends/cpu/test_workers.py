"""Several real worker processes on loopback."""

import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import pipetune
from pipetune.backends.cpu import workers as ring
from pipetune.utilities.errors import WorkerLost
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


@pytest.fixture
def three():
    """A ring of three workers in this process, and a thread for each."""
    addresses = [f"127.0.0.1:{kit.free_port()}" for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        first = threads.submit(ring.Workers, addresses, 0)
        stray = ring._connect(addresses[0], b"GET /health HTTP/1.1\r\n\r\n", float("inf"))
        others = [threads.submit(ring.Workers, addresses, index) for index in (1, 2)]
        members = [future.result(60) for future in (first, *others)]
        stray.close()
        yield members, threads
        for member in members:
            member.leave()


@pytest.mark.parametrize("shapes", [[(1,)], [(1001, 1003), (), (2,)]], ids=["fewer than the workers", "large"])
def test_all_workers_get_the_same_sums(three, shapes):
    members, threads = three
    random = np.random.RandomState(0)
    arrays = [[random.normal(size=shape).astype(np.float32) for shape in shapes] for _ in members]
    sums = list(threads.map(ring.Workers.sum, members, arrays, timeout=60))
    for index, shape in enumerate(shapes):
        assert sums[0][index].shape == shape
        np.testing.assert_allclose(sums[0][index], sum(own[index] for own in arrays), atol=1e-5)
        assert all(np.array_equal(other[index], sums[0][index]) for other in sums[1:])


def test_the_loss_of_one_worker_reaches_all_the_others(three):
    members, threads = three
    waiting = [threads.submit(member.sum, [np.ones(5)]) for member in members[1:]]
    members[0].leave()
    assert [type(future.exception(60)) for future in waiting] == [WorkerLost] * 2


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RuntimeError, match="its port is free"):
        ring.Workers([f"127.0.0.1:{taken.getsockname()[1]}", f"127.0.0.1:{kit.free_port()}"], 0)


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
        assert kit.finished(worker)[1] == ""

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
