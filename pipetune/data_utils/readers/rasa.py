"""The intents of Rasa's training data, through PyYAML."""

from __future__ import annotations

import re
from typing import Any, Iterator

import yaml

from pipetune.data_utils.readers.sources import corrupt_file, read_lines
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin, Table

# An entity is marked as [Oslo](city), as [Oslo]{"entity": "city"}, or with a list of such objects.
_MARKED_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]*\)|\{[^{}]*\}|\[\{.*?\}\])")


def _examples(items: list[Any]) -> Iterator[list[str]]:
    """Yields each text with its intent. Synonyms, lookup tables and patterns are no examples."""
    for item in items:
        examples = item.get("examples", "") if "intent" in item else ""
        if isinstance(examples, str):
            texts = re.findall(r"(?m)^\s*- *(.*)", examples)
        else:
            texts = [example["text"] for example in examples]
        yield from ([_MARKED_ENTITY.sub(r"\1", text), item["intent"]] for text in texts)


def read_rasa(path: str, spec: ReadSpec) -> Table:
    try:
        # This loader leaves every value as text, so an intent may be called `yes`.
        document = yaml.load("".join(read_lines(path, spec.encoding)), yaml.BaseLoader)
        examples = list(_examples(document["nlu"]))
    except (yaml.YAMLError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise corrupt_file(path, f"not Rasa's list of intents under `nlu`: {error}") from None
    return Table(Origin(path, "example"), spec, ["text", "intent"], enumerate(examples, 1))
