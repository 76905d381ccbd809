"""The parts of the speed benchmarks that decide what is timed."""

import contextlib

import numpy as np
import pytest

from benchmarks.harness import BATCH, in_turn
from benchmarks.training import settings_without
from benchmarks.turns import EpochTurns
from tests import kit


def test_only_a_rival_that_is_far_behind_loses_its_later_turns():
    turns = []

    def contestant(name, rate):
        def turn():
            turns.append(name)
            return {"rate": rate}

        return turn

    rates = {"ours": 1, "best": 10, "close": 9, "slow": 5}
    medians = in_turn({name: contestant(name, rate) for name, rate in rates.items()}, 2, ["best", "close", "slow"])
    assert turns == ["ours", "best", "close", "slow", "ours", "best", "close"]
    assert {name: figures["rate"] for name, figures in medians.items()} == rates


def test_the_peer_has_eight_settings_unless_some_are_skipped():
    assert len(set(map(str, settings_without([])))) == 8
    assert list(map(str, settings_without(["float32", "eager", "dynamic"]))) == ["length grouping, bfloat16, compiled"]


@pytest.mark.slow
def test_the_peers_few_batches_have_the_padded_length_of_its_epoch():
    from benchmarks.peer_training import typical_rows

    lengths = np.sort(np.random.RandomState(0).lognormal(2.3, 0.7, 500 * BATCH).astype(int) + 3)
    batches = np.arange(len(lengths)).reshape(-1, BATCH)
    for count in (1, 4):
        chosen = typical_rows(batches, lengths, count).reshape(count, BATCH)
        assert lengths[chosen].max(1).mean() == pytest.approx(lengths[batches].max(1).mean(), rel=0.05)


@pytest.mark.slow
def test_a_training_command_takes_turns_and_a_failure_shows_its_message(model, tmp_path):
    rows = kit.write_rows(tmp_path / "rows.csv", kit.made_up_rows(8 * BATCH, seed=1))
    options = {"model": model, "data.train_file": rows, "backend": "cpu", "precision": "float32"}
    with contextlib.closing(EpochTurns(options, updates=8)) as run:
        assert run.precision == "float32"
        assert sorted(run.turn()) == ["memory", "rate"]
    with pytest.raises(SystemExit, match=r"absent\.csv"):
        EpochTurns({**options, "data.train_file": str(tmp_path / "absent.csv")}, updates=8)
