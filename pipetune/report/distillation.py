"""A student beside its teacher, for the report and the terminal."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from pipetune.utilities.analysis import ReportTable

_MEASURES = {
    "parameters": "parameters",
    "megabytes": "megabytes in float32",
    "rows_per_second": "rows a second on this machine's CPU",
}


def side_by_side(results: Mapping[str, Any], metric_names: Sequence[str]) -> ReportTable | None:
    """Returns the table for a run that had a teacher. `results` is the content of results.json."""
    teacher = results.get("teacher")
    if not teacher:
        return None
    rows = []
    for split in [name for name in teacher if name not in _MEASURES]:
        rows += [[f"{split} {name}", results[split][name], teacher[split][name]] for name in metric_names[:2]]
    rows += [[title, results["student"][name], teacher[name]] for name, title in _MEASURES.items()]
    return ReportTable("Student and teacher", ["", "student", "teacher"], rows)
