"""Training pairs: for each query in turn, a relevant candidate and one of the others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from pipetune.data_utils.schemas.ranking import Candidates, Qrels
from pipetune.utilities.arithmetic import ceil_div
from pipetune.utilities.errors import UserError


@dataclass(frozen=True)
class PairSampler:
    """A `Sampler` of the examples of a `RankingCollator` that is `paired`."""

    queries: Sequence[tuple[list[int], list[int]]]  # the relevant candidates of each, and the others
    part_starts: np.ndarray  # [candidates + 1], as `CandidateParts.starts`
    epoch_size: int
    without_relevant: int
    without_other: int

    @classmethod
    def of(cls, candidates: Candidates, part_starts: np.ndarray, qrels: Qrels, epoch_size: int) -> PairSampler:
        """A candidate that nobody judged counts as not relevant."""
        by_query: dict[str, tuple[list[int], list[int]]] = {}
        for index, (query, document) in enumerate(candidates.pairs):
            relevant, others = by_query.setdefault(query, ([], []))
            (relevant if qrels.get(query, {}).get(document, 0) > 0 else others).append(index)
        usable = [kinds for kinds in by_query.values() if all(kinds)]
        no_relevant = sum(not relevant for relevant, _ in by_query.values())
        no_other = sum(not others for _, others in by_query.values())
        if not usable:
            raise UserError(
                f"No query in {candidates.path} can be trained on: {no_relevant:,} have no relevant candidate, and "
                f"{no_other:,} have no other. Check that --qrels uses the same ids, and list both kinds."
            )
        return cls(usable, part_starts, epoch_size, no_relevant, no_other)

    def draw(self, random: np.random.RandomState) -> np.ndarray:
        passes = ceil_div(self.epoch_size, len(self.queries))
        turns = np.concatenate([random.permutation(len(self.queries)) for _ in range(passes)])[: self.epoch_size]
        pairs = np.array([[kind[random.randint(len(kind))] for kind in self.queries[turn]] for turn in turns], np.int64)
        parts = self.part_starts[pairs]
        # A document that is too long for one micro-batch takes part with another of its parts each time.
        part_counts = self.part_starts[pairs + 1] - parts
        if part_counts.max() > 1:
            parts = parts + random.randint(part_counts)
        return parts[:, 0] * self.part_starts[-1] + parts[:, 1]
