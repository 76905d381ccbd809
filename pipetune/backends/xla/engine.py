"""Trains and applies a model on a mesh of JAX's devices."""

from __future__ import annotations

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from pipetune.backends import machine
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
from pipetune.backends.xla import flash, flash_check, workers
from pipetune.backends.xla.ahead_of_time import AheadOfTimeLauncher
from pipetune.backends.xla.inference import MeshRunner, Predictor
from pipetune.backends.xla.launcher import Launcher, Program, compile_together
from pipetune.backends.xla.plan import XlaPlan
from pipetune.backends.xla.rule import Rule
from pipetune.backends.xla.stage import EVERYWHERE, Arrays, Stage, State, make_mesh, split
from pipetune.backends.xla.staged import StagedStep, weights_by_stage
from pipetune.backends.xla.step import FIGURES, Loaded, Step
from pipetune.backends.xla.whole import WholeStep
from pipetune.data_utils.batching.batches import ByReplica, MicroBatch, TrainingFeed
from pipetune.data_utils.batching.even import UpdateShape
from pipetune.model.blocks import DTYPES
from pipetune.model.weights import Tensors
from pipetune.optimization.outfeed import LOSS_SUMS, OutfeedQueue, UpdateReport

log = logging.getLogger(__name__)

_FLASH_ATTENTION: dict[str, flash.Implementation] = {"gpu": "cudnn"}  # by platform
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
        self.launcher = AheadOfTimeLauncher(plan) if job.options.compile_only else Launcher()
        self.stages = [Stage(plan, index, devices, cluster.index) for index in range(len(plan.stages))]
        if self._passes_flash_check():
            for stage in self.stages:
                stage.ops = replace(stage.ops, flash_attention=_FLASH_ATTENTION[plan.hardware.platform])
        self._owners = {name: stage for stage in self.stages for name in stage.weight_names}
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

    def _passes_flash_check(self) -> bool:
        """Returns whether the run has a use for flash attention, and every process finds that it works."""
        plan = self._plan
        hardware = plan.hardware
        # cuDNN's kernels need Ampere, as bfloat16 does, and cannot be compiled for an absent card.
        has_kernels = hardware.platform in _FLASH_ATTENTION and hardware.has_bfloat16 and not hardware.is_absent
        is_wanted = self._job.options.flash_attention and plan.precision != "float32"
        if not (has_kernels and is_wanted and plan.batching.roomiest.length >= flash.SHORTEST_ROW):
            return False
        trials = flash_check.trials_for(plan, self._job.filler.inputs)
        if not trials:
            return False
        using = _FLASH_ATTENTION[hardware.platform]
        objection = flash_check.objection(trials, DTYPES[plan.precision][1], self._own_devices[0], using)
        if self.any_worker(objection is not None)[0]:
            reason = objection or "it failed on another worker"
            log.warning("Using plain attention, which is slower, in place of flash attention: %s", reason)
            return False
        log.info("Flash attention agrees with plain attention on this card, and is used where there is no dropout")
        return True

    @staticmethod
    def _group(state: State, group: str) -> Arrays:
        return state.weights if group == WEIGHTS else state.moments[group]

    def _store(self, group: str, stage: Stage, name: str, value: np.ndarray) -> None:
        if group == WEIGHTS or name in stage.trainable:
            sharding = stage.placed((stage.weight_specs if group == WEIGHTS else stage.moment_specs)[name])
            array = self.launcher.put(np.asarray(value, np.float32), sharding)
            self._group(self.states[stage.index], group)[name] = array

    def _buffer_on_host(self, group: str, stage: Stage, name: str) -> np.ndarray:
        """Returns a copy that may be changed."""
        arrays = self._group(self.states[stage.index], group)
        if name not in arrays:
            return np.zeros(stage.parameters[name].shape, np.float32)
        return np.array(self._on_host(arrays[name], stage))

    def _write(self, group: str, tensors: Tensors) -> None:
        changed_buffers: dict[tuple[Stage, str], np.ndarray] = {}
        for name, value in tensors:
            stage = self._owners[name]
            place = stage.buffers.places.get(name)
            if place is None:
                self._store(group, stage, name, value)
                continue
            if (stage, place.buffer) not in changed_buffers:
                changed_buffers[stage, place.buffer] = self._buffer_on_host(group, stage, place.buffer)
            changed_buffers[stage, place.buffer][place.span] = np.ravel(value)
        for (stage, name), buffer in changed_buffers.items():
            self._store(group, stage, name, buffer)

    def _fill_with_zeros(self) -> None:
        """What was never assigned. Done late, so that no tensor is on a device twice."""
        for stage, state in zip(self.stages, self.states):
            for group in (WEIGHTS, *self._rule.moment_names):
                for name, parameter in stage.owned.items():
                    if name not in self._group(state, group):
                        self._store(group, stage, name, np.broadcast_to(np.float32(0), parameter.shape))

    def _current_states(self) -> list[State]:
        self._fill_with_zeros()
        return self.states

    def _on_host(self, array: Any, stage: Stage) -> np.ndarray:
        with self._explained():
            return np.asarray(self.launcher.move(array, stage.local_mesh))

    def _by_weight(self, arrays: Arrays, stage: Stage) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the stage's own tensors among these arrays, in the model's order. It fetches one at a time."""
        buffers = {name: self._on_host(arrays[name], stage) for name in arrays if stage.buffers.is_buffer(name)}
        vectors = stage.buffers.by_weight(buffers, np.split)
        for name in stage.weight_names:
            if name in vectors:
                yield name, vectors[name]
            elif name in arrays:
                yield name, self._on_host(arrays[name], stage)

    def _read(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        self._fill_with_zeros()
        for stage, state in zip(self.stages, self.states):
            yield from self._by_weight(self._group(state, group), stage)

    def assign(self, group: str, tensors: Tensors) -> None:
        with self._explained():
            self._write(group, tensors)

    def tensors(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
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
        # Not a set, since all processes must compile in the same order.
        return list(dict.fromkeys(batching.shaped(partial(feed.sizes, update))[0] for update in range(start, stop)))

    def _compile_ahead(self, feed: TrainingFeed, shapes: Sequence[UpdateShape]) -> None:
        """Compiles the updates of these shapes, and prediction beside them, on as many cores as there are."""
        states = self._current_states()
        compilations = self._step.compilations(states, self._fillers(feed, shapes))
        options = self._job.options
        generates = self._plan.batching.roomiest.target_percent is not None  # through `runners`, in shapes of its own
        if (options.do_validation or options.do_test) and not generates and len(self.stages) == 1:
            (weights,) = weights_by_stage(self.launcher, self.stages, states, [self.stages[0].local_mesh])
            compilations.append(self._predictor.compilation(weights, self._job.filler))
        compile_together(compilations, threads=machine.this_machine().cores)

    def compile_training(self, feed: TrainingFeed) -> None:
        assert isinstance(self.launcher, AheadOfTimeLauncher)
        self._compile_ahead(feed, self._plan.batching.shapes)
        for loaded in self._fillers(feed, self._plan.batching.shapes):
            with self.launcher.counting_an_update():
                self.states, _ = self._step.update(self.states, loaded)

    def compilation_summary(self) -> str:
        assert isinstance(self.launcher, AheadOfTimeLauncher)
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
            self._compile_ahead(feed, self._shapes_to_come(feed, start, stop))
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
                if on_execution_end(self._reports()):
                    return

    def gradients(self, micro_batches: ByReplica) -> Gradients:
        scaled, vector = self._step.gradients(self._current_states(), self._step.load(micro_batches, 0))
        figures = dict(zip(FIGURES, np.asarray(vector).tolist()))
        by_weight = {
            name: gradient / figures["loss_scale"]
            for stage in self.stages
            for name, gradient in self._by_weight(scaled, stage)
        }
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
        buffers = [stage.buffers for stage in self.stages]
        dtype = DTYPES[self._plan.precision][1]
        return [MeshRunner(self.launcher, mesh, weights, buffers, dtype, self._runner_programs)]

    def any_worker(self, *flags: bool) -> list[bool]:
        if self._cluster.size == 1:
            return list(flags)
        with self._explained():
            return multihost_utils.process_allgather(np.array(flags, np.int32)).any(0).tolist()

    def close(self) -> None:
        """The weights stay, for a callback that still holds its view of the model."""
        for state in self.states:
            for moments in state.moments.values():
                moments.clear()
        self._rule.moment_names = ()
