"""Configs, flags, and what is said about mistakes in them."""

import json
import re
import subprocess
import sys

import pytest

import pipetune
from pipetune import cli
from pipetune.options.config_files import SHIPPED
from pipetune.options.fields import flag, leaves
from pipetune.options.flags import Parser
from pipetune.options.no_effect import idle_notes
from pipetune.options.reference import reference
from tests import kit


def from_flags(*words, config=None):
    parser = Parser("train", "", "")
    parser.add_options(pipetune.Options)
    return pipetune.load_options(config, **parser.parse(words))


def from_text(tmp_path, text, name="config.yml", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return pipetune.load_options(tmp_path / name)


def test_a_flag_beats_the_file_which_beats_its_parent_and_the_default(tmp_path):
    (tmp_path / "mine.yml").write_text("extends: glue_base.yml\nseed: 5\noptimizer_opts: {beta1: 0.5, beta2: 0.6}")
    options = from_flags("--optimizer-opts.beta2", "0.7", config=tmp_path / "mine.yml")
    optimizer = options.optimizer_opts
    assert (options.seed, optimizer.beta1, optimizer.beta2) == (5, 0.5, 0.7)
    assert (optimizer.learning_rate.max_learning_rate, optimizer.max_grad_norm) == (2e-5, 1.0)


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


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_epoch: 3", "unknown option 'num_epoch'. Did you mean 'num_epochs'"),
        ("max_learning_rate: 1e-4", "Did you mean 'optimizer_opts.learning_rate.max_learning_rate'"),
        ("global_batch: {sise: 3}", "Did you mean 'global_batch.size'"),
        ("global_batch: 32", "is a section, not a value"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is set twice"),
        ("dropout: 1.5", r"dropout \(--dropout\) cannot be '1.5'"),
        ("dropout: nan", "cannot be 'nan'"),
        ("data:\n\ttrain_file: a", "line 2.*spaces, not tabs"),
        ("seed: !!python/object/apply:os.getpid []", "tag .* is not supported"),
        ("extends: config.yml", "circle"),
        ("extends: glue_bse.yml", "Did you mean 'glue_base.yml'"),
        ("- a\n- b", "name: value"),
        (
            "a: &a [x, x]\n" + "".join(f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefghi", "bcdefghij")),
            "alias",
        ),
        ("a: &a [*a]", "20 levels"),
    ],
)
def test_mistakes_in_a_config_are_named(tmp_path, text, message):
    with pytest.raises(pipetune.UserError, match=message):
        from_text(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    options = from_text(tmp_path, "name: café\r\nseed: 010\r\nwandb_tags: [no, 1.10]\r\n", encoding=encoding)
    assert (options.name, options.seed, options.wandb_tags) == ("café", 10, ["no", "1.10"])


def test_paths_are_found_beside_the_config(tmp_path):
    (tmp_path / "rows.csv").touch()
    options = from_text(tmp_path, json.dumps({"data": {"train_file": "rows.csv"}}), "config.json")
    assert options.data.train_file == [str(tmp_path / "rows.csv")]


def test_own_data_on_the_command_line_retires_the_configs_files():
    data = from_flags("--data.train-file", "mine.csv", config="quickstart.yml").data
    assert (data.train_file, data.validation_file, data.test_file) == (["mine.csv"], [], [])


def test_options_without_effect_are_listed():
    options = from_flags("--use-outlining", "--optimizer-opts.momentum", ".9", "--wandb-tags", "a", "--seed", "1")
    assert idle_notes(options, "cpu", "float32") == [
        "No effect, as the back end is cpu, not ipu: use_outlining",
        "No effect, as the optimizer is AdamW: optimizer_opts.momentum",
        "No effect, as enable_wandb is off: wandb_tags",
    ]
    assert idle_notes(from_flags("--use-outlining"), "ipu", "float16") == []


def test_every_option_is_read_somewhere():
    package = kit.ROOT / "pipetune"
    declaring = (package / "options/training.py", package / "options/inference.py")
    source = "".join(path.read_text() for path in package.rglob("*.py") if path not in declaring)
    indirect = ("bert_config.", "optimizer_opts.epsilon")  # passed on whole, and read through a property
    names = [leaf.name for leaf in leaves(pipetune.Options) if not leaf.name.startswith(indirect)]
    assert [name for name in names if not re.search(rf"[.\"]{name.rpartition('.')[2]}\b", source)] == []


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), (["--sead", "1"], 2), (["--config", "glue_base.yml", "--dry-run", "--backend", "ipu"], 0)],
)
def test_help_mistakes_and_dry_runs_need_no_tensorflow(arguments, status):
    code = (
        "import sys; from pipetune.cli import main\n"
        "sys.modules.update(dict.fromkeys(['keras', 'wandb', 'torch', 'sklearn', 'tensorflow.python']))\n"
        f"try: sys.exit(main(['train', *{arguments}]))\n"
        "finally: assert 'tensorflow' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=kit.ROOT)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    if arguments == ["--help"]:
        assert all(
            flag(leaf.name) in done.stdout and f"{leaf.group}:" in done.stdout for leaf in leaves(pipetune.Options)
        )


def test_a_users_mistake_exits_with_2_and_one_message(capsys):
    assert cli.main(["train", "--sead", "1"]) == 2
    assert capsys.readouterr().err.startswith("Error: Unknown flag --sead. Did you mean --seed?")


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yml")), ids=lambda path: path.name)
def test_shipped_configs_load(path):
    assert pipetune.load_options(path.name).name == path.stem


def test_the_option_reference_is_current():
    assert (kit.ROOT / "docs" / "options.md").read_text() == reference() + "\n", "Run `make docs`."


def test_links_in_the_docs_lead_somewhere():
    for page in (kit.ROOT / "README.md", *(kit.ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_sample_tickets_share_no_text():
    splits = [kit.read_rows(SHIPPED / "samples/tickets" / f"{name}.csv") for name in ("train", "validation", "test")]
    texts = [row["text"].casefold() for rows in splits for row in rows]
    assert len(set(texts)) == len(texts) > 400
