"""Updates, prediction and generation on the devices, and what the host does meanwhile."""

import jax
import numpy as np
import pytest

from pipetune.backends.engine import WEIGHTS, Lookahead
from pipetune.optimization import optimizers
from pipetune.tasks.text_to_text import generation
from tests import kit
from tests.kit import assert_close, exact

SHARDED = {**exact(replicas=4), "shard_optimizer_state": True}
RECIPES = {
    "AdamW": {"optimizer_opts.max_grad_norm": 0.05, "optimizer_opts.learning_rate.head_learning_rate": 0.006},
    "LAMB": {"optimizer_opts.name": "LAMB", "optimizer_opts.weight_decay_rate": 0.3},
    "SGD": {**kit.PLAIN_SGD, "optimizer_opts.momentum": 0.9},
}


def after_an_epoch(options):
    with kit.started(options) as (setup, engine):
        before, reports = kit.snapshot(engine), kit.fit(setup, engine, 0, 6)
        moved = {name: value - before[name] for name, value in kit.snapshot(engine).items()}
        moments = [kit.snapshot(engine, group) for group in options.optimizer_opts.moment_names]
        return [moved, *moments], reports, setup.task.evaluate("validation", engine).metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "layout"), [("AdamW", {}), ("AdamW", exact(2, replicas=2)), ("LAMB", SHARDED), ("SGD", SHARDED)]
)
def test_updates_reports_and_scores_are_the_cpu_back_ends(options, recipe, layout):
    tensors, reports, scores = after_an_epoch(options(**RECIPES[recipe], **layout, xla=True))
    expected_tensors, expected_reports, expected_scores = after_an_epoch(options(**RECIPES[recipe]))
    for ours, expected in zip(tensors, expected_tensors, strict=True):
        assert_close(ours, expected, relative=2e-3)
    for ours, expected in zip(reports, expected_reports, strict=True):
        ours, expected = vars(ours).copy(), vars(expected).copy()
        assert ours.pop("details") == expected.pop("details")
        assert ours == pytest.approx(expected, rel=1e-3)
    assert scores == pytest.approx(expected_scores, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_an_overflow_is_skipped_and_the_scale_moves_without_the_host(options, stages):
    with kit.started(options(xla=True, precision="mixed_float16", **exact(stages, micro_batch_size=4))) as (
        setup,
        engine,
    ):

        def state():
            return {(g, n): v for g in (WEIGHTS, "first_moment") for n, v in kit.snapshot(engine, g).items()}

        nearly = optimizers.UPDATES_BEFORE_GROWTH - 1
        engine.restore_counters({"applied_updates": 0, "loss_scale": 64, "clean_updates": nearly})
        assert not kit.fit(setup, engine, 0, 1)[0].skipped
        assert engine.counters() == {"applied_updates": 1, "loss_scale": 128, "clean_updates": 0}
        before = state()
        engine.restore_counters({"applied_updates": 1, "loss_scale": 2.0**30, "clean_updates": 1})
        reports = kit.fit(setup, engine, 1, 3)
        assert [(report.skipped, report.loss_scale) for report in reports] == [(True, 2.0**30), (True, 2.0**29)]
        kit.assert_identical(state(), before)
        assert engine.counters() == {"applied_updates": 1, "loss_scale": 2.0**28, "clean_updates": 0}


@pytest.mark.slow
def test_each_stages_state_stays_on_its_own_devices_and_is_updated_in_place(options):
    with kit.started(options(xla=True, shard_optimizer_state=True, **exact(2, replicas=2))) as (setup, engine):
        first = [state.weights[stage.trainable[0]] for stage, state in zip(engine.stages, engine.states)]
        kit.fit(setup, engine, 0, 2)
        assert all(array.is_deleted() for array in first)
        places = [{d.id for array in jax.tree.leaves(state) for d in array.devices()} for state in engine.states]
        assert places == [{0, 2}, {1, 3}]
        moment = engine.states[0].moments["first_moment"]["bert.embeddings.word_embeddings.weight"]
        assert [2 * shard.data.size for shard in moment.addressable_shards] == [moment.size] * 2


@pytest.mark.slow
def test_one_launch_per_update_and_the_host_reads_only_old_figures(options, monkeypatch):
    with kit.started(options(xla=True, num_epochs=3, **exact(replicas=4, grad_acc_steps_per_replica=2))) as (
        setup,
        engine,
    ):
        kit.fit(setup, engine, 0, 1)
        launched_by_report, sent = [], []
        put = engine.launcher.put
        monkeypatch.setattr(engine.launcher, "put", lambda value, where: sent.append(value.size) or put(value, where))
        monkeypatch.setattr(engine, "_on_host", None)  # the one way for a weight to come back

        def hear(reports):
            launched_by_report.extend([engine.launcher.launches["update"]] * len(reports))

        engine.fit(setup.feed, 1, 13, hear, Lookahead(lambda done: done != 7, hear))
        assert engine.launcher.launches == {"update": 13}
        assert launched_by_report == [5, 6, 7, 7, 7, 7, 11, 12, 13, 13, 13, 13]
        assert set(sent) == {1}  # learning rates


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "kind"), [("float32", "f32"), ("mixed_bfloat16", "bf16")])
def test_no_float32_product_may_be_rounded(options, monkeypatch, precision, kind):
    """A CPU computes them in full whatever it is told, so this reads what a GPU would be told."""
    texts = {}

    def lower(self, program, arguments):
        texts[program.name] = program.jitted.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        raise InterruptedError

    monkeypatch.setattr("pipetune.backends.xla.launcher.Launcher.compile", lower)
    with kit.started(options(xla=True, precision=precision)) as (setup, engine), pytest.raises(InterruptedError):
        kit.fit(setup, engine, 0, 1)
    products = [line for line in texts["update"].splitlines() if "dot_general" in line]
    assert sum(f"x{kind}>) ->" in line for line in products) > 0.8 * len(products) > 20
    wanted = "precision = [HIGHEST, HIGHEST]" if precision == "float32" else "precision = [HIGH"
    assert all(wanted in line for line in products if "xf32>) ->" in line)


