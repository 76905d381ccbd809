"""What every task checks, and tells the user, about its texts."""

from __future__ import annotations

import hashlib
import logging
import os
from typing import Mapping, Sequence

import numpy as np

from pipetune.data_utils.schemas.rows import Split
from pipetune.data_utils.tokens.examples import Examples
from pipetune.data_utils.tokens.language import foreign_language
from pipetune.model.families.base import EncoderConfig
from pipetune.model.pretrained import Pretrained
from pipetune.options.memory_tables import MemoryTable
from pipetune.options.training import MULTILINGUAL_MODEL, Options
from pipetune.tasks.task import DataAccess
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)


def sequence_limit(wanted: int | None, config: EncoderConfig, model_name: str) -> int:
    most = config.max_length
    if wanted and wanted > most:
        raise UserError(
            f"max_seq_length is {wanted}, but {model_name} reads at most {most} tokens. "
            f"Lower --max-seq-length to {most}; a classifier reads longer texts in parts with `--long-texts windows`."
        )
    return wanted or most


def lacks_own_data(options: Options, access: DataAccess) -> bool:
    """Returns whether a dry or compile-only run goes on without the user's files or Hub data set."""
    files = [
        path for path in (*options.data.train_file, *options.data.unlabelled_file) if not isinstance(path, MemoryTable)
    ]
    files_absent = access in ("shapes", "lengths") and not all(map(os.path.exists, files))
    return files_absent or bool(options.data.hub_dataset and access != "all")


def suit_the_language(pretrained: Pretrained, *columns: Sequence[str]) -> None:
    """If a column is not English and the model was left to us, `pretrained` becomes a multilingual one."""
    if not pretrained.is_default:
        return
    *queries, texts = columns
    language = foreign_language(texts) or (foreign_language(queries[0], may_be_keywords=True) if queries else None)
    if language:
        pretrained.replace_default(MULTILINGUAL_MODEL)
        log.info(
            "The text is not English (it looks like '%s'), so the model is multilingual; --model overrides that",
            language,
        )


def phase_names(count: int) -> list[str]:
    return [f"phase {index + 1}" if index else "train" for index in range(count)]


def log_lengths(data_name: str, encoded: Mapping[str, Examples], limit: object) -> dict[str, int]:
    """Returns how many rows of each were cut."""
    rows = []
    for name, examples in encoded.items():
        low, middle, high = np.percentile(examples.full_lengths, [0, 50, 100]).astype(int)
        rows.append([name, f"{len(examples):,}", f"{low} / {middle} / {high}", f"{examples.cut_rows:,}"])
    columns = ["split", "rows", "tokens: min / median / max", f"cut at {limit}"]
    log.info("Data: %s\n%s", data_name, wording.table(columns, rows))
    return {name: examples.cut_rows for name, examples in encoded.items()}


def shared_rows(held_out: Split, training: Sequence[Split]) -> list[tuple[int, Split, int]]:
    """Returns each held-out row whose text is trained on, with the first training split and row that have it."""
    keys = held_out.keys.texts
    first: dict[int, tuple[Split, int]] = {}
    for split in training:
        for row in np.flatnonzero(np.isin(split.keys.texts, keys)).tolist():
            first.setdefault(int(split.keys.texts[row]), (split, row))
    return [(row, *first[key]) for row, key in enumerate(keys.tolist()) if key in first]


def warn_of_shared_rows(name: str, held_out: Split, training: Sequence[Split]) -> None:
    warn_of_shared_count(name, len(shared_rows(held_out, training)), len(held_out))


def warn_of_shared_count(name: str, count: int, rows: int) -> None:
    if count:
        shared = f"{count:,} of the {rows:,} {name} rows"
        log.warning("%s have the text of a training row, which flatters the score", shared)


def check_vocabulary(token_ids: np.ndarray, vocabulary: int, source: str, model_name: str) -> None:
    if token_ids.size and not 0 <= token_ids.min() <= token_ids.max() < vocabulary:
        worst = token_ids.min() if token_ids.min() < 0 else token_ids.max()
        raise UserError(
            f"{source} has the token id {worst}, but the vocabulary of {model_name} has {vocabulary:,} tokens. "
            "Use the --model that this tokenizer or file was made for."
        )


def digest(*parts: np.ndarray | str | None) -> str:
    """Checkpoints store it, so it must stay the same for the same data."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(np.ascontiguousarray(part).tobytes())
        else:
            state.update(b"-" if part is None else part.encode())
    return state.hexdigest()[:16]
