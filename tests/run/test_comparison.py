"""`pipetune compare`, on run folders that are written without training."""

import json
import subprocess
import sys

import numpy as np
import pytest

import pipetune
from pipetune.options.no_effect import effective_values
from pipetune.run.comparison import compare_command
from pipetune.run.folder import RunFolder
from pipetune.utilities.analysis import RESAMPLES
from pipetune.utilities.writing import write_json
from tests import kit

RELEASED = kit.ROOT / "tests/fixtures/release_5a1ba6f/stopped"
RATE = "optimizer_opts.learning_rate.max_learning_rate"


@pytest.fixture
def run(tmp_path):
    """Writes a run that got the first `right` of 100 rows right."""

    def write(right, first_row=0, metric="accuracy", split="validation", results=None, **changes):
        folder = RunFolder(tmp_path / f"run{len(list(tmp_path.iterdir()))}")
        options = pipetune.load_options(**{"data.train_file": "train.csv", "name": folder.path.name, **changes})
        folder.write_config(effective_values(options, "cpu", "float32"))
        if right is None:
            return folder.path
        scores = {"rows": 100, metric: right / 100, "loss": 1 - right / 100}
        stored = {"format_version": 2, "finished": True, "data_digest": "tickets", split: scores, **(results or {})}
        write_json(folder.results, stored)
        drawn = np.random.RandomState(0).randint(100, size=(RESAMPLES, 100))
        resamples = {"digest": f"from {first_row}", "rows": 100, "scores": {metric: (drawn < right).mean(1).tolist()}}
        write_json(folder.resamples, {split: resamples})
        return folder.path

    return write


@pytest.fixture
def runs(run):
    """Writes the runs of three seeds, which got about `right` rows right."""
    return lambda right, **changes: [run(right + seed - 1, seed=seed, **changes) for seed in range(3)]


@pytest.fixture
def compared(capsys):
    """What is printed, with single spaces between its words."""

    def compare(*paths):
        compare_command([str(path) for path in paths])
        return " ".join(capsys.readouterr().out.split())

    return compare


def test_seeds_form_groups_beside_the_options_that_differ(run, compared):
    slow = [run(60 + seed, seed=seed, **{RATE: 1e-5}) for seed in range(3)]
    fast = [run(80 + 2 * seed, seed=seed, **{RATE: 1e-4}) for seed in range(3)]
    output = compared(*slow, *fast, slow[0])
    assert (
        "seeds max_learning_rate validation accuracy validation loss "
        "A 3 1e-05 0.6100 +/- 0.0100 0.3900 +/- 0.0100 B 3 0.0001 0.8200 +/- 0.0200 0.1800 +/- 0.0200 On validation, B"
    ) in output
    assert "A -0.2100 " in output
    assert output.endswith("more than noise The runs were scored on the same rows, so the test is paired.")


@pytest.mark.slow
@pytest.mark.parametrize("right", [70, 71, 95])
@pytest.mark.parametrize("seeds", [1, 3])
def test_one_seed_on_a_side_cannot_tell_recipes_apart_or_call_them_equal(run, runs, compared, right, seeds):
    output = compared(*runs(70)[:seeds], run(right, dropout=0.2))
    assert " - cannot tell Another seed may undo the difference" in output
    assert "noise" not in output


def test_a_gap_that_shows_on_the_same_rows_is_noise_on_other_rows(runs, compared):
    assert "more than noise" in compared(*runs(70), *runs(80, dropout=0.2))
    unpaired = compared(*runs(70), *runs(80, first_row=1, dropout=0.2))
    assert "within noise" in unpaired and "different rows" in unpaired and "--data.split-seed" in unpaired


def test_runs_on_different_data_are_not_tested_against_each_other(runs, compared):
    other = {"first_row": 1, "results": {"data_digest": "reviews"}}  # under the same file name
    output = compared(*runs(50), *runs(90, **other), *runs(70, dropout=0.2))
    assert "different data sets (A, C | B), and no test is made across them" in output
    assert "C has the best accuracy" in output and "A -0.2000" in output
    assert "B has the best" not in output and "B -0." not in output


def test_another_file_of_the_same_texts_is_not_taken_to_have_the_same_labels(runs, compared):
    output = compared(*runs(50), *runs(90, first_row=1, **{"data.train_file": "relabelled.csv"}))
    assert "A -0.4000 - cannot tell" in output


