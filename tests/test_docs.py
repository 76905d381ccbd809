"""The docs and the samples."""

import re
from collections import Counter

import pytest

from pipetune.options.config_files import SHIPPED
from pipetune.options.reference import reference
from tests import kit
from tests.data_utils.schemas.test_tagging import task_of


def test_the_option_reference_is_current():
    assert (kit.ROOT / "docs" / "options.md").read_text() == reference() + "\n", "Run `make docs`."


def prose_of(page):
    """Returns the page without its blocks of code, where a # begins a comment."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """Returns those that GitHub makes of the headings. A heading that recurs gets -1, -2 and so on."""
    seen = Counter()
    anchors = set()
    for heading in re.findall(r"(?m)^#{1,6} +(.+?) *$", prose_of(page)):
        shown = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        anchor = re.sub(r"[^\w -]", "", shown.lower()).replace(" ", "-")
        anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return anchors


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^\s):]+)\)", prose_of(page)):  # a colon marks another site
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


def test_links_in_the_docs_lead_to_a_page_and_its_section():
    pages = [*kit.ROOT.glob("*.md"), *kit.ROOT.glob("docs/**/*.md")]
    assert kit.ROOT / "README.md" in pages
    assert [f"{page.name}: {link}" for page in pages for link in broken_links(page)] == []


def test_a_link_to_a_section_that_is_not_there_is_found(tmp_path):
    (tmp_path / "a.md").write_text("# The `--lr` flag, and [more](b.md)\n## Use\n## Use\n```sh\n# comment\n```\n")
    good = ["a.md", "a.md#the---lr-flag-and-more", "a.md#use-1", "#own", "https://example.com#x"]
    bad = ["c.md", "a.md#use-2", "a.md#comment", "#use"]
    (tmp_path / "b.md").write_text("# Own\n" + " ".join(f"[text]({link})" for link in good + bad))
    assert broken_links(tmp_path / "b.md") == bad


@pytest.mark.parametrize(
    ("page", "task"),
    [
        ("README.md", "classification"),
        ("docs/question_answering.md", "question_answering"),
        ("docs/token_classification.md", "token_classification"),
    ],
)
def test_the_first_command_of_a_page_trains_the_task_of_that_page(page, task):
    sample = re.search(r"pipetune train --data.train-file (\S+)", (kit.ROOT / page).read_text())[1]
    assert task_of(str(kit.ROOT / sample)) == task


def test_the_sample_tickets_share_no_text():
    splits = [kit.read_rows(SHIPPED / "samples/tickets" / f"{name}.csv") for name in ("train", "validation", "test")]
    texts = [row["text"].casefold() for rows in splits for row in rows]
    assert len(set(texts)) == len(texts) > 400
