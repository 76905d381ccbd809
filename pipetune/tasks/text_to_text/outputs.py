"""Generated texts as rows of a table."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np

from pipetune.data_utils.schemas.rows import Split
from pipetune.data_utils.splits.kept_columns import with_kept_columns
from pipetune.tasks.text_to_text.seq2seq import Generated
from pipetune.tasks.truncation import TRUNCATED


def prediction_rows(sources: Split, is_source_cut: np.ndarray, generated: Generated) -> Iterator[dict[str, Any]]:
    """A row is marked as truncated if its source was cut, or its generated text."""
    by_row = zip(sources.ids, generated.texts, (is_source_cut | np.array(generated.is_unfinished)).tolist())
    rows = ({"id": name, "prediction": text, TRUNCATED: is_cut} for name, text, is_cut in by_row)
    return with_kept_columns(rows, sources)
