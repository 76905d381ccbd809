"""`pipetune embed`: the vectors of a file's texts, in memory that does not grow with the file."""

from __future__ import annotations

import logging
import os
import sys
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Iterator

import numpy as np

from pipetune.data_utils.readers.cells import normalize_cell
from pipetune.data_utils.sniffing.formats import expected_rows
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.single_texts import stream_texts
from pipetune.options.inference import EmbedOptions
from pipetune.serving.model import Model
from pipetune.serving.predict import running, unwritable_explained
from pipetune.serving.predictor import KIND_WARNING
from pipetune.serving.vector_files import WRITERS, Chunk, write_json_lines
from pipetune.tasks.task import EmbedsTexts
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted
from pipetune.utilities.writing import check_unused, whole_file

log = logging.getLogger(__name__)


class _Vectors:
    """The model and the start of the input are checked at once, and the rest as it is read."""

    def __init__(self, options: EmbedOptions) -> None:
        if bool(options.input) == bool(options.text):
            raise UserError("Give either --input FILE or --text TEXT.")
        self._options = options
        self._model = Model(options)
        assert isinstance(self._model.inference, EmbedsTexts)
        self._inference = self._model.inference
        self.width = self._inference.dimensions
        if options.text:
            self._texts = iter([(list(map(str, range(len(options.text)))), list(map(normalize_cell, options.text)))])
        else:
            stream = stream_texts(options.input, Reading(options), options.kind)
            self._texts = chain([next(stream)], stream)

    def __iter__(self) -> Iterator[Chunk]:
        options = self._options
        if options.kind is None and self._inference.needs_kind:
            log.warning(KIND_WARNING, "--kind")
        cut = 0
        empty = 0
        with running(self._model, len(options.text) or expected_rows(options.input)) as (engine, on_progress):
            for ids, texts in self._texts:
                embeddings = self._inference.embeddings(texts, engine, options.kind)
                cut += int(embeddings.is_cut.sum())
                empty += texts.count("")
                yield Chunk(ids, embeddings.vectors)
                on_progress(len(ids))
        self._model.inference.warn_of_cut_rows(cut)
        if empty:
            log.warning("%s no text. Each has the vector of an empty text", counted(empty, "row has", "rows have"))


def _write(options: EmbedOptions) -> int:
    path = Path(os.path.expanduser(str(options.output)))
    write = WRITERS.get(path.suffix.lower())
    if write is None:
        raise UserError(f"--output {options.output} must be a file that ends in {', '.join(WRITERS)}.")
    check_output = partial(check_unused, path, options.input, may_overwrite=options.overwrite)
    check_output()
    vectors = _Vectors(options)
    with unwritable_explained(path), whole_file(path, check_output) as stream:
        count = write(stream.buffer, vectors, vectors.width)
    log.info("Wrote %s of %d dimensions to %s", counted(count, "vector"), vectors.width, path)
    return count


def embed(options: EmbedOptions) -> np.ndarray | int:
    """Returns float32 [rows, dimensions]. With an output it writes them there, and returns their number."""
    with terminal.logging_to(sys.stderr, options.logging):
        return _write(options) if options.output else np.concatenate([chunk.vectors for chunk in _Vectors(options)])


def embed_command(options: EmbedOptions) -> None:
    """Writes the vectors to `--output`, or else prints them as JSON Lines."""
    with terminal.logging_to(sys.stderr, options.logging):
        if options.output:
            _write(options)
            return
        vectors = _Vectors(options)
        write_json_lines(sys.stdout.buffer, vectors, vectors.width)
