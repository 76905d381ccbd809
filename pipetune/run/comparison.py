"""`pipetune compare`: the options in which runs differ, their scores, and whether a difference is more than noise."""

from __future__ import annotations

import json
import math
import os
import statistics
import textwrap
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, Iterator, Mapping, Sequence

from pipetune.run.significance import FEWEST_ROWS, FEWEST_SEEDS, Difference, Score, difference
from pipetune.run.stored_runs import CROSS_VALIDATION, StoredRun, read_runs
from pipetune.tasks.task import LOWER_IS_BETTER
from pipetune.utilities import terminal, wording
from pipetune.utilities.errors import UserError

_WIDEST_CELL = 40
_WIDEST_LINE = 110
_DATA_SOURCES = (
    "glue_task",
    "data.hub_dataset",
    "data.train_file",
    "data.validation_file",
    "data.label_column",
    "qrels",
    "valid_run",
)
_TEST_SOURCES = ("glue_task", "data.hub_dataset", "data.test_file", "data.label_column", "qrels", "test_run")


def _is_split_off(run: StoredRun, split: str) -> bool:
    """Returns True if a seed picked the split's rows from the run's data."""
    if split.startswith("test"):
        return False
    return split == CROSS_VALIDATION or not (run.options.data.validation_file or run.options.valid_run)


def _same_data(first: StoredRun, second: StoredRun, split: str) -> bool | None:
    """Returns whether two runs' scores on a split are of one data set, or None if too little is stored to say."""
    digests = [run.row_digests.get(split) for run in (first, second)]
    if all(digests) and digests[0] == digests[1]:
        return True
    is_test = split.startswith("test")
    sources = _TEST_SOURCES if is_test else _DATA_SOURCES
    has_same_sources = all(first.settings[name] == second.settings[name] for name in sources)
    if first.data_digest and second.data_digest and not is_test:
        if first.data_digest != second.data_digest:
            return False
        return True if has_same_sources else None  # that digest is of the texts, which another file may label anew
    if all(digests) and not (_is_split_off(first, split) or _is_split_off(second, split)):
        return False
    return None if has_same_sources else False


@dataclass
class Group:
    """Runs that differ only in their seed."""

    label: str
    runs: list[StoredRun]

    def admits(self, run: StoredRun) -> bool:
        """Returns True for a new seed of the same recipe and data. A seed that comes again is no new evidence."""

        def likeness(run: StoredRun) -> Any:
            return run.settings, run.finished, {split: list(scores) for split, scores in run.scores.items()}

        is_new_seed = all(run.options.seed != other.options.seed for other in self.runs)
        if not (is_new_seed and likeness(run) == likeness(self.runs[0])):
            return False
        # A file may have changed under its name.
        data_digests = {each.data_digest for each in [run, *self.runs] if each.data_digest}
        has_other_rows = any(_same_data(run, other, split) is False for other in self.runs for split in run.scores)
        return len(data_digests) <= 1 and not has_other_rows

    def same_data(self, other: Group, split: str) -> bool | None:
        """Returns whether two groups' scores on a split are of one data set, or None if too little is stored to say."""
        answers = {_same_data(run, other_run, split) for run in self.runs for other_run in other.runs}
        if True in answers:  # which then holds for all, since a group has one data set
            return True
        return False if False in answers else None

    def metrics(self, split: str) -> list[str]:
        return list(self.runs[0].scores.get(split, ()))

    def scores(self, split: str, metric: str) -> list[Score]:
        """Returns the runs' scores that are defined."""
        scores = [run.scores[split][metric] for run in self.runs if metric in self.metrics(split)]
        return [score for score in scores if math.isfinite(score.value)]


def _grouped(runs: Sequence[StoredRun]) -> list[Group]:
    groups: list[Group] = []
    for run in runs:
        group = next((group for group in groups if group.admits(run)), None)
        if group:
            group.runs.append(run)
        else:
            round_number, letter = divmod(len(groups), len(ascii_uppercase))
            groups.append(Group(f"{ascii_uppercase[letter]}{round_number or ''}", [run]))
    return groups


def _as_text(value: Any) -> str:
    if value is None or value == []:
        return "unset"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cells(values: Sequence[Any]) -> list[str]:
    """Long values lose the folder that they share, and then all but the part in which they begin to differ."""
    texts = [" ".join(_as_text(value).split()) for value in values]
    long = {text for text in texts if len(text) > _WIDEST_CELL}
    shared = os.path.commonprefix(list(long))  # noqa: RUF071, as not all are paths
    start = shared.rfind(os.sep) + 1 if len(long) > 1 else 0
    if len(shared) - start > _WIDEST_CELL - 10:
        start = len(shared) - (10 if len(long) > 1 else _WIDEST_CELL - 3)
    texts = [f"...{text[start:]}" if text in long and start else text for text in texts]
    return [terminal.printable(wording.shortened(text, _WIDEST_CELL)) for text in texts]


