"""Every command and Python snippet of the manual works as it is written."""

import json
import re
from pathlib import Path

import pytest

import pipetune
from tests import kit, manual

TASK_PAGES = {
    "docs/training.md": "classification",
    "docs/token_classification.md": "token_classification",
    "docs/question_answering.md": "question_answering",
    "docs/embedding.md": "embedding",
    "docs/ranking.md": "ranking",
    "docs/text_to_text.md": "text_to_text",
}
# These have tests of their own, below and in tests/serving. The last needs a GPU, so only its options are checked.
LEFT_OUT = ("docs/transformers.md", "docs/serving.md", "docs/accelerators.md")
PAGES = [str(path.relative_to(kit.ROOT)) for path in sorted(kit.ROOT.glob("docs/*.md"))]
SLOW_PAGES = [page for page in PAGES if manual.blocks(page) and page not in LEFT_OUT]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    manual.write_models(folder)
    return folder


@pytest.fixture(autouse=True)
def in_a_clone(models, tmp_path, monkeypatch):
    manual.prepare_folder(tmp_path, models)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["README.md", *(pytest.param(page, marks=pytest.mark.slow) for page in SLOW_PAGES)])
def test_a_page_runs(page):
    manual.run_blocks(manual.blocks(page))
    if page in TASK_PAGES:
        tasks = {pipetune.load_options(run).task for run in Path("runs").iterdir()}
        assert tasks == {TASK_PAGES[page]}


@pytest.mark.parametrize(
    "script",
    [
        "pipetune inspect absent.csv\ntrue",
        "pipetune train --no-such-flag",
        "make no-such-target",
        "python absent.py",
        "pip install 'pipetune[absent]'",
    ],
)
def test_a_command_that_fails_is_noticed(script):
    with pytest.raises(AssertionError):
        manual.run_blocks([("sh", script)])


def test_the_commands_for_accelerators_have_valid_options(monkeypatch):
    accepted = []
    monkeypatch.setattr("pipetune.run.training.train", accepted.append)
    script = "\n".join(source for _, source in manual.blocks("docs/accelerators.md"))
    commands = re.findall(r"pipetune train [^'#\n]*", script)
    manual.run_shell("\n".join(commands))
    assert len(accepted) == len(commands) > 3


@pytest.mark.parametrize("page", TASK_PAGES)
def test_a_task_page_opens_with_lines_of_a_sample(page):
    (_, shown), (language, commands), *_ = manual.blocks(page, ["csv", "text", "console"])
    samples = [set(path.read_text().splitlines()) for path in kit.ROOT.glob("configs/samples/*/*")]
    assert any(set(shown.splitlines()) <= lines for lines in samples)
    assert language == "console"
    assert commands.startswith("$ pipetune train")


def test_the_line_of_a_labelling_tool_is_read_as_entities():
    ((_, line),) = manual.blocks("docs/token_classification.md", ["json"])
    Path("export.jsonl").write_text(line)
    (example,) = pipetune.inspect("export.jsonl")
    assert [example["text"][each["start"] : each["end"]] for each in example["entities"]] == ["Ada", "Oslo"]


@pytest.mark.slow
def test_the_stages_on_the_layout_page_train():
    ((_, config),) = manual.blocks("docs/layout.md", ["yaml"])
    Path("stages.yml").write_text(config)
    results = pipetune.train("configs/samples/tickets/train.csv", config="stages.yml", stop_after_updates=1)
    assert results["train"]["updates"] == 1


@pytest.mark.slow
def test_transformers_runs_the_models_of_the_task_pages():
    for page in ("docs/training.md", "docs/token_classification.md", "docs/question_answering.md"):
        manual.run_blocks(manual.blocks(page)[:1])
    names = manual.run_blocks(manual.blocks("docs/transformers.md"))
    short_text = "I was charged twice"
    long_text = " ".join(row["text"] for row in kit.read_rows("configs/samples/tickets/validation.csv"))
    short_row, long_row = pipetune.predict("runs/tickets", [short_text, long_text])
    (answer,) = names["classify"](short_text)
    assert answer["label"] == short_row["prediction"]
    assert answer["score"] == pytest.approx(short_row[f"prob_{answer['label']}"], abs=1e-4)
    labels = json.loads(Path("runs/tickets/model/config.json").read_text())["id2label"].values()
    probabilities = names["logits_of_long_text"](long_text).softmax(0).tolist()
    assert probabilities == pytest.approx([long_row[f"prob_{label}"] for label in labels], abs=1e-4)
