"""report.html."""

from html.parser import HTMLParser
from pathlib import Path

import pytest

import pipetune
from tests import kit

HOSTILE = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_report_is_whole_and_users_text_stays_text(options, tmp_path):
    rows = [
        {"id": f"=cmd|{index}", "text": f"{HOSTILE} {index}", "label": ("@SUM(A1)", "<img src=x>")[index % 2]}
        for index in range(8)
    ]
    path = kit.write_rows(tmp_path / "rows.csv", rows)
    run = Path(pipetune.train(options(**{"data.train_file": path, "data.validation_file": path}))["run_dir"])
    page = Page(run / "report.html")
    assert not {"script", "img", "link"} & page.tags
    assert not {"src", "href"} & page.attributes
    for expected in (HOSTILE, "<img src=x>", "Majority class: 0.500", "95%", "Learning rate", "Confusion", "% idle"):
        assert expected in page.text
    pipetune.predict(run, path, tmp_path / "out.csv")
    for written in (run / "predictions/validation.csv", tmp_path / "out.csv"):
        assert kit.read_rows(written)[0]["id"] == "'=cmd|0"
        assert {row["prediction"] for row in kit.read_rows(written)} <= {"'@SUM(A1)", "<img src=x>"}
