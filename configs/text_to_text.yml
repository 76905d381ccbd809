# Teaches Flan-T5 to write a subject line for a customer's message.
task: text_to_text
model: google/flan-t5-small
prefix: "subject:"
max_seq_length: 128
max_target_length: 32

data:
  train_file: samples/subjects/train.csv
  validation_file: samples/subjects/validation.csv

num_epochs: 6
global_batch:
  size: 8

optimizer_opts:
  learning_rate:
    schedule_name: warmuplinear
    max_learning_rate: 1e-3
    warmup_updates: 3

validation:
  every: 15
