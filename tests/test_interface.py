"""Every name that the docs gave in the releases 5a1ba6f and 48aa4b8 keeps working."""

import csv
import inspect

import pytest

import pipetune
from pipetune import cli
from pipetune.options.aliases import APPLY_ALIASES, OPTION_ALIASES, translate_keys
from pipetune.options.fields import given_names, leaves
from pipetune.options.flags import Parser, default_text
from pipetune.options.inference import EvaluateOptions, ExportOptions, PredictOptions
from pipetune.options.loading import validate
from pipetune.utilities import nested
from tests import kit

with open(kit.ROOT / "tests/fixtures/released_options.tsv", newline="") as stream:
    RELEASED = list(csv.DictReader(stream, delimiter="\t"))  # an alias that is only a flag has no name

MODELS = {"train": pipetune.Options, "predict": PredictOptions, "evaluate": EvaluateOptions, "export": ExportOptions}
REQUIRED = {"train": {}, "predict": {"model": "m"}, "evaluate": {"model": "m"}, "export": {"model": "m", "output": "o"}}
# These cut users' texts by default until 0.2.0. Unset, they are chosen so that the texts are read whole.
NOW_UNSET = ("long_texts", "max_document_length", "max_target_length")
WORD_OF_TYPE = {"BOOL": "true", "N": "2", "X": "0.5", "TEXT": "a", "LIST": "1", "MAPPING": "{a: 2}"}
WORD_OF_LIST = {"later_phases": "[{train_file: a}]", "pipeline.stages": "[[emb], [head]]"}


def released(command):
    return [row for row in RELEASED if row["command"] == command]


def words_for(row):
    """One word for each choice, or type of value, that the option takes."""
    words = {**WORD_OF_TYPE, "LIST": WORD_OF_LIST.get(row["same_as"], WORD_OF_TYPE["LIST"])}
    return [words.get(kind, kind) for kind in row["values"].split(", ")]


@pytest.mark.parametrize("command", MODELS)
def test_defaults_are_as_released(command):
    defaults = {leaf.name: default_text(leaf) for leaf in leaves(MODELS[command])}
    expected = {row["same_as"]: row["default"] for row in released(command)}
    expected.update({name: "" for name in NOW_UNSET if name in expected})
    assert {name: defaults[name] for name in expected} == expected


@pytest.mark.parametrize("command", MODELS)
def test_released_flags_and_names_set_their_options(command):
    parser = Parser(command, "", "")
    parser.add_options(MODELS[command], OPTION_ALIASES if command == "train" else APPLY_ALIASES)
    required = REQUIRED[command]
    for row in released(command):
        for word in words_for(row):
            values = parser.parse([row["flag"], word])
            options = validate(MODELS[command], {**required, **values})
            assert row["same_as"] in given_names(options), row
            if row["name"]:
                own_names = translate_keys(values) if command == "train" else values
                by_name = nested.with_value(required, row["name"], nested.get(own_names, row["same_as"]))
                assert validate(MODELS[command], by_name) == options, row


@pytest.mark.parametrize("command", MODELS)
def test_the_whole_help_shows_every_released_flag(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "1000")  # or lines would break inside flags
    with pytest.raises(SystemExit):
        cli.main([command, "--help-all"])
    shown = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert {row["flag"] for row in released(command)} <= shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "--data.model", "m"], "Unknown flag --data.model. Did you mean --model?"),
        (["evaluate", "--data.input", "a.csv"], "Unknown flag --data.input. Did you mean --input?"),
        (["train", "--ba", "cpu"], "--ba could match --batch-size, --backend"),
    ],
)
def test_a_name_that_no_page_gave_is_refused_with_the_real_one(capsys, arguments, message):
    assert cli.main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("load_options", "(config=None, **overrides)"),
        ("train", "(options=None, callbacks=(), *, evaluator=None, **keywords)"),
        ("predict", "(model, input=(), output=None, **options)"),
        ("evaluate", "(model, input, **options)"),
        ("load", "(model, **options)"),
    ],
)
def test_functions_keep_their_signatures(name, signature):
    parameters = inspect.signature(getattr(pipetune, name)).parameters.values()
    assert str(inspect.Signature([item.replace(annotation=item.empty) for item in parameters])) == signature


def test_classes_keep_their_names():
    assert isinstance(pipetune.load_options(), pipetune.Options)
    assert {"predict", "close"} <= set(dir(pipetune.Predictor))
    assert issubclass(pipetune.UserError, ValueError)
    assert issubclass(pipetune.TrainingError, RuntimeError)
