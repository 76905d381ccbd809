"""Greedy and beam search with an engine's present weights, on each of its runners at once."""

from __future__ import annotations

import queue
from concurrent.futures import ThreadPoolExecutor
from typing import Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine, Runner
from pipetune.model import t5_decoding
from pipetune.model.families.t5 import T5Config
from pipetune.tasks.task import OnProgress
from pipetune.utilities.arithmetic import ceil_div
from pipetune.utilities.errors import TrainingError

MOST_ROWS, _MOST_SOURCE_TOKENS = 128, 8192  # of a batch, over all beams: each step reads every weight once
_MOST_CACHED_TOKENS = 32768  # that a batch may generate, over all beams
_FINISHED_SHARE = 0.125  # at which greedy search drops finished rows; copying the cache costs a part of a step
_FEWEST_PADDED_ROWS, _SHORTEST_PADDED = 8, 32


def _power_of_two(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _padded_shape(rows: int, length: int) -> tuple[int, int]:
    return _power_of_two(rows, _FEWEST_PADDED_ROWS), _power_of_two(length, _SHORTEST_PADDED)


class Decoder:
    """A batch of sources, and the cache of what has been generated for each row so far.

    For a runner that compiles each shape, rows and lengths are padded to powers of two, and the rows never shrink.
    """

    def __init__(self, run: Runner, config: T5Config, sources: Sequence[np.ndarray], limit: int) -> None:
        """It can make `limit` steps."""
        self._run, self.config, self._steps = run, config, 0
        self._decoding = t5_decoding.Decoding(config, run.dtype, window=limit if run.compiles_shapes else 0)
        self._rows, length = len(sources), max(map(len, sources))  # with any padding
        if run.compiles_shapes:
            self._rows, length = _padded_shape(self._rows, length)
        ids, is_real = np.zeros((self._rows, length), np.int32), np.zeros((self._rows, length), bool)
        for row, source in enumerate(sources):
            ids[row, : len(source)], is_real[row, : len(source)] = source, True
        self._cache: t5_decoding.Cache = run(t5_decoding.encode, self._decoding, ids, is_real)

    def _padded(self, values: np.ndarray) -> np.ndarray:
        return np.pad(values, (0, self._rows - len(values))).astype(np.int32)

    def step(self, tokens: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's `count` likeliest tokens after `tokens`, and their log-probabilities."""
        inputs = self._cache, self._padded(tokens), np.int32(self._steps)
        *results, past = self._run(t5_decoding.decode_step, self._decoding._replace(candidates=count), *inputs)
        self._cache, self._steps = self._cache._replace(past=past), self._steps + 1
        best, scores = (np.asarray(result)[: len(tokens)] for result in results)
        if np.isnan(scores).any():
            raise TrainingError("The model's outputs are not finite. Train it with a lower --lr.")
        return best, scores

    def keep(self, rows: np.ndarray, *, same_sources: bool = False) -> None:
        """`same_sources` says that each of `rows` has the source of the row whose place it takes."""
        self._rows = _power_of_two(len(rows), self._rows) if self._run.compiles_shapes else len(rows)
        (mask, sources, past), rows = self._cache, self._padded(rows)
        if not same_sources:
            (mask,), *sources = self._run(t5_decoding.take_rows, self._decoding, [(mask,), *sources], rows)
        self._cache = t5_decoding.Cache(mask, sources, self._run(t5_decoding.take_rows, self._decoding, past, rows))


def greedy_search(decoder: Decoder, count: int, max_length: int) -> list[list[int]]:
    outputs: list[list[int]] = [[] for _ in range(count)]
    sources, tokens, is_open = np.arange(count), np.full(count, decoder.config.start_id), np.ones(count, bool)
    for _ in range(max_length):
        best, _ = decoder.step(tokens, 1)
        tokens = best[:, 0]
        is_open &= tokens != decoder.config.end_id
        for source, token in zip(sources[is_open], tokens[is_open].tolist()):
            outputs[source].append(token)
        if not is_open.any():
            break
        if 1 - is_open.mean() >= _FINISHED_SHARE:
            decoder.keep(np.flatnonzero(is_open))
            sources, tokens, is_open = sources[is_open], tokens[is_open], is_open[is_open]
    return outputs


def beam_search(decoder: Decoder, count: int, max_length: int, beams: int) -> list[list[int]]:
    """Searches as transformers' `generate` does by default: the mean log-probability ranks finished texts."""
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in range(count)]
    sources, end_id = np.arange(count), decoder.config.end_id
    decoder.keep(sources.repeat(beams))
    texts = np.full((count * beams, 1), decoder.config.start_id)
    totals = np.tile([0, *[-np.inf] * (beams - 1)], count)  # the beams begin alike, so only the first is extended
    for length in range(1, max_length + 1):
        best, scores = decoder.step(texts[:, -1], 2 * beams)
        sums = (totals[:, None] + scores).reshape(len(sources), -1)
        order = np.argsort(-sums, 1, kind="stable")[:, : 2 * beams]  # at most half of these end
        sums, tokens = (np.take_along_axis(a.reshape(len(sources), -1), order, 1) for a in (sums, best))
        parents = order // best.shape[1] + beams * np.arange(len(sources))[:, None]
        ends = (tokens == end_id) | (length == max_length)
        for index, rank in zip(*np.nonzero(ends[:, :beams])):
            text = [*texts[parents[index, rank], 1:].tolist(), int(tokens[index, rank])]
            finished[sources[index]].append((sums[index, rank] / length, [t for t in text if t != end_id]))

        going_on = np.argsort(ends, 1, kind="stable")[:, :beams]
        sums, tokens, parents = (np.take_along_axis(a, going_on, 1) for a in (sums, tokens, parents))
        to_beat = [sorted([-np.inf] * beams + [score for score, _ in finished[source]])[-beams] for source in sources]
        is_open = sums[:, 0] / length > to_beat
        if length == max_length or not is_open.any():
            break
        rows, sources, totals = parents[is_open].ravel(), sources[is_open], sums[is_open].ravel()
        texts = np.concatenate([texts[rows], tokens[is_open].reshape(-1, 1)], 1)
        decoder.keep(rows, same_sources=is_open.all())
    return [max(hypotheses, key=lambda entry: entry[0], default=(0, []))[1] for hypotheses in finished]


def _search(decoder: Decoder, count: int, max_length: int, beams: int) -> list[list[int]]:
    return greedy_search(decoder, count, max_length) if beams == 1 else beam_search(decoder, count, max_length, beams)


def _batches(lengths: Sequence[int], limit: int, beams: int, threads: int) -> list[np.ndarray]:
    """Similar lengths together, the longest first, and at least one batch for each thread."""
    order, batches = np.argsort(-np.array(lengths), kind="stable"), []
    most_rows = min(MOST_ROWS, _MOST_CACHED_TOKENS // limit)
    most = max(1, min(most_rows // beams, ceil_div(len(order), 2 * threads if threads > 1 else 1)))
    while len(order):
        size = max(1, min(most, _MOST_SOURCE_TOKENS // (beams * lengths[order[0]])))
        batches.append(order[:size])
        order = order[size:]
    return batches


def generate(
    engine: InferenceEngine,
    config: T5Config,
    sources: Sequence[np.ndarray],
    limit: int,
    beams: int,
    on_progress: OnProgress,
) -> list[list[int]]:
    """Each source's output ids, without the end token. With that token they are at most `limit`."""
    runners = engine.runners()
    idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()
    for runner in runners:
        idle.put(runner)
    outputs: dict[int, list[int]] = {}

    def search(rows: np.ndarray) -> None:
        runner = idle.get()
        try:
            found = _search(Decoder(runner, config, [sources[row] for row in rows], limit), len(rows), limit, beams)
        finally:
            idle.put(runner)
        outputs.update(zip(rows.tolist(), found))
        on_progress(len(rows))

    with ThreadPoolExecutor(len(runners), thread_name_prefix="pipetune-generation") as threads:
        list(threads.map(search, _batches([len(source) for source in sources], limit, beams, len(runners))))
    return [outputs[row] for row in range(len(sources))]


def compile_ahead(engine: InferenceEngine, config: T5Config, lengths: Sequence[int], limit: int, beams: int) -> None:
    """Two steps of each program that `generate` would compile for sources of these lengths."""
    runners = engine.runners()
    shapes = [(1, 1)]  # (rows, length)
    if runners[0].compiles_shapes:
        sizes = [(len(rows), lengths[rows[0]]) for rows in _batches(lengths, limit, beams, len(runners))]
        distinct = {(_padded_shape(rows, n), _padded_shape(rows * beams, n)): (rows, n) for rows, n in sizes}
        shapes = list(distinct.values())
    for rows, length in shapes:
        decoder = Decoder(runners[0], config, [np.full(length, config.end_id)] * rows, limit)
        _search(decoder, rows, min(2, limit), beams)
        decoder.keep(np.arange(rows))  # as when some of the rows have ended
