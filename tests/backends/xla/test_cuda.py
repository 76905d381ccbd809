"""XLA's real GPU compiler, with no GPU and no network. `make test-cuda` installs it and runs these."""

import json
import math
import re
from dataclasses import replace

import jax
import pytest

import pipetune
from benchmarks.gpu import CASES, Bench
from pipetune.backends.xla import memory
from pipetune.backends.xla.ahead_of_time import AheadOfTimeLauncher
from pipetune.backends.xla.hardware import CARDS
from pipetune.backends.xla.launcher import Program, compiler_options
from pipetune.backends.xla.stage import EVERYWHERE
from pipetune.cli import main
from pipetune.model.families import FAMILIES
from pipetune.run.setup import set_up
from tests import kit
from tests.backends.xla.layouts import task_options

pytestmark = pytest.mark.cuda

ENCODERS = {
    "bert": {},
    "roberta": {"model_type": "roberta"},
    "xlm-roberta": {"model_type": "xlm-roberta"},
    "distilbert": {"model_type": "distilbert", "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24},
    "electra": {"model_type": "electra", "embedding_size": 8},
    "mpnet": kit.NEWER_FAMILIES["mpnet"],
    "deberta-v2": kit.NEWER_FAMILIES["deberta-v3"],
    "modernbert": kit.NEWER_FAMILIES["modernbert"],
}
# Every task, family and kind of layout is in some row. All their combinations would take an hour.
RUNS = [
    ("classification", "bert", "h100", {}),
    ("regression", "roberta", "h100x4", {}),
    ("multi_label", "distilbert", "t4", {}),
    ("windows", "electra", "l4x2", kit.exact(2)),
    ("token_classification", "deberta-v2", "a100x2", {"shard_optimizer_state": True}),
    ("question_answering", "mpnet", "l4", {"enable_recomputation": True}),
    ("vanilla_bert", "xlm-roberta", "t4x2", {}),
    ("cedr_knrm", "modernbert", "a100", {}),
    ("cedr_pacrr", "bert", "h100", {"precision": "float32"}),
    ("cedr_drmm", "bert", "h100", {"lora.rank": 2}),
    ("triplets", "bert", "h100x2", kit.exact(replicas=2, grad_acc_steps_per_replica=2)),
    ("t5", "t5", "a100", {}),
    ("flan_t5", "mt5", "h100x2", {}),
]


@pytest.fixture
def compiled(monkeypatch):
    """The text of each program that is compiled, by the program's name."""
    texts = {}
    compile_program = AheadOfTimeLauncher._compiled

    def keeping_the_text(self, traced, program):
        executable = compile_program(self, traced, program)
        texts.setdefault(program.name, []).append(executable.as_text())
        return executable

    monkeypatch.setattr(AheadOfTimeLauncher, "_compiled", keeping_the_text)
    return texts


def encoder(folder, family, **changes):
    config = {"num_hidden_layers": 2, "tokenizer_class": "BertTokenizer", "pad_token_id": 0}
    return kit.write_small_bert(folder, **{**config, **ENCODERS[family], **changes})


def figure(name, output):
    return int(re.search(rf"{name}: ([\d,]+)", output)[1].replace(",", ""))


def test_the_runs_cover_every_family():
    assert {family for _, family, _, _ in RUNS} == set(FAMILIES)


@pytest.mark.parametrize(("task", "family", "topology", "layout"), RUNS, ids=["-".join(run[:3]) for run in RUNS])
def test_a_run_compiles(options, tmp_path, capsys, compiled, task, family, topology, layout):
    changes = {**task_options(task, tmp_path / "task"), **layout, "dropout": 0.1}
    if family in ENCODERS:
        changes["model"] = encoder(tmp_path / "model", family, num_hidden_layers=2 if task == "windows" else 1)
    else:
        config = tmp_path / "task/t5/config.json"
        config.write_text(json.dumps({**json.loads(config.read_text()), "model_type": family}))
    pipetune.train(options(**changes, backend="gpu", topology=topology, compile_only=True))
    output = capsys.readouterr().out
    assert f"Compiled every graph of the run for {topology}" in output
    assert figure("Memory per GPU", output) > 0 and figure("Kernels per update", output) > 50
    precision = layout.get("precision", "mixed_float16" if topology.startswith("t4") else "mixed_bfloat16")
    assert precision in output
    if layout.get("pipeline.stages", 1) > 1:
        assert len(compiled["backward"]) == 2
    else:
        assert ("all-reduce" in compiled["update"][0]) == ("x" in topology)
        assert ("reduce-scatter" in compiled["update"][0]) == ("shard_optimizer_state" in layout)


def test_sharded_weights_compile(options, tmp_path, compiled):
    model = encoder(tmp_path / "model", "bert")
    setup = set_up(options(model=model, backend="gpu", topology="a100x4", compile_only=True, do_validation=False))
    setup = replace(setup, plan=replace(setup.plan, sharding="all", recomputation=True))
    setup.start_engine().compile_training(setup.feed)
    assert "all-gather" in compiled["update"][0] and "reduce-scatter" in compiled["update"][0]


def test_the_compiler_takes_the_options_of_several_processes(options, monkeypatch):
    engine = set_up(options(backend="gpu", topology="h100", compile_only=True)).start_engine()
    program = Program(engine.launcher, "double", lambda x: 2 * x, engine.stages[0].mesh, EVERYWHERE)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert compiler_options(program.platform)["xla_gpu_shard_autotuning"] is False
    assert program((), engine.states[0].counters["loss_scale"]).shape == ()


@pytest.mark.filterwarnings("error:Error reading persistent compilation cache")
def test_compiling_again_finds_no_program_in_the_cache_that_cannot_be_loaded(options):
    engine = set_up(options(backend="gpu", topology="h100", compile_only=True)).start_engine()
    threshold = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        for _ in range(2):
            program = Program(engine.launcher, "triple", lambda x: 3 * x, engine.stages[0].mesh, EVERYWHERE)
            assert program((), engine.states[0].counters["loss_scale"]).shape == ()
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", threshold)


def test_a_step_that_does_not_fit_exits_2_and_names_an_option_that_makes_it_fit(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(CARDS, "l4", CARDS["l4"]._replace(megabytes=256))
    model = encoder(tmp_path / "wide", "bert", hidden_size=256, intermediate_size=2048, max_position_embeddings=128)
    flags = ["train", "--model", model, "--backend", "gpu", "--compile-only", "--topology", "l4"]
    flags += ["--do-validation", "false", "--global-batch.size", "256", "--global-batch.micro-batch-size", "256"]
    flags += ["--layout", "exact"]
    assert main(flags) == 2
    remedy = re.search(r"does not fit in memory: a GPU has 230 MB.* Use (.*)\.", capsys.readouterr().err)[1]
    assert main([*flags, *remedy.split()]) == 0
    assert 2**24 < figure("Memory per GPU", capsys.readouterr().out) < 230 * 2**20


def test_8192_tokens_need_no_array_of_tokens_by_tokens(options, tmp_path, compiled):
    model = encoder(tmp_path / "model", "modernbert", max_position_embeddings=8192, hidden_size=128)
    lengths = [8190, *range(100, 4000, 125)]
    rows = [{"text": "river " * length, "label": length % 2} for length in lengths]
    changes = {"data.train_file": kit.write_rows(tmp_path / "long.csv", rows), "do_validation": False}
    changes.update({"model": model, "max_seq_length": 8192, "global_batch.size": 16})
    pipetune.train(options(**changes, backend="gpu", topology="h100", compile_only=True))
    (text,) = compiled["update"]
    arrays = re.findall(r"(?:pred|bf16|[fsu]32)\[(\d[\d,]*)\]", text)  # cuBLAS's workspace is s8
    sizes = {tuple(map(int, array.split(","))) for array in arrays}
    assert "bf16[8192,128]" in text
    assert max(map(math.prod, sizes)) < 8192**2 / 4


def test_bert_base_on_sst2_is_one_program_of_few_kernels_within_the_estimate(tmp_path, capsys):
    sizes = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": 30522, **sizes}))
    (tmp_path / "vocab.txt").write_text("\n".join([*kit.VOCABULARY, *(f"w{index}" for index in range(400))]))
    changes = {"data.train_file": Bench(tmp_path, on_cpu=False).rows(CASES["sst2:32"]), "do_validation": False}
    chosen = pipetune.load_options(model=str(tmp_path), **changes, topology="h100", compile_only=True)
    pipetune.train(chosen)
    output = capsys.readouterr().out
    print(output)
    assert "32 examples an update" in output and "Programs: 1 update\n" in output
    assert figure("Kernels per update", output) <= 850
    assert 1 <= memory.peak_bytes(set_up(chosen).plan, chosen) / figure("Memory per GPU", output) <= 1.3
