"""The outputs of a tagger's head. Entities are learnt in IOB2, whatever scheme their file has."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Iterable, Mapping, Sequence

from pipetune.data_utils.readers.tags import OUTSIDE, entities_of, is_entity_tag, tag_every_word
from pipetune.data_utils.schemas.label_names import NameMatcher
from pipetune.data_utils.schemas.tagging import Document
from pipetune.utilities.model_source import SETTINGS_KEY


@dataclass(frozen=True)
class TagSet:
    """A tagger's tags. With `per_word`, each word has a plain tag of its own, as with parts of speech."""

    names: tuple[str, ...]
    per_word: bool = False

    @classmethod
    def of_model(cls, config: Mapping[str, Any]) -> TagSet:
        by_index = config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}  # transformers leaves out its default
        names = tuple(str(by_index[key]) for key in sorted(by_index, key=int))
        usual = OUTSIDE not in names and 2 * sum(map(is_entity_tag, names)) < len(names)
        return cls(names, (config.get(SETTINGS_KEY) or {}).get("per_word", usual))

    @classmethod
    def of_documents(cls, documents: Sequence[Document]) -> TagSet:
        has_spans = any(document.spans is not None for document in documents)
        per_word = not has_spans and tag_every_word(tag for document in documents for tag in document.tags or ())
        types = sorted(types_in(documents, per_word=per_word))
        names = types if per_word else [OUTSIDE, *(f"{place}-{name}" for name in types for place in "BI")]
        return cls(tuple(names), per_word)

    def can_learn(self, wanted: TagSet) -> bool:
        """Returns whether a head for these tags can go on to learn the `wanted` ones."""
        is_iob2 = self.per_word or all(name == OUTSIDE or name.startswith(("B-", "I-")) for name in self.names)
        return is_iob2 and self.per_word == wanted.per_word and set(wanted.names) <= set(self.names)

    @property
    def types(self) -> set[str]:
        return {entity.label for entity in entities_of(self.names, per_word=self.per_word)}

    @cached_property
    def _sorted_types(self) -> list[str]:
        return sorted(self.types)

    @cached_property
    def _matcher(self) -> NameMatcher:
        return NameMatcher(self._sorted_types)

    def own_spelling(self, type_name: str) -> str:
        """Returns the model's name for a file's type, such as PER for per. A type that it lacks stays as it is."""
        index = self._matcher.by_name(type_name)
        return type_name if index is None else self._sorted_types[index]


def types_in(documents: Iterable[Document], *, per_word: bool) -> set[str]:
    spans = (document.spans or entities_of(document.tags or (), per_word=per_word) for document in documents)
    return {span.label for text_spans in spans for span in text_spans}
