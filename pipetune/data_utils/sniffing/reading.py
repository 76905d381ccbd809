"""The `ReadSpec` of each file that a command opens. A run stores them, so that no file is sniffed twice."""

from __future__ import annotations

import logging
import os
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Mapping, Sequence

from pipetune.data_utils.history import History
from pipetune.data_utils.readers.cells import cell_text, name_key
from pipetune.data_utils.readers.formats import read
from pipetune.data_utils.readers.sources import files_below, unpacked_name
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.schemas.usual_names import USUAL_NAMES, count_names
from pipetune.data_utils.sniffing.columns import AS_EARLIER
from pipetune.data_utils.sniffing.sniff import preview, sniff
from pipetune.options.loading import validate
from pipetune.options.memory_tables import MemoryTable
from pipetune.options.reading import FileFormatOptions, ReadOptions
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed

log = logging.getLogger(__name__)

_OF_THE_FIRST_FILE = ("header_row", "omit_rows")  # options that mean nothing in another
# What was given in training is tried on another file of the same kind, and holds for the labels of any file.
_OF_THE_LAYOUT = ("format", "header", "delimiter", "quoting", "quote_style", "sheet", "join_spills", "exporter")
_OF_THE_LABELS = ("label_separator", "no_label", "decimal_sign", "empty_means", "repeated_texts", "annotations")
_OF_THE_TAGS = ("tag_names", "outside_tag", "word_separator")
_OF_ALL_LABELS = ("label_form", "label_separator", "no_label", "merge_spellings")
_PRIVATE = {"file", "reasons"}  # a saved model holds no paths, and of cells only the missing-label values
_OF_ONE_COMMAND = {"is_later", "is_format_1"}


def _digest(path: str) -> str | None:
    """Returns what tells a file again wherever it has moved. For a folder, that is its files' names and sizes."""
    source = Path(os.path.expanduser(path))
    with suppress(OSError):
        if source.is_dir():
            listing = [(file.relative_to(source).as_posix(), file.stat().st_size) for file in files_below(source)]
            return f"{zlib.crc32(ascii(listing).encode()):08x}"
        if source.is_file():
            checksum = 0
            with open(source, "rb") as stream:
                for block in iter(partial(stream.read, 2**20), b""):
                    checksum = zlib.crc32(block, checksum)
            return f"{checksum:08x}-{source.stat().st_size}"
    return None


def _is_named(path: str, name: str) -> bool:
    return name == os.path.basename(path) or os.path.abspath(name) == os.path.abspath(path)


def _options_in(options: ReadOptions) -> dict[str, Any]:
    return options.model_dump(include=set(ReadOptions.model_fields), exclude_defaults=True)


def specs_in(stored: Any, source: str) -> list[ReadSpec]:
    if not (isinstance(stored, list) and all(isinstance(each, dict) for each in stored)):
        raise UserError(f"{source} does not list how files were read. Restore it, or remove it.")
    return [validate(ReadSpec, each, source) for each in stored]


def summary(table: Table) -> str:
    """Returns the parts of a table's spec that a user would check first."""
    spec = table.spec
    parts = [f"read as {spec.format}"] if spec.format not in (None, "delimited", "json", "jsonl", "parquet") else []
    if spec.format == "delimited" and spec.delimiter not in (",", "tab"):
        parts.append("one column" if spec.delimiter == "none" else f"cells are separated by {spec.delimiter!r}")
    parts += [f"under {spec.sheet!r}"] if spec.format in ("workbook", "beir") else []
    parts += [f"records of {spec.exporter}"] if spec.exporter not in (None, "none") else []
    parts += [f"without the rows {listed(list(map(str, spec.omit_rows)))}"] if spec.omit_rows else []
    prefix = "" if table.has_header else "column "
    roles = {
        "text": spec.text_columns,
        "negatives": spec.negative_columns,
        "labels": spec.label_column,
        "ids": [spec.id_column] if spec.id_column else [],
    }
    if spec.schema_name not in ("candidates", "judgements") and spec.format not in ("beir", "llama_index"):
        parts += [f"{role} in {prefix}{listed(titles, 12)}" for role, titles in roles.items() if titles]
    return "; ".join(parts)


