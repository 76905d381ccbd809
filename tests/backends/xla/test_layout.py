"""The layouts and shapes that the planner chooses for real models."""

import functools
import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest

import pipetune
from pipetune.backends.cluster import Cluster
from pipetune.backends.xla import memory
from pipetune.backends.xla.hardware import GB, Hardware, absent_gpus
from pipetune.backends.xla.ladder import rung
from pipetune.backends.xla.layout import Planner
from pipetune.data_utils.batching.even import longest_row
from pipetune.model.blocks import parameter_count
from pipetune.run.setup import set_up
from tests import kit
from tests.backends.xla.layouts import XLM_R_LARGE


@functools.cache
def bert_base(config=None, **changes):
    return set_up(pipetune.load_options(config, model="bert-base-uncased", dry_run=True, backend="cpu", **changes))


def on_gpus(setup, count, gigabytes=80, **changes):
    hardware, options = Hardware("gpu", count, int(gigabytes * GB)), setup.options.model_copy(update=changes)
    return replace(setup, options=options, plan=Planner(options, setup.workload, hardware, Cluster()).plan())


def on_cards(setup, topology):
    return replace(setup, plan=Planner(setup.options, setup.workload, absent_gpus(topology), Cluster()).plan())


@pytest.mark.parametrize(
    ("gpus", "gigabytes", "shards", "expected"),
    [
        (1, 80, None, (1, 1, "none", False)),
        (4, 80, None, (1, 4, "none", False)),
        (4, 80, True, (1, 4, "moments", False)),
        (4, 2.0, None, (1, 4, "moments", False)),
        (4, 1.5, None, (1, 4, "moments", True)),
        (4, 1.2, None, (1, 4, "all", True)),
        (4, 1.8, False, (2, 2, "none", False)),
        (1, 2.2, None, (1, 1, "none", True)),
    ],
)
def test_memory_is_saved_only_as_far_as_it_is_short(gpus, gigabytes, shards, expected):
    setup = on_gpus(bert_base(max_seq_length=64), gpus, gigabytes, shard_optimizer_state=shards)
    plan = setup.plan
    assert (len(plan.stages), plan.batching.replicas, plan.sharding, plan.recomputation) == expected
    assert memory.peak_bytes(plan, setup.options) < gigabytes * GB
    if plan.sharding == "none":  # a weight, its gradient and two moments take 16 bytes
        assert all(16 * parameter_count(stage) < gigabytes * GB for stage in plan.stages)
    assert plan.precision == "mixed_bfloat16"


def test_micro_batches_are_as_large_as_memory_allows():
    setup = bert_base(max_seq_length=128, **{"global_batch.size": 256})
    depths = [on_gpus(setup, 1, gigabytes).plan.batching.micro_batches for gigabytes in (80, 16, 6)]
    assert depths[0] == 1 < depths[1] < depths[2]


def test_an_ipus_stages_fold_into_replicas_unless_the_layout_is_exact():
    setup = bert_base("glue_base.yml")
    folded, written = on_gpus(setup, 4).plan, on_gpus(setup, 4, layout="exact").plan
    assert (len(folded.stages), folded.batching.replicas, "Folded onto 4 GPUs" in folded.notes[0]) == (1, 4, True)
    assert (written.device_mapping, written.batching.micro_batches) == ([0, 1, 2, 3, 0], 30)
    with pytest.raises(pipetune.UserError, match=r"needs 4 GPUs .* 2 GPUs\. Use --layout auto"):
        on_gpus(setup, 2, layout="exact")


def test_older_cards_get_float16_unless_the_model_objects(options, tmp_path):
    hardware = Hardware("gpu", 1, 16 * GB, has_bfloat16=False)
    setups = [set_up(options(**changes)) for changes in ({}, kit.text_to_text(tmp_path / "t5"))]
    precisions = [Planner(setup.options, setup.workload, hardware, Cluster()).plan().precision for setup in setups]
    assert precisions == ["mixed_float16", "float32"]


def test_by_estimate_xlm_r_large_fits_a_v2_8_only_if_it_is_sharded(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(XLM_R_LARGE))
    values = {"model": tmp_path, "max_seq_length": 192, "topology": "v2-8", "dry_run": True}
    plan = set_up(pipetune.load_options(**values)).plan
    assert (plan.batching.replicas, plan.sharding != "none", plan.notes) == (8, True, ())
    (note,) = set_up(pipetune.load_options(**values, shard_optimizer_state=False)).plan.notes
    assert note.endswith("may run out of memory. Use --shard-optimizer-state true.")


