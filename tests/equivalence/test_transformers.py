"""The ladder against PyTorch's `transformers`: weights, logits, gradients, updates, export and reload."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import pipetune
from pipetune.run.setup import set_up
from tests import kit

TWO_KINDS = {"layer_types": ["full_attention", "sliding_attention"]}
BIASES = {**{f"{part}_bias": True for part in ("attention", "mlp", "norm", "classifier")}, "classifier_pooling": "cls"}
FAMILIES = {
    "bert": ("bert-base-uncased", {"intermediate_size": 24}),
    "roberta": ("FacebookAI/roberta-base", {"intermediate_size": 24, "max_position_embeddings": 66}),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", {"intermediate_size": 24, "max_position_embeddings": 66}),
    "distilbert": ("distilbert/distilbert-base-uncased", {"hidden_dim": 24}),
    # ELECTRA has BERT's tokenizer. Its small models project narrow embeddings, and its base ones do not.
    "electra": ("bert-base-uncased", {"model_type": "electra", "intermediate_size": 24, "embedding_size": 16}),
    "electra-small": ("bert-base-uncased", {"model_type": "electra", "intermediate_size": 24, "embedding_size": 8}),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", {"intermediate_size": 24, "max_position_embeddings": 66}),
    # With so few buckets, rows of 64 tokens reach those that are shared, and the last.
    "deberta-v3": (
        "bert-base-uncased",
        {**kit.DEBERTA_V3, "intermediate_size": 24, "pooler_hidden_size": 16, "vocab_size": 30522},
    ),
    "modernbert": ("answerdotai/ModernBERT-base", {"intermediate_size": 24, "local_attention": 8, **TWO_KINDS}),
    "modernbert-biases": ("answerdotai/ModernBERT-base", {"intermediate_size": 24, **TWO_KINDS, **BIASES}),
}
PAIRS = [
    ("The café opened at 7.", "It's OPEN — naïvely early, some say."),
    ("Short.", "A much longer second text " * 20),
    ("Long first text " * 20, "and a long second one " * 20),
    ("东京 is big", "ok"),
    ("Where is my parcel?", "It left the depot on Monday."),
]


def load(folder):
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def reference_logits(folder, *columns, max_length=None):
    model, tokenizer = load(folder)
    inputs = tokenizer(*map(list, columns), padding=True, truncation=True, max_length=max_length, return_tensors="pt")
    return model, model(**inputs).logits


def our_logits(options):
    with kit.started(options) as (setup, engine):
        return setup.task.evaluate("validation", engine).outputs


def small_classifier(folder, family, **changes):
    """A real or default config and a real tokenizer of the family, with small random weights, saved by transformers."""
    name, sizes = FAMILIES[family]
    labels = {"id2label": {0: "no", 1: "yes"}, "label2id": {"no": 0, "yes": 1}}
    if "model_type" in sizes:
        config = transformers.AutoConfig.for_model(sizes["model_type"], **labels)
    else:
        config = transformers.AutoConfig.from_pretrained(name, **labels)
    config.update({"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, **sizes, **changes})
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    rows = [
        {"sentence1": a.strip(), "sentence2": b.strip(), "label": ("no", "yes")[i % 2]}
        for i, (a, b) in enumerate(PAIRS)
    ]
    path = kit.write_rows(tmp_path_factory.mktemp("pairs") / "pairs.csv", rows)
    return {"data.train_file": path, "data.validation_file": path, "max_seq_length": 64, "long_texts": "head"}


COLUMNS = [[text.strip() for text in column] for column in zip(*PAIRS)]
TARGETS = torch.tensor([0, 1, 0, 1, 0])


@pytest.mark.slow
def test_logits_of_a_real_checkpoint(options, tmp_path):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    rows = [{"sentence1": a, "sentence2": b, "label": 0.5} for a, b in zip(*COLUMNS)]
    path = kit.write_rows(tmp_path / "rows.csv", rows)
    files = {"data.train_file": [], "data.validation_file": path}
    ours = our_logits(options(model=name, precision="float32", do_training=False, **files))
    np.testing.assert_allclose(ours, reference_logits(name, *COLUMNS)[1].detach(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_logits_gradients_and_export_of_a_published_deberta(options, tmp_path):
    name = "cross-encoder/nli-deberta-v3-xsmall"
    classes = ["contradiction", "entailment", "neutral"]
    # The third pair is long enough for offsets beyond 128, which share the rows of the table of relative positions.
    length = 160
    targets = [0, 1, 2, 0, 1]
    rows = [{"sentence1": a, "sentence2": b, "label": classes[target]} for a, b, target in zip(*COLUMNS, targets)]
    path = kit.write_rows(tmp_path / "rows.csv", rows)
    recipe = {"data.train_file": path, "data.validation_file": path, "max_seq_length": length, "long_texts": "head"}
    reference, logits = reference_logits(name, *COLUMNS, max_length=length)
    torch.nn.functional.cross_entropy(logits, torch.tensor(targets)).backward()
    expected = {weight: parameter.grad.numpy() for weight, parameter in reference.named_parameters()}

    export = tmp_path / "export"
    export.mkdir()
    with kit.started(options(model=name, precision="float32", **recipe)) as (setup, engine):
        assert max(setup.task.token_lengths) >= length
        ours = setup.task.evaluate("validation", engine).outputs
        np.testing.assert_allclose(ours, logits.detach(), atol=1e-4, rtol=0)
        kit.assert_close(kit.gradients_of(engine, kit.micro_batches(setup)), expected, relative=2e-4)
        setup.task.export(export, engine.tensors("weights"))
    assert torch.equal(reference_logits(export, *COLUMNS, max_length=length)[1], logits)

    predicted = pipetune.predict(export, text=COLUMNS[0], text_pair=COLUMNS[1], precision="float32")
    probabilities = [[row[f"prob_{each}"] for each in classes] for row in predicted]
    np.testing.assert_allclose(probabilities, logits.softmax(1).detach(), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "electra-small", "deberta-v3"])
def test_transformers_computes_mean_pooling_from_the_export(options, pairs, tmp_path, family):
    folder, export = small_classifier(tmp_path / "start", family), tmp_path / "export"
    export.mkdir()
    with kit.started(options(model=folder, **pairs, pooling="mean", fused_kernels=family != "roberta")) as (
        setup,
        engine,
    ):
        ours = setup.task.evaluate("validation", engine).outputs
        gradients = kit.gradients_of(engine, kit.micro_batches(setup))
        setup.task.export(export, engine.tensors("weights"))
    reference, logits = reference_logits(export, *COLUMNS, max_length=64)
    np.testing.assert_allclose(ours, logits.detach(), atol=1e-5, rtol=0)
    torch.nn.functional.cross_entropy(logits, TARGETS).backward()
    expected = {name: parameter.grad.numpy() for name, parameter in reference.named_parameters() if name in gradients}
    kit.assert_close(gradients, expected, relative=2e-4)

    # What the added layer leaves in the first token is the pretrained encoder's mean, normalised.
    start, tokenizer = load(folder)
    inputs = tokenizer(*COLUMNS, padding=True, truncation=True, max_length=64, return_tensors="pt")
    mask = inputs["attention_mask"][..., None]
    mean = (start.base_model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
    first_token = reference.base_model(**inputs).last_hidden_state[:, 0]
    np.testing.assert_allclose(first_token.detach(), torch.nn.functional.layer_norm(mean, [16]).detach(), atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_export_of_each_family(options, pairs, tmp_path, family, fused):
    folder = small_classifier(tmp_path / "start", family)
    reference, logits = reference_logits(folder, *COLUMNS, max_length=64)
    torch.nn.functional.cross_entropy(logits, TARGETS).backward()
    expected = {name: parameter.grad.numpy() for name, parameter in reference.named_parameters()}

    with kit.started(options(model=folder, **pairs, fused_kernels=fused)) as (setup, engine):
        assert setup.plan.fused == fused
        for batching in (setup.plan.batching, replace(setup.plan.batching, packing=False)):
            engine.batching = batching
            ours = setup.task.evaluate("validation", engine).outputs
            np.testing.assert_allclose(ours, logits.detach(), atol=1e-5, rtol=0)
        gradients = kit.gradients_of(engine, kit.micro_batches(setup))
        (tmp_path / "export").mkdir()
        setup.task.export(tmp_path / "export", engine.tensors("weights"))

    for name in set(expected) - set(gradients):  # we leave out the key bias, whose gradient is zero
        assert name.endswith(("key.bias", "k_lin.bias", "attn.k.bias"))
        assert np.abs(expected.pop(name)).max() < 1e-6
    kit.assert_close(gradients, expected, relative=2e-4)
    assert torch.equal(reference_logits(tmp_path / "export", *COLUMNS, max_length=64)[1], logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fused"), [("bert", False), ("bert", True), ("mpnet", True), ("deberta-v3", True), ("modernbert", True)]
)
def test_adamw_updates_with_decay_and_clipping(options, pairs, tmp_path, family, fused):
    folder = small_classifier(tmp_path / "start", family)
    model, tokenizer = load(folder)
    named = {name: p for name, p in model.named_parameters() if not name.endswith(("key.bias", "attn.k.bias"))}
    before = {name: parameter.detach().numpy().copy() for name, parameter in named.items()}
    groups = [
        {"params": [p for p in named.values() if p.ndim == rank], "weight_decay": 0.5 * (rank - 1)} for rank in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    inputs = tokenizer(*COLUMNS, padding=True, truncation=True, max_length=64, return_tensors="pt")
    recipe = {
        "num_epochs": 3,
        "fused_kernels": fused,
        "optimizer_opts": {"weight_decay_rate": 0.5, "max_grad_norm": 0.1},
        "optimizer_opts.learning_rate": {
            "schedule_name": "constant",
            "max_learning_rate": 0.01,
            "head_learning_rate": 0.01,
        },
    }
    with kit.started(options(model=folder, **pairs, **recipe)) as (setup, engine):
        for update in range(3):
            model.zero_grad()
            loss = model(**inputs, labels=TARGETS).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(named.values(), 0.1)
            optimizer.step()
            (report,) = kit.fit(setup, engine, update, update + 1)
            assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
            ours = kit.snapshot(engine)
            expected = {name: parameter.detach().numpy() - before[name] for name, parameter in named.items()}
            kit.assert_close({name: ours[name] - before[name] for name in named}, expected, relative=1e-3)


@pytest.mark.slow
def test_a_trained_export_of_a_real_model_loads_with_the_same_predictions(options, pairs):
    run = pipetune.train(options(model=kit.BERT_TINY, **pairs, **kit.exact(2)))["run_dir"]
    model, logits = reference_logits(f"{run}/model", *COLUMNS, max_length=64)
    rows = kit.read_rows(f"{run}/predictions/validation.csv")
    assert model.config.id2label == {0: "no", 1: "yes"}
    np.testing.assert_allclose([float(row["prob_yes"]) for row in rows], logits.softmax(1)[:, 1].detach(), atol=1e-5)


@pytest.mark.slow
def test_a_pretrained_electra_discriminator_gets_a_new_head(options, pairs, tmp_path):
    folder = small_classifier(tmp_path / "start", "electra-small")
    discriminator = transformers.ElectraForPreTraining.from_pretrained(folder)
    discriminator.save_pretrained(folder)
    start = set_up(options(model=folder, **pairs)).task.initial_weights()
    assert {name.rpartition(".")[0] for name in start.new} == {"classifier.dense", "classifier.out_proj"}
    encoder = {f"electra.{name}": p.detach().numpy() for name, p in discriminator.electra.named_parameters()}
    kit.assert_identical({name: value for name, value in start if name not in start.new}, encoder)

    run = pipetune.train(options(model=folder, **pairs, **kit.exact(2)))["run_dir"]
    probabilities = reference_logits(f"{run}/model", *COLUMNS, max_length=64)[1].softmax(1)[:, 1].detach()
    rows = pipetune.predict(run, text=COLUMNS[0], text_pair=COLUMNS[1])
    np.testing.assert_allclose([row["prob_yes"] for row in rows], probabilities, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu"])
def test_the_configs_activation_is_followed(options, pairs, tmp_path, activation):
    folder = small_classifier(tmp_path / "start", "bert", hidden_act=activation)
    expected = reference_logits(folder, *COLUMNS, max_length=64)[1].detach()
    np.testing.assert_allclose(
        our_logits(options(model=folder, do_training=False, **pairs)), expected, atol=1e-5, rtol=0
    )


def test_sharded_bfloat16_weights_load(options, pairs, tmp_path):
    folder = small_classifier(tmp_path / "whole", "bert")
    model, tokenizer = load(folder)
    model.to(torch.bfloat16).save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    tokenizer.save_pretrained(tmp_path / "sharded")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 1
    loaded = dict(set_up(options(model=str(tmp_path / "sharded"), **pairs)).task.initial_weights())
    kit.assert_identical(loaded, {name: value.detach().float().numpy() for name, value in model.named_parameters()})