@pytest.mark.slow
@pytest.mark.parametrize("split", ["validation", "cross_validation"])
def test_trained_runs_are_tested_on_their_own_data_set_alone(options, tmp_path, compared, split):
    def train(name, seed, rate):
        changes = {"data.train_file": str(tmp_path / name), "data.validation_file": [], "data.test_file": []}
        changes.update({"folds": 2} if split == "cross_validation" else {"data.validation_fraction": 0.3})
        return pipetune.train(options(**changes, seed=seed, num_epochs=6, **{RATE: rate}))["run_dir"]

    kit.write_rows(tmp_path / "tickets.csv", kit.made_up_rows(150, seed=1))
    kit.write_rows(tmp_path / "reviews.csv", kit.made_up_rows(30, seed=2))
    learning = [train("tickets.csv", seed, 3e-3) for seed in range(3)]
    idle = [train("tickets.csv", seed, 1e-9) for seed in range(3)]
    elsewhere = train("reviews.csv", 0, 3e-3)
    output = compared(*learning, *idle, elsewhere)
    assert f"On {split}, the scores are of different data sets (A, B | C)" in output
    assert "A has the best accuracy" in output and "more than noise" in output and "FAILED" in output


def test_a_changed_file_is_not_taken_for_another_seed(run, compared):
    output = compared(run(50, seed=1), run(90, seed=2, first_row=1, results={"data_digest": "reviews"}))
    assert "A 1 0.5000 0.5000 B 1 0.9000 0.1000" in output and "different data sets" in output


def test_the_scored_rows_decide_whether_test_scores_are_compared(runs, compared):
    plain = runs(50, split="test")
    more_data = runs(90, split="test", results={"data_digest": "more"}, **{"data.train_file": "more.csv"})
    assert "more than noise" in compared(*plain, *more_data)
    other_test_file = compared(*plain, *runs(90, split="test", first_row=1, dropout=0.2))
    assert "different data sets" in other_test_file and "verdict" not in other_test_file


def test_earlier_runs_are_tested_only_on_the_same_rows(runs, compared):
    earlier = {"results": {"format_version": 1, "data_digest": None}}
    plain = runs(50, **earlier)
    assert "more than noise" in compared(*plain, *runs(90, dropout=0.2, **earlier))
    other_rows = compared(*plain, *runs(90, first_row=1, dropout=0.2, **earlier))
    assert "A -0.4000 - cannot tell" in other_rows and "too little to show that the data was the same" in other_rows
    other_file = compared(*plain, *runs(90, first_row=1, **{"data.train_file": "reviews.csv"}, **earlier))
    assert "different data sets" in other_file and "verdict" not in other_file


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "reach", "verdict"),
    [
        (2, 0.1, "more than noise"),
        (2, 0.45, "within noise"),  # as when a class has few rows
        (2, None, "cannot tell"),
        (1, 0.1, "cannot tell"),
    ],
)
def test_a_score_is_trusted_as_far_as_its_own_interval_allows(runs, compared, version, reach, verdict):
    def recipe(right, **changes):
        intervals = {"macro_f1": [right / 100 - reach, min(1, right / 100 + reach)]} if reach else {}
        results = {"format_version": version, "intervals": {"validation": intervals}}
        return runs(right, metric="macro_f1", results=results, **changes)

    assert verdict in compared(*recipe(62), *recipe(83, dropout=0.2))


def test_one_model_under_two_names_is_shown_as_one(run, compared, tmp_path, monkeypatch):
    commit = "a1" * 20
    names = ["bert-base-uncased", f"bert-base-uncased@{commit}", f"google-bert/bert-base-uncased@{commit}"]
    on_the_hub = [run(70, seed=seed, model=name) for seed, name in enumerate(names)]
    assert "differ only in their seed" in compared(*on_the_hub, run(70, model=names[0], tokenizer=names[1]))
    assert "seeds model" in compared(*on_the_hub, run(70, model=f"bert-base-uncased@{'b2' * 20}"))

    monkeypatch.chdir(tmp_path)
    (tmp_path / "bert").mkdir()
    (tmp_path / "link").symlink_to("bert")
    paths = ["bert", "./bert/", str(tmp_path / "bert"), str(tmp_path / "link")]
    assert "differ only in their seed" in compared(*(run(70, seed=seed, model=path) for seed, path in enumerate(paths)))


def test_a_run_that_has_learnt_nothing_is_shown_and_counts_against_its_recipe(run, compared):
    output = compared(run(80, seed=1), run(50, seed=2, results={"failed": True}))
    assert "(seed 1)" in output and "(seed 2, FAILED: it has learnt nothing)" in output
    assert "seeds failed validation accuracy validation loss A 2 1 0.6500" in output


