"""`threads` bounds every pool, and no `Predictor` hangs in a forked process. Pools last as long as their process."""

import json
import sys

import pytest
import threadpoolctl

import pipetune
from pipetune.backends.cpu import inference
from tests import kit
from tests.serving.test_predict import CLASSIFIER, T5
from tests.serving.test_predictor import TEXTS, python


def blas_threads():
    """NumPy's own BLAS, where it brings one, or else whichever is loaded."""
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    return max(pool["num_threads"] for pool in [pool for pool in pools if "numpy" in pool["filepath"]] or pools)


@pytest.mark.parametrize("fused_kernels", [True, False])
def test_blas_is_bounded_during_a_call_and_restored_after_it(tmp_path, monkeypatch, fused_kernels):
    settings = {**kit.NEWER_FAMILIES["deberta-v3"], "architectures": ["DebertaV2ForSequenceClassification"]}
    model = kit.write_small_bert(tmp_path / "model", outputs=2, **settings)
    seen = set()
    run_blocks = inference.run_blocks

    def watched(*arguments, **keywords):
        seen.add(blas_threads())
        return run_blocks(*arguments, **keywords)

    monkeypatch.setattr(inference, "run_blocks", watched)
    with threadpoolctl.threadpool_limits(3, "blas"):
        pipetune.predict(model, text=TEXTS[:3], threads=1, fused_kernels=fused_kernels)
        assert (seen, blas_threads()) == ({1}, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("model", "options", "pool"),
    [
        (CLASSIFIER, {}, None),
        pytest.param(T5, {}, None, marks=pytest.mark.slow),
        pytest.param(CLASSIFIER, {"xla": True}, "Eigen", marks=pytest.mark.slow),
    ],
)
def test_no_pool_has_more_than_one_thread(model, options, pool):
    source = """
        import json, os, sys
        from pathlib import Path
        os.environ.update(TOKENIZERS_PARALLELISM="true", RAYON_NUM_THREADS="30")
        import pipetune

        def names():
            return [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]

        predictor = pipetune.load(sys.argv[1], threads=1, **json.loads(sys.argv[2]))
        before = len(names())
        predictor.predict(["red river stone house"] * 20)
        print(json.dumps([len(names()) - before, names()]))
    """
    started, names = json.loads(python(source, model, json.dumps(options)))
    assert started < 30  # as the tokenizer's pool would
    if pool:
        assert sum(pool in name for name in names) == 1, names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "expected"), [(T5, {}, ""), (CLASSIFIER, {"xla": True}, "JAX"), (CLASSIFIER, {}, "")]
)
def test_after_a_fork_it_works_or_raises(model, options, expected):
    source = """
        import json, multiprocessing, os, sys
        os.environ["TOKENIZERS_PARALLELISM"] = "true"  # with which the tokenizer's own pool hangs too
        import pipetune

        def load():
            return pipetune.load(sys.argv[1], **json.loads(sys.argv[2]))

        def in_child():
            for use in (lambda: predictor, load):
                try:
                    print(use().predict(texts) == rows, flush=True)
                except pipetune.UserError as error:
                    print(error, flush=True)
            predictor.close()

        texts = ["red river stone house", "blue"] * 4
        predictor = load()
        rows = predictor.predict(texts)
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join(30)
        child.kill()
        print(child.exitcode, predictor.predict(texts) == rows)
    """
    *in_child, in_parent = python(source, model, json.dumps(options)).splitlines()
    assert in_parent == "0 True"
    if expected:
        assert [f"runs on {expected}" in line and "--preload" in line for line in in_child] == [True, True]
    else:
        assert in_child == ["True", "True"]
