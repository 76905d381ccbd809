# Teaches Flan-T5 to answer with a support message's class, as a word.
# Translations and summaries differ only in the data.
task: text_to_text
model: google/flan-t5-small
prefix: "Is this message about billing, delivery, account or product?"
max_seq_length: 128
max_target_length: 8

data:
  train_file: samples/tickets/train.csv
  validation_file: samples/tickets/validation.csv

num_epochs: 2
global_batch:
  size: 16

optimizer_opts:
  learning_rate:
    schedule_name: warmuplinear
    max_learning_rate: 5e-4
    warmup_updates: 4
