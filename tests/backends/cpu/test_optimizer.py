"""The update by kernels against the same in NumPy."""

import numpy as np
import pytest

from tests import kit
from tests.kit import assert_close

GROUPS = ("weights", "first_moment", "second_moment")


@pytest.mark.slow
def test_the_update_is_that_of_the_plain_rule(options):
    recipe = {"optimizer_opts.weight_decay_rate": 0.5, "optimizer_opts.max_grad_norm": 0.5, "global_batch.size": 2}
    recipe["optimizer_opts.learning_rate.head_learning_rate"] = 0.01
    outcomes = []
    for fused in (True, False):
        with kit.started(options(**recipe, fused_kernels=fused)) as (setup, engine):
            before, _ = kit.snapshot(engine), kit.fit(setup, engine, 0, 6)
            after = {group: kit.snapshot(engine, group) for group in GROUPS}
            outcomes.append({**after, "weights": {name: after["weights"][name] - before[name] for name in before}})
    for group in GROUPS:
        assert_close(outcomes[0][group], outcomes[1][group], relative=1e-3)
    # No text is this long, so the last position has only decayed.
    last = [outcome["weights"]["bert.embeddings.position_embeddings.weight"][-1] for outcome in outcomes]
    assert last[0].all()
    np.testing.assert_allclose(*last, rtol=1e-3)


def test_setting_the_head_leaves_the_other_weights_where_they_were_loaded(options):
    """Otherwise the first update would hold the model twice."""
    with kit.started(options()) as (setup, engine):
        loaded = dict(engine.tensors("weights"))
        engine.assign("weights", [("classifier.bias", np.full(3, 5, np.float32))])
        kit.fit(setup, engine, 0, 2)
        trained = dict(engine.tensors("weights"))
        assert all(np.shares_memory(trained[name], loaded[name]) for name in loaded)
        assert 0 < np.abs(trained["classifier.bias"] - 5).max() < 0.01