def shapes_and_real_share(setup, updates=None):
    shapes, real, computed = set(), 0, 0
    for update in range(updates or len(setup.order)):
        shapes.add(setup.feed.shaped(update)[0])
        for batch in itertools.chain(*kit.micro_batches(setup, update)):
            real, computed = real + batch.real_tokens, computed + batch.computed_tokens
    return shapes, real / computed


# BERT-base's layers take 510 MFLOP to train on a token, and an H100 reaches about a third of its 989 TFLOP/s.
H100_TOKENS_PER_SECOND = 650_000
COMPILATION_SECONDS = 30
BASE_LAYERS = {
    "bert": {"num_hidden_layers": 12, "intermediate_size": 3072},
    "modernbert": {"num_hidden_layers": 22, "intermediate_size": 1152, "pad_token_id": 0},
}
DATA = {
    "sst2": {"glue_task": "sst2", "dataset_dir": kit.SHARED / "glue"},
    "mrpc": {"glue_task": "mrpc", "dataset_dir": kit.SHARED / "glue"},
    "banking77": {"data.train_file": kit.SHARED / "tables/banking77/train.csv"},
}


@pytest.mark.slow
@kit.needs_shared_data
@pytest.mark.parametrize("gpus", [1, 4])
@pytest.mark.parametrize("data", DATA)
def test_a_short_run_has_no_idle_replica_and_one_shape_that_pads_for_less_time_than_another_would_compile(data, gpus):
    setup = on_cards(bert_base(**DATA[data], num_epochs=1 if data == "sst2" else 3), f"h100x{gpus}")
    assert (len(setup.plan.stages), setup.plan.batching.replicas) == (1, gpus)
    longest = 0
    for update in range(len(setup.order)):
        micro_batches = setup.feed.rows(update)
        busy = [any(rows) for rows in micro_batches]
        assert sum(busy) == min(gpus, setup.order.size(update)) and len(busy) == gpus
        longest = max(longest, longest_row(micro_batches))
    shapes, real_share = shapes_and_real_share(setup)
    (shape,) = shapes
    padding_seconds = len(setup.order) * shape.tokens * (1 - real_share) / H100_TOKENS_PER_SECOND
    print(f"{data} on {gpus}: {real_share:.1%} real, {padding_seconds:.1f} s of padding; {setup.plan.headline}")
    assert padding_seconds < COMPILATION_SECONDS / 10
    assert shape.length <= rung(rung(longest) + 1)  # at most one rung above the shortest that would do


@pytest.mark.slow
@kit.needs_shared_data
@pytest.mark.parametrize("gpus", [1, 4])
@pytest.mark.parametrize("data", DATA)
def test_a_long_run_has_few_shapes_and_little_padding(data, gpus):
    setup = on_cards(bert_base(**DATA[data], total_num_train_samples=32 * 100_000), f"t4x{gpus}")
    shapes, real_share = shapes_and_real_share(setup, updates=1000)
    print(f"{data} on {gpus}: {real_share:.1%} real; {setup.plan.headline}")
    assert len(shapes) <= 4
    assert real_share >= 0.75


def with_lengths(options, folder, lengths, family="bert"):
    """Returns a run of three epochs on one H100, of a base model's config on texts with so many tokens."""
    folder.mkdir()
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "max_position_embeddings": 8192}
    sizes.update(BASE_LAYERS[family])
    config = {"model_type": family, "vocab_size": 30522, "tokenizer_class": "BertTokenizer", **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(kit.VOCABULARY))
    rows = [{"text": "a " * (length - 2), "label": length % 2} for length in lengths]
    changes = {"data.train_file": kit.write_rows(folder / "rows.csv", rows), "global_batch.size": 32}
    changes.update(model=str(folder), num_epochs=3, max_seq_length=8192, do_validation=False)
    return set_up(options(**changes, backend="gpu", topology="h100", dry_run=True))


@pytest.mark.slow
def test_data_sets_of_like_lengths_get_the_same_one_shape(options, tmp_path):
    shapes = set()
    for seed, count in enumerate([3668, 2000, 5000]):
        lengths = np.random.RandomState(seed).normal(53, 13, count).clip(19, 103).astype(int)
        setup = with_lengths(options, tmp_path / str(seed), lengths)
        shapes.update(setup.plan.batching.shapes, shapes_and_real_share(setup)[0])
    assert len(shapes) == 1


