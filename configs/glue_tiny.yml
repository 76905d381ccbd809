# BERT-Tiny on GLUE: under a minute for MRPC on a laptop. Good for trying options, and for CI.
extends: glue_base.yml
model: google/bert_uncased_L-2_H-128_A-2
num_epochs: 4

optimizer_opts:
  learning_rate:
    max_learning_rate: 1e-4

pipeline:
  stages:
    - [emb]
    - [hid, hid]
    - [pool, head]
  device_mapping: [0, 1, 0]

ipu_config:
  matmul_available_memory_proportion_per_pipeline_stage: [0.25, 0.23]

global_batches_per_log: 20
enable_wandb: false
wandb_tags: []
