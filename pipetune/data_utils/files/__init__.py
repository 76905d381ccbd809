"""From users' own files to a `Dataset`.

Bytes (`sources`, `encodings`) become a `Table` of text cells (`formats`), whose chosen `columns` become `Rows`, whose
label cells become `targets`. The names below are imported on first use, so that `encodings` alone loads quickly.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipetune.data_utils.files.encodings import decode_text
    from pipetune.data_utils.files.formats import estimate_rows, read_table
    from pipetune.data_utils.files.loading import load_dataset
    from pipetune.data_utils.files.streaming import stream_split

__all__ = ["decode_text", "estimate_rows", "load_dataset", "read_table", "stream_split"]

_MODULES = {
    "decode_text": "encodings",
    "estimate_rows": "formats",
    "load_dataset": "loading",
    "read_table": "formats",
    "stream_split": "streaming",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
