"""The IPU's layouts and its estimate of memory, which need no SDK."""

import json
import re

import pytest

import pipetune
from pipetune import cli
from pipetune.backends.ipu.memory import least_bytes_per_ipu
from pipetune.run.setup import set_up
from tests import kit
from tests.backends.xla.layouts import XLM_R_LARGE

MB = 2**20
BERT_LARGE = {**XLM_R_LARGE, "model_type": "bert", "vocab_size": 30522, "max_position_embeddings": 512}
BERT_LARGE["type_vocab_size"] = 2
MBERT = "google-bert/bert-base-multilingual-cased"


def folder_with(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def planned(config="glue_base.yml", **changes):
    setup = set_up(pipetune.load_options(config, dry_run=True, backend="ipu", **changes))
    return setup.plan, least_bytes_per_ipu(setup.plan, setup.options)


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(path.name for path in (kit.ROOT / "configs").glob("*.yml")))
def test_every_shipped_config_has_a_layout(config, tmp_path, monkeypatch):
    """BERT-large's sizes are written out, as it need not be downloadable."""
    monkeypatch.chdir(tmp_path)
    kit.write_jigsaw_files(tmp_path)
    changes = {"model": folder_with(BERT_LARGE, tmp_path)} if config == "glue_large.yml" else {}
    plan, needs = planned(config, **changes)
    assert max(needs) < 500 * MB
    assert not any("may not compile" in note for note in plan.notes)


def test_the_estimate_of_four_base_layers_is_the_figure_worked_out_from_their_sizes():
    # A layer has 7,087,872 values. The 768 of its key bias are frozen, and its other vectors have 9,216.
    weights, trained, vectors = 4 * 7_087_872, 4 * 7_087_104, 4 * 9_216
    activations = 128 * (10 * 768 + 3 * 3072 + 12 * 128)  # of the layer that is being recomputed
    off_chip = 8 * (vectors + 768 * 3072)  # the small tensors' moments, and those of the largest
    on_chip = {"optimizer_state_offchip": False}
    sharded = {"ipu_config.replicated_tensor_sharding": True, "global_batch.replicas": 4}
    expected = [
        ({}, 2 * weights + 4 * trained + off_chip + 2 * activations),
        ({"ipu_config.gradient_accumulation_dtype": "float16"}, 2 * weights + 2 * trained + off_chip + 2 * activations),
        ({"precision": "float32", **on_chip}, 4 * weights + 4 * trained + 8 * trained + 4 * activations),
        ({"optimizer_opts.name": "SGD", "enable_recomputation": False}, 2 * weights + 4 * trained + 8 * activations),
        (sharded, 2 * weights + 4 * trained + 8 * (vectors + 768 * 3072 // 4) + 2 * activations),
        ({"do_training": False}, 2 * weights),
    ]
    for changes, figure in expected:
        assert planned(layout="exact", **changes)[1][1] == figure, changes


def test_multilingual_bert_fits_only_with_its_table_in_pieces():
    """Whole, its 91.8 million values take 2 + 2 + 8 bytes each while they are updated: 1,051 MB."""
    with pytest.raises(
        pipetune.UserError, match=r"IPU 0 needs at least 1\.0 GB.*--embedding-serialization-factor null"
    ):
        planned(model=MBERT, embedding_serialization_factor=1)
    plan, needs = planned(model=MBERT)
    assert plan.device_mapping == [0, 1, 2, 3, 0]
    assert needs[0] / MB == pytest.approx((4 * 92.8e6 + 8 * 91.8e6 / 11) / MB, abs=1)


def test_float16_sums_are_chosen_only_where_memory_is_short(tmp_path):
    large = {"config": "glue_large.yml", "model": folder_with(BERT_LARGE, tmp_path)}
    plan, needs = planned(**large)
    assert (planned()[0].sum_dtype, plan.sum_dtype, "summed in float16" in plan.headline) == (
        "float32",
        "float16",
        True,
    )
    _, in_float32 = planned(**large, **{"ipu_config.gradient_accumulation_dtype": "float32"})
    # Seven layers of 12.6 million values at 4 or 6 bytes, 32 MB of moments, and 6 MB of activations.
    assert (needs[1] / MB, in_float32[1] / MB) == pytest.approx((336 + 39, 505 + 39), abs=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("", "--pipeline.stages auto"),
        ("--pipeline.stages auto --embedding-serialization-factor 2", "--embedding-serialization-factor null"),
        ("--pipeline.stages 4 --optimizer-state-offchip no", "--optimizer-state-offchip true"),
        ("--pipeline.stages 4 --precision float32", "--precision auto"),
    ],
)
def test_the_advice_for_xlm_r_large_makes_it_fit(tmp_path, capsys, flags, remedy):
    command = ["train", "--config", "glue_large.yml", "--model", folder_with(XLM_R_LARGE, tmp_path), "--dry-run"]
    command += ["--backend", "ipu", "--global-batch.grad-acc-steps-per-replica", "80", *flags.split()]
    assert cli.main(command) == 2
    assert re.search(r"Use (.*)\.", capsys.readouterr().err)[1] == remedy
    assert cli.main([*command, *remedy.split()]) == 0


@pytest.mark.slow
def test_the_advice_frees_a_written_depth_that_suits_no_layout_that_fits(tmp_path):
    exact = {"config": "glue_large.yml", "model": folder_with(XLM_R_LARGE, tmp_path), "layout": "exact"}
    with pytest.raises(pipetune.UserError, match=r"Use --pipeline\.stages auto --layout auto\.$"):
        planned(**exact)
    assert max(planned(**{**exact, "layout": "auto", "pipeline.stages": "auto"})[1]) < 500 * MB


@pytest.mark.parametrize(
    ("depth", "companion", "examples"),
    [("30", "--global-batch.grad-acc-steps-per-replica 960", 960), ("null", "--global-batch.size 32", 32)],
)
def test_the_advice_of_smaller_micro_batches_keeps_the_recipe(tmp_path, capsys, depth, companion, examples):
    command = ["train", "--config", "glue_large.yml", "--model", folder_with(BERT_LARGE, tmp_path), "--dry-run"]
    command += ["--backend", "ipu", "--max-seq-length", "512", "--global-batch.micro-batch-size", "32"]
    command += ["--global-batch.grad-acc-steps-per-replica", depth]
    assert cli.main(command) == 2
    remedy = re.search(r"Use (.*)\.", capsys.readouterr().err)[1]
    assert remedy == f"--global-batch.micro-batch-size 1 {companion}"
    assert cli.main([*command, *remedy.split()]) == 0
    assert f"{examples} examples an update" in capsys.readouterr().out


def test_a_layout_that_nearly_fills_a_chip_gets_a_note(tmp_path):
    """XLM-R base's table takes 4 bytes for each of its 192 million values, and listed stages keep it on one IPU."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    model = folder_with({**XLM_R_LARGE, **sizes}, tmp_path)
    (note,) = planned(model=model)[0].notes
    assert re.fullmatch(r"IPU 0 needs at least 800 MB, .* may not compile\. .* use --pipeline\.stages auto\.", note)
    assert max(planned(model=model, **{"pipeline.stages": "auto"})[1]) < 500 * MB


def test_no_option_is_named_where_none_would_help(tmp_path):
    giant = folder_with({**XLM_R_LARGE, "hidden_size": 8192, "intermediate_size": 32768, "vocab_size": 99}, tmp_path)
    with pytest.raises(pipetune.UserError, match="No layout of this model fits"):
        planned(model=giant, **{"pipeline.stages": "auto", "global_batch.grad_acc_steps_per_replica": 32})
