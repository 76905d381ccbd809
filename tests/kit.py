"""Small models, made-up data and comparisons that the tests share. It runs on Python 3.8 and needs no PyTorch."""

import contextlib
import csv
import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import pipetune
from pipetune.backends.engine import WEIGHTS
from pipetune.model.blocks import parameters_of
from pipetune.model.encoder import classifier_blocks
from pipetune.model.families import read_encoder_config, read_t5_config
from pipetune.model.families.t5 import t5_blocks
from pipetune.run.setup import set_up
from pipetune.utilities import nested

ROOT = Path(__file__).resolve().parent.parent
QUICK_XLA_FLAGS = "--xla_backend_optimization_level=0"
if sys.version_info < (3, 12):  # the JAX of later Pythons aborts on this flag
    QUICK_XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
SHARED = ROOT.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data")

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
WORDS = "red green blue river stone house paper cold open morning train quickly under seven sings a the of".split()  # noqa: SIM905
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS]
SMALL_BERT = {
    "model_type": "bert",
    "vocab_size": len(VOCABULARY),
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 32,
    "initializer_range": 0.3,
}
DEBERTA_V3 = {
    **{"model_type": "deberta-v2", "relative_attention": True, "position_biased_input": False, "share_att_key": True},
    **{
        "pos_att_type": ["p2c", "c2p"],
        "norm_rel_ebd": "layer_norm",
        "position_buckets": 8,
        "max_relative_positions": 20,
    },
}
# What to change in SMALL_BERT for each family whose layers are its own.
NEWER_FAMILIES = {
    "mpnet": {"model_type": "mpnet", "tokenizer_class": "BertTokenizer"},
    "deberta-v3": {**DEBERTA_V3, "tokenizer_class": "BertTokenizer"},
    "modernbert": {
        **{"model_type": "modernbert", "tokenizer_class": "BertTokenizer", "pad_token_id": 0},
        **{"local_attention": 6, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"},
    },
}
PLAIN_SGD = {
    "optimizer_opts.name": "SGD",
    "optimizer_opts.max_grad_norm": 0,
    "optimizer_opts.weight_decay_rate": 0,
    "optimizer_opts.learning_rate.max_learning_rate": 0.02,
}


def write_small_bert(folder, *, outputs=0, stddev=0.3, **config):
    """No weight is at its default, so that each one shows in the output. Without `outputs` it has no head."""
    config = {**SMALL_BERT, **config}
    random = np.random.RandomState(0)
    blocks = classifier_blocks(read_encoder_config(config, "small"), outputs)
    parameters = parameters_of(blocks if outputs else blocks[:-1])
    tensors = {
        p.name: (stddev * random.randn(*p.shape) + (p.kind == "norm_weight")).astype(np.float32) for p in parameters
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors, str(folder / "model.safetensors"), metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return str(folder)


def as_sentence_encoder(folder):
    """Marks a model as sentence-transformers does one that was pretrained with mean pooling."""
    Path(folder, "1_Pooling").mkdir()
    modes = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    Path(folder, "1_Pooling/config.json").write_text(json.dumps(modes))
    return str(folder)


def write_small_t5(folder, *, flan):
    """As the first T5, or as Flan-T5: gated, with an output layer of its own, and attention narrower than the model."""
    sizes = {"vocab_size": len(WORDS) + 3, "d_model": 16, "d_ff": 24, "num_heads": 2, "d_kv": 6 if flan else 8}
    config = {"model_type": "t5", **sizes, "num_layers": 2, "num_decoder_layers": 2 - flan, "decoder_start_token_id": 0}
    config.update(relative_attention_num_buckets=8, relative_attention_max_distance=10)
    config.update({"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if flan else {})
    random = np.random.RandomState(0)
    parameters = parameters_of(t5_blocks(read_t5_config(config, "small")))
    tensors = {
        p.name: (0.3 * random.randn(*p.shape) + (p.kind == "norm_weight")).astype(np.float32) for p in parameters
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors, str(folder / "model.safetensors"), metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {token: index for index, token in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def text_to_text(folder, *, flan=False, training_rows=43):
    """The options of a small T5 on sources whose targets are their first words."""
    folder.mkdir(exist_ok=True)
    changes = {"task": "text_to_text", "model": write_small_t5(folder / "t5", flan=flan)}
    for seed, (split, count) in enumerate([("train", training_rows), ("validation", 11)]):
        texts = [row["text"].split() for row in made_up_rows(count, seed)]
        rows = [{"source": " ".join(words), "target": " ".join(words[: 1 + len(words) // 5])} for words in texts]
        changes[f"data.{split}_file"] = write_rows(folder / f"{split}.csv", rows)
    return {**changes, "max_seq_length": 24, "max_target_length": 8}


def ranking(folder, ranker="vanilla_bert"):
    """The options of a small ranker. Documents have 0 to 30 words, so up to three chunks; `red` ones are relevant."""
    folder.mkdir(exist_ok=True)
    random = np.random.RandomState(0)
    queries = {f"q{index}": random.choice(WORDS[3:], 1 + index % 5) for index in range(9)}
    sizes = [0, 1, 4, 9, 13, 17, 24, 30]
    documents = {f"d{i}": [WORDS[i % 2], *random.choice(WORDS[3:], size)][:size] for i, size in enumerate(sizes)}
    texts = {"query": queries, "doc": documents}
    files = {
        "datafiles": [f"{kind}\t{name}\t{' '.join(text)}" for kind in texts for name, text in texts[kind].items()],
        "qrels": [f"{query} 0 d{index} 1" for query in queries if query != "q0" for index in (2, 4, 6)],
        "train_pairs": [f"{query} {document}" for query in list(queries)[:6] for document in documents],
        "valid_run": [f"{q} Q0 d{index} 0 {index % 2} first" for q in list(queries)[6:] for index in range(8)],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    limits = {"max_seq_length": 18, "max_query_length": 4, "max_document_length": 26, "pairs_per_epoch": 40}
    no_tables = {"data.train_file": [], "data.validation_file": []}
    return {**{name: str(folder / name) for name in files}, "ranker": ranker, **limits, **no_tables}


def tagging(folder, training_rows=29):
    """The options of a tagger. Runs of colours are entities, as is `river`, and the longer texts need windows."""
    folder.mkdir(exist_ok=True)
    changes = {"task": "token_classification", "max_seq_length": 16}
    for seed, (split, count) in enumerate([("train", training_rows), ("validation", 11)]):
        lines = []
        for index, row in enumerate(made_up_rows(count, seed)):
            words = row["text"].replace("stone", "green blue").split()
            if index % 2:
                words.reverse()  # or every text would open with a colour, and a model could tag by position
            tags = ["I-colour" if word in WORDS[:3] else "I-place" if word == "river" else "O" for word in words]
            lines += [*map("\t".join, zip(words, tags)), ""]
        (folder / f"{split}.conll").write_text("\n".join(lines))
        changes[f"data.{split}_file"] = str(folder / f"{split}.conll")
    return changes


def answering(folder):
    """The options of a reader. The answer is a colour and the word after it, and every fourth context has none."""
    folder.mkdir(exist_ok=True)
    changes = {"task": "question_answering", "max_seq_length": 18}
    for seed, (split, count) in enumerate([("train", 29), ("validation", 12)]):
        rows = []
        for index, row in enumerate(made_up_rows(count, seed)):
            colour, *words = row["text"].split()
            at = index % len(words)
            context = " ".join([*words[:at], colour, *words[at:]] if index % 4 else words)
            answer = f"{colour} {words[at]}" if index % 4 else ""
            rows.append(
                {"id": row["id"], "question": "the sings"[: 3 + 6 * (index % 2)], "context": context, "answer": answer}
            )
        changes[f"data.{split}_file"] = write_rows(folder / f"{split}.csv", rows)
    return changes


def made_up_rows(count, seed, classes=("red", "green", "blue")):
    """Texts of 2 to 20 words, whose first word tells the class."""
    random = np.random.RandomState(seed)
    rows = []
    for index in range(count):
        kind = index % len(classes)
        words = [WORDS[kind % len(WORDS)], *random.choice(WORDS[3:], random.randint(1, 20))]
        rows.append({"id": f"r{seed}-{index}", "text": " ".join(words), "label": classes[kind]})
    return rows


def write_rows(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def write_jigsaw_files(folder):
    """The files that multilingual.yml reads, with the competition's columns."""
    for seed, (name, count) in enumerate([("jigsaw-toxic-comment-train", 80), ("validation", 60)], 1):
        made_up = made_up_rows(count, seed, (0, 0, 0, 1))
        rows = [{"id": r["id"], "comment_text": r["text"], "lang": "tr", "toxic": r["label"]} for r in made_up]
        write_rows(folder / f"{name}.csv", rows)
    write_rows(folder / "test.csv", [{"id": r["id"], "content": r["text"], "lang": "tr"} for r in made_up_rows(5, 3)])
    write_rows(folder / "sample_submission.csv", [{"id": f"r3-{i}", "toxic": 0.5} for i in (4, 0, 2, 1, 3)])


def read_rows(path, encoding="utf-8"):
    with open(path, newline="", encoding=encoding) as stream:
        return list(csv.DictReader(stream))


def probabilities(predictions):
    return [[value for name, value in row.items() if name.startswith("prob_")] for row in predictions]


def read_records(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


@dataclass
class OptionsMaker:
    model: str
    files: dict
    folder: Path

    def values(self, **changes):
        """The head has the encoder's learning rate, as in the trainers that the tests compare with."""
        values = {
            "model": self.model,
            **{f"data.{name}": path for name, path in self.files.items()},
            "backend": "cpu",
            "dropout": 0,
            "num_epochs": 1,
            "global_batch.size": 8,
            "global_batches_per_log": 1,
            "validation.every": "end",
            "optimizer_opts.learning_rate.max_learning_rate": 0.003,
            "output_dir": str(self.folder),
            **changes,
        }
        rates = "optimizer_opts.learning_rate"
        return {f"{rates}.head_learning_rate": values[f"{rates}.max_learning_rate"], **values}

    def __call__(self, **changes):
        return pipetune.load_options(**self.values(**changes))

    def flags(self, **changes):
        words = []
        for name, value in self.values(**changes).items():
            words += ["--" + name.replace("_", "-"), value if isinstance(value, str) else json.dumps(value)]
        return words


def graphcore_config(folder):
    """The keys of Graphcore's GLUE configs, with their tiny one's layout on a narrower model."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    rates = {"schedule_name": "up_down", "max_learning_rate": 2e-5, "warmup_frac": 0.1}
    return {
        "bert_config": {"vocab_size": 30400, **sizes, "layer_norm_eps": 1e-12, "position_embedding_type": "absolute"},
        "global_batch": {"replicas": 1, "micro_batch_size": 1, "grad_acc_steps_per_replica": 30},
        "ipu_config": {
            "pipeline_stages": [["emb"], ["hid", "hid"], ["pool", "glue_head"]],
            "pipeline_device_mapping": [0, 1, 0],
            "matmul_available_memory_proportion_per_pipeline_stage": [0.25, 0.23],
            "replicated_tensor_sharding": False,
        },
        "optimizer_opts": {"name": "AdamW", "weight_decay_rate": 0.01, "learning_rate": rates},
        "num_epochs": 3,
        "seed": 1984,
        "global_batches_per_log": 1,
        "enable_wandb": False,
        "wandb_tags": ["glue_fine_tuning"],
        "do_training": True,
        "do_validation": False,
        "dataset_dir": "./cache/",
        "output_dir": str(folder),
    }


def exact(stages=1, **batch):
    """The options of a layout that runs as written."""
    return {"layout": "exact", "pipeline.stages": stages, **{f"global_batch.{name}": n for name, n in batch.items()}}


@contextlib.contextmanager
def started(options):
    """(setup, engine), with the starting weights loaded."""
    setup = set_up(options)
    with contextlib.closing(setup.start_engine()) as engine:
        engine.assign(WEIGHTS, setup.task.initial_weights())
        yield setup, engine


def micro_batches(setup, update=0):
    return setup.feed.micro_batches(update, range(setup.plan.batching.replicas))


def gradients_of(engine, batches):
    return engine.gradients(batches).by_weight


def logits_of(engine, *batches):
    return [outputs["logits"] for _, outputs in engine.predict(batches)]


def raw_gradients(options, update=0):
    with started(options) as (setup, engine):
        return gradients_of(engine, micro_batches(setup, update))


def snapshot(engine, group=WEIGHTS):
    return {name: np.array(value) for name, value in engine.tensors(group)}


def fit(setup, engine, start, stop):
    reports = []
    engine.fit(setup.feed, start, stop, lambda heard: bool(reports.extend(heard)))
    return reports


def weights_in(folder):
    return load_file(str(Path(folder, "model.safetensors")))


def exported(run_dir):
    return weights_in(Path(run_dir, "model"))


def changes(run_dir, options):
    """How far each tensor of the export is from where `options` start."""
    start = dict(set_up(options).task.initial_weights())
    return {name: value - start[name] for name, value in exported(run_dir).items()}


def assert_close(actual, expected, relative=1e-4):
    """Tensor by tensor, in norm. A tensor that should be zero must be exactly that."""
    assert sorted(actual) == sorted(expected)
    assert any(np.any(value) for value in expected.values())
    for name, value in expected.items():
        error, size = np.linalg.norm(actual[name] - value), np.linalg.norm(value)
        assert error <= relative * size, f"{name} is off by {error:.3g}, and has the norm {size:.3g}"


def without_noise(actual, expected):
    """Both without the ranker's last bias, which cancels in a pair: all that it gets is rounding, checked here."""
    largest = max(np.abs(value).max() for value in expected.values())
    cancelled = [
        name for name in expected if name.endswith(("score.bias", "classifier.bias")) and expected[name].size == 1
    ]
    assert all(abs(own[name][0]) < 1e-5 * largest for name in cancelled for own in (actual, expected))
    return [{name: value for name, value in own.items() if name not in cancelled} for own in (actual, expected)]


def without_shifts(actual, expected):
    """Both without a reader's last two biases, which move all of a window's logits alike, and get only rounding."""
    largest = max(np.abs(value).max() for value in expected.values())
    cancelled = [
        name for name, value in expected.items() if name.endswith("bias") and np.abs(value).max() < 1e-5 * largest
    ]
    assert len(cancelled) <= 2
    assert all(np.abs(actual[name]).max() < 1e-5 * largest for name in cancelled)
    return [{name: value for name, value in own.items() if name not in cancelled} for own in (actual, expected)]


def assert_identical(actual, expected):
    assert_close(actual, expected, relative=0)


def saved_models_scores(results, split):
    """Returns the scores that `evaluate` should give, which are others than the cross-fitted ones."""
    return results.get("in_sample", {}).get(split, results[split])


def assert_same_scores(evaluated, reported):
    """All that results.json has for a split. Another packing rounds differently."""
    flat, expected = dict(nested.flatten(evaluated)), dict(nested.flatten(reported))
    assert len(expected) > 1
    assert {name: flat[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def start_script(*flags, script=ROOT / "run_seq_classification.py", **environment):
    search_path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.Popen(
        [sys.executable, str(script), *flags],
        env={**os.environ, "PYTHONPATH": search_path, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finished(process, status=0, timeout=600):
    """(standard output, standard error) of a process that must end with `status`."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output + errors
    return output, errors


def run_script(*flags, status=0, **environment):
    return finished(start_script(*flags, **environment), status)


def wait_for_line(process, text):
    for line in process.stdout:
        if text in line:
            return
    pytest.fail(f"The process ended without printing '{text}': {process.stderr.read()}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_workers(*flag_lists, **script):
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in flag_lists]}
    return [
        start_script(
            *flags, **script, TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        )
        for index, flags in enumerate(flag_lists)
    ]
