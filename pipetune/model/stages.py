"""Assigns a model's blocks to pipeline stages: as a config lists them, or balanced by cost."""

from __future__ import annotations

from functools import lru_cache
from itertools import groupby
from typing import Callable, List, Sequence

from pipetune.model.blocks import Block
from pipetune.options.aliases import block_aliases
from pipetune.utilities.errors import UserError, suggestion

Stages = List[List[Block]]


def _units(blocks: Sequence[Block]) -> Stages:
    """Each block that a config can name, with the nameless ones that stay with it."""
    units: Stages = []
    for block in blocks:
        if block.kind is None:
            units[-1].append(block)
        else:
            units.append([block])
    return units


def most_stages(blocks: Sequence[Block]) -> int:
    return len(_units(blocks))


def describe(blocks: Sequence[Block]) -> str:
    runs = [(kind, len(list(run))) for kind, run in groupby(block.kind for block in blocks if block.kind)]
    return ", ".join(f"{count} x {kind}" if count > 1 else str(kind) for kind, count in runs)


def assign(blocks: Sequence[Block], listed: Sequence[Sequence[str]]) -> Stages:
    """Each block goes to the first stage that still has a mention of its kind; order within a stage is free."""
    units = _units(blocks)
    kinds = [str(unit[0].kind) for unit in units]
    aliases = block_aliases(listed)
    mentions = [[kind for kind in (aliases.get(name, name) for name in stage) if kind] for stage in listed]
    advice = f"The model's blocks are: {describe(blocks)}. List those in order, or give a number of stages."
    everything = [kind for stage in mentions for kind in stage]
    for kind in everything:
        if kind not in kinds:
            raise UserError(f"pipeline.stages names the unknown block '{kind}'.{suggestion(kind, kinds)} {advice}")
    for kind in dict.fromkeys(kinds):
        if everything.count(kind) < kinds.count(kind):
            raise UserError(
                f"pipeline.stages lists '{kind}' {everything.count(kind)} times, but the model has "
                f"{kinds.count(kind)}. {advice}"
            )

    stages: Stages = [[] for _ in listed]
    previous = 0
    for kind, unit in zip(kinds, units):
        index = next(index for index, left in enumerate(mentions) if kind in left)
        if index < previous:
            raise UserError(f"pipeline.stages puts '{kind}' in stage {index}, before the block that feeds it. {advice}")
        mentions[index].remove(kind)
        stages[index] += unit
        previous = index
    for index, stage in enumerate(stages):
        if not stage:
            raise UserError(f"Stage {index} of pipeline.stages is left with no block. {advice}")
    return stages


def balance(
    blocks: Sequence[Block], count: int, excess: Callable[[int, Sequence[Block]], float] = lambda *_: 0
) -> Stages:
    """The split into `count` stages with the cheapest slowest stage, among those that fit in memory.

    `excess(stage, blocks)` is how far those blocks overrun that stage's memory. If no split fits, the nearest wins.
    """
    units = _units(blocks)
    if count > len(units):
        raise UserError(
            f"pipeline.stages asks for {count} stages, but the model has {len(units)} blocks ({describe(blocks)}). "
            f"Ask for at most {len(units)}."
        )

    @lru_cache(maxsize=None)
    def best(stage: int, start: int) -> tuple[float, float, float, tuple[int, ...]]:
        """Returns (worst excess, worst cost, sum of squared costs, ends of stages) from the unit `start` on."""
        if stage == count:
            return 0, 0, 0, ()
        last_end = len(units) - (count - stage - 1)
        candidates = []
        for end in range(last_end if stage == count - 1 else start + 1, last_end + 1):
            members = [block for unit in units[start:end] for block in unit]
            cost = sum(block.flops_per_token for block in members)
            rest_excess, rest_cost, rest_squares, ends = best(stage + 1, end)
            worst_excess = max(excess(stage, members), rest_excess)
            candidates.append((worst_excess, max(cost, rest_cost), cost**2 + rest_squares, (end, *ends)))
        return min(candidates)

    *_, ends = best(0, 0)
    return [[block for unit in units[start:end] for block in unit] for start, end in zip((0, *ends), ends)]
