"""`pipetune.load`."""

import gc
import io
import json
import logging
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipetune
from pipetune.backends.cpu.inference import CpuInference
from pipetune.data_utils.readers.limits import MAX_CELL_CHARACTERS
from pipetune.utilities import terminal
from tests import kit
from tests.serving.test_predict import CLASSIFIER, RELEASE, T5

TEXTS = [row["text"] for row in kit.made_up_rows(50, seed=4)]


def python(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    finished = subprocess.run(command, cwd=kit.ROOT, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def predictor(classifier):
    with pipetune.load(classifier, threads=2) as loaded:
        yield loaded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (CLASSIFIER, {}),
        (CLASSIFIER, {"long_texts": "windows", "max_seq_length": 8}),
        (CLASSIFIER, {"fused_kernels": False}),
        (CLASSIFIER, {"xla": True}),
        (T5, {"num_beams": 2}),
    ],
)
def test_it_gives_the_rows_of_predict_on_a_file(tmp_path, model, options):
    path = kit.write_rows(tmp_path / "rows.csv", [{"text": text} for text in TEXTS[:12]])
    with pipetune.load(model, **options) as loaded, ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(loaded.predict, [TEXTS[:12]] * 3))
    assert answers == [pipetune.predict(model, path, **options)] * 3


def test_texts_may_come_alone_or_in_any_sequence(predictor):
    rows = predictor.predict(TEXTS[:3])
    assert [row["id"] for row in rows] == ["0", "1", "2"]
    assert all(predictor.predict(kind(TEXTS[:3])) == rows for kind in (tuple, iter, np.array))
    assert predictor.predict(f"  {TEXTS[0]}\n") == rows[:1]
    assert predictor.predict([]) == []
    assert predictor.predict(TEXTS[0], TEXTS[1]) != rows[:1]


@pytest.mark.slow
@pytest.mark.parametrize("text", ["", " \n", "\0", "\ud83d", "red " * 200_000, "a" * 1_000_000], ids=range(6))
def test_awkward_texts_get_a_result(predictor, text):
    (row,) = predictor.predict(text)
    assert row["prob_red"] + row["prob_green"] + row["prob_blue"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([None], "text is None, not a text"),
        ([3], "text is the int 3, not a text"),
        ([b"red"], "text is the bytes"),
        ([{"text": "red"}], "text is the dict"),
        ([{"red", "blue"}], "text is the set"),
        ([np.array([["red", "blue"]])], "text is the ndarray"),
        ([["red", float("nan")]], r"text\[1\] is the float nan"),
        ([[("red", "blue")]], r"text\[0\] is the tuple"),
        (["red", [None]], r"text_pair\[0\] is None"),
        ([["red", "blue"], ["red"]], "text has 2 texts and text_pair 1"),
        (["a" * (MAX_CELL_CHARACTERS + 1)], "the limit is 10,000,000"),
    ],
    ids=range(11),
)
def test_what_is_no_text_is_named_and_it_goes_on_working(predictor, arguments, message):
    before = predictor.predict(TEXTS[0])
    with pytest.raises(pipetune.UserError, match=message):
        predictor.predict(*arguments)
    assert predictor.predict(TEXTS[0]) == before


def test_options_and_pairs_are_checked():
    with pytest.raises(pipetune.UserError, match="Unknown option 'input'"):
        pipetune.load(CLASSIFIER, input="rows.csv")
    with pytest.raises(pipetune.UserError, match=r"single texts\. Drop text_pair"):
        pipetune.load(CLASSIFIER).predict("red", "blue")


@pytest.mark.parametrize(("level", "warnings"), [("INFO", 1), ("ERROR", 0)])
def test_cut_texts_are_warned_of_once(caplog, level, warnings):
    loaded = pipetune.load(CLASSIFIER, logging=level)
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            loaded.predict("red " * 100)
    assert caplog.text.count("1 row was cut") == warnings


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kernels", "int8"])
def test_ten_thousand_calls_from_eight_threads(classifier, export, kind):
    """In a process of its own, where memory that other tests have freed cannot come and go."""
    source = """
        import json, sys
        from concurrent.futures import ThreadPoolExecutor
        import psutil, pipetune

        loaded, texts = pipetune.load(sys.argv[1], threads=2), sys.argv[2:]
        expected = [loaded.predict(text) for text in texts]

        def wrong_answers(calls):
            return sum(loaded.predict(texts[call % 50]) != expected[call % 50] for call in calls)

        wrong, sizes = 0, []
        with ThreadPoolExecutor(8) as threads:
            for count in (1000, 9000):
                wrong += sum(threads.map(wrong_answers, [range(first, count, 8) for first in range(8)]))
                sizes.append(psutil.Process().memory_info().rss)
        print(json.dumps([wrong, sizes[1] - sizes[0]]))
    """
    wrong, growth = json.loads(python(source, export(classifier, "--int8") if kind == "int8" else classifier, *TEXTS))
    assert wrong == 0
    assert growth < 8 * 2**20


