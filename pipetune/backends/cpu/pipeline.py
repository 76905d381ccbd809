"""Runs every stage of every replica on a thread of its own, joined by queues."""

from __future__ import annotations

import queue
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Callable, Sequence

import tensorflow as tf

from pipetune.backends import schedules
from pipetune.backends.cpu.gradients import GradientSum
from pipetune.backends.cpu.stage import StageGraph, StagePass, Values
from pipetune.backends.engine import Outputs, Span
from pipetune.backends.plan import Plan
from pipetune.data_utils.batching.batches import ByReplica, MicroBatch

LossGradient = Callable[[MicroBatch, Values], Values]  # the outputs' gradients, from the outputs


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
    """Passes micro-batches through all stages of this process's replicas. `devices` is [replica][stage]."""

    def __init__(self, plan: Plan, graphs: Sequence[StageGraph], devices: Sequence[Sequence[str]]) -> None:
        self._plan, self._graphs, self._devices = plan, graphs, devices
        # Exactly one thread per stage: with fewer, a stage would wait for one that cannot start.
        self.threads = ThreadPoolExecutor(len(devices) * len(graphs), thread_name_prefix="pipetune-stage")
        self.spans: list[Span] = []  # of the last update, in `time.perf_counter` seconds

    def _run(self, work: Callable[[int, int, StagePass, _Queues], Any], weights: Values) -> list[Any]:
        """The result of `work` on each stage of each replica, or the error of the stage that failed."""
        queues = _Queues(len(self._devices), len(self._graphs))

        def guarded(replica: int, stage: int) -> Any:
            device = self._devices[replica][stage]
            try:
                with tf.device(device):
                    stage_pass = StagePass(self._graphs[stage], device, weights, recompute=self._plan.recomputation)
                    return work(replica, stage, stage_pass, queues)
            except _Abandoned:
                return None
            except BaseException:
                queues.abandon()
                raise

        places = [(replica, stage) for replica in range(len(self._devices)) for stage in range(len(self._graphs))]
        futures = [self.threads.submit(guarded, *place) for place in places]
        try:
            wait(futures)
        except BaseException:
            queues.abandon()
            raise
        return [future.result() for future in futures]

    def gradients(self, micro_batches: ByReplica, weights: Values, loss_gradient: LossGradient) -> list[GradientSum]:
        """Runs one update's `micro_batches[replica]` forward and backward."""
        stages = len(self._graphs)
        self.spans = []

        def work(replica: int, stage: int, stage_pass: StagePass, queues: _Queues) -> GradientSum:
            batches = micro_batches[replica]
            stage_pass.gradients.may_defer = len(batches) == 1 and not self._plan.recomputation
            from_loss: dict[int, Values] = {}
            for kind, index in schedules.steps(self._plan.schedule, stage, stages, len(batches)):
                starts_from_loss = kind == schedules.BACKWARD and stage == stages - 1
                received = from_loss.pop(index) if starts_from_loss else queues.receive(replica, stage, kind)
                start = time.perf_counter()
                if kind == schedules.BACKWARD:
                    queues.send(replica, stage - 1, kind, stage_pass.backward(index, received))
                else:
                    values = stage_pass.forward(index, received, batches[index].inputs)
                    queues.send(replica, stage + 1, kind, values)
                    if stage == stages - 1:
                        from_loss[index] = loss_gradient(batches[index], values)
                self.spans.append(Span(replica, stage, kind, start, time.perf_counter()))
            return stage_pass.gradients

        return self._run(work, weights)

    def outputs(self, batches: Sequence[MicroBatch], weights: Values) -> list[Outputs]:
        """The model's outputs for each of `batches`, without dropout."""
        results: dict[int, Values] = {}

        def work(replica: int, stage: int, stage_pass: StagePass, queues: _Queues) -> None:
            for index in range(replica, len(batches), len(self._devices)):
                received = queues.receive(replica, stage, schedules.FORWARD)
                values = stage_pass.forward(None, received, batches[index].inputs)
                queues.send(replica, stage + 1, schedules.FORWARD, values)
                if stage == len(self._graphs) - 1:
                    results[index] = values

        self._run(work, weights)
        return [{name: output.numpy() for name, output in results[index].items()} for index in range(len(batches))]