def _option_columns(groups: Sequence[Group]) -> dict[str, list[str]]:
    """The options that differ among the runs whose release had them, under the last part of their names."""
    runs = [group.runs[0] for group in groups]
    settings = [run.settings for run in runs]
    columns = {}
    for name in settings[0]:
        known = [values[name] for run, values in zip(runs, settings) if name not in run.unknown_options]
        if any(value != known[0] for value in known):
            cells = _cells([values[name] for values in settings])
            columns[name] = ["-" if name in run.unknown_options else cell for run, cell in zip(runs, cells)]
    endings = [name.rpartition(".")[2] for name in columns]
    return {
        ending if "_" in ending and endings.count(ending) == 1 else name: columns[name]
        for name, ending in zip(columns, endings)
    }


def _mean_and_spread(group: Group, split: str, metric: str) -> str:
    values = [score.value for score in group.scores(split, metric)]
    if not values:
        return "undefined" if metric in group.metrics(split) else "-"
    spread = f" +/- {statistics.stdev(values):.4f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.4f}{spread}"


def _deciding_metric(groups: Sequence[Group], split: str) -> str | None:
    """The `validation.metric` that they agree on, or else their first score in common. Losses differ by problem."""
    shared = [name for name in groups[0].metrics(split) if all(name in group.metrics(split) for group in groups)]
    chosen = {group.runs[0].options.validation.metric for group in groups}
    agreed = [name for name in shared if chosen == {name}]
    return next(iter([*agreed, *(name for name in shared if name != "loss")]), None)


def _legend(groups: Sequence[Group]) -> Iterator[str]:
    for group in groups:
        for run in group.runs:
            state = "" if run.finished else ", not finished" if run.scores else ", no scores yet"
            state += ", FAILED: it has learnt nothing" if run.failed else ""
            label = group.label if run is group.runs[0] else " " * len(group.label)
            yield f"  {label}  {run.folder.path} (seed {run.options.seed}{state})"


def _table(groups: Sequence[Group], splits: Sequence[str]) -> str:
    """Turned on its side if it is too wide and that makes it narrower."""
    columns = {"": [group.label for group in groups], "seeds": [str(len(group.runs)) for group in groups]}
    if any(run.failed for group in groups for run in group.runs):
        columns["failed"] = [str(sum(run.failed for run in group.runs)) for group in groups]
    columns.update(_option_columns(groups))
    for split in splits:
        scored = [group for group in groups if group.metrics(split)]
        leading = [name for group in scored for name in group.metrics(split)[: 2 if split == splits[0] else 1]]
        for metric in filter(None, [_deciding_metric(scored, split), *leading]):
            columns[f"{split} {metric}"] = [_mean_and_spread(group, split, metric) for group in groups]
    run_in_a_row = wording.table(list(columns), list(zip(*columns.values())))
    header, *rows = ([name, *cells] for name, cells in columns.items())
    run_in_a_column = wording.table(header, rows)
    return min(run_in_a_row, run_in_a_column, key=lambda table: max(_WIDEST_LINE, *map(len, table.splitlines())))


def _verdict(found: Difference) -> str:
    if found.margin is None:
        return "cannot tell"
    return "more than noise" if found.is_beyond_noise else "within noise"


def _caveats(best: Sequence[Score], other: Sequence[Score], found: Difference) -> Iterator[str]:
    """Yields why a test could not be made, or else how it was made."""
    scores = [*best, *other]
    has_seeds = min(len(best), len(other)) >= FEWEST_SEEDS
    if not has_seeds:
        yield (
            f"Another seed may undo the difference. A test needs at least {FEWEST_SEEDS} runs of each recipe, with "
            "different values of --seed."
        )
    if not all(score.parts for score in scores):
        yield (
            "A run has no interval for this score, so the noise of the rows is not known. Only a run's first two "
            "scores have one, given enough rows; `pipetune train --config RUN` repeats a run of an earlier release."
        )
    elif min(score.independent_rows for score in scores) < FEWEST_ROWS:
        yield f"A test needs at least {FEWEST_ROWS} scored rows, groups of rows or queries."
    elif has_seeds and found.margin is None:
        yield "The score is undefined on most resamples, so the noise of the rows is not known."
    elif {score.digests for score in best} != {score.digests for score in other}:
        yield (
            "The runs were scored on different rows, so some of a difference comes from the rows. Give them the same "
            "files and the same --data.split-seed."
        )
    elif has_seeds:
        yield "The runs were scored on the same rows, so the test is paired."


def _labels_by_note(groups: Sequence[Group], split: str) -> dict[str, list[str]]:
    """What the runs said of these rows, such as that they chose the thresholds."""
    labels: dict[str, list[str]] = {}
    for group in groups:
        for note in dict.fromkeys(note for run in group.runs for note in run.notes.get(split, [])):
            labels.setdefault(note, []).append(group.label)
    return labels


