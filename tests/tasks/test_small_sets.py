"""The recipe of a new head for tags or answers on a small training set."""

from pathlib import Path

import numpy as np
import pytest

import pipetune
from pipetune.run.setup import set_up
from pipetune.utilities.errors import UserError
from tests import kit

RATES = "optimizer_opts.learning_rate"
UNSET = {
    "global_batch.size": None,
    f"{RATES}.max_learning_rate": None,
    f"{RATES}.head_learning_rate": None,
    "num_epochs": None,
    "validation.every": "epoch",
}


def recipe_of(options):
    resolved = set_up(options).options
    rates = resolved.optimizer_opts.learning_rate
    return {
        "global_batch.size": resolved.global_batch.size,
        f"{RATES}.max_learning_rate": rates.max_learning_rate,
        f"{RATES}.head_learning_rate": rates.head_learning_rate,
        "num_epochs": resolved.num_epochs,
        "head_start": resolved.head_start,
        "validation.export": resolved.validation.export,
    }


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return kit.write_small_bert(tmp_path_factory.mktemp("wide"), hidden_size=768, num_hidden_layers=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (100, [8, 1e-4, 1e-3, 10, "priors", "last"]),
        (300, [16, 1e-4, 1e-3, 10, "priors", "last"]),
        (1600, [32, 3e-5, 3e-4, 10, "random", "best"]),
    ],
)
def test_a_taggers_recipe_follows_its_data_and_is_the_same_if_spelt_out(options, wide_model, tmp_path, rows, expected):
    values = {**kit.tagging(tmp_path / "data", rows), **UNSET, "model": wide_model, "max_seq_length": 32}
    recipe = recipe_of(options(**values))
    assert list(recipe.values()) == expected
    for name, value in recipe.items():
        assert recipe_of(options(**{**values, name: value})) == recipe, name


@pytest.mark.slow
def test_a_new_head_starts_from_how_common_each_tag_is_and_a_kept_one_stays(options, tmp_path):
    path = tmp_path / "few.conll"
    path.write_text("red\tB-colour\n" + "stone\tO\n" * 9)
    values = {"data.train_file": str(path), "do_validation": False, f"{RATES}.max_learning_rate": 1e-9}
    run_dir = pipetune.train(options(**values))["run_dir"]
    bias = kit.exported(run_dir)["classifier.bias"]
    assert np.exp(bias - bias[2]) == pytest.approx([19, 3, 1], rel=1e-4)  # O, B and I, with half a token more of each
    assert "head_start: priors" in Path(run_dir, "config.yml").read_text()

    path.write_text("red\tB-colour\n" * 9 + "stone\tO\n")
    again = pipetune.train(options(**values, model=run_dir, head_start="priors"))["run_dir"]
    assert kit.exported(again)["classifier.bias"] == pytest.approx(bias, abs=1e-6)


@pytest.mark.slow
def test_only_a_new_head_for_answers_gets_the_small_sets_recipe(options, wide_model, tmp_path):
    values = {**kit.answering(tmp_path / "data"), **UNSET}
    new_head = recipe_of(options(**values, model=wide_model))
    assert list(new_head.values()) == [8, 1e-4, 1e-3, 10, None, "last"]
    trained = pipetune.train(options(**kit.answering(tmp_path / "data")))["run_dir"]
    assert recipe_of(options(**values, model=trained))["global_batch.size"] == 32


def test_a_probe_is_refused_for_tags(options, tmp_path):
    with pytest.raises(UserError, match="For tags, use priors or random"):
        set_up(options(**kit.tagging(tmp_path / "data"), head_start="probe"))
