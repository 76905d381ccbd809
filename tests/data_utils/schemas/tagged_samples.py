"""A few labelled sentences, to write in each tool's form and to compare with what is read."""

import json
import re

import pipetune
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.sniffing.tasks import recognised_task
from pipetune.run.inspection import EXAMPLES

ENGLISH = [
    "[PER Mirela Danvik] opened a bakery in [LOC Oslo] last spring",
    "The parcel from [ORG Brightmoor Tools Limited] reached [LOC Leeds] on time",
    "Nobody answered the phone this morning",
    "Please send the invoice to [PER Karim] at [ORG Pellworth Foods]",
    "A storm closed the harbour of [LOC Cape Town] for two days",
    "Trains to [LOC Vienna] leave every hour",
]
CHINESE = [
    "[PER 林小舟]昨天去了[LOC 杭州]",
    "我们2008年到[ORG IBM]开会",
    "今天的天气真不错",
    "请把文件交给[PER 赵一宁]吧",
]
_ENTITY = re.compile(r"\[(\w+) ([^\]]+)\]")


def example(marked, before=""):
    """Returns a sentence as `pipetune inspect` writes it."""
    entities = []
    for match in _ENTITY.finditer(marked):
        start = len(before + _ENTITY.sub(r"\2", marked[: match.start()]))
        entities.append({"start": start, "end": start + len(match[2]), "label": match[1]})
    return {"text": before + _ENTITY.sub(r"\2", marked), "entities": entities}


EXPECTED = [example(marked) for marked in ENGLISH]


def tagged(each, word=r"\S+", spelling="{place}-{label}", places="BIIB", outside="O"):
    """Returns (word, tag) pairs. `places` has the letters for a first, a middle, a last and an only word."""
    pairs = []
    for match in re.finditer(word, each["text"]):
        tag = outside
        for entity in each["entities"]:
            if entity["start"] <= match.start() < entity["end"]:
                is_first = match.start() == entity["start"]
                is_last = match.end() == entity["end"]
                place = (3 if is_last else 0) if is_first else (2 if is_last else 1)
                tag = spelling.format(place=places[place], label=entity["label"])
        pairs.append((match[0], tag))
    return pairs


def conll(examples, line="{word}\t{tag}", **how):
    lines = []
    for sentence, each in enumerate(examples, 1):
        for number, (word, tag) in enumerate(tagged(each, **how), 1):
            lines.append(line.format(sentence=sentence, number=number, word=word, tag=tag))
        lines.append("")
    return "\n".join(lines) + "\n"


def written(path, content):
    """Writes bytes, text, or a list of records as JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def examples_in(path, *, is_format_1=False, **data):
    """Returns the examples of the task that the file is recognised to be for."""
    options = pipetune.load_options(data={"train_file": str(path), **data})
    reading = Reading(options.data, is_format_1=is_format_1)
    return list(EXAMPLES[recognised_task(options)](options, reading))