def _footnotes(labels_by_text: Mapping[str, list[str]], everyone: list[str]) -> Iterator[str]:
    for text, labels in labels_by_text.items():
        note = text if labels == everyone else f"{', '.join(labels)}: {text}"
        yield textwrap.fill(note, _WIDEST_LINE, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _against_the_best(groups: Sequence[Group], split: str, metric: str) -> Iterator[str]:
    """Yields the test of every group against the one with the best mean."""
    groups = [group for group in groups if group.scores(split, metric)]
    if len(groups) < 2:
        yield f"\nOn {split}, the runs have no defined score in common."
        return

    def mean(group: Group) -> float:
        return statistics.mean(score.value for score in group.scores(split, metric))

    best, *others = sorted(groups, key=mean, reverse=metric not in LOWER_IS_BETTER)
    best_scores = best.scores(split, metric)
    pairs = math.comb(len(groups), 2)  # any of which could have been the best and the worst
    rows = []
    labels_by_caveat: dict[str, list[str]] = {}
    for group in others:
        scores = group.scores(split, metric)
        found = difference(scores, best_scores, pairs)
        caveats = list(_caveats(best_scores, scores, found))
        if not group.same_data(best, split):
            found = Difference(found.value, None)
            caveats.append("The runs have stored too little to show that the data was the same.")
        margin = found.margin
        interval = "-" if margin is None else f"{found.value - margin:+.4f} to {found.value + margin:+.4f}"
        rows.append([group.label, f"{found.value:+.4f}", interval, _verdict(found)])
        for caveat in caveats:
            labels_by_caveat.setdefault(caveat, []).append(group.label)
    yield f"\nOn {split}, {best.label} has the best {metric}. Against it:"
    yield wording.table(["", "difference", "95% interval", "verdict"], rows)
    yield from _footnotes(labels_by_caveat, [group.label for group in others])


def _tested_metrics(groups: Sequence[Group], split: str) -> list[str]:
    """Returns the deciding metric, and if the noise of its rows is not known, the first for which it is."""

    def has_known_noise(metric: str) -> bool:
        by_group = [group.scores(split, metric) for group in groups]
        return all(by_group) and all(score.parts for scores in by_group for score in scores)

    deciding = _deciding_metric(groups, split) or ""
    testable = next(filter(has_known_noise, [deciding, *groups[0].metrics(split)]), deciding)
    return list(dict.fromkeys([deciding, testable]))


def _by_data_set(groups: Sequence[Group], split: str) -> list[list[Group]]:
    """Divides the groups that have scores on a split by the data set that those are of."""
    data_sets: list[list[Group]] = []
    for group in groups:
        if not group.metrics(split):
            continue
        for members in data_sets:
            if all(group.same_data(member, split) is not False for member in members):
                members.append(group)
                break
        else:
            data_sets.append([group])
    return data_sets


def _tests(groups: Sequence[Group], split: str) -> Iterator[str]:
    """Yields the tests on one split, each among the groups of one data set."""
    data_sets = _by_data_set(groups, split)
    if len(data_sets) > 1:
        listed = " | ".join(", ".join(group.label for group in members) for members in data_sets)
        yield f"\nOn {split}, the scores are of different data sets ({listed}), and no test is made across them."
    for members in data_sets:
        if len(members) > 1:
            for metric in _tested_metrics(members, split):
                yield from _against_the_best(members, split, metric)
            yield from _footnotes(_labels_by_note(members, split), [group.label for group in members])


def _comparison(runs: Sequence[StoredRun]) -> Iterator[str]:
    groups = _grouped(runs)
    splits = list(dict.fromkeys(split for run in runs for split in run.scores))
    splits.sort(key=lambda split: (split != CROSS_VALIDATION, split.startswith("test")))
    if all(CROSS_VALIDATION in run.scores for run in runs if run.scores):  # which says more than a tenth of the rows
        splits = [split for split in splits if not split.startswith("validation")]
    yield from _legend(groups)
    yield f"\n{_table(groups, splits)}"
    oldest = max((len(run.unknown_options) for run in runs), default=0)
    if any(len(run.unknown_options) < oldest for run in runs):
        older = ", ".join(group.label for group in groups if len(group.runs[0].unknown_options) == oldest)
        yield f"  {older}: from an earlier release, so options that came later are not compared."
    tests = [line for split in splits for line in _tests(groups, split)]
    if not tests and len(groups) > 1:
        yield "\nNo two of these have scores on the same split, so there is nothing to test."
    if len(groups) == 1 and len(runs) > 1:
        yield "\nThese runs differ only in their seed, so their spread is noise."
    yield from tests


def compare_command(paths: Sequence[str]) -> list[StoredRun]:
    """Prints a comparison of the runs in these folders, one for each task among them, and returns the runs."""
    if not paths:
        raise UserError("There is nothing to compare. Name run folders, as in: pipetune compare runs/*")
    runs = read_runs(paths)
    sections = []
    for task in dict.fromkeys(run.options.task for run in runs):
        lines = _comparison([run for run in runs if run.options.task == task])
        sections.append("\n".join([f"Runs of {task}:", *lines]))
    print(terminal.printable("\n\n".join(sections)))
    return runs
