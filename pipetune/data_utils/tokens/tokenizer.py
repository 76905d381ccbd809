"""A model's own tokenizer, through the `tokenizers` library alone.

Going through `transformers` would import PyTorch wherever that is installed, which costs seconds at every start.
"""

from __future__ import annotations

import json
import os
import re
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence

from pipetune.data_utils.tokens.tokenizer_files import load_tokenizer
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import ModelSource

_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
# The library has one pool for the whole process, with a thread for each core. In a forked process it hangs, even for
# a tokenizer that was loaded after the fork.
_PROCESS_WITH_POOL = os.getpid()


@dataclass(frozen=True)
class Template:
    """The special tokens around the texts: gaps[0], a text, gaps[1], and for pairs the other text and gaps[2]."""

    gaps: list[tuple[list[int], list[int]]]  # (ids, types)
    text_types: list[int]

    @property
    def special_tokens(self) -> int:
        return sum(len(ids) for ids, _ in self.gaps)

    def fill(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        ids, types = map(list, self.gaps[0])
        for text, text_type, (gap_ids, gap_types) in zip(texts, self.text_types, self.gaps[1:]):
            ids += text + gap_ids
            types += [text_type] * len(text) + gap_types
        return ids, types

    def fill_offsets(self, texts: Sequence[list[tuple[int, int]]]) -> list[tuple[int, int, int]]:
        """Returns (text, start, end) for each token that `fill` gives, and -1s for the special ones."""
        offsets, *gaps = ([(-1, -1, -1)] * len(ids) for ids, _ in self.gaps)
        for index, (spans, gap) in enumerate(zip(texts, gaps)):
            offsets += [(index, start, end) for start, end in spans] + gap
        return offsets


def _valid_unicode(texts: Sequence[str]) -> list[str]:
    """Half an emoji, as JSON can hold, is not valid Unicode and becomes U+FFFD. Two halves are joined."""
    return [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts]


class Tokenizer:
    """Turns whole texts into token ids and back. It never cuts, pads or adds special tokens: see `template`."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._backend, self._settings = load_tokenizer(source)
        # Our options alone decide length and padding, whatever the file says.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = bool(self._settings.get("split_special_tokens"))
        self.keeps_ends = self._settings["truncation_side"] == "left"  # of texts that are too long
        self.gives_types = "token_type_ids" in self._settings["model_input_names"]
        self.uses_all_cores = True

    @property
    def vocabulary_size(self) -> int:
        return self._backend.get_vocab_size()

    @property
    def unknown_id(self) -> int | None:
        return self._backend.token_to_id(self._settings.get("unk_token") or "")

    def _encodings(self, texts: Sequence[str], *, with_offsets: bool) -> list[Any]:
        if not self.uses_all_cores or os.getpid() != _PROCESS_WITH_POOL:
            return [self._backend.encode(text, add_special_tokens=False) for text in texts]
        encode_batch = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
        return encode_batch(list(texts), add_special_tokens=False)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each whole text, without special tokens."""
        try:
            encodings = self._encodings(texts, with_offsets=False)
        except (TypeError, UnicodeError):
            encodings = self._encodings(_valid_unicode(texts), with_offsets=False)
        return [encoding.ids for encoding in encodings]

    def offsets(self, texts: Sequence[str]) -> Iterator[list[tuple[int, int]]]:
        """Yields, for each text, the start and end character of each token that `encode` gives."""
        for text, encoding in zip(texts, self._encodings(_valid_unicode(texts), with_offsets=True)):
            # The tokenizer saw each pair of surrogates as one character, where the text has two.
            pairs = [pair.start() - earlier for earlier, pair in enumerate(_SURROGATE_PAIR.finditer(text))]
            yield [
                (start + bisect_left(pairs, start), end + bisect_left(pairs, end)) for start, end in encoding.offsets
            ]

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=not keep_special)

    def template(self, text_count: int) -> Template:
        """Read off an encoded sample, so that it is right for every family."""
        sample = self._backend.encode("a", "a" if text_count == 2 else None)
        gaps: list[tuple[list[int], list[int]]] = [([], [])]
        text_types: list[int] = []
        after_text = False
        # Where transformers passes no types, the model takes all to be 0.
        types = sample.type_ids if self.gives_types else [0] * len(sample.ids)
        for token, token_type, is_special in zip(sample.ids, types, sample.special_tokens_mask):
            if is_special:
                gap_ids, gap_types = gaps[-1]
                gap_ids.append(token)
                gap_types.append(token_type)
            elif not after_text:
                gaps.append(([], []))
                text_types.append(token_type)
            after_text = not is_special
        if len(text_types) != text_count:
            raise UserError(
                f"The tokenizer of {self._source.name} has no separator for pairs. Use another --tokenizer."
            )
        return Template(gaps, text_types)

    def save(self, folder: Path, max_length: int) -> None:
        """Writes the files with which transformers cuts texts at `max_length` tokens, if it is asked to truncate."""
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        settings = json.dumps({**self._settings, "model_max_length": max_length}, indent=2)
        (folder / "tokenizer_config.json").write_text(settings + "\n", encoding="utf-8")
