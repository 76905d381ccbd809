# Sorts support messages into four classes, with a pretrained MiniLM cut into two pipeline stages.
model: sentence-transformers/all-MiniLM-L6-v2
max_seq_length: 64
long_texts: windows
num_epochs: 5

data:
  train_file: samples/tickets/train.csv
  validation_file: samples/tickets/validation.csv
  test_file: samples/tickets/test.csv

layout: exact
pipeline:
  stages:
    - [emb, hid, hid, hid]
    - [hid, hid, hid, pool, head]
  device_mapping: [0, 0] # one device, so that it runs on any machine; each stage still has its own thread
global_batch:
  micro_batch_size: 4
  grad_acc_steps_per_replica: 4
