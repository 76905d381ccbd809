"""Lets several batches share one engine in short turns, so that a long one holds up no other."""

from __future__ import annotations

import threading
from itertools import islice
from typing import Any, Callable, Hashable, Iterable, Iterator, Sequence

from pipetune.backends.engine import InferenceEngine, Outputs, Runner
from pipetune.data_utils.batching.batches import Batching, MicroBatch
from pipetune.utilities.arithmetic import ceil_div


class Abandoned(Exception):
    """Ends a batch whose callers have all gone."""


def tokens_per_round(batching: Batching) -> int:
    """Returns the tokens of one micro-batch for each core or device."""
    shape = batching.shape
    each = shape.rows * shape.length if shape else batching.prediction_tokens
    return batching.replicas * each


class SharedEngine:
    """An engine that takes turns in order of arrival. A turn has about `turn_tokens`."""

    def __init__(self, engine: InferenceEngine, turn_tokens: int) -> None:
        self.engine = engine
        rounds = ceil_div(turn_tokens, tokens_per_round(engine.batching))
        self.micro_batches_per_turn = rounds * engine.batching.replicas
        self._turn_ended = threading.Condition()  # a plain lock would not keep the order
        self._tickets = 0
        self._ticket_in_turn = 0

    def in_turn(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Waits for the calls that came earlier, and then calls the function."""
        with self._turn_ended:
            ticket = self._tickets
            self._tickets += 1
            self._turn_ended.wait_for(lambda: self._ticket_in_turn == ticket)
        try:
            return function(*arguments)
        finally:
            with self._turn_ended:
                self._ticket_in_turn += 1
                self._turn_ended.notify_all()


class EngineForBatch(InferenceEngine):
    """One batch's use of a `SharedEngine`. It raises `Abandoned` at the first turn after the batch is not wanted."""

    def __init__(self, shared: SharedEngine, is_wanted: Callable[[], bool]) -> None:
        self.batching = shared.engine.batching
        self._shared = shared
        self._is_wanted = is_wanted

    def _check_wanted(self) -> None:
        if not self._is_wanted():
            raise Abandoned

    def _predict_now(self, batches: list[MicroBatch]) -> list[tuple[MicroBatch, Outputs]]:
        self._check_wanted()
        return list(self._shared.engine.predict(batches))

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        remaining = iter(batches)
        while turn := list(islice(remaining, self._shared.micro_batches_per_turn)):
            yield from self._shared.in_turn(self._predict_now, turn)

    def run_step(self, runner: Runner, *arguments: Any) -> Any:
        """Runs one step of generation. A CPU's runners work side by side, and share the cores themselves."""
        self._check_wanted()
        if self._shared.engine.is_thread_safe:
            return runner(*arguments)
        return self._shared.in_turn(runner, *arguments)

    def runners(self) -> Sequence[Runner]:
        return [_RunnerForBatch(self, runner) for runner in self._shared.in_turn(self._shared.engine.runners)]


class _RunnerForBatch(Runner):
    def __init__(self, engine: EngineForBatch, runner: Runner) -> None:
        self.dtype = runner.dtype
        self.compiles_shapes = runner.compiles_shapes
        self._engine = engine
        self._runner = runner

    def __call__(self, function: Callable[..., Any], config: Hashable, *inputs: Any) -> Any:
        return self._engine.run_step(self._runner, function, config, *inputs)
