"""From users' own files to a `Dataset`."""

from pipetune.data_utils.files.encodings import decode_text
from pipetune.data_utils.files.loading import load_dataset

__all__ = ["decode_text", "load_dataset"]
