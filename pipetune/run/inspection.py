"""`pipetune inspect`: how a file is read, and the examples that come of it. It loads no model."""

from __future__ import annotations

import json
import logging
import os
import sys
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

from pipetune.data_utils.readers.spec import ReadSpec, as_flag
from pipetune.data_utils.schemas.pairs import PAIRS, names_a_search
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.sniffing.tasks import recognised_task
from pipetune.data_utils.splits import ranking, span_files
from pipetune.data_utils.splits.loading import load_dataset
from pipetune.data_utils.splits.pairs import pair_examples
from pipetune.data_utils.splits.text_pairs import load_text_pairs
from pipetune.options.inference import InspectOptions
from pipetune.options.reading import ReadOptions
from pipetune.options.training import Options
from pipetune.utilities import terminal, wording
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import check_unused, to_json, whole_file

log = logging.getLogger(__name__)

_SHOWN_EXAMPLES = 5
_SHOWN_CHARACTERS = 400


def _labels(split: Split, space: LabelSpace) -> list[Any]:
    """Returns each row's label: a name, a list of names or a number."""
    targets = [] if split.targets is None else split.targets.tolist()
    if space.problem == "multi_label":
        return [[name for name, applies in zip(space.names, row) if applies] for row in targets]
    return targets if space.problem == "regression" else [space.names[index] for index in targets]


def _classification(options: Options, reading: Reading) -> Iterator[dict[str, Any]]:
    dataset = load_dataset(options, reading=reading)
    split = dataset.phases[0]
    if split.tokens is not None:
        raise UserError(f"{split.source} holds token ids, and no texts to show. Check it with `train --dry-run`.")
    for *texts, label in zip(*split.texts, _labels(split, dataset.labels)):
        yield {**dict(zip(("text", "text_pair"), texts)), "label": label}


def _text_to_text(options: Options, reading: Reading) -> Iterator[dict[str, Any]]:
    sources, targets = load_text_pairs(options, reading=reading).phases[0].texts
    return ({"text": source, "label": target} for source, target in zip(sources, targets))


def _is_table_of_pairs(options: Options) -> bool:
    with terminal.logging_to(sys.stderr, "CRITICAL"), suppress(UserError):
        table = Reading(options.data).preview(options.data.train_file[0], Request(PAIRS, "optional", "train"))
        return names_a_search(table, table.columns)
    return False


def _ranking(options: Options, reading: Reading) -> Iterator[dict[str, Any]]:
    """Yields candidates with their texts if there are data files, and otherwise pairs or a data file's texts."""
    if not options.datafiles and _is_table_of_pairs(options):
        yield from pair_examples(options.data.train_file, reading)
        return
    for path in options.data.train_file:
        if not options.datafiles:
            yield from ({each.kind: each.id, "text": each.text.strip()} for each in ranking.stream_texts(path, reading))
            continue
        candidates = ranking.read_candidates(path, reading)
        qrels = ranking.read_qrels(options.qrels, reading) if options.qrels else {}
        queries, documents = ranking.read_texts(options.datafiles, [candidates], reading)
        for query, document in candidates.pairs:
            grade = qrels.get(query, {}).get(document, 0) if qrels else None
            yield {"text": queries[query], "text_pair": documents[document], "label": grade}


# By the task. Each yields the training examples, in the form that --output has.
EXAMPLES: dict[str, Callable[[Options, Reading], Iterator[dict[str, Any]]]] = {
    "classification": _classification,
    "text_to_text": _text_to_text,
    "ranking": _ranking,
    "embedding": lambda options, reading: pair_examples(options.data.train_file, reading),
    "token_classification": lambda options, reading: span_files.tagging_examples(options.data.train_file, reading),
    "question_answering": lambda options, reading: span_files.question_examples(options.data.train_file, reading),
}


def _described(spec: ReadSpec) -> str:
    """Returns the flags that would read a file as its spec says, each with the reason for its value."""
    rows = []
    for name in ReadOptions.model_fields:
        value = getattr(spec, name)
        if value is not None and (value != [] or spec.is_given(name)):
            reason = "given" if spec.is_given(name) else spec.reasons.get(name, "")
            rows.append([as_flag(name, value), reason])
    return f"{spec.file} is read as with:\n{wording.table(['flag', 'reason'], rows)}"


def _check_unused(path: Path, options: InspectOptions) -> None:
    check_unused(path, [*options.files, *options.datafiles, *options.target_file], may_overwrite=options.overwrite)


def _write(examples: Iterable[dict[str, Any]], path: Path, options: InspectOptions) -> int:
    count = 0
    try:
        with whole_file(path, before_replacing=lambda: _check_unused(path, options)) as stream:
            for example in examples:
                stream.write(to_json(example) + "\n")
                count += 1
    except OSError as error:
        raise UserError(f"Cannot write --output {path}: {error.strerror}. Name another place.") from None
    return count


def inspect_command(given: InspectOptions) -> list[dict[str, Any]]:
    """Prints how the files are read, and returns the examples that it shows."""
    output = Path(os.path.expanduser(given.output)) if given.output else None
    if output:
        _check_unused(output, given)
    with terminal.logging_to(sys.stderr, given.logging):
        options = given.as_run_options()
        task = given.task or recognised_task(options) or options.task
        options = options.model_copy(update={"task": task})
        reading = Reading(options.data)
        examples = EXAMPLES[task](options, reading)
        first = list(islice(examples, _SHOWN_EXAMPLES))
        everything = chain(first, examples)
        count = _write(everything, output, given) if output else sum(1 for _ in everything)
        reading.warn_of_unused_options()
        lines = [*map(_described, reading.specs), f"{wording.counted(count, 'example')} for {task}, beginning with:"]
        shown = [json.dumps(example, ensure_ascii=False) for example in first]
        lines += [f"  {line[:_SHOWN_CHARACTERS]}{'...' if line[_SHOWN_CHARACTERS:] else ''}" for line in shown]
        lines += [f"They are all in {output}."] if output else []
    print(terminal.printable("\n".join(lines)))
    return first
