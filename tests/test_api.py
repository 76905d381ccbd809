"""The Python calls, used as a newcomer would first try them."""

import inspect
import json
import pydoc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pipetune
from pipetune import cli
from pipetune.options.arguments import training_options
from pipetune.options.config_files import SHIPPED
from tests import kit

ROWS = kit.made_up_rows(30, seed=1)
FRAME = pd.DataFrame(ROWS).rename(columns={"label": "colour"})
TEXTS = ["red river stone", "blue house", "green"]


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("api") / "run"
    return pipetune.train(
        FRAME, model=model, label_column="colour", validation_file=FRAME[:9], epochs=1, run_dir=folder
    )


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [*cli._COMMANDS, "load", "load_options"])
def test_every_command_has_a_call_with_types_and_an_example(name):
    call = getattr(pipetune, name)
    assert name in dir(pipetune)
    assert f"pipetune.{name}(" in pydoc.render_doc(call).partition(">>>")[2]
    signature = inspect.signature(call)
    assert signature.return_annotation is not signature.empty
    assert Path(pipetune.__file__).with_name("py.typed").is_file()


def test_a_data_frame_trains_with_keywords(run):
    assert run["train"]["examples"] == len(FRAME)
    assert run["validation"]["rows"] == 9
    config = json.loads(Path(run["run_dir"], "model/config.json").read_text())
    assert sorted(config["label2id"]) == ["blue", "green", "red"]


@pytest.mark.parametrize(
    "table",
    [FRAME, ROWS, FRAME.to_dict("list"), {"train": FRAME, "test": FRAME}, {"name": TEXTS, "label": TEXTS}],
    ids=["frame", "records", "columns", "splits", "a column with an option's name"],
)
def test_a_table_is_the_training_data(table):
    assert training_options(table, {}).data.train_file == ["<train_file>"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "text,label\na,b\n"),
        ("rows.txt", "__label__a some: text\n"),
        ("rows.json", json.dumps(ROWS)),
        ("lines.json", "\n".join(map(json.dumps, ROWS))),
        ("columns.json", FRAME.rename(columns={"id": "name"}).to_json()),
        ("squad.json", '{"data": [{"paragraphs": []}]}'),
        ("nlu.yml", "version: '3.1'\nnlu:\n- intent: greet\n  examples: |\n    - hello\n"),
    ],
)
def test_a_data_file_is_the_training_data(in_empty_folder, name, content):
    Path(name).write_text(content)
    assert training_options(name, {}).data.train_file == [name]
    assert training_options(Path(name), {}).data.train_file == [name]


def test_a_folder_of_classes_and_a_missing_file_are_training_data(in_empty_folder):
    Path("reviews/good").mkdir(parents=True)
    assert training_options("reviews", {}).data.train_file == ["reviews"]
    with pytest.raises(pipetune.UserError, match=r"absent\.json"):
        pipetune.train("absent.json")


def test_configs_are_still_configs(in_empty_folder, run, tmp_path):
    Path("graphcore.json").write_text(json.dumps(kit.graphcore_config(tmp_path)))
    Path("recipe.cfg").write_text("seed: 3\n")
    shipped = [path.name for path in SHIPPED.glob("*.yml")]
    for config in ["graphcore.json", "recipe.cfg", "glue_tiny", run["run_dir"], *shipped]:
        assert training_options(config, {}) == pipetune.load_options(config)


def test_a_config_with_a_stray_comma_is_not_taken_for_data(in_empty_folder):
    Path("recipe.json").write_text('{"seed": 3, "global_batch": {"size": 16},}')
    with pytest.raises(pipetune.UserError, match="line 1"):
        training_options("recipe.json", {})


@pytest.mark.parametrize(
    "source",
    ["glue_tiny.yml", {"config": "glue_tiny.yml"}, pipetune.load_options("glue_tiny.yml")],
    ids=["path", "mapping", "Options"],
)
def test_keywords_go_on_top_of_options(source):
    options = training_options(source, {"epochs": 7, "train_file": FRAME, "lora": {"rank": 4}, "pipeline.stages": 1})
    assert (options.model, options.num_epochs, options.lora.rank) == (kit.BERT_TINY, 7, 4)
    assert options.data.train_file[0].content is FRAME


def test_a_table_goes_with_a_config_and_with_an_earlier_run(run):
    options = training_options(FRAME, {"config": "glue_tiny.yml", "model": run})
    assert (options.model, options.num_epochs) == (run["run_dir"], 4)


def test_a_mapping_of_sections_alone_holds_options():
    assert training_options({"data": {"train_file": FRAME}}, {}).data.train_file[0].content is FRAME


def test_numpys_numbers_and_a_frames_column_names_are_plain_options():
    keywords = {"epochs": np.int64(2), "lr": np.float64(1e-4), "label_column": FRAME.columns[1:], "seed": np.int32(5)}
    plain = {"epochs": 2, "lr": 1e-4, "label_column": list(FRAME.columns[1:]), "seed": 5}
    assert training_options(FRAME, keywords) == training_options(FRAME, plain)
    assert pipetune.load_options("glue_tiny.yml", num_epochs=np.float64(2)).num_epochs == 2


def test_callbacks_may_be_none(model):
    assert "layout" in pipetune.train(FRAME, callbacks=None, model=model, label_column="colour", dry_run=True)


def test_texts_are_predicted_in_every_usual_form(run):
    expected = [row["prob_red"] for row in pipetune.predict(run["run_dir"], text=TEXTS)]
    assert len(set(expected)) == len(TEXTS)
    column = pd.Series(TEXTS, dtype="string")
    for texts in (TEXTS, tuple(TEXTS), column, column.values, np.array(TEXTS), pd.DataFrame({"text": TEXTS})):
        assert [row["prob_red"] for row in pipetune.predict(run, texts)] == pytest.approx(expected, abs=1e-6)
    assert [row["prob_red"] for row in pipetune.predict(run, TEXTS[0])] == pytest.approx(expected[:1], abs=1e-6)
    assert pipetune.predict(run, []) == []
    with pipetune.load(run) as predictor:
        assert [row["prob_red"] for row in predictor.predict(TEXTS)] == expected


