"""Whether a labelled file calls its types of entity what the model calls them."""

from __future__ import annotations

import logging
import re
from collections import Counter

from pipetune.tasks.token_classification.tag_set import TagSet
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed

log = logging.getLogger(__name__)

# Types that the model lacks are rare if they have no more than this fraction of a file's entities, or this many.
_RARE_FRACTION = 0.1
_RARE_COUNT = 2
_MOST_NAMES_SHOWN = 20
_PLACEHOLDER_NAME = re.compile(r"LABEL_\d+")


def _unknown_types(tags: TagSet, counts: Counter[str]) -> list[str]:
    """Returns the types that the model has no tag for. `counts` has a file's number of entities of each type."""
    return sorted(counts.keys() - tags.types)


def _has_other_names(tags: TagSet, counts: Counter[str]) -> bool:
    """Returns True if no type is the model's, or if common unknown types stand where some of the model's are absent."""
    unknown = sum(counts[name] for name in _unknown_types(tags, counts))
    total = sum(counts.values())
    if unknown == total:
        return total > 0
    are_rare = unknown <= max(_RARE_COUNT, _RARE_FRACTION * total)
    return not are_rare and not tags.types <= counts.keys()


def check_type_names(tags: TagSet, counts: Counter[str], source: str) -> None:
    """Raises a `UserError` if a score on this file would measure its names, and not the model."""
    if not _has_other_names(tags, counts):
        return
    in_file = listed(sorted(counts), _MOST_NAMES_SHOWN)
    in_model = listed(sorted(tags.types), _MOST_NAMES_SHOWN)
    fix = "Rename the file's types to the model's, and remove those that the model was not trained for."
    if all(map(_PLACEHOLDER_NAME.fullmatch, tags.names)):
        fix = "Write each output's tag, such as O or B-PER, under id2label in the model's config.json."
    raise UserError(f"{source} has the types {in_file}, but the model has {in_model}. {fix}")


def warn_of_unknown_types(tags: TagSet, counts: Counter[str], source: str) -> None:
    unknown = _unknown_types(tags, counts)
    if unknown:
        log.warning("%s has %s, which the model has no tag for, and so will miss", source, listed(unknown))
