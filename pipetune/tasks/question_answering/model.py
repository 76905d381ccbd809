"""A pretrained encoder that finds answers: what training, `predict` and `evaluate` share."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.schemas.questions import Question
from pipetune.data_utils.tokens.boundaries import trimmed
from pipetune.data_utils.tokens.windows import Windows
from pipetune.model.blocks import Block
from pipetune.model.numpy_ops import NumpyOps
from pipetune.model.token_heads import answer_blocks
from pipetune.tasks.question_answering.collator import AnsweringCollator
from pipetune.tasks.windowed import WindowedEncoder
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

PURPOSE = "QuestionAnswering"
USUAL_LENGTH = 384
USUAL_ANSWER_LENGTH = 30


class Candidate(NamedTuple):
    """The best span of a context, and how it compares with giving no answer."""

    start: int
    end: int
    probability: float  # of its start, times that of its end, within its window
    null_answer_margin: float  # the logits of no answer, less the span's
    probability_of_none: float


class Answer(NamedTuple):
    """No answer is an empty text, without offsets."""

    text: str
    start: int | None
    end: int | None
    score: float


_NOTHING = Candidate(0, 0, 0.0, np.inf, 1.0)  # of a context without tokens


@dataclass(frozen=True)
class AnsweringModel:
    """A span's logits are those of its start and its end, summed. A window's first token stands for no answer."""

    encoder: WindowedEncoder
    max_answer_length: int
    threshold: float | None  # of `null_answer_margin`; with None there is always an answer

    @property
    def blocks(self) -> list[Block]:
        return answer_blocks(self.encoder.config)

    def logits(self, windows: Windows, engine: InferenceEngine) -> np.ndarray:
        return self.encoder.logits(windows, AnsweringCollator(windows.examples), self.blocks[-1], engine)

    def _best_span(self, logits: np.ndarray) -> tuple[float, int, int]:
        """Returns the best span's summed logits, first token and last token, from logits [tokens, 2]."""
        longest = min(self.max_answer_length, len(logits))
        ends = np.pad(logits[:, 1], (0, longest - 1), constant_values=-np.inf)
        sums = logits[:, :1] + np.lib.stride_tricks.sliding_window_view(ends, longest)  # [first, length - 1]
        first, further = divmod(int(sums.argmax()), longest)
        return float(sums[first, further]), first, first + further

    def _candidate(self, context: str, windows: Windows, number: int, logits: np.ndarray) -> Candidate:
        tokens, spans, nones = windows.tokens[number], [], []
        if not len(tokens):
            return _NOTHING
        for window in windows.by_text[number]:
            window_logits = logits[windows.examples.span(window.example, 0)]
            probabilities, lead = NumpyOps().softmax(window_logits.T), window.lead
            total, first, last = self._best_span(window_logits[lead : lead + len(window.tokens)])
            probability = probabilities[0, lead + first] * probabilities[1, lead + last]
            spans.append((total, window.tokens[first], window.tokens[last], float(probability)))
            nones.append((float(window_logits[0].sum()), float(probabilities[:, 0].prod())))
        # A window that lacks the answer rightly says none, so the one that is least sure of none counts.
        (total, first, last, probability), (none, probability_of_none) = max(spans), min(nones)
        start, end = trimmed(context, int(tokens[first, 0]), int(tokens[last, 1]))
        return Candidate(start, end, probability, none - total, probability_of_none)

    def candidates(self, questions: Sequence[Question], windows: Windows, logits: np.ndarray) -> list[Candidate]:
        return [self._candidate(question.context, windows, row, logits) for row, question in enumerate(questions)]

    def scored_rows(self, is_blank: Sequence[bool]) -> list[int]:
        """Returns the rows to score. If the model always answers, an empty cell among answers is a missing label."""
        skips_blanks = self.threshold is None and not all(is_blank)
        return [row for row, blank in enumerate(is_blank) if not (blank and skips_blanks)]

    def answer(self, question: Question, candidate: Candidate) -> Answer:
        start, end, probability, null_answer_margin, probability_of_none = candidate
        if start == end or (self.threshold is not None and null_answer_margin > self.threshold):
            return Answer("", None, None, round(probability_of_none, 6))
        return Answer(question.context[start:end], start, end, round(probability, 6))


def warn_of_blank_answers(count: int, source: str) -> None:
    if count:
        log.warning(
            "%s has %s, left out of the scores as unlabelled, since this model always answers. Write [] for a "
            "question that has no answer",
            source,
            counted(count, "empty answer"),
        )


def encode(encoder: WindowedEncoder, questions: Sequence[Question]) -> Windows:
    return encoder.encode([each.context for each in questions], [each.question for each in questions])
