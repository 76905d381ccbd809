"""Runs every stage of every replica on a thread of its own, joined by queues."""

from __future__ import annotations

import queue
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Callable, Collection, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from pipetune.backends import schedules
from pipetune.backends.cpu.autodiff.tape import TapeOps
from pipetune.backends.cpu.stage import Stage, Values
from pipetune.backends.engine import TimeSpan
from pipetune.backends.schedules import Step
from pipetune.data_utils.batching.batches import ByReplica, MicroBatch

LossGradient = Callable[[TapeOps, MicroBatch, Values], Values]  # the outputs' gradients, from the outputs
Place = Tuple[int, int]  # a replica, and one of its micro-batches
UpdateLossGradient = Callable[[Mapping[Place, Values]], Mapping[Place, Values]]  # the same for a whole update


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


class _Sweep(NamedTuple):
    """Some passes of an update, which end when every stage has made them."""

    steps: Callable[[int, int], Sequence[Step]]  # of a replica and a stage
    on_outputs: Callable[[TapeOps, Place, Values], None]  # called by the last stage after each forward pass
    gradient_of: Callable[[Place], Values]  # of a micro-batch's outputs, when its backward pass starts
    without_activations: Collection[Place] = ()  # forward passes that no backward pass follows


def _held_count(batches: Sequence[MicroBatch], most_tokens: float) -> int:
    """Returns how many of the last micro-batches keep their activations. One can do so at no cost."""
    totals = np.cumsum([batch.computed_tokens for batch in reversed(batches)])
    return max(min(1, len(batches)), int((totals <= most_tokens).sum()))


class Pipeline:
    """Passes micro-batches through all stages of this process's replicas. `stages` is [replica][stage]."""

    def __init__(self, stages: Sequence[Sequence[Stage]], schedule: str) -> None:
        self.stages = stages
        self.spans: list[TimeSpan] = []  # of the last update, in `time.perf_counter` seconds
        self._schedule = schedule
        self._places = [(replica, number) for replica, line in enumerate(stages) for number in range(len(line))]
        # Exactly one thread per stage: with fewer, a stage would wait for one that cannot start.
        self._threads = ThreadPoolExecutor(len(self._places), thread_name_prefix="pipetune-stage")

    def _work(self, replica: int, number: int, batches: Sequence[MicroBatch], queues: _Queues, sweep: _Sweep) -> None:
        stage = self.stages[replica][number]
        is_last = number == len(self.stages[replica]) - 1
        for kind, index in sweep.steps(replica, number):
            place = (replica, index)
            starts_from_loss = kind == schedules.BACKWARD and is_last
            received = sweep.gradient_of(place) if starts_from_loss else queues.receive(replica, number, kind)
            start = time.perf_counter()
            if kind == schedules.BACKWARD:
                queues.send(replica, number - 1, kind, stage.backward(index, received))
            else:
                keeps_activations = place not in sweep.without_activations
                values = stage.forward(index, received, batches[index].inputs, keeps_activations=keeps_activations)
                queues.send(replica, number + 1, kind, values)
                if is_last:
                    sweep.on_outputs(stage.ops, place, values)
            self.spans.append(TimeSpan(replica, number, kind, start, time.perf_counter()))

    def _run_sweep(self, micro_batches: ByReplica, sweep: _Sweep) -> None:
        """Raises the error of a stage that fails."""
        queues = _Queues(len(self.stages), len(self.stages[0]))

        def guarded(replica: int, number: int) -> None:
            try:
                with np.errstate(all="ignore"):  # an update that is not finite is skipped, and the run says so
                    self._work(replica, number, micro_batches[replica], queues, sweep)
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

    def _begin_update(self) -> None:
        self.spans = []
        for replica, number in self._places:
            self.stages[replica][number].begin_update()

    def _both_passes(self, stage: int, micro_batches: int) -> list[Step]:
        return schedules.steps(self._schedule, stage, len(self.stages[0]), micro_batches)

    def run(self, micro_batches: ByReplica, loss_gradient: LossGradient) -> None:
        """Runs one update's `micro_batches[replica]` forward and backward."""
        gradients: dict[Place, Values] = {}

        def steps(replica: int, stage: int) -> list[Step]:
            return self._both_passes(stage, len(micro_batches[replica]))

        def differentiate(ops: TapeOps, place: Place, outputs: Values) -> None:
            replica, index = place
            gradients[place] = loss_gradient(ops, micro_batches[replica][index], outputs)

        self._begin_update()
        self._run_sweep(micro_batches, _Sweep(steps, differentiate, gradients.pop))

    def run_coupled(self, micro_batches: ByReplica, loss_gradient: UpdateLossGradient, held_tokens: int) -> None:
        """Runs an update whose loss needs all of its outputs first.

        Each replica's last micro-batches, up to `held_tokens`, keep their activations meanwhile. The others make
        their forward pass a second time, with the same dropout.
        """
        repeated = [len(batches) - _held_count(batches, held_tokens) for batches in micro_batches]
        outputs: dict[Place, Values] = {}
        gradients: dict[Place, Values] = {}

        def first_steps(replica: int, stage: int) -> list[Step]:
            return [Step(schedules.FORWARD, index) for index in range(len(micro_batches[replica]))]

        def second_steps(replica: int, stage: int) -> list[Step]:
            held = reversed(range(repeated[replica], len(micro_batches[replica])))
            return [*(Step(schedules.BACKWARD, index) for index in held), *self._both_passes(stage, repeated[replica])]

        def keep(ops: TapeOps, place: Place, values: Values) -> None:
            outputs[place] = values

        self._begin_update()
        not_held = {(replica, index) for replica, count in enumerate(repeated) for index in range(count)}
        self._run_sweep(micro_batches, _Sweep(first_steps, keep, gradients.pop, not_held))
        gradients.update(loss_gradient(outputs))
        self._run_sweep(micro_batches, _Sweep(second_steps, keep, gradients.pop))

    def close(self) -> None:
        self._threads.shutdown(wait=False)
