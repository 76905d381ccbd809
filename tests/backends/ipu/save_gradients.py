"""Saves the first update's gradients and outputs: save_gradients.py OPTIONS_AS_JSON FILE [tagging]"""

import json
import sys

import numpy as np
import pytest

import pipetune
from tests import kit, tagging_task

if sys.argv[3:] == ["tagging"]:
    tagging_task.register(pytest.MonkeyPatch())
with kit.started(pipetune.load_options(**json.loads(sys.argv[1]))) as (setup, engine):
    by_replica, before = kit.micro_batches(setup), kit.snapshot(engine)
    gradients = engine.gradients(by_replica)
    kit.assert_identical(kit.snapshot(engine), before)
    (report,) = kit.fit(setup, engine, 0, 1)
    assert (gradients.loss, gradients.norm) == pytest.approx((report.loss, report.grad_norm), rel=1e-5)

    engine.assign("weights", before.items())
    outputs = {}
    for batch, by_name in engine.predict(batch for replica in by_replica for batch in replica):
        if "tag_logits" in by_name:
            for row, slot in zip(*np.nonzero(batch.examples >= 0)):
                example, tokens = batch.examples[row, slot], batch.inputs["segments"][row] == slot + 1
                outputs[f"logits of {example}"] = by_name["logits"][row, slot]
                outputs[f"tags of {example}"] = by_name["tag_logits"][row, tokens]
np.savez(sys.argv[2], **gradients.by_weight, **outputs)