@pytest.mark.slow
def test_prediction_is_compiled_beside_training(options):
    with kit.started(options(xla=True)) as (setup, engine):
        kit.fit(setup, engine, 0, 1)
        assert engine.launcher.compilations == {"update": 1, "predict": 1}
        setup.task.evaluate("validation", engine)
        assert engine.launcher.compilations == {"update": 1, "predict": 1}


@pytest.fixture
def cache_events():
    """The names of JAX's events from here on. Its cache on disk then keeps even the quickest of programs."""
    events = []

    def note(event, **details):
        events.append(event.rpartition("/")[2])

    threshold = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.monitoring.register_event_listener(note)
    yield events
    jax.monitoring.unregister_event_listener(note)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", threshold)


@pytest.mark.slow
def test_other_data_of_like_lengths_finds_its_programs_in_the_cache(options, tmp_path, cache_events):
    for seed, count in enumerate([2000, 3000]):
        cache_events.clear()
        rows = kit.write_rows(tmp_path / f"{seed}.csv", kit.made_up_rows(count, seed))
        changes = {"data.train_file": rows, "global_batch.size": 32, "seed": seed, "dropout": 0.1}
        with kit.started(options(**changes, xla=True)) as (setup, engine):
            kit.fit(setup, engine, 0, len(setup.order))
        assert cache_events.count("cache_hits" if seed else "cache_misses") == 2  # the update, and prediction
    assert "cache_misses" not in cache_events


def test_assigning_one_vector_leaves_the_others_of_its_buffer(options):
    with kit.started(options(xla=True)) as (_, engine):
        expected = kit.snapshot(engine)
        assert len(engine.stages[0].buffers.places) > 20
        expected["bert.embeddings.LayerNorm.bias"] = np.arange(16, dtype=np.float32)
        engine.assign(WEIGHTS, [("bert.embeddings.LayerNorm.bias", np.arange(16))])
        kit.assert_identical(kit.snapshot(engine), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("beams", "layout"), [(1, {}), (3, SHARDED), (1, exact(3))], ids=["one", "replicas", "stages"])
def test_generation_is_the_cpu_back_ends(options, tmp_path, beams, layout):
    random, outputs = np.random.RandomState(0), []
    sources = [np.append(random.randint(3, 20, size), 1) for size in random.randint(1, 20, 11)]
    for changes in ({}, {**layout, "xla": True}):
        with kit.started(options(**kit.text_to_text(tmp_path / "t5", flan=True), **changes)) as (setup, engine):
            config = setup.workload.blocks[0].config
            outputs.append(generation.generate(engine, config, sources, 12, beams, lambda rows: None))
    assert outputs[1] == outputs[0]
    assert len(set(map(tuple, outputs[0]))) > 3 and max(map(len, outputs[0])) == 12
    assert engine.launcher.compilations["decode_step"] == 1
