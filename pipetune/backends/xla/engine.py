"""Trains and applies a model on a mesh of JAX's devices."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from pipetune.backends.cluster import Cluster
from pipetune.backends.engine import (
    WEIGHTS,
    Engine,
    ExecutionCallback,
    Gradients,
    Job,
    Lookahead,
    Outputs,
    Runner,
    sum_names,
)
from pipetune.backends.xla import workers
from pipetune.backends.xla.inference import MeshRunner, Predictor
from pipetune.backends.xla.launcher import Launcher, Program
from pipetune.backends.xla.plan import XlaPlan
from pipetune.backends.xla.rehearsal import Rehearsal
from pipetune.backends.xla.rule import Rule
from pipetune.backends.xla.stage import EVERYWHERE, Arrays, Stage, State, make_mesh, split
from pipetune.backends.xla.staged import StagedStep, weights_by_stage
from pipetune.backends.xla.step import FIGURES, Loaded, Step
from pipetune.backends.xla.whole import WholeStep
from pipetune.data_utils.batching.batches import ByReplica, MicroBatch, TrainingFeed
from pipetune.data_utils.batching.even import UpdateShape
from pipetune.keras_extensions.keras_view import KerasView
from pipetune.model.blocks import DTYPES
from pipetune.model.weights import Tensors
from pipetune.optimization.outfeed import LOSS_SUMS, OutfeedQueue, UpdateReport

_PACKED_AHEAD = 4  # updates
_SHORT_RUN = 50  # updates; a longer run will most likely need every shape
_UNREPORTED = 3  # updates that are launched before the host asks for the figures of the first of them


class XlaEngine(Engine):
    """An execution lasts until the run needs the weights. Within it, the devices always have updates queued."""

    framework = "JAX"

    def __init__(self, plan: XlaPlan, job: Job, cluster: Cluster, devices: Sequence[Sequence[Any]]) -> None:
        self._plan, self._job, self._cluster, self.batching = plan, job, cluster, plan.batching
        self._own_devices = devices[cluster.index]
        self._explained = partial(workers.failures_explained, cluster)
        self.launcher = Rehearsal(plan) if job.options.compile_only else Launcher()
        self.stages = [Stage(plan, index, devices, cluster.index) for index in range(len(plan.stages))]
        self._rule = Rule(job, plan.precision)
        self.states = [State({}, {name: {} for name in self._rule.moment_names}, {}) for _ in self.stages]
        self.restore_counters({})
        self._step: Step
        if job.loss and len(self.stages) == 1:
            self._step = WholeStep(self.launcher, self.stages[0], job.loss, self._rule)
        elif job.loss:
            self._step = StagedStep(self.launcher, self.stages, job.loss, self._rule)
        self._predictor = Predictor(self.launcher, self.stages)
        self._runner_programs: dict[Any, Program] = {}
        self._outfeed = OutfeedQueue()
        read, write = partial(self._read, WEIGHTS), partial(self._write, WEIGHTS)
        self.model = KerasView(plan.blocks, list(job.filler.inputs), read, write)

    @staticmethod
    def _group(state: State, group: str) -> Arrays:
        return state.weights if group == WEIGHTS else state.moments[group]

    def _write(self, group: str, tensors: Tensors) -> None:
        for name, value in tensors:
            stage = next(stage for stage in self.stages if name in stage.owned)
            if group == WEIGHTS or name in stage.trainable:
                sharding = stage.placed((stage.weight_specs if group == WEIGHTS else stage.moment_specs)[name])
                array = self.launcher.put(np.asarray(value, np.float32), sharding)
                self._group(self.states[stage.index], group)[name] = array

    def _fill_with_zeros(self) -> None:
        """What was never assigned. Done late, so that no tensor is on a device twice."""
        for stage, state in zip(self.stages, self.states):
            for group in (WEIGHTS, *self._rule.moment_names):
                missing = [p for name, p in stage.owned.items() if name not in self._group(state, group)]
                self._write(group, ((p.name, np.broadcast_to(np.float32(0), p.shape)) for p in missing))

    def _current_states(self) -> list[State]:
        self.model.write_back()
        self._fill_with_zeros()
        return self.states

    def _on_host(self, array: Any, stage: Stage) -> np.ndarray:
        with self._explained():
            return np.asarray(self.launcher.move(array, stage.local_mesh))

    def _read(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        self._fill_with_zeros()
        for stage, state in zip(self.stages, self.states):
            arrays = self._group(state, group)
            yield from ((name, self._on_host(arrays[name], stage)) for name in stage.owned if name in arrays)

    def assign(self, group: str, tensors: Tensors) -> None:
        with self._explained():
            self._write(group, tensors)
        self.model.refresh()

    def tensors(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        self._current_states()
        return self._read(group)

    def counters(self) -> dict[str, float]:
        counters = self.states[0].counters
        return {name: self._on_host(counters[name], self.stages[0]).item() for name in self._rule.stored_counters}

    def restore_counters(self, counters: Mapping[str, float]) -> None:
        for stage, state in zip(self.stages, self.states):
            for name, value in self._rule.counters(counters).items():
                state.counters[name] = self.launcher.put(value, stage.placed(EVERYWHERE))

    def _fillers(self, feed: TrainingFeed, shapes: Sequence[UpdateShape]) -> list[Loaded]:
        updates = [
            [[feed.collator.collate([], {}, shape)] * shape.depth] * self._plan.local_replicas for shape in shapes
        ]
        return [self._step.load(micro_batches, 0) for micro_batches in updates]

    def _shapes_to_come(self, feed: TrainingFeed, start: int, stop: int) -> list[UpdateShape]:
        """They are compiled together, on all cores. One that came up later would halt the devices."""
        batching = self._plan.batching
        if stop - start > _SHORT_RUN:
            return batching.shapes
        return list({batching.shaped(partial(feed.sizes, update))[0] for update in range(start, stop)})

    def compile_training(self, feed: TrainingFeed) -> None:
        fillers = self._fillers(feed, self._plan.batching.shapes)
        self._step.prepare(self._current_states(), fillers)
        for loaded in fillers:
            self.states, _ = self._step.update(self.states, loaded)

    def compilation_summary(self) -> str:
        assert isinstance(self.launcher, Rehearsal)
        return self.launcher.summary()

    def _reports(self, count: int | None = None) -> list[UpdateReport]:
        """Of the oldest `count` updates that are not yet reported, or of all. It waits for them."""
        entries, details = self._outfeed.dequeue(count), sum_names(self._job.loss)[len(LOSS_SUMS) :]
        return [
            UpdateReport(
                learning_rate=rate, details=dict(zip(details, figures[len(FIGURES) :])), **dict(zip(FIGURES, figures))
            )
            for rate, figures in zip(entries["learning_rate"].tolist(), entries["figures"].tolist())
        ]

    def fit(
        self,
        feed: TrainingFeed,
        start: int,
        stop: int,
        on_execution_end: ExecutionCallback,
        lookahead: Lookahead | None = None,
    ) -> None:
        assert self._job.rates is not None
        rates, replicas = self._job.rates.encoder, self._cluster.local_replicas(self.batching.replicas)
        packed: deque[Future[Loaded]] = deque()

        def load(update: int) -> Loaded:
            return self._step.load(feed.micro_batches(update, replicas), rates[update])

        with self._explained(), ThreadPoolExecutor(1, thread_name_prefix="pipetune-input") as input_thread:
            self._step.prepare(self._current_states(), self._fillers(feed, self._shapes_to_come(feed, start, stop)))
            for update in range(start, stop):
                for later in range(update + len(packed), min(stop, update + _PACKED_AHEAD)):
                    packed.append(input_thread.submit(load, later))
                self.states, figures = self._step.update(self.states, packed.popleft().result())
                self.launcher.start_fetching(figures)
                self._outfeed.enqueue({"figures": figures, "learning_rate": float(rates[update])})
                if lookahead and update + 1 < stop and lookahead.may_pass(update + 1):
                    if len(self._outfeed) > _UNREPORTED:
                        lookahead.on_reports(self._reports(1))
                    continue
                while lookahead and len(self._outfeed) > 1:
                    lookahead.on_reports(self._reports(1))
                self.model.refresh()
                if on_execution_end(self._reports()):
                    return
                self.model.write_back()

    def gradients(self, micro_batches: ByReplica) -> Gradients:
        scaled, vector = self._step.gradients(self._current_states(), self._step.load(micro_batches, 0))
        figures = dict(zip(FIGURES, np.asarray(vector).tolist()))
        owners = {name: stage for stage in self.stages for name in stage.owned}
        by_weight = {name: self._on_host(scaled[name], owners[name]) / figures["loss_scale"] for name in scaled}
        return Gradients(figures["loss"], figures["grad_norm"], by_weight)

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        meshes = [stage.local_mesh for stage in self.stages]
        with self._explained():
            weights = weights_by_stage(self.launcher, self.stages, self._current_states(), meshes)
            yield from self._predictor.predict(weights, batches)

    def runners(self) -> Sequence[Runner]:
        mesh, weights = make_mesh([self._own_devices]), {}
        for stage, state in zip(self.stages, self._current_states()):
            for name, array in state.weights.items():
                weights[name] = self.launcher.move(array, stage.local_mesh)
                if stage.local_mesh != mesh:  # no device may have room for the whole model, so each takes a share
                    share = NamedSharding(mesh, split(array.shape, mesh.size))
                    weights[name] = self.launcher.reshard(weights[name], share)
        return [MeshRunner(self.launcher, mesh, weights, DTYPES[self._plan.precision][1], self._runner_programs)]

    def any_worker(self, *flags: bool) -> list[bool]:
        if self._cluster.size == 1:
            return list(flags)
        with self._explained():
            return multihost_utils.process_allgather(np.array(flags, np.int32)).any(0).tolist()

    def close(self) -> None:
        """The weights stay for as long as anyone holds `model`."""
        for state in self.states:
            for moments in state.moments.values():
                moments.clear()
        self._rule.moment_names = ()