def test_file_names_are_still_files(run, in_empty_folder):
    kit.write_rows("first.csv", ROWS[:4])
    kit.write_rows("second file", ROWS[4:9])
    assert len(pipetune.predict(run, ["first.csv", "second file"])) == 9
    assert len(pipetune.predict(run, ["first.csv", "a text beside it", "a" * 5000, ""])) == 4
    assert pipetune.predict(run, "first.csv", "labels.csv") == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: pipetune.train(3), "Give it a table"),
        (lambda run: pipetune.train([]), "is empty"),
        (lambda run: pipetune.train(iter(ROWS)), "no path and no table"),
        (lambda run: pipetune.train(TEXTS, ["a", "b", "c"]), "Give labels as a column"),
        (lambda run: pipetune.train(FRAME, FRAME), "validation_file=table"),
        (lambda run: pipetune.train(FRAME, evaluator="bleu"), "must be a function"),
        (lambda run: pipetune.train(FRAME, train_file=FRAME), "only one"),
        (lambda run: pipetune.train("glue_tiny.yml", config="glue_base.yml"), "only one"),
        (lambda run: pipetune.train(FRAME, config={"seed": 1}), "path of a YAML"),
        (lambda run: pipetune.train(FRAME, learning_rate=1e-4), r"Did you mean lr=\.\.\.\?"),
        (lambda run: pipetune.train(FRAME, text_column="text"), "Did you mean text_columns="),
        (lambda run: pipetune.train(FRAME, patience=2), r'Did you mean validation=\{"patience": \.\.\.\}'),
        (lambda run: pipetune.train(FRAME, epochs="many"), "cannot be 'many'"),
        (lambda run: pipetune.train("glue_tinny.yml"), "Did you mean 'glue_tiny.yml'"),
        (lambda run: pipetune.predict(run, "absent.csv"), "There is no file 'absent.csv'"),
        (lambda run: pipetune.predict(run, ["data/absent"]), "give it as text="),
        (lambda run: pipetune.predict(run, ["a text", None]), r"input\[1\] is None"),
        (lambda run: pipetune.predict(run, TEXTS, text=TEXTS), "only one"),
        (
            lambda run: pipetune.predict(run, TEXTS, batch_size=8),
            r"Unknown option 'batch_size'\.(?! Did you mean 'batch_)",
        ),
        (lambda run: pipetune.predict(None, TEXTS), "model"),
        (lambda run: pipetune.predict(run, texts=TEXTS), "as text="),
        (lambda run: pipetune.predict(run, TEXTS, TEXTS), "text_pair="),
        (lambda run: pipetune.predict(run, [TEXTS[:2]]), "text_pair="),
        (lambda run: pipetune.train(data=FRAME), "train_file="),
        (lambda run: pipetune.train(FRAME, validation=FRAME), "validation_file="),
        (lambda run: pipetune.load_options(FRAME), "path of a YAML"),
        (lambda run: pipetune.evaluate(run, TEXTS), "red river stone"),
        (lambda run: pipetune.export(run, None), "output"),
        (lambda run: pipetune.serve(run, port="any"), "port"),
        (lambda run: pipetune.inspect([]), "nothing to inspect"),
        (lambda run: pipetune.compare(), "nothing to compare"),
        (lambda run: pipetune.compare(run, 3), "Give run folders"),
    ],
)
def test_a_wrong_argument_gets_a_user_error(run, in_empty_folder, call, message):
    with pytest.raises(pipetune.UserError, match=message):
        call(run)
    assert not list(Path().iterdir())


def test_evaluate_and_export_take_a_run_and_a_table(run, tmp_path, capsys):
    scores = pipetune.evaluate(run, FRAME)
    folder = pipetune.export(run, tmp_path / "served", input=FRAME)
    assert f"accuracy on 30 rows: {scores['accuracy']:.4f}" in capsys.readouterr().out
    assert pipetune.evaluate(folder, FRAME)["loss"] == pytest.approx(scores["loss"], abs=1e-4)


def test_embed_takes_texts_tables_and_an_output(model, tmp_path):
    with pipetune.load(model, pooling="mean") as predictor:
        expected = predictor.embed(TEXTS)
    assert len(np.unique(expected[:, 0])) == len(TEXTS)
    for texts in (TEXTS, pd.Series(TEXTS), pd.DataFrame({"text": TEXTS})):
        assert pipetune.embed(model, texts, pooling="mean") == pytest.approx(expected, abs=1e-6)
    assert pipetune.embed(model, TEXTS, tmp_path / "vectors.npy", pooling="mean") == len(TEXTS)
    assert np.load(tmp_path / "vectors.npy") == pytest.approx(expected, abs=1e-6)


def test_inspect_shows_how_a_table_is_read(capsys):
    examples = pipetune.inspect(FRAME, label_column="colour")
    assert examples == [{"text": row["text"], "label": row["label"]} for row in ROWS[:5]]
    assert "30 examples for classification" in capsys.readouterr().out


def test_compare_takes_results_lists_and_patterns(run, capsys):
    pattern = str(Path(run["run_dir"]).parent / "*")
    (row,) = pipetune.compare(run, [pattern, Path(run["run_dir"])])
    assert (row["run_dir"], row["validation_accuracy"]) == (run["run_dir"], run["validation"]["accuracy"])
    assert "Runs of classification" in capsys.readouterr().out
