"""Cells that mean that a row has no label."""

from __future__ import annotations

import re
from typing import Callable, Collection, Mapping

from pipetune.data_utils.readers.cells import as_number
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.schemas.usual_names import names
from pipetune.utilities.wording import counted, quoted

_MINUS_ONE = names("-1 -1.0 -1,0")
_SIGNS = names("- -- --- – — ? ?? ??? _ .") | _MINUS_ONE
# These are also names of real classes, so they count only among numbers, or in a test file with nothing else.
_WORDS = names("none null nan na n/a #n/a unknown unk unlabeled unlabelled hidden tbd")
_GAPS = names("n/a nan <na>")  # as programs fill a gap, and as few people name a class
_CODES = names("99 999 9999 -9 -99 -100 -999")  # for a missing value, in surveys and in PyTorch
_HIGHEST_BESIDE_A_CODE = 20
# What a spreadsheet shows for a formula that failed, in English and in other languages.
_SPREADSHEET_ERROR = re.compile(r"#(?:N/[ABD]|NV|Н/Д|[¡¿]?[A-ZÀ-ÞА-Я][A-ZÀ-ÞА-Я_/0]+[!?])|Err:\d{3}")
_RARE = 0.2
_RARE_FOR_A_NUMBER = 0.05
_RARE_ON_A_SCALE = 0.1


def may_mean_no_label(cell: str) -> bool:
    """Returns whether a label cell is empty, or holds a usual missing-label value."""
    return not cell or cell in _SIGNS or cell.casefold() in _GAPS or bool(_SPREADSHEET_ERROR.fullmatch(cell))


def _minus_one_is_missing(share: float, numbers: list[float]) -> bool | None:
    if not numbers:
        return True if share <= _RARE else None
    if numbers[0] < 0 or (numbers == [0, 1] and share > _RARE_ON_A_SCALE):
        return False  # it is a point on a scale
    counts_from_zero = len(numbers) > 2 and numbers == list(range(len(numbers)))
    return True if counts_from_zero and share <= _RARE_FOR_A_NUMBER else None


def _verdicts_among_numbers(counts: Mapping[str, int], cells: list[str]) -> dict[str, bool | None]:
    """Where the classes are whole numbers, a rare word or a code such as 99 stands out."""
    numbers = {number for cell in cells if cell not in _CODES and (number := as_number(cell)) is not None}
    words = [cell for cell in cells if not re.search(r"\d|^(true|false)$", cell, re.IGNORECASE)]
    if len(numbers) <= max(1, len(words)) or not all(number.is_integer() for number in numbers):
        return {}
    codes = _CODES.intersection(cells) if min(numbers) >= 0 and max(numbers) < _HIGHEST_BESIDE_A_CODE else ()
    rare = [cell for cell in [*words, *sorted(codes)] if counts[cell] <= _RARE * sum(counts.values())]
    return {**dict.fromkeys(rare), **{word: True for word in words if word.casefold() in _WORDS}}


def _verdicts(counts: Mapping[str, int]) -> dict[str, bool | None]:
    """Returns, for each cell that may be a missing label, whether it is one, or None if that is unclear."""
    verdicts: dict[str, bool | None] = dict.fromkeys(filter(_SPREADSHEET_ERROR.fullmatch, counts), True)
    others = [cell for cell in counts if cell not in _SIGNS and cell not in verdicts]
    if len(others) < 2 or not all(any(map(str.isalnum, cell)) for cell in others):
        return verdicts  # `+`, `-` and `0` are a scale
    numbers = sorted({number for number in map(as_number, others) if number is not None})
    total = sum(counts.values())
    for cell in sorted(_SIGNS.intersection(counts)):
        share = counts[cell] / total
        verdicts[cell] = _minus_one_is_missing(share, numbers) if cell in _MINUS_ONE else share <= _RARE or None
    if not numbers:
        return {
            **verdicts,
            **{cell: None for cell in others if cell.casefold() in _GAPS and counts[cell] <= _RARE * total},
        }
    return {**verdicts, **_verdicts_among_numbers(counts, others)}


def sure_values(counts: Mapping[str, int], is_known: Callable[[str], bool]) -> list[str]:
    """Returns the cells that plainly mean no label. `is_known` tells the labels that a model already has."""
    return [cell for cell, is_missing in _verdicts(counts).items() if is_missing and not is_known(cell)]


def stop_if_unsure(
    counts: Mapping[str, int], is_known: Callable[[str], bool], spec: ReadSpec, locate: Callable[[str], str]
) -> None:
    """Stops at a cell that could be a label as well as the lack of one."""
    sure = sure_values(counts, is_known)
    unsure = [cell for cell, is_missing in _verdicts(counts).items() if is_missing is None and not is_known(cell)]
    if unsure:
        cell = unsure[0]
        spec.doubt(
            f"{locate(cell)}: {quoted(cell)} ({counted(counts[cell], 'row')}) is unlike the other labels",
            {"If it means no label": {"no_label": [*sure, *unsure]}, "If it is a label": {"no_label": sure}},
        )


def are_placeholders(cells: Collection[str], known: Mapping[str, int], detects_missing_values: bool) -> bool:
    """Returns whether a test file's label cells all mean no label. `known` counts the labelled files' cells."""
    classes = known.keys() - (sure_values(known, lambda _: False) if detects_missing_values else ())
    if classes and set(cells) in ({"0"}, {"0.0"}):  # a placeholder, unless the classes are numbers or truth values
        return not any(re.search(r"\d|^(true|false)$", name, re.IGNORECASE) for name in classes)
    return all(cell.casefold() in _SIGNS | _WORDS and cell not in classes for cell in cells)
