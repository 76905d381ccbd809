"""The docs and the samples."""

import re

from pipetune.options.config_files import SHIPPED
from pipetune.options.reference import reference
from tests import kit


def test_the_option_reference_is_current():
    assert (kit.ROOT / "docs" / "options.md").read_text() == reference() + "\n", "Run `make docs`."


def test_links_in_the_docs_lead_somewhere():
    for page in (kit.ROOT / "README.md", *(kit.ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_sample_tickets_share_no_text():
    splits = [kit.read_rows(SHIPPED / "samples/tickets" / f"{name}.csv") for name in ("train", "validation", "test")]
    texts = [row["text"].casefold() for rows in splits for row in rows]
    assert len(set(texts)) == len(texts) > 400
