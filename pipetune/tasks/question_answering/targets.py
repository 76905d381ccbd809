"""Where each training window's answer is, in tokens."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from pipetune.data_utils.schemas.questions import Question, answer_span
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.tokens.offsets import covering
from pipetune.data_utils.tokens.windows import Windows


class Targets(NamedTuple):
    """The training targets of some questions' windows."""

    answers: np.ndarray  # int32 [windows, 2]: the first and the last token, or 0 and 0 for none
    usable: (
        np.ndarray
    )  # the windows to train on. One that would wrongly teach that there is no answer is not among them
    lengths: list[int]  # of the answers


def find_targets(questions: Sequence[Question], windows: Windows, tally: Tally) -> Targets:
    answers, usable, lengths = np.zeros((len(windows.examples), 2), np.int32), [], []
    for question, tokens, question_windows in zip(questions, windows.tokens, windows.by_text):
        if question.answers:
            span = answer_span(question, tally)
            if span is None:
                continue
            answer = covering(tokens, *span)
            holding = [
                window
                for window in question_windows
                if answer and answer[0] in window.tokens and answer[-1] in window.tokens
            ]
            if not holding:
                problem = "whose answer no window holds whole, left out of training; a larger --doc-stride helps"
                tally.add("question", problem, question.place)
                continue
            for window in holding:
                answers[window.example] = np.array([answer[0], answer[-1]]) + window.lead - window.tokens.start
            lengths.append(len(answer))
        usable += [window.example for window in question_windows]
    return Targets(answers, np.array(usable, np.int64), lengths)