@pytest.mark.slow
def test_close_waits_for_a_call_and_lets_go_of_the_weights(classifier, monkeypatch):
    loaded, entered, go_on = pipetune.load(classifier), threading.Event(), threading.Event()
    engine, usual = weakref.ref(loaded._engine), CpuInference.predict

    def held_up(*arguments):
        entered.set()
        go_on.wait()
        return usual(*arguments)

    monkeypatch.setattr(CpuInference, "predict", held_up)
    with ThreadPoolExecutor(2) as threads:
        call = threads.submit(loaded.predict, TEXTS)
        entered.wait()
        closing = threads.submit(loaded.close)
        with pytest.raises(TimeoutError):
            closing.result(0.2)
        go_on.set()
        assert len(call.result()) == len(TEXTS)
    loaded.close()
    gc.collect()
    assert engine() is None
    with pytest.raises(pipetune.UserError, match="closed"):
        loaded.predict("red")


@pytest.mark.slow
def test_it_needs_no_framework_and_survives_a_fork(classifier, export):
    source = """
        import json, multiprocessing, sys
        import pipetune

        texts = ["red river stone house"] * 300
        for model, options in (sys.argv[1], {}), (sys.argv[1], {"fused_kernels": False}), (sys.argv[2], {}):
            pipetune.predict(model, sys.argv[3], **options)
            pipetune.evaluate(model, sys.argv[3], **options)
        predictor = pipetune.load(sys.argv[1], threads=2)
        rows = predictor.predict(texts)
        child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(predictor.predict(texts) != rows))
        child.start()
        child.join(60)
        child.kill()
        print(json.dumps([child.exitcode, sorted({"tensorflow", "keras", "jax", "numba", "torch"} & set(sys.modules))]))
    """
    folder = export(classifier)
    rows = kit.write_rows(folder.parent / "rows.csv", kit.made_up_rows(9, 0))
    assert json.loads(python(source, classifier, folder, rows)) == [0, []]


@pytest.mark.slow
def test_it_holds_the_weights_once():
    source = """
        import re, sys
        import pipetune

        def megabytes(kind):
            return int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

        pipetune.load(sys.argv[1]).predict("red")
        before = megabytes("VmRSS")
        print(pipetune.load(sys.argv[2]).predict("A lovely film.")[0]["prediction"], megabytes("VmHWM") - before)
    """
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    label, growth = python(source, CLASSIFIER, "distilbert/distilbert-base-uncased-finetuned-sst-2-english").split()
    assert label == "POSITIVE"
    assert float(growth) < 1.25 * 255  # the weights' megabytes


def test_loads_that_overlap_print_once_and_leave_the_logger_as_it_was():
    logger, stream = logging.getLogger("pipetune"), io.StringIO()
    before = logger.level, logger.propagate, list(logger.handlers)
    first, second = terminal.logging_to(stream, "ERROR"), terminal.logging_to(stream, "INFO")
    first.__enter__()
    second.__enter__()
    logger.info("both")
    first.__exit__(None, None, None)
    logger.info("second")
    second.__exit__(None, None, None)
    assert stream.getvalue().split() == ["both", "second"]
    assert (logger.level, logger.propagate, logger.handlers) == before
    assert terminal.console().file is sys.stdout


@pytest.mark.slow
def test_close_returns_in_a_signal_handler_and_after_a_fork_during_a_call():
    source = """
        import faulthandler, multiprocessing, signal, sys, threading
        import pipetune
        from pipetune.backends.cpu.inference import CpuInference

        faulthandler.dump_traceback_later(60, exit=True)
        predictor, usual = pipetune.load(sys.argv[1], threads=2), CpuInference.predict
        rows = predictor.predict(["red", "blue"])
        signal.signal(signal.SIGTERM, lambda *_: predictor.close())

        def fork():
            child = multiprocessing.get_context("fork").Process(target=predictor.close)
            child.start()
            child.join(20)
            child.kill()
            print(child.exitcode)

        def interrupted(*arguments):
            forking = threading.Thread(target=fork)
            forking.start()
            forking.join()
            signal.raise_signal(signal.SIGTERM)
            return usual(*arguments)

        CpuInference.predict = interrupted
        print(predictor.predict(["red", "blue"]) == rows, predictor._engine)
    """
    assert python(source, CLASSIFIER).split() == ["0", "True", "None"]


@pytest.mark.parametrize("form", ["run", "kernels", "runtime"])
def test_a_ranker_scores_long_documents_as_it_does_in_a_run(export, form):
    model, files = RELEASE / "stopped/vanilla_bert-fused", RELEASE / "data/datafiles"
    texts = {name: text for _, name, text in (line.split("\t") for line in files.read_text().splitlines())}
    ranked = pipetune.predict(model, RELEASE / "data/valid_run", datafiles=files)
    with pipetune.load(model if form == "run" else export(model), fused_kernels=form != "runtime") as loaded:
        rows = loaded.predict(*([texts[row[kind]] for row in ranked] for kind in ("query", "document")))
    assert [row["prediction"] for row in rows] == pytest.approx([row["score"] for row in ranked], abs=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="trims glibc's heap")
def test_close_gives_back_the_memory_of_onnx_runtime(export, tmp_path):
    source = """
        import sys, psutil, pipetune

        pipetune.load(sys.argv[1], fused_kernels=False).close()
        before = psutil.Process().memory_info().rss
        for _ in range(3):
            pipetune.load(sys.argv[2], fused_kernels=False).close()
        print((psutil.Process().memory_info().rss - before) / 2**20)
    """
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
    (tmp_path / "wide").mkdir()
    wide = kit.write_small_bert(tmp_path / "wide", outputs=2, architectures=["BertForSequenceClassification"], **sizes)
    assert float(python(source, export(CLASSIFIER), export(wide, name="large"))) < 15  # of 50
