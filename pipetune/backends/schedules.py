"""The order in which each stage works through an update's micro-batches.

With three stages and four micro-batches (digits are forward passes, letters the matching backward ones):

    fill_drain  0 1 2 3 . . . . d c b a      1f1b  0 1 2 . . a 3 b . c . d      sequential  0 . . . . a 1 ...
                . 0 1 2 3 . . d c b a .            . 0 1 . a 2 b 3 c . d .                  . 0 . . a . . ...
                . . 0 1 2 3 d c b a . .            . . 0 a 1 b 2 c 3 d . .                  . . 0 a . . . ...

Every schedule drains before the weights change, so all of them give the gradient of plain accumulation.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

FORWARD = "forward"
BACKWARD = "backward"
MICRO_BATCHES_PER_STAGE = 4  # keeps a pipeline's idle share near a fifth


class Step(NamedTuple):
    """One pass of one micro-batch through a stage."""

    kind: str  # FORWARD or BACKWARD
    micro_batch: int


def in_flight(schedule: str, stage: int, stages: int, micro_batches: int) -> int:
    """The most micro-batches whose activations the stage holds at once."""
    return min(micro_batches, {"fill_drain": micro_batches, "1f1b": stages - stage, "sequential": 1}[schedule])


def steps(schedule: str, stage: int, stages: int, micro_batches: int) -> list[Step]:
    """Returns both passes of every micro-batch, in the order in which this stage runs them."""
    if schedule == "fill_drain":
        forward = [Step(FORWARD, index) for index in range(micro_batches)]
        return forward + [Step(BACKWARD, index) for index in reversed(range(micro_batches))]
    ahead = in_flight(schedule, stage, stages, micro_batches)
    order = [Step(FORWARD, index) for index in range(ahead)]
    for index in range(micro_batches):
        order.append(Step(BACKWARD, index))
        if index + ahead < micro_batches:
            order.append(Step(FORWARD, index + ahead))
    return order


def _source(stage: int, step: Step) -> int:
    """The stage whose result a step needs."""
    return stage - 1 if step.kind == FORWARD else stage + 1


def in_order(schedule: str, stages: int, micro_batches: int) -> Iterator[tuple[int, Step]]:
    """Yields every stage's steps as (stage, step), each after the one whose result it needs."""
    waiting = [steps(schedule, stage, stages, micro_batches)[::-1] for stage in range(stages)]
    done: set[tuple[int, Step]] = set()
    while any(waiting):
        for stage, left in enumerate(waiting):
            if left and (_source(stage, left[-1]) in (-1, stages) or (_source(stage, left[-1]), left[-1]) in done):
                done.add((stage, left[-1]))
                yield stage, left.pop()


def idle_fractions(schedule: str, costs: Sequence[float], micro_batches: int) -> list[float]:
    """Each stage's idle share of an update, if a forward pass takes its cost and a backward pass twice that."""
    clocks = [0.0] * len(costs)
    finished: dict[tuple[int, Step], float] = {}
    for stage, step in in_order(schedule, len(costs), micro_batches):
        ready = finished.get((_source(stage, step), step), 0)
        clocks[stage] = max(clocks[stage], ready) + costs[stage] * (1 if step.kind == FORWARD else 2)
        finished[stage, step] = clocks[stage]
    return [max(0.0, 1 - 3 * micro_batches * cost / max(clocks)) for cost in costs]