class Reading:
    """Opens the files of one command, and keeps the spec of each.

    A file that was read before, byte for byte, is read by its stored spec. Any other is sniffed, and follows the
    columns of the first file or of the `stored` ones wherever it has them.
    """

    def __init__(
        self, options: FileFormatOptions | None = None, stored: Sequence[ReadSpec] = (), *, is_format_1: bool = False
    ) -> None:
        self.options = options or FileFormatOptions()
        self.stored = list(stored)
        self.is_format_1 = is_format_1
        self.specs: list[ReadSpec] = []
        self._first_names: frozenset[str] = frozenset()
        self._summaries: set[str] = set()

    @classmethod
    def of_run(cls, options: Options, history: History) -> Reading:
        return cls(options.data, history.read_specs, is_format_1=history.is_format_1)

    @classmethod
    def of_model(cls, options: FileFormatOptions, settings: Mapping[str, Any]) -> Reading:
        return cls(options, specs_in(settings.get("reading", []), "the model's config.json"))

    def as_records(self) -> list[dict[str, Any]]:
        """Returns the specs as a run stores them."""
        return [spec.model_dump(exclude=_OF_ONE_COMMAND, exclude_defaults=True) for spec in self.specs]

    def as_settings(self) -> dict[str, Any]:
        """Returns the specs as a saved model keeps them."""
        records = self.as_records()
        return {"reading": [{name: each[name] for name in each if name not in _PRIVATE} for each in records]}

    def column_names(self, option: str) -> list[str]:
        """Returns the first file's `text_columns` or `label_column`, if they have names."""
        titles = getattr(self.specs[0], option) if self.specs else []
        return [] if any(map(str.isdigit, titles)) else titles

    def warn_of_unused_options(self) -> None:
        for name in self.options.per_file or {}:
            if not any(_is_named(spec.file, name) for spec in self.specs):
                log.warning("--data.per-file names %s, but no such file was read.", name)

    def label_spec(self) -> ReadSpec:
        """Returns the spec that says how the labels of all the files are written."""
        return self.specs[0] if self.specs else self._begun("", {})

    def note_labels(self, spec: ReadSpec) -> None:
        """Adds what was settled about the labels, on all the files together, to the spec of each."""
        for name in _OF_ALL_LABELS:
            reason = spec.reasons.get(name, "")
            self.specs = [each.choose(reason, **{name: getattr(spec, name)}) for each in self.specs]

    def _begun(self, path: str, for_this_file: Mapping[str, Any]) -> ReadSpec:
        """Returns a spec with just the options that the user has given for this file."""
        given = {**_options_in(self.options), **for_this_file}
        if self.specs:
            given = {name: value for name, value in given.items() if name not in _OF_THE_FIRST_FILE}
        for trained in self.stored[:1]:
            inherited = {name: value for name, value in trained.given.items() if name in _OF_THE_LABELS + _OF_THE_TAGS}
            given = {**inherited, **given}
        for name, file_options in (self.options.per_file or {}).items():
            if _is_named(path, name):
                given.update({key.replace("-", "_"): value for key, value in file_options.items()})
        given = _options_in(validate(ReadOptions, given, "--data.per-file"))
        return ReadSpec(**given, given=given, file=path, is_later=bool(self.specs), is_format_1=self.is_format_1)

    def _stored_spec(self, spec: ReadSpec, request: Request) -> ReadSpec | None:
        """Returns the stored spec of this very file, unless an option now says otherwise."""
        same = [each for each in self.stored if spec.digest and each.digest == spec.digest]
        same = [each for each in same if each.schema_name == spec.schema_name and request.split in (None, each.split)]
        if len({each.sheet for each in same}) > 1:  # the splits of one file
            same = [each for each in same if each.sheet == spec.sheet]
        for each in same:
            agrees = all(value in (each.given.get(name), getattr(each, name)) for name, value in spec.given.items())
            if agrees and (each.label_column or request.labels != "required" or request.split):
                return each.model_copy(update=spec.model_dump(include={"file", *_OF_ONE_COMMAND}))
        return None

    def _sniff_as_in_training(self, path: str, spec: ReadSpec, request: Request) -> Table | None:
        """Returns the table under the options that were given in training, if it then has that file's columns."""
        trained = next((each for each in request.earlier if each.suffix == spec.suffix and each in self.stored), None)
        if trained is None or request.schema.task == "ranking":
            return None
        options = {name: trained.given[name] for name in _OF_THE_LAYOUT if name in trained.given}
        if request.schema.task == "text_to_text" and trained.format == "delimited":
            options["format"] = trained.format  # or a .txt file would be read as one source a line
        options = {name: value for name, value in options.items() if not spec.is_given(name)}
        if options:
            with suppress(UserError):
                table = sniff(path, spec.model_copy(update={**options, "given": {**options, **spec.given}}), request)
                first_row = [] if table.has_header else list(map(cell_text, table.sample[0][1]))
                has_its_columns = table.spec.reasons.get("text_columns", AS_EARLIER) == AS_EARLIER
                if has_its_columns and not count_names(first_row, USUAL_NAMES):
                    log.info("%s is read as in training: %s.", path, ReadSpec().flags(options))
                    return table
        return None

    def preview(self, path: str, request: Request) -> Table:
        return preview(path, self._begun(path, {}).model_copy(update={"split": request.split}), request)

    def open(self, path: str, request: Request, **for_this_file: Any) -> Table:
        """Returns the table in a file, whose `spec` says how it is read."""
        name = request.schema.name
        is_file = not (isinstance(path, MemoryTable) or os.path.isdir(path))
        identity: dict[str, Any] = {
            "suffix": unpacked_name(path).suffix.lower() if is_file else "",
            "digest": None if isinstance(path, MemoryTable) else _digest(path),
            "schema_name": name,
            "split": request.split,
        }
        if request.schema.task == "ranking":  # whose files are of different kinds, so that no flag suits them all
            identity["is_later"] = True
        spec = self._begun(path, for_this_file).model_copy(update=identity)
        first = [each for each in self.specs if each.schema_name == name][:1]
        earlier = [*first, *(each for each in self.stored if each.schema_name in ("", name))]
        text_count = len(first[0].text_columns) if first else None
        request = replace(request, earlier=earlier, earlier_names=self._first_names)
        request = replace(request, text_count=request.text_count or text_count)

        stored = self._stored_spec(spec, request)
        if stored:
            table = read(path, stored)
        else:
            table = self._sniff_as_in_training(path, spec, request) or sniff(path, spec, request)
        if not self.specs and request.schema.task != "ranking":
            self._first_names = frozenset(map(name_key, filter(None, table.names)))
        self.specs.append(table.spec)
        if summary(table) not in ("", *self._summaries):
            self._summaries.add(summary(table))
            log.info("%s: %s.", table.origin.name, summary(table))
        return table
