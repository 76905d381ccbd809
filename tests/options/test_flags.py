"""The flags that are generated from the options."""

import pytest

from pipetune.options.aliases import APPLY_ALIASES
from pipetune.options.flags import Parser
from pipetune.options.inference import PredictOptions
from tests.options.loaders import from_flags


def test_the_forms_of_flags():
    options = from_flags(
        *(
            "--compile-only",
            "--packing",
            "OFF",
            "--enable_wandb=y",
            "--wandb-tags",
            "a b",
            "no",
            "--wandb-entity",
            "us",
        ),
        *("--pipeline.stages", "emb,hid", "hid,pool,head", "--pipeline.device-mapping", "0", "1"),
        *("--ipu-config.matmul-available-memory-proportion-per-pipeline-stage", "0.25", "0.3"),
        *("--optimizer-opts.max-grad-norm", "null", "--data.class-weights", "{no: 2}"),
    )
    assert (options.compile_only, options.packing, options.enable_wandb) == (True, False, True)
    assert (options.wandb_tags, options.wandb_entity_name) == (["a b", "no"], "us")
    assert options.pipeline.stages == [["emb", "hid"], ["hid", "pool", "head"]]
    assert options.ipu_config.matmul_available_memory_proportion_per_pipeline_stage == [0.25, 0.3]
    assert (options.optimizer_opts.max_grad_norm, options.data.class_weights) == (None, {"no": 2})


def test_values_as_a_sweeps_agent_writes_them():
    options = from_flags(
        "--optimizer_opts={'max_grad_norm': None, 'learning_rate': {'max_learning_rate': 3e-05}}",
        "--optimizer_opts.beta1=0.8",
        *("--max_seq_length=None", "--wandb_tags=['a', 'b c']", "--packing=False", "--bert_config=None"),
        "--later_phases=[{'train_file': 'a.csv', 'total_num_train_samples': None}]",
    )
    optimizer = options.optimizer_opts
    assert (optimizer.max_grad_norm, optimizer.learning_rate.max_learning_rate, optimizer.beta1) == (None, 3e-5, 0.8)
    assert (options.max_seq_length, options.wandb_tags, options.packing) == (None, ["a", "b c"], False)
    assert (options.later_phases[0].train_file, options.bert_config) == (["a.csv"], None)


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("--pipeline.stages emb,hid hid,pool,head", "--pipeline.stages emb hid,hid,pool,head"),
        ("--pipeline.stages 2", "--pipeline.stages 1"),
        ("--ipu-config.pipeline-stages emb,hid hid,pool,head", "--pipeline.stages auto"),
        ("--pipeline.device-mapping 0 1", "--pipeline.device-mapping 1 0"),
        ("--data.text-columns a", "--data.text-columns b"),
        ("--data.train-file a.csv", "--data.train-file b.csv c.csv"),
        ("--wandb-tags a", "--wandb-tags null"),
        ("--later-phases [{train_file:_a}]", "--later-phases [{train_file:_b}]"),
        ("--lr 0.1", "--lr 0.2"),
        ("--global-batch.size 4 --global-batch {size:_8}", "--global-batch.size 2"),
    ],
)
def test_the_last_of_a_repeated_flag_wins(first, last):
    def options_of(line):
        return from_flags(*(word.replace(":_", ": ") for word in line.split()))

    assert options_of(f"{first} {last}") == options_of(last) != options_of(first)


def test_texts_add_up_and_files_that_are_replaced_get_a_warning(caplog):
    parser = Parser("predict", "", "")
    parser.add_options(PredictOptions, APPLY_ALIASES)
    pairs = parser.parse(["--text", "a", "--text-pair", "b", "--text", "c", "--text-pair", "d"])
    assert pairs == {"text": ["a", "c"], "text_pair": ["b", "d"]}
    assert not caplog.text
    assert parser.parse(["--input", "a.csv", "--input", "b.csv"]) == {"input": ["b.csv"]}
    assert "--input is repeated, and only the last counts" in caplog.text


def test_a_class_or_a_mark_may_be_called_none():
    data = from_flags("--data.positive-class", "None", "--data.no-label", "None").data
    assert (data.positive_class, data.no_label) == ("None", ["None"])
    data = from_flags("--data.positive_class=None", "--data.no-label", "null").data
    assert (data.positive_class, data.no_label) == (None, None)


@pytest.mark.parametrize("text", ["[good, bad]", "null", "None", "[]", "{a: b}", "--dry_run is broken", "[", "~"])
def test_a_text_is_a_text(text):
    parser = Parser("predict", "", "")
    parser.add_options(PredictOptions)
    assert parser.parse(["--text", text, "--text-pair", text]) == {"text": [text], "text_pair": [text]}
