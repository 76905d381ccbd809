"""Greedy and beam search. Both return each source's token ids, without the end token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

_FINISHED_SHARE = 0.125  # at which greedy search drops finished rows; copying the cache costs a part of a step


@dataclass(frozen=True)
class Search:
    step: Callable[[Any, np.ndarray, int], tuple[np.ndarray, np.ndarray, Any]]  # as `T5Decoder.step`
    select: Callable[..., Any]
    start_id: int
    end_id: int
    max_length: int  # with the end token

    def greedy(self, cache: Any, count: int) -> list[list[int]]:
        outputs: list[list[int]] = [[] for _ in range(count)]
        sources, tokens, is_open = np.arange(count), np.full(count, self.start_id), np.ones(count, bool)
        for _ in range(self.max_length):
            best, _, cache = self.step(cache, tokens, 1)
            tokens = best[:, 0]
            is_open &= tokens != self.end_id
            for source, token in zip(sources[is_open], tokens[is_open].tolist()):
                outputs[source].append(token)
            if not is_open.any():
                break
            if 1 - is_open.mean() >= _FINISHED_SHARE:
                cache = self.select(cache, np.flatnonzero(is_open))
                sources, tokens, is_open = sources[is_open], tokens[is_open], is_open[is_open]
        return outputs

    def beam(self, cache: Any, count: int, beams: int) -> list[list[int]]:
        """As `generate` does it by default: the mean log-probability ranks finished texts."""
        finished: list[list[tuple[float, list[int]]]] = [[] for _ in range(count)]
        sources = np.arange(count)
        cache = self.select(cache, sources.repeat(beams))
        texts = np.full((count * beams, 1), self.start_id)
        totals = np.tile([0, *[-np.inf] * (beams - 1)], count)  # the beams begin alike, so only one may speak
        for length in range(1, self.max_length + 1):
            best, scores, cache = self.step(cache, texts[:, -1], 2 * beams)
            sums = (totals[:, None] + scores).reshape(len(sources), -1)
            order = np.argsort(-sums, 1, kind="stable")[:, : 2 * beams]  # at most half of these end
            sums, tokens = (np.take_along_axis(a.reshape(len(sources), -1), order, 1) for a in (sums, best))
            parents = order // best.shape[1] + beams * np.arange(len(sources))[:, None]
            ends = (tokens == self.end_id) | (length == self.max_length)
            for index, rank in zip(*np.nonzero(ends[:, :beams])):
                text = [*texts[parents[index, rank], 1:].tolist(), int(tokens[index, rank])]
                finished[sources[index]].append((sums[index, rank] / length, [t for t in text if t != self.end_id]))

            going = np.argsort(ends, 1, kind="stable")[:, :beams]
            sums, tokens, parents = (np.take_along_axis(a, going, 1) for a in (sums, tokens, parents))
            bars = [sorted([-np.inf] * beams + [score for score, _ in finished[source]])[-beams] for source in sources]
            is_open = sums[:, 0] / length > bars
            if length == self.max_length or not is_open.any():
                break
            rows, sources, totals = parents[is_open].ravel(), sources[is_open], sums[is_open].ravel()
            texts = np.concatenate([texts[rows], tokens[is_open].reshape(-1, 1)], 1)
            cache = self.select(cache, rows, same_sources=is_open.all())
        return [max(own, key=lambda entry: entry[0], default=(0, []))[1] for own in finished]
