"""When a run gives up."""

import pytest

import pipetune
from tests import kit


@pytest.mark.slow
def test_a_run_that_stays_non_finite_stops_with_advice(options, tmp_path):
    changes = {**kit.PLAIN_SGD, "optimizer_opts.learning_rate.max_learning_rate": 1e30, "num_epochs": 5}
    with pytest.raises(pipetune.TrainingError, match=r"not been finite.*Lower --lr"):
        pipetune.train(options(**changes, run_dir=str(tmp_path / "run")))
    assert kit.read_records(tmp_path / "run")[-1]["skipped_updates"] >= 5
