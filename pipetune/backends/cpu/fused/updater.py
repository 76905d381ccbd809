"""`Updater` for AdamW beside fused blocks. It keeps all weights side by side, so that a step is a few long loops."""

from __future__ import annotations

import math
from collections import deque
from concurrent.futures import Executor, wait
from functools import partial
from itertools import groupby
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from pipetune.backends.cpu.arrays import ALIGNMENT, aligned, as_tensor, return_freed_memory
from pipetune.backends.cpu.devices import on_device
from pipetune.backends.cpu.fused import rowwise, update_kernels
from pipetune.backends.cpu.gradients import GradientSum, take_array
from pipetune.model.blueprint import Parameter
from pipetune.options.training import OptimizerOptions

_JOB_VALUES = 2**19


def _kind(parameter: Parameter) -> tuple[bool, bool]:
    return parameter.in_head, parameter.decays


def _pieces(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(stop, first + step)) for first in range(start, stop, step)]


class FusedUpdater:
    """The variables are views of `self._weights`, which changes behind TensorFlow's back.

    That is not safe for a model that is `lent`: others may set its variables, keep their values, or make TensorFlow
    copy them. Each weight is then updated in a new copy, by the same arithmetic.
    """

    def __init__(
        self,
        options: OptimizerOptions,
        parameters: Sequence[Parameter],
        variables: Mapping[str, tf.Variable],
        threads: Executor,
        lanes: int,
        sparse: Collection[str],
        *,
        lent: bool,
    ) -> None:
        self._options, self._variables, self._threads, self._lanes = options, variables, threads, lanes
        self._tables = [p for p in parameters if p.name in sparse]
        dense = sorted((p for p in parameters if p.name not in sparse), key=_kind)
        self._places: dict[Parameter, int] = {}
        self._dense_jobs: list[tuple[tuple[bool, bool], slice]] = []
        end = 0
        for kind, own in groupby(dense, _kind):
            start, end = end, self._place(own, end)
            self._dense_jobs += [(kind, piece) for piece in _pieces(start, end, _JOB_VALUES)]
        self._gradients = aligned([end], make=np.zeros)
        self._size = self._place(self._tables, end)
        self._flat_moments = [np.zeros(self._size, np.float32) for _ in options.moment_names]
        self._moments = {g: self._views(flat, parameters) for g, flat in zip(options.moment_names, self._flat_moments)}
        self._dense = sorted(self._views(self._gradients, dense).items(), key=lambda item: -item[1].size)
        self._weights: np.ndarray | None = None
        self._lent = lent
        self._has_moments: dict[str, np.ndarray] = {}  # of each table's rows

    def _place(self, parameters: Iterable[Parameter], start: int) -> int:
        for parameter in parameters:
            self._places[parameter] = start
            start += parameter.size + -parameter.size % (ALIGNMENT // 4)
        return start

    def _views(self, flat: np.ndarray, parameters: Iterable[Parameter]) -> dict[str, np.ndarray]:
        return {p.name: flat[self._places[p] :][: p.size].reshape(p.shape) for p in parameters}

    def moments(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        return iter(self._moments[group].items())

    def set_moment(self, group: str, name: str, value: np.ndarray) -> None:
        self._moments[group][name][...] = value
        self._has_moments.pop(name, None)

    def weights_replaced(self) -> None:
        self._weights = None

    def _assign(self, name: str, value: np.ndarray) -> None:
        variable = self._variables[name]
        variable.assign(on_device(as_tensor(value), variable.device), read_value=False)

    def _own_weights(self) -> np.ndarray:
        if self._weights is None:
            self._weights = aligned([self._size], make=np.zeros)
            for name, view in self._views(self._weights, self._places).items():
                view[...] = np.asarray(self._variables[name].value())
                self._assign(name, view)
                assert np.may_share_memory(view, np.asarray(self._variables[name].value()))
            return_freed_memory()
        return self._weights

    def _share_out(self, jobs: Iterable[Callable[[], Any]]) -> list[Any]:
        """The results, in no particular order."""
        waiting, results = deque(jobs), []

        def work() -> None:
            while True:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                results.append(job())

        helpers = [self._threads.submit(work) for _ in range(self._lanes - 1)]
        try:
            work()
        finally:
            waiting.clear()
            wait(helpers)
        for helper in helpers:
            helper.result()
        return results

    def totals(self, sums: Sequence[GradientSum]) -> dict[str, Any]:
        """Valid until the next call."""
        # The largest first, so that all threads finish together.
        jobs = [partial(_table_total, table, sums) for table in self._tables]
        totals = dict(self._share_out([*jobs, *(partial(_dense_total, *item, sums) for item in self._dense)]))
        return {parameter.name: totals[parameter.name] for parameter in self._places}

    def _take_in(self, gradients: Mapping[str, Any]) -> None:
        for name, own in self._dense:
            if gradients[name] is not own:  # summed over workers
                own[...] = np.asarray(gradients[name])

    def norm(self, gradients: Mapping[str, Any]) -> float:
        self._take_in(gradients)
        parts = [self._gradients[piece] for _, piece in self._dense_jobs]
        parts += [gradients[table.name].values.ravel() for table in self._tables]
        # fsum is exact, and so the same in any order.
        return math.sqrt(math.fsum(self._share_out(partial(update_kernels.sum_of_squares, part) for part in parts)))

    def apply(
        self, gradients: dict[str, Any], *, factor: float, rates: tuple[float, float], count: int, update: int
    ) -> None:
        self._take_in(gradients)
        of_kind = partial(update_kernels.adamw_scalars, self._options, factor=factor, count=count)
        scalars = {kind: of_kind(rate=rates[kind[0]], decays=kind[1]) for kind in set(map(_kind, self._places))}
        if self._lent:
            largest_first = sorted(self._places, key=lambda parameter: -parameter.size)
            self._share_out(partial(self._update_copy, p, gradients[p.name], scalars[_kind(p)]) for p in largest_first)
            return
        weights, jobs = self._own_weights(), []
        for table, own in zip(self._tables, self._views(weights, self._tables).values()):
            jobs += [*self._table_jobs(table, gradients[table.name], scalars[_kind(table)], own)]
        state = self._gradients, weights, *self._flat_moments
        for kind, piece in self._dense_jobs:
            jobs.append(partial(update_kernels.adamw, scalars[kind], *(array[piece] for array in state)))
        self._share_out(jobs)

    def _update_copy(self, parameter: Parameter, gradient: Any, scalars: np.ndarray) -> None:
        weights = aligned(parameter.shape)
        weights[...] = np.asarray(self._variables[parameter.name].value())
        if parameter in self._tables:
            for job in self._table_jobs(parameter, gradient, scalars, weights):
                job()
        else:
            own = slice(self._places[parameter], self._places[parameter] + parameter.size)
            update_kernels.adamw(scalars, self._gradients[own], weights.ravel(), *(m[own] for m in self._flat_moments))
        self._assign(parameter.name, weights)

    def _table_jobs(
        self, table: Parameter, gradient: tf.IndexedSlices, scalars: np.ndarray, weights: np.ndarray
    ) -> Iterator[Callable[[], None]]:
        means, squares = (moments[table.name] for moments in self._moments.values())
        if table.name not in self._has_moments:
            self._has_moments[table.name] = np.logical_or(means.any(1), squares.any(1))
        places = np.full(len(weights), -1, np.int64)
        places[gradient.indices] = np.arange(len(gradient.indices))
        for piece in _pieces(0, len(weights), _JOB_VALUES // table.shape[1]):
            own = (array[piece] for array in (places, self._has_moments[table.name], weights, means, squares))
            yield partial(update_kernels.adamw_on_table, scalars, gradient.values, *own)


def _take_slices(name: str, sums: Sequence[GradientSum]) -> list[tuple[np.ndarray, np.ndarray]]:
    slices = [piece for own in sums for piece in own.sparse.pop(name, ())]
    return [(np.asarray(rows), np.asarray(indices, np.int64)) for rows, indices in slices]


def _table_total(table: Parameter, sums: Sequence[GradientSum]) -> tuple[str, tf.IndexedSlices]:
    slices = _take_slices(table.name, sums)
    read = np.unique(np.concatenate([indices for _, indices in slices]))
    total = np.zeros((len(read), table.shape[1]), np.float32)
    for rows, indices in slices:
        rowwise.add_rows(rows, np.searchsorted(read, indices), total)
    return table.name, tf.IndexedSlices(total, read, np.array(table.shape))


def _dense_total(name: str, total: np.ndarray, sums: Sequence[GradientSum]) -> tuple[str, np.ndarray]:
    if not take_array(name, sums, total):
        total.fill(0)
    for own in sums:
        if name in own.dense:
            total += np.asarray(own.dense.pop(name))
    for rows, indices in _take_slices(name, sums):
        rowwise.add_rows(rows, indices, total)
    return name, total