def test_the_agreed_metric_decides_in_its_own_direction(runs, compared):
    by_loss = {"validation.metric": "loss"}
    output = compared(*runs(60, **by_loss), *runs(80, dropout=0.2, **by_loss))
    on_loss, on_accuracy = output.split("B has the best accuracy")
    assert "B has the best loss" in on_loss and "A +0.2000 - cannot tell" in on_loss
    assert "more than noise" in on_accuracy


def test_a_score_that_its_rows_flatter_is_marked(run, compared):
    plain, tuned = run(70), run(80, dropout=0.2)
    results = json.loads((tuned / "results.json").read_text())
    write_json(tuned / "results.json", {**results, "notes": {"validation": ["These rows chose the thresholds."]}})
    assert compared(plain, tuned).endswith("B: These rows chose the thresholds.")


def test_a_repeated_seed_is_not_taken_for_another(run, compared):
    assert "A 1 0.7000 0.3000 B 1 0.7000 0.3000" in compared(run(70), run(70))
    assert "differ only in their seed" in compared(run(70), run(71, seed=1))


def test_tables_in_memory_are_told_apart_by_their_content(run, compared):
    """Every run's config names its copy data/train_file.json, so runs on other rows were taken for other seeds."""
    rows = kit.made_up_rows(6, seed=0)
    first, same, fewer = (
        run(70, seed=seed, **{"data.train_file": own}) for seed, own in enumerate([rows, rows, rows[:3]])
    )
    as_resumed = (same / "config.yml").read_text().replace("data/train_file.json", f"{same}/data/train_file.json")
    (same / "config.yml").write_text(as_resumed)
    assert "differ only in their seed" in compared(first, same)
    output = compared(first, same, fewer)
    assert "seeds train_file" in output and "A 2 <table " in output and "B 1 <table " in output


def test_a_run_without_scores_is_listed_and_not_tested(run, compared):
    output = compared(run(70), run(None, dropout=0.2))
    assert "(seed 1984, no scores yet)" in output and "B 1 0.2 - -" in output and "nothing to test" in output


def test_long_paths_show_where_they_differ_and_cannot_steer_the_terminal(run, compared):
    first, second = (run(70, **{"data.train_file": f"/{'long/' * 20}{name}"}) for name in ("a.csv", "b\x1b[2J.csv"))
    output = compared(first, second)
    assert "A 1 ...a.csv" in output and r"B 1 ...b\x1b[2J.csv" in output


def test_options_that_a_release_lacked_make_no_column(tmp_path, compared):
    old = RELEASED / "classes-fused"
    values = pipetune.load_options(old, **{"data.scale_targets": True, "data.no_label": None}).model_dump()
    values["model"], values["data"]["train_file"] = "bert", ["data/classes-train.csv"]
    values["data"]["validation_file"] = ["data/classes-validation.csv"]
    RunFolder(tmp_path).write_config({**values, "dropout": 0.3})
    output = compared(old, tmp_path)
    assert "seeds dropout validation accuracy validation macro_f1 A 1 0.1 0.2857 0.1481 B 1 0.3 - -" in output
    assert "A: from an earlier release" in output


@pytest.mark.slow
def test_released_runs_of_every_task_are_compared_without_tensorflow():
    script = (
        "import sys; from pipetune.run.comparison import compare_command; compare_command(sys.argv[1:]); "
        "assert not {'tensorflow', 'keras', 'jax'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, *sorted(RELEASED.iterdir())]
    output = " ".join(subprocess.check_output(command, cwd=kit.ROOT, text=True).split())
    assert "fused_kernels validation p_at_20 validation ndcg_at_20 A 1 true 0.1500 0.6167 B 1 false" in output
    assert "Runs of text_to_text" in output and "not finished" in output
    assert output.count("cannot tell") == 2


def test_what_is_no_run_is_refused_with_the_fix(run, compared, tmp_path):
    good, damaged = run(70), run(70)
    write_json(damaged / "results.json", {"validation": 3})
    (tmp_path / "empty").mkdir()
    mistakes = {
        tmp_path / "absent": "does not exist",
        tmp_path / "empty": "has no config.yml",
        tmp_path: rf"pipetune compare {tmp_path}/\*",
        good / "results.json": f"Give the run's folder, {good}",
        damaged: "not as a run writes them",
    }
    for path, message in mistakes.items():
        with pytest.raises(pipetune.UserError, match=message):
            compared(good, path)
    with pytest.raises(pipetune.UserError, match="nothing to compare"):
        compared()
