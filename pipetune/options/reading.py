"""The options that say how to read a file. Whatever is left unset is detected, and `pipetune inspect` shows it."""

# As in training.py, pydantic evaluates the annotations on Python 3.8 too.
# ruff: noqa: UP006, UP045

from __future__ import annotations

import os
from functools import partial
from typing import Any, Dict, List, Literal, Optional, get_args

from pydantic import BeforeValidator, PositiveInt
from typing_extensions import Annotated

from pipetune.options.fields import PAIR_TASKS, SPAN_TASKS, Recipe, RowTasks, Section, TaskName

NO_CHARACTER = "\x1f"  # stands for the delimiter `none`, since text does not hold it
SEPARATOR_HELP = "What separates several labels in one cell."

_NAMED_CHARACTERS = {
    "tab": "\t",
    "\\t": "\t",
    "space": " ",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
    "none": NO_CHARACTER,
}

Format = Literal[
    "delimited",
    "json",
    "jsonl",
    "parquet",
    "workbook",
    "lines",
    "fasttext",
    "labelled_lines",
    "class_folders",
    "rasa",
    "trec",
    "conll",
    "iob",
    "two_files",
    "brat",
    "beir",
    "llama_index",
]
Exporter = Literal["none", "label_studio", "label_studio_short", "prodigy", "doccano", "chat", "squad"]
QuoteStyle = Literal["double", "double_padded", "double_backslash", "single", "single_backslash"]


def as_list(value: Any) -> Any:
    """Returns one value, or none, as a list. A path becomes text."""
    if value is None:
        return []
    values = value if isinstance(value, (list, tuple)) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in values]


def named_character(option: str | None) -> str | None:
    """Returns a delimiter or a separator, which may be given by its name."""
    return _NAMED_CHARACTERS.get(option.lower(), option) if option else None


OneOrMore = Annotated[List[str], BeforeValidator(as_list)]
RowNumbers = Annotated[List[PositiveInt], BeforeValidator(as_list)]

Reads = partial(Recipe, resumable=True, tasks=get_args(TaskName))  # a resume compares the examples that come of it
ReadsLabels = partial(Reads, tasks=["classification"])
ReadsTags = partial(Reads, tasks=["token_classification"])
ReadsOffsets = partial(Reads, tasks=SPAN_TASKS)
ReadsPairs = partial(Reads, tasks=PAIR_TASKS)
ReadsRanking = partial(Reads, tasks=["ranking"])


