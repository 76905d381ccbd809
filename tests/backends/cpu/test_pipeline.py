"""Stages as threads."""

import threading
import time

import pytest

from pipetune.backends.cpu.stage import Stage
from tests import kit


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_stages_work_at_the_same_time(options, monkeypatch, fused):
    both_at_work, forward = threading.Barrier(2, timeout=60), Stage.forward
    met = []

    def meeting(self, micro_batch, received, inputs, **keywords):
        if micro_batch == (0 if received else 1):  # the second stage's first, and the first stage's second
            met.append(both_at_work.wait())
        return forward(self, micro_batch, received, inputs, **keywords)

    monkeypatch.setattr(Stage, "forward", meeting)
    with kit.started(options(**kit.exact(2, grad_acc_steps_per_replica=4), fused_kernels=fused)) as (setup, engine):
        kit.fit(setup, engine, 0, 1)
        assert sorted(met) == [0, 1]


def passes_in_order(options, monkeypatch, schedule):
    """(start or end, micro-batch, kind) of every pass of one update on three stages"""
    events = []

    def recorded(kind):
        original = getattr(Stage, kind)

        def run(self, micro_batch, *arguments, **keywords):
            events.append(("start", micro_batch, kind))
            time.sleep(0.002)  # leaves other stages room to start, if they may
            result = original(self, micro_batch, *arguments, **keywords)
            events.append(("end", micro_batch, kind))
            return result

        return run

    layout = options(**kit.exact(3), **{"pipeline.schedule": schedule})
    with kit.started(layout) as (setup, engine), monkeypatch.context() as patch:
        for kind in ("forward", "backward"):
            patch.setattr(Stage, kind, recorded(kind))
        kit.fit(setup, engine, 0, 1)
    return events


@pytest.mark.slow
def test_under_the_sequential_schedule_no_two_passes_overlap(options, monkeypatch):
    one_at_a_time = [
        (moment, index, kind)
        for index in range(8)
        for kind in ("forward", "backward")
        for _ in range(3)
        for moment in ("start", "end")
    ]
    assert passes_in_order(options, monkeypatch, "sequential") == one_at_a_time
    assert passes_in_order(options, monkeypatch, "1f1b") != one_at_a_time


def test_a_failing_stage_ends_the_update_with_its_error(options, monkeypatch):
    originals = vars(Stage).copy()
    with kit.started(options(**kit.exact(3, replicas=2))) as (setup, engine):
        for kind in ("forward", "backward"):
            for graph in (stage.graph for stage in engine._pipeline.stages[0]):

                def failing(self, micro_batch, *arguments, graph=graph, kind=kind, **keywords):
                    if self.graph is graph and micro_batch == 1:
                        raise ZeroDivisionError("this stage")
                    return originals[kind](self, micro_batch, *arguments, **keywords)

                with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError, match="this stage"):
                    patch.setattr(Stage, kind, failing)
                    kit.fit(setup, engine, 0, 1)