@pytest.mark.slow
def test_long_documents_are_packed_and_need_one_program(options, tmp_path):
    lengths = np.random.RandomState(0).lognormal(np.log(665), 1, 1000).clip(8, 8192).astype(int)
    setup = with_lengths(options, tmp_path / "model", lengths, "modernbert")
    shapes, real_share = shapes_and_real_share(setup)
    print(f"{real_share:.1%} real; {setup.plan.headline}")
    assert real_share >= 0.8
    assert len({setup.plan.batching.room_for(shape.depth) for shape in shapes}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize(("long_texts", "packing"), [("windows", True), ("windows", False), ("head", True)])
def test_one_long_text_does_not_pad_every_update(options, tmp_path, split, long_texts, packing):
    rows = {"train": kit.made_up_rows(4000, seed=1), "validation": kit.made_up_rows(50, seed=2)}
    rows[split][7]["text"] = "river " * 5000
    files = {f"data.{name}_file": kit.write_rows(tmp_path / f"{name}.csv", own) for name, own in rows.items()}
    model = kit.write_small_bert(tmp_path / "long", max_position_embeddings=512)
    changes = {"long_texts": long_texts, "packing": packing, "max_seq_length": 512, "global_batch.size": 32}
    setup = set_up(options(**files, **changes, model=model, xla=True))
    usual = setup.plan.batching.usual[-1]
    assert usual.depth == 1 and usual.tokens <= 32 * 24  # texts have up to 22 tokens
    shapes, real_share = shapes_and_real_share(setup)
    assert len(shapes) <= 4 and real_share > (0.6 if packing else 0.35)


def t5_options(options, folder, source_words, target_words, **changes):
    rows = [
        {"source": "red " * source, "target": "blue " * target} for source, target in zip(source_words, target_words)
    ]
    values = {**kit.text_to_text(folder), "max_seq_length": 128, "max_target_length": 128, "global_batch.size": 32}
    values["data.train_file"] = kit.write_rows(folder / "lengths.csv", rows)
    return options(**{**values, "xla": True, **changes})


@pytest.mark.slow
@pytest.mark.parametrize("is_compilation_repaid", [True, False])
def test_one_long_target_does_not_pad_every_update(options, tmp_path, monkeypatch, is_compilation_repaid):
    if is_compilation_repaid:  # this tiny model would need a million updates for that
        monkeypatch.setattr("pipetune.backends.xla.shapes._COMPILATION_SECONDS", 0)
    sources = np.random.RandomState(0).randint(10, 30, 2000)
    setups = [set_up(t5_options(options, tmp_path, sources, [first, *[1] * 1999])) for first in (1, 120)]
    (usual_shapes, without), (shapes, real_share) = map(shapes_and_real_share, setups)
    assert real_share > 0.85 * without
    if is_compilation_repaid:
        assert len(shapes) <= 4 and 0.85 * without > 0.6
    else:
        assert (len(usual_shapes), len(shapes)) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "target"), [(100, 2), (40, 40), (5, 100)])
def test_the_estimate_is_near_the_compilers_figure_whichever_side_is_long(options, tmp_path, capsys, source, target):
    chosen = t5_options(
        options, tmp_path, [source] * 64, [target] * 64, compile_only=True, do_validation=False, dropout=0.1
    )
    pipetune.train(chosen)
    compiled = int(re.search(r"([\d,]+) bytes", capsys.readouterr().out)[1].replace(",", ""))
    assert 0.5 < memory.peak_bytes(set_up(chosen).plan, chosen) / compiled < 2


def test_where_only_the_compiler_may_object_the_advice_is_a_saving_not_yet_made():
    remedies = [on_gpus(bert_base(max_seq_length=64), gpus).plan.remedy for gpus in (1, 4)]
    assert remedies == [
        "Use --enable-recomputation true.",
        "Use --enable-recomputation true --shard-optimizer-state true.",
    ]


def test_the_estimate_counts_debertas_scores_for_each_bucket_of_offsets(options, tmp_path):
    estimates = []
    for buckets in (8, 512):
        config = {**kit.NEWER_FAMILIES["deberta-v3"], "position_buckets": buckets, "max_relative_positions": 512}
        setup = set_up(options(model=kit.write_small_bert(tmp_path / str(buckets), **config), xla=True))
        needs = memory.device_needs(setup.plan, setup.options, setup.plan.batching.roomiest)
        estimates.append(needs[0].per_token)
    assert estimates[1] - estimates[0] >= 4 * 2 * 2 * (1024 - 16)  # float32, two heads, and queries and keys
