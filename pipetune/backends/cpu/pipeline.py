"""Runs every stage of every replica on a thread of its own, joined by queues."""

from __future__ import annotations

import queue
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Callable, Sequence

import numpy as np

from pipetune.backends import schedules
from pipetune.backends.cpu.autodiff.tape import TapeOps
from pipetune.backends.cpu.stage import Stage, Values
from pipetune.backends.engine import Span
from pipetune.data_utils.batching.batches import ByReplica, MicroBatch

LossGradient = Callable[[TapeOps, MicroBatch, Values], Values]  # the outputs' gradients, from the outputs


class _Abandoned(Exception):
    """Another stage failed."""


class _Queues:
    """The inboxes of one run of the pipeline. They are unbounded, so that only reading can block."""

    def __init__(self, replicas: int, stages: int) -> None:
        kinds = schedules.FORWARD, schedules.BACKWARD
        self._inboxes: dict[tuple[int, int, str], queue.SimpleQueue[Values | None]] = {
            (replica, stage, kind): queue.SimpleQueue()
            for replica in range(replicas)
            for stage in range(stages)
            for kind in kinds
        }
        self._abandoned = False

    def send(self, replica: int, stage: int, kind: str, values: Values) -> None:
        if (replica, stage, kind) in self._inboxes:
            self._inboxes[replica, stage, kind].put(values)

    def receive(self, replica: int, stage: int, kind: str) -> Values:
        values = {} if (stage, kind) == (0, schedules.FORWARD) else self._inboxes[replica, stage, kind].get()
        if values is None or self._abandoned:
            raise _Abandoned
        return values

    def abandon(self) -> None:
        self._abandoned = True
        for inbox in self._inboxes.values():
            inbox.put(None)


class Pipeline:
    """Passes micro-batches through all stages of this process's replicas. `stages` is [replica][stage]."""

    def __init__(self, stages: Sequence[Sequence[Stage]], schedule: str, loss_gradient: LossGradient) -> None:
        self.stages = stages
        self.spans: list[Span] = []  # of the last update, in `time.perf_counter` seconds
        self._schedule = schedule
        self._loss_gradient = loss_gradient
        self._places = [(replica, number) for replica, line in enumerate(stages) for number in range(len(line))]
        # Exactly one thread per stage: with fewer, a stage would wait for one that cannot start.
        self._threads = ThreadPoolExecutor(len(self._places), thread_name_prefix="pipetune-stage")

    def _work(self, replica: int, number: int, batches: Sequence[MicroBatch], queues: _Queues) -> None:
        stage = self.stages[replica][number]
        count = len(self.stages[replica])
        stage.begin_update()
        from_loss: dict[int, Values] = {}
        for kind, index in schedules.steps(self._schedule, number, count, len(batches)):
            starts_from_loss = kind == schedules.BACKWARD and number == count - 1
            received = from_loss.pop(index) if starts_from_loss else queues.receive(replica, number, kind)
            start = time.perf_counter()
            if kind == schedules.BACKWARD:
                queues.send(replica, number - 1, kind, stage.backward(index, received))
            else:
                values = stage.forward(index, received, batches[index].inputs)
                queues.send(replica, number + 1, kind, values)
                if number == count - 1:
                    from_loss[index] = self._loss_gradient(stage.ops, batches[index], values)
            self.spans.append(Span(replica, number, kind, start, time.perf_counter()))

    def run(self, micro_batches: ByReplica) -> None:
        """Runs one update's `micro_batches[replica]` forward and backward, or raises the error of a failed stage."""
        self.spans = []
        queues = _Queues(len(self.stages), len(self.stages[0]))

        def guarded(replica: int, number: int) -> None:
            try:
                with np.errstate(all="ignore"):  # an update that is not finite is skipped, and the run says so
                    self._work(replica, number, micro_batches[replica], queues)
            except _Abandoned:
                return
            except BaseException:
                queues.abandon()
                raise

        futures = [self._threads.submit(guarded, *place) for place in self._places[1:]]
        try:
            guarded(*self._places[0])
            wait(futures)
        except BaseException:
            queues.abandon()
            wait(futures)
            raise
        for future in futures:
            future.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False)
