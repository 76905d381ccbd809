"""Models that cannot read the texts, or cannot write the targets."""

import hashlib
from itertools import cycle

import pytest

import pipetune
from pipetune.data_utils.tokens.language import foreign_language
from pipetune.options.training import DEFAULT_MODEL, MULTILINGUAL_MODEL
from pipetune.run.setup import set_up
from tests import kit
from tests.data_utils.file_samples import CASES, as_csv, save


def dry_run(capsys, name, **options):
    pipetune.train({"dry_run": True, "data.train_file": CASES / name, **options})
    return capsys.readouterr().out


@pytest.mark.slow
def test_unknown_text_is_reported_with_its_share_and_an_example(capsys):
    (warning,) = [
        line for line in dry_run(capsys, "chinese.csv", model=kit.BERT_TINY).splitlines() if "unknown" in line
    ]
    assert int(warning.split()[1].rstrip("%")) > 50
    assert any(row["text"] in warning for row in kit.read_rows(CASES / "chinese.csv"))
    assert "unknown" not in dry_run(capsys, "onehot.csv", model=kit.BERT_TINY)


@pytest.mark.slow
def test_the_default_model_follows_the_language(capsys):
    output = dry_run(capsys, "chinese.csv")
    assert "not English" in output and "unknown" not in output
    for name, model in [("chinese.csv", MULTILINGUAL_MODEL), ("onehot.csv", DEFAULT_MODEL)]:
        assert set_up(pipetune.load_options(**{"data.train_file": CASES / name})).options.model.startswith(f"{model}@")


@pytest.mark.slow
def test_characters_that_t5_cannot_write_are_named(capsys):
    output = dry_run(capsys, "t5_braces.csv", task="text_to_text")
    assert "100% of the targets hold characters that google/flan-t5-small cannot write: '{', '}'" in output


@pytest.mark.slow
def test_a_pair_is_not_english_if_either_text_is_not(tmp_path):
    rows = [[row["text"], "Where is my parcel?", row["label"]] for row in kit.read_rows(CASES / "chinese.csv")]
    path = save(tmp_path, as_csv([["sentence1", "sentence2", "label"], *rows]))
    assert set_up(pipetune.load_options(**{"data.train_file": path})).options.model.startswith(MULTILINGUAL_MODEL)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["query", "doc"])
def test_a_ranker_follows_the_language_or_warns(tmp_path, capsys, kind):
    files = {name: path for name, path in kit.ranking(tmp_path).items() if isinstance(path, (str, list))}
    chinese = cycle(row["text"] for row in kit.read_rows(CASES / "chinese.csv"))
    lines = [line.split("\t") for line in (tmp_path / "datafiles").read_text().splitlines()]
    texts = [[of, name, next(chinese) if of == kind else "Where is my parcel?"] for of, name, _ in lines]
    save(tmp_path, as_csv(texts, delimiter="\t"), "datafiles")

    assert set_up(pipetune.load_options(**files)).options.model.startswith(MULTILINGUAL_MODEL)
    pipetune.train({**files, "dry_run": True, "model": kit.BERT_TINY})
    assert "of the text is unknown to" in capsys.readouterr().out


def test_ids_are_no_foreign_language():
    assert foreign_language([hashlib.sha256(bytes([number])).hexdigest() for number in range(20)]) is None


def test_line_breaks_and_lists_in_targets_are_named(tmp_path, capsys):
    def output(target):
        path = save(tmp_path, as_csv([["source", "target"], *([f"text {n}", target] for n in range(4))]))
        return dry_run(capsys, path, task="text_to_text")

    assert "cannot write: '\\n'" in output("Dear Ada,\nthanks")
    assert "is learnt as it stands, brackets and all" in output('["thanks", "thank you"]')


def test_keywords_beside_english_are_no_foreign_language(tmp_path):
    queries = ["yoga mat", "nike air max 270", "samsung galaxy s21 ultra", "lego ninjago", "matcha latte kit"]
    assert foreign_language(queries)
    rows = [[query, "This one is light and easy to carry around.", n % 2] for n, query in enumerate(queries)]
    path = save(tmp_path, as_csv([["query", "passage", "label"], *rows]))
    assert set_up(pipetune.load_options(**{"data.train_file": path})).options.model.startswith(DEFAULT_MODEL)
