"""Learning rates."""

import pytest

from pipetune.optimization.schedules import schedule
from tests import kit


@pytest.mark.parametrize(
    ("name", "warmup", "expected"),
    [
        ("up_down", 2, [1e-7, 0.5, 1, 0.5, 0.25, 1e-7]),
        ("up_down", 0, [1, 4 / 6, 3 / 6, 2 / 6, 1 / 6, 1e-7]),
        ("cosine", 2, [0.5, 1, 1, 0.85355339, 0.5, 0.14644661]),
        ("constant", 2, [1] * 6),
        ("warmupconstant", 2, [0.5, 1, 1, 1, 1, 1]),
        ("warmuplinear", 2, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("warmuplinear", 0, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ("constantlinear", 2, [1, 1, 1, 0.75, 0.5, 0.25]),
    ],
)
def test_learning_rate_schedules(name, warmup, expected):
    assert schedule(name, 1, 6, warmup) == pytest.approx(expected)


@pytest.mark.slow
def test_the_head_has_its_own_rate_and_warm_up_can_be_counted_in_updates(options):
    rates = {"schedule_name": "warmupconstant", "warmup_updates": 4, "max_learning_rate": 0.04, "head_learning_rate": 2}
    with kit.started(options(**kit.PLAIN_SGD, **{"optimizer_opts.learning_rate": rates})) as (setup, engine):
        before, gradients = kit.snapshot(engine), kit.gradients_of(engine, kit.micro_batches(setup))
        kit.fit(setup, engine, 0, 1)
        moved = {name: before[name] - value for name, value in kit.snapshot(engine).items() if name in gradients}
    expected = {n: g * (0.5 if "pooler" in n or "classifier" in n else 0.01) for n, g in gradients.items()}
    kit.assert_close(moved, expected, relative=1e-3)