class ReadOptions(Section):
    """How to read one file."""

    text_columns: OneOrMore = Reads(list, "One text column, or two for pairs: names, or numbers from 1.", max_length=2)
    label_column: OneOrMore = Reads(list, "The label column, or several columns of labels.")
    id_column: Optional[str] = Reads(None, "The column that names each row in predictions.", resumable=False)

    format: Optional[Format] = Reads(None, "The file's format.")
    encoding: Optional[str] = Reads(None, "The text encoding, such as cp1251.")
    delimiter: Optional[str] = Reads(None, "The character between cells, or 'tab', 'space' or 'none'.")
    quoting: Optional[bool] = Reads(None, "Whether quotes enclose cells or are plain text.")
    quote_style: Optional[QuoteStyle] = Reads(
        None, "Which quotes those are, and whether spaces follow them or a backslash escapes them."
    )
    line_ends: Optional[Literal["any", "line_feed"]] = Reads(None, "With any, a lone carriage return ends a line too.")
    sheet: Optional[str] = Reads(
        None, "Which to read of a workbook's sheets, a JSON object's lists or BEIR's judgements."
    )
    header: Optional[bool] = Reads(None, "Whether the first row holds column names.")
    header_row: Optional[PositiveInt] = Reads(None, "The line of the column names, in the first file.")
    omit_rows: Optional[RowNumbers] = Reads(None, "Lines of the first file to leave out, such as titles; [] for none.")
    column_count: Optional[PositiveInt] = Reads(None, "How many columns the table has.")
    join_spills: Optional[bool] = Reads(None, "Whether cells past the last column are the rest of its text.")
    exporter: Optional[Exporter] = Reads(None, "The tool whose records the file holds.")
    annotations: Optional[Literal["commonest", "latest", "all"]] = Reads(
        None, "Which of a Label Studio task's annotations count."
    )

    totals: Optional[bool] = ReadsLabels(None, "Whether last rows named Total, Average or the like are left out.")
    join_label_columns: Optional[bool] = ReadsLabels(
        None, "Whether several label columns each name a label, as opposed to holding 0 to 1."
    )
    repeated_texts: Optional[Literal["keep", "merge"]] = ReadsLabels(
        None, "With merge, the rows of one text become one row with all their labels."
    )
    label_form: Optional[Literal["names", "lists", "vectors"]] = ReadsLabels(
        None, "Whether a label cell holds one name, a list of names, or a number for every label."
    )
    label_separator: Optional[str] = RowTasks(None, SEPARATOR_HELP)
    no_label: Optional[OneOrMore] = ReadsLabels(
        None, "Cells that mean no label, or [] for none. Unset: a rare sign such as -."
    )
    decimal_sign: Optional[Literal["comma", "point"]] = ReadsLabels(None, "With point, a comma marks thousands.")
    merge_spellings: Optional[bool] = Reads(
        None,
        "Whether labels that differ only in case or spacing are one.",
        tasks=["classification", "token_classification"],
    )
    empty_means: Optional[Literal["negative", "unlabelled"]] = Reads(
        None,
        "Whether a row with no labels, entities or answers says that none applies, or is not labelled yet.",
        tasks=["classification", *SPAN_TASKS],
    )

    negative_columns: OneOrMore = ReadsPairs(list, "The columns of passages that do not answer a row's query.")
    score_means: Optional[Literal["similarity", "relevance"]] = ReadsPairs(
        None, "Whether a pair's score says how alike its texts are, or is a grade that is relevant above 0."
    )

    holds: Optional[Literal["queries", "documents", "both"]] = ReadsRanking(
        None, "Whose texts a data file has. With both, each line begins with `query` or `doc`."
    )
    run_values: Optional[Literal["rank", "score"]] = ReadsRanking(None, "What orders the candidates of a run.")

    tag_names: OneOrMore = Recipe(
        list, "For tags that are numbers, the name of each, from 0.", tasks=["token_classification"]
    )
    row_holds: Optional[Literal["text", "words", "word"]] = ReadsTags(
        None, "Whether a row has a raw text with spans, a sentence's words with their tags, or one word."
    )
    sentence_column: Optional[str] = ReadsTags(None, "Where a row has one word, the column that names its sentence.")
    word_separator: Optional[Literal["space", "none"]] = ReadsTags(None, "What joins a sentence's words.")
    word_affix: Optional[Literal["none", "language", "position"]] = ReadsTags(
        None, "What to take off each word: a language's code before it, or a number after it."
    )
    outside_tag: Optional[str] = ReadsTags(None, "The tag of a word in no entity, if it is not O.")
    tag_suffixes: Optional[bool] = ReadsTags(None, "Whether tags are written as PER-B and PER-E.")
    tag_key: Optional[str] = ReadsTags(None, "The key of the tag in cells such as SpaceAfter=No|name=B-PER.")
    offsets: Optional[Literal["characters", "utf16", "bytes"]] = ReadsOffsets(None, "What a span's offsets count.")
    line_breaks: Optional[Literal["as_written", "lf", "crlf"]] = ReadsOffsets(
        None, "Whether offsets count a line break as the text has it, always as one (lf), or always as two (crlf)."
    )
    inclusive_ends: Optional[bool] = ReadsTags(None, "Whether a span's end is the offset of its last character.")


class FileFormatOptions(ReadOptions):
    """How to read all the files of a command. `predict`, `evaluate` and `inspect` take these too."""

    per_file: Optional[Dict[str, Dict[str, Any]]] = Reads(
        None, "The options above for single files, by name: {dev.csv: {encoding: cp1251}}."
    )
