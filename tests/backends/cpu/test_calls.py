"""Calls that are interrupted, or that come late."""

import pytest

from tests.serving.test_predict import CLASSIFIER
from tests.serving.test_predictor import python


@pytest.mark.slow
def test_it_goes_on_working_after_ctrl_c_at_any_moment():
    source = """
        import faulthandler, os, random, signal, sys
        import pipetune

        faulthandler.dump_traceback_later(120, exit=True)
        predictor, texts = pipetune.load(sys.argv[1], threads=2), ["red blue green " * 5] * 30
        rows = predictor.predict(texts)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 2e-3))
                for _ in range(200):
                    predictor.predict(texts if turn % 4 == 0 else texts[0])
            except (KeyboardInterrupt, RuntimeError):  # the second is what Python's own conditions may make of it
                pass
        print(predictor.predict(texts) == rows, flush=True)
        os._exit(0)
    """
    assert python(source, CLASSIFIER).split() == ["True"]


@pytest.mark.slow
def test_a_thread_can_predict_after_the_main_thread_has_ended():
    source = """
        import sys, threading
        import pipetune

        predictor = pipetune.load(sys.argv[1], threads=2)
        rows = predictor.predict(["red"] * 5)

        def late():
            threading.main_thread().join()
            print(predictor.predict(["red"] * 5) == rows)

        threading.Thread(target=late).start()
    """
    assert python(source, CLASSIFIER).split() == ["True"]
