"""The options of `pipetune tune`, beside those of the run that it tunes."""

# Pydantic evaluates these annotations at run time, on Python 3.8 too, so they use the `typing` spellings.
# ruff: noqa: UP045

from __future__ import annotations

from typing import Optional

from pydantic import PositiveInt

from pipetune.options.fields import Recipe, Section

DEFAULT_TRIALS = 12


class TuneOptions(Section):
    """How long to search."""

    trials: Optional[PositiveInt] = Recipe(
        None, f"Settings to try, the defaults first. Unset: {DEFAULT_TRIALS}, or as many as a resumed search had."
    )
