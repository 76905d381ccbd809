"""Counts the kernels of a program that XLA has compiled for a GPU, from the text of its scheduled HLO."""

from __future__ import annotations

import re

_COMPUTATION = re.compile(
    r"^(?P<entry>ENTRY )?%?(?P<name>[\w.\-]+) [^\n]*\{\n(?P<body>.*?)^\}", re.MULTILINE | re.DOTALL
)
_OPERATION = re.compile(r" = .*? ([a-z][\w\-]*)\(")
_CALLED = re.compile(r"(?:body|condition|to_apply)=%?([\w.\-]+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
# These only name memory, or order other operations.
_WITHOUT_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "after-all", "add-dependency"}


def count_kernels(hlo: str, open_trips: int = 1) -> int:
    """Returns the fusions, library calls, copies and collectives that one launch of the program runs.

    A loop's body counts once for each trip, and `open_trips` times if the program's inputs decide their number.
    """
    computations = list(_COMPUTATION.finditer(hlo))
    bodies = {match["name"]: match["body"] for match in computations}

    def count(name: str) -> int:
        total = 0
        for line in bodies[name].splitlines():
            operation = _OPERATION.search(line)
            if operation is None or operation[1] in _WITHOUT_KERNEL or operation[1].endswith("-done"):
                continue
            if operation[1] == "while":
                known = _TRIP_COUNT.search(line)
                total += (int(known[1]) if known else open_trips) * sum(map(count, _CALLED.findall(line)))
            elif operation[1] == "call":
                total += sum(map(count, _CALLED.findall(line)))
            else:
                total += 1
        return total

    return count(next(match["name"] for match in computations if match["entry"]))
