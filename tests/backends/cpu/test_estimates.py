"""The memory estimate, against arithmetic done by hand and against a real process."""

import sys

import pytest

from benchmarks.harness import run_job
from pipetune.backends.cpu import estimates
from pipetune.run.setup import set_up
from tests import kit


def estimate(options):
    setup = set_up(options)
    return estimates.peak_bytes(setup.plan, setup.options, setup.workload)


def test_adamw_costs_eight_bytes_a_trained_weight_more_than_sgd(options):
    base = {"model": "bert-base-uncased", "dry_run": True}
    # BERT-base has 109,482,240 weights. The head adds 3 x 769, and the 12 key biases of 768 are not trained.
    trained = 109_482_240 + 3 * 769 - 12 * 768
    assert estimate(options(**base)) - estimate(options(**base, **{"optimizer_opts.name": "SGD"})) == pytest.approx(
        8 * trained
    )


def test_debertas_terms_for_each_bucket_are_counted(options, tmp_path):
    def with_buckets(count):
        changes = {**kit.NEWER_FAMILIES["deberta-v3"], "position_buckets": count}
        return estimate(options(model=kit.write_small_bert(tmp_path / str(count), **changes)))

    # Twelve more rows of the table: two terms of two heads in three layers, for more than 8 x 10 tokens.
    assert with_buckets(10) - with_buckets(4) > 12 * 2 * 2 * 3 * 80 * 4 + 12 * 16 * 12


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems count a process's memory differently")
def test_what_weights_and_activations_add_to_a_process_is_estimated_within_a_fifth(options, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 6}
    large = kit.write_small_bert(tmp_path / "large", **sizes, max_position_embeddings=256)
    rows = kit.write_rows(tmp_path / "long.csv", [{"text": "red " * 300, "label": index % 2} for index in range(8)])
    common = {"data.train_file": rows, "do_validation": False, "num_epochs": 2, **kit.exact(micro_batch_size=8)}
    common["data.repeated_texts"] = "keep"
    cases = [{"max_seq_length": 4}, {"model": large, "max_seq_length": 4}, {"model": large, "max_seq_length": 256}]
    set_up(options()).start_engine().close()  # so that no measured process compiles the kernels
    # The moments take no memory until the first update has written them, so the peak comes in the second.
    jobs = [run_job("ours", "make_updates", options=options.values(**common, **case), count=2) for case in cases]
    measured = [figures["memory"] for figures in jobs]
    estimated = [estimate(options(**common, **case)) / 2**30 for case in cases]
    for first, second in ((0, 2), (1, 2)):  # all that the large model adds, and then its activations alone
        assert estimated[second] - estimated[first] == pytest.approx(measured[second] - measured[first], rel=0.2)
