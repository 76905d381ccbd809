"""The flags that are generated from the options."""

from tests.options.loaders import from_flags


def test_the_forms_of_flags():
    options = from_flags(
        *(
            "--compile-only",
            "--packing",
            "OFF",
            "--enable_wandb=y",
            "--wandb-tags",
            "a b",
            "no",
            "--wandb-entity",
            "us",
        ),
        *("--pipeline.stages", "emb,hid", "hid,pool,head", "--pipeline.device-mapping", "0", "1"),
        *("--ipu-config.matmul-available-memory-proportion-per-pipeline-stage", "0.25", "0.3"),
        *("--optimizer-opts.max-grad-norm", "null", "--data.class-weights", "{no: 2}"),
    )
    assert (options.compile_only, options.packing, options.enable_wandb) == (True, False, True)
    assert (options.wandb_tags, options.wandb_entity_name) == (["a b", "no"], "us")
    assert options.pipeline.stages == [["emb", "hid"], ["hid", "pool", "head"]]
    assert options.ipu_config.matmul_available_memory_proportion_per_pipeline_stage == [0.25, 0.3]
    assert (options.optimizer_opts.max_grad_norm, options.data.class_weights) == (None, {"no": 2})
