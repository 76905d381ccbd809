"""A worker that is paused, as a migration or a debugger pauses it."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import kit

PAUSE_SECONDS = 45


def updates_of_a_run_with_a_pause(options, run, *, xla, paused):
    flags = options.flags(xla=xla, fused_kernels=False, num_epochs=30, run_dir=str(run))
    workers = kit.start_workers(flags, flags)
    kit.wait_for_line(workers[0], "update 3/")
    workers[paused].send_signal(signal.SIGSTOP)
    try:
        time.sleep(PAUSE_SECONDS)
        assert not (run / "results.json").exists()
    finally:
        workers[paused].send_signal(signal.SIGCONT)
    for worker in workers:
        kit.finished(worker)
    return json.loads((run / "results.json").read_text())["train"]["updates"]


@pytest.mark.slow
def test_a_paused_worker_is_waited_for(options, tmp_path):
    """The runs are side by side, so that the pause is sat out once. The chief also hosts the heartbeats' service."""
    with ThreadPoolExecutor(4) as threads:
        runs = [
            threads.submit(updates_of_a_run_with_a_pause, options, tmp_path / f"{xla}{paused}", xla=xla, paused=paused)
            for xla in (False, True)
            for paused in (0, 1)
        ]
    assert [run.result() for run in runs] == [180] * 4
