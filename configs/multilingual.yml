# Kaggle's Jigsaw Multilingual Toxic Comment Classification: English first, then the languages of the validation file.
# Run it in the folder that holds the competition's files. The original recipe uses FacebookAI/xlm-roberta-large.
model: FacebookAI/xlm-roberta-base
max_seq_length: 192
seed: 42
global_batch:
  size: 64

data:
  train_file: jigsaw-toxic-comment-train.csv
  validation_file: validation.csv
  test_file: test.csv
  submission_template: sample_submission.csv
  text_columns: comment_text
  test_text_columns: content
  label_column: toxic
  balanced_sampling: true
total_num_train_samples: 128000 # 2,000 updates

# A tenth of this file is held out of the phase, and validation scores that tenth alone.
later_phases:
  - train_file: validation.csv
    total_num_train_samples: 64000

optimizer_opts:
  name: SGD
  weight_decay_rate: 0
  max_grad_norm: 1.0
  learning_rate:
    schedule_name: constant
    max_learning_rate: 0.01

validation:
  every: 500
  metric: roc_auc
